//! Plans the steps from a job's start to its pod's grant. No I/O and no clock.

use std::ops::Add;
use std::sync::Arc;

use common::Epoch;
use common::api::StopReason;
use common::api::layout::Slot;
use common::k8s::{Node, Pod};
use common::slurm::Job;

use crate::flags::OnSuspend;
use crate::job_pods::JobPods;
use crate::status::StatusUpdate;
use crate::step::{Grant, Step};
use crate::stop::Stop;

/// For how long a running job waits for room in Kubernetes. A kubelet takes seconds to report that a pod has gone.
const ROOM_SECONDS: Epoch = 15;

impl<'a> JobPods<'a> {
    /// Rank 0's address, once the gang may start. For a single pod it is empty.
    pub fn master(&self) -> Option<&'a str> {
        if self.members.iter().all(|pod| pod.request.gang.is_none()) {
            return Some("");
        }
        let ready = self.has_started() || (self.missing() == 0 && self.active().all(|pod| pod.ip.is_some()));
        match self.active().find(|pod| pod.annotations.rank == Some(0)) {
            Some(first) => first.ip.as_deref().filter(|_| ready),
            None => self.members.iter().find_map(|pod| pod.annotations.master.as_deref()),
        }
    }

    /// With the pods that this plan has pinned there. A gang's members are pinned whatever the room, since some may be bound.
    fn lacks_room(&self, pod: &Pod, node: &Node) -> bool {
        let pinned = self.plan.steps.iter().filter_map(|step| match step {
            Step::Pin(other, _, name) if *name == node.name => Some(other.footprint.size),
            Step::Grant(it) if it.pod.node.is_none() && it.kubernetes_node == node.name => Some(it.pod.footprint.size),
            _ => None,
        });
        let need = self.inputs.used.need(&[pod], pinned.fold(pod.footprint.size, Add::add));
        pod.request.gang.is_none() && !self.inputs.used.leaves_room(node, &need)
    }

    /// Pins a gated pod to its job's node, and grants once the pod is there. Nothing means to wait.
    pub fn next_step(
        &self,
        pod: &Arc<Pod>,
        job: &Job,
        node: &str,
        slot: Slot,
        master: Option<&str>,
    ) -> Result<Option<Step>, Stop> {
        let (nodes, placement_seconds) = (self.inputs.nodes, self.inputs.placement_seconds);
        let started = || self.inputs.queue.seen_in_this_phase(job).max(pod.created);
        let late = self.inputs.now >= pod.annotations.pinned_at.unwrap_or_else(started) + placement_seconds;
        let released = |why: String| {
            Stop::new(
                StopReason::Unplaceable,
                format!("{why}, so Slurm job {} was released", job.id),
            )
        };
        if !self.has_started() && self.missing() > 0 {
            // A member that could not be placed takes the others with it. One that was deleted may be replaced.
            let failed = self.members.iter().find(|member| member.annotations.stopped.is_some());
            return match failed {
                Some(member) => Err(released(format!("Pod {} of the gang could not start", member.name))),
                None if late => Err(released("The gang lost a member as it started".into())),
                None => Ok(None),
            };
        }
        let has_claims = !pod.request.claims().is_empty();
        let grant = |kubernetes_node: &str, master: &str| {
            Step::Grant(Grant {
                pod: pod.clone(),
                job: job.clone(),
                node: node.to_owned(),
                kubernetes_node: kubernetes_node.to_owned(),
                slot,
                master: master.to_owned(),
                expects_agent: nodes.has_agent(kubernetes_node),
                freezes: self.inputs.on_suspend == OnSuspend::Freeze,
            })
        };
        let Some(bound_to) = &pod.node else {
            return match nodes.in_kubernetes(node) {
                // A pin cannot be taken back, and its job can. The last pod's room may be about to come free.
                Some(target) if pod.gated.is_some() && !late && self.lacks_room(pod, target) => {
                    let is_due = self.inputs.now >= started() + ROOM_SECONDS;
                    Ok(is_due.then(|| Step::Requeue(pod.clone(), job.clone(), target.name.clone())))
                }
                Some(target) if pod.gated.is_some() && has_claims && !late => Ok(Some(grant(&target.name, ""))),
                Some(target) if pod.gated.is_some() && !has_claims => {
                    Ok(Some(Step::Pin(pod.clone(), StatusUpdate::of(job), target.name.clone())))
                }
                _ if late => Err(released(format!(
                    "Kubernetes did not place the pod on {node} in {placement_seconds} s"
                ))),
                _ => Ok(None),
            };
        };
        match nodes.in_slurm(bound_to) {
            Some(slurm_node) if slurm_node.name != node => {
                Err(released(format!("The pod is on {bound_to} and its job on {node}")))
            }
            // Its claims are checked once the kubelet has prepared them.
            Some(_) if has_claims && !pod.shim_runs => Ok(None),
            Some(_) => Ok(master.map(|master| grant(bound_to, master))),
            None => Ok(None),
        }
    }
}
