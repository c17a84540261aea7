//! Plans for pods whose job is yet to be submitted, or waits in the queue. No I/O and no clock.

use common::Epoch;
use common::k8s::{Pod, Progress};
use common::slurm::{Job, JobState};

use super::gang;
use super::hold::Hold;
use super::room::NoRoom;
use crate::job_pods::JobPods;
use crate::poll::PollRate;
use crate::status::StatusUpdate;
use crate::step::Step;

/// Slurm looks at a new job within 3 s by default. Until this is over, a pod is not told that its job waits.
const FIRST_SCHEDULING: Epoch = 5;

impl JobPods<'_> {
    pub fn without_job(&mut self) {
        let Some(first) = self.active().next() else { return };
        if !first.is_placed_by_slurm() {
            let is_on_slurms_node = first
                .node
                .as_ref()
                .is_some_and(|node| self.inputs.nodes.in_slurm(node).is_some());
            // A reason with no job means that the shim could not or may not submit, so the leader does.
            let leader_submits = first.request.user.is_some() || first.annotations.reason.is_some();
            return match (is_on_slurms_node, leader_submits) {
                (true, false) => self.poll_at(PollRate::Imminent),
                (true, true) if first.progress == Progress::Waiting => {
                    self.plan.steps.push(Step::Queue(vec![first.clone()], None))
                }
                _ => {}
            };
        }
        match (gang::other_gates(first), self.missing()) {
            (Some(why), _) => self.set_reason(why),
            (None, 0) => self
                .plan
                .steps
                .push(Step::Queue(self.active().cloned().collect(), None)),
            (None, missing) => self.set_reason(gang::incomplete(first, missing)),
        }
    }

    pub fn while_waiting(&mut self, job: &Job, first: &Pod) {
        let (missing, mut update) = (self.missing(), StatusUpdate::of(job));
        let lacks_room = self.inputs.without_room.contains(&job.name.owner);
        // A job that cannot be used yet stays in the queue, and must not take nodes meanwhile.
        let (hold, must_hold) = (Hold::on(job, self.members), missing > 0 || lacks_room);
        let change = hold.change(must_hold);
        self.plan.steps.extend(change.map(|held| Step::Hold(job.clone(), held)));
        update.held = hold.needs_mark(must_hold);
        match (update.held, missing) {
            (false, _) => {}
            (true, 1..) => update.reason = Some(gang::incomplete(first, missing)),
            (true, 0) if lacks_room => update.reason = Some(NoRoom.into()),
            // The hold is about to be released, so keep the pod's reason and do not show `JobHeldUser`.
            (true, 0) => update.reason.clone_from(&first.annotations.reason),
        }
        if job.renamed && job.reason.as_deref() == Some("Dependency") {
            self.plan.steps.push(Step::DropDependency(job.clone()));
        }
        let must_move = job.is_stuck() && self.active().all(|pod| pod.request.partition.is_none());
        let is_edited = self.active().any(|pod| pod.annotations.unsent_edit().is_some());
        if missing == 0 && job.state != JobState::Configuring && (must_move || is_edited) {
            self.plan
                .steps
                .push(Step::Amend(self.active().cloned().collect(), job.clone()));
        }
        if missing == 0 && first.gated.is_some() {
            self.plan
                .steps
                .push(Step::Queue(self.active().cloned().collect(), Some(job.clone())));
        }
        // Skip a write that the grant would soon replace: each is work for the API server and the kubelet.
        let is_brief = first.gated.is_none()
            && first.annotations.job.is_none()
            && first.annotations.reason.is_none()
            && !update.held
            && matches!(job.reason.as_deref(), None | Some("Priority"))
            && self.inputs.now < self.inputs.queue.seen_in_this_phase(job) + FIRST_SCHEDULING;
        if !is_brief {
            self.active().for_each(|pod| self.update(pod, update.clone()));
        }
        self.poll_at(if job.reason.is_none() {
            PollRate::Imminent
        } else {
            PollRate::Waiting
        });
    }
}
