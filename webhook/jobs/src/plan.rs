//! Decides what to do, from the pods and Slurm's queue. No I/O and no clock.

use std::collections::BTreeMap;
use std::sync::Arc;

use common::Epoch;
use common::api::layout::{Layout, Slot};
use common::api::request::Mode;
use common::api::{Reason, ReasonCode, StopReason};
use common::budget::Budget;
use common::k8s::{Pod, Progress};
use common::slurm::{Job, JobPhase};
use common::units::hostlist;

use super::grant::Grant;
use super::inputs::PlanInputs;
use super::notice;
use super::placement::{Hold, NoRoom, gang};
use super::poll::PollRate;
use super::status::StatusUpdate;
use super::step::Step;
use super::stop::{Action, Decision, Stop};

/// For how long after one of our jobs has ended Slurm is likely to start the next.
const HANDOVER: Epoch = 3;
/// For how long a new job may wait for Slurm's first look, 3 s by default, before its pod is told that it waits.
const FIRST_SCHEDULING: Epoch = 5;
/// The oldest that a listing should be while one of its jobs needs watching.
const WATCHED_AGE: Epoch = 8;

#[derive(Debug, Default)]
pub struct JobPlan {
    pub steps: Vec<Step>,
    pub poll_rate: PollRate,
}

impl JobPlan {
    fn follow(&mut self, pod: &Arc<Pod>, decision: Decision) {
        match decision {
            Decision::Nothing => {}
            Decision::Wait => self.poll_rate = self.poll_rate.max(PollRate::Waiting),
            Decision::Take(action) => self.steps.push(Step::Stop(pod.clone(), action)),
        }
    }
}

pub fn plan(inputs: &PlanInputs<'_>) -> JobPlan {
    let mut plan = JobPlan::default();
    let mut by_job: BTreeMap<(&str, &str), Vec<&Arc<Pod>>> = BTreeMap::new();
    for pod in inputs.pods {
        if let Some(owner) = pod.job_key() {
            by_job.entry((&pod.namespace, owner)).or_default().push(pod);
        }
        if pod.annotations.stopped.is_some() {
            plan.follow(pod, inputs.go_on_stopping(pod));
        }
    }
    plan.steps.extend(gang::assign_ranks(inputs.pods));
    for ((namespace, owner), members) in by_job {
        JobPods {
            inputs,
            members: &members,
            plan: &mut plan,
        }
        .plan(namespace, owner);
    }
    let has_just_ended = |job: &Job| job.is_over() && inputs.now < inputs.queue.seen_in_this_phase(job) + HANDOVER;
    if plan.poll_rate == PollRate::Waiting && inputs.queue.groups().flatten().any(has_just_ended) {
        plan.poll_rate = PollRate::Imminent;
    }
    plan
}

/// The pods of one job: a single pod, or a gang.
struct JobPods<'a> {
    inputs: &'a PlanInputs<'a>,
    members: &'a [&'a Arc<Pod>],
    plan: &'a mut JobPlan,
}

impl<'a> JobPods<'a> {
    fn active(&self) -> impl Iterator<Item = &'a Arc<Pod>> + Clone + use<'a> {
        self.members.iter().copied().filter(|pod| pod.is_active())
    }

    /// How many members it lacks.
    fn missing(&self) -> usize {
        let size = self.members.first().map_or(0, |pod| pod.layout().size() as usize);
        size.saturating_sub(self.active().count())
    }

    fn has_started(&self) -> bool {
        self.members.iter().any(|pod| pod.annotations.granted)
    }

    fn poll_at(&mut self, poll_rate: PollRate) {
        self.plan.poll_rate = self.plan.poll_rate.max(poll_rate);
    }

    fn update(&mut self, pod: &Arc<Pod>, update: StatusUpdate) {
        if update.differs_from(pod) {
            self.plan.steps.push(Step::Update(pod.clone(), update));
        }
    }

    fn set_reason(&mut self, why: Reason) {
        self.active()
            .for_each(|pod| self.update(pod, StatusUpdate::waiting(why.clone())));
    }

    fn stop(&mut self, pod: &Arc<Pod>, why: Stop) {
        self.plan.follow(pod, Decision::Take(Action::usual(pod, why)));
    }

    fn stop_all(&mut self, why: &Stop) {
        self.active().for_each(|pod| self.stop(pod, why.clone()));
    }

    fn plan(&mut self, namespace: &str, owner: &str) {
        let recorded = self.members.iter().find_map(|pod| pod.annotations.job);
        let user = match (
            self.members.iter().find_map(|pod| pod.slurm_user()),
            self.inputs.users.get(namespace),
        ) {
            (Some(user), _) | (None, Some(Ok(user))) => user,
            (None, Some(Err(why))) => return self.set_reason(Reason::new(ReasonCode::NoLogin, why)),
            (None, None) => return,
        };
        if self.active().any(|pod| notice::needs_watching(pod, self.inputs)) {
            let is_overdue = self
                .inputs
                .queue
                .listed_at(user)
                .is_none_or(|at| self.inputs.now >= at + WATCHED_AGE);
            self.poll_at(if is_overdue {
                PollRate::Waiting
            } else {
                PollRate::Watching
            });
        }
        if self.inputs.queue.is_stale(user) {
            let waits = self.active().any(|pod| pod.awaits_slurm());
            return self.poll_at(if waits { PollRate::Waiting } else { PollRate::Steady });
        }
        let runs_as = self.members.iter().any(|pod| pod.request.user.is_some());
        match (self.inputs.queue.jobs_of(user, owner), recorded) {
            // squeue also fails for a user who does not exist, and the check before the submission tells which it is.
            (Err(_), None) if runs_as => self.without_job(),
            (Err(why), _) => self.unable_to_ask(why, recorded),
            (Ok(jobs), _) if let Some(job) = jobs.iter().find(|job| recorded.is_none_or(|id| id == job.id)) => {
                self.with_job(job);
            }
            (Ok(_), Some(id)) => self.stop_all(&Stop::ended(StopReason::Gone, id)),
            (Ok(_), None) => self.without_job(),
        }
    }

    /// "Could not ask" is not "gone". Only the clock can end a job now.
    fn unable_to_ask(&mut self, why: &str, recorded: Option<u32>) {
        for pod in self.active() {
            let limit = pod.annotations.end.zip(self.inputs.over_time_seconds(pod));
            match recorded {
                Some(id)
                    if pod.annotations.granted
                        && limit.is_some_and(|(end, over)| self.inputs.now >= end + over + Budget::OVERTIME) =>
                {
                    self.stop(pod, Stop::ended(StopReason::TimeLimit, id));
                }
                // Any other pod has a shim to say so.
                None if pod.gated.is_some() => self.update(
                    pod,
                    StatusUpdate::waiting(Reason::new(
                        ReasonCode::QueueUnreadable,
                        format!("cannot ask Slurm: {why}"),
                    )),
                ),
                _ => {}
            }
            self.poll_at(if pod.annotations.granted {
                PollRate::Steady
            } else {
                PollRate::Waiting
            });
        }
    }

    fn without_job(&mut self) {
        let Some(first) = self.active().next() else { return };
        if first.request.mode != Mode::Slurm {
            let is_on_slurms_node = first
                .node
                .as_ref()
                .is_some_and(|node| self.inputs.nodes.in_slurm(node).is_some());
            // A reason with no job means that the shim could not or may not submit, so the leader does.
            let is_ours = first.request.user.is_some() || first.annotations.reason.is_some();
            return match (is_on_slurms_node, is_ours) {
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

    fn with_job(&mut self, job: &Job) {
        for pod in self
            .members
            .iter()
            .filter(|pod| !pod.is_active() && pod.annotations.job == Some(job.id))
        {
            match Stop::explained(pod, job) {
                Some(stop) => self.plan.steps.push(Step::Explain((*pod).clone(), stop)),
                None => self.update(pod, StatusUpdate::of(job)),
            }
        }
        let Some(first) = self.active().next() else { return };
        if let Some(ending) = job.ending(self.has_started(), self.inputs.stop_on_suspend) {
            let why = match job.failure() {
                // The next job would fail in the same way.
                Some(failure) if self.members.iter().all(|pod| pod.progress == Progress::Waiting) => {
                    Stop::refused(failure).of(job)
                }
                _ => Stop::after(job, ending),
            };
            return self
                .active()
                .for_each(|pod| self.plan.follow(pod, self.inputs.stop(pod, job, why.clone())));
        }
        match job.phase() {
            JobPhase::Running => self.while_running(job, &first.layout()),
            JobPhase::Waiting => self.while_waiting(job, first),
            _ => {
                self.active().for_each(|pod| self.update(pod, StatusUpdate::of(job)));
                self.poll_at(if self.has_started() {
                    PollRate::Steady
                } else {
                    PollRate::Waiting
                });
            }
        }
    }

    fn while_waiting(&mut self, job: &Job, first: &Pod) {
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
            // It is about to be released, which is no news.
            (true, 0) => update.reason.clone_from(&first.annotations.reason),
        }
        if job.renamed && job.reason.as_deref() == Some("Dependency") {
            self.plan.steps.push(Step::DropDependency(job.clone()));
        }
        if missing == 0 && first.gated.is_some() {
            self.plan
                .steps
                .push(Step::Queue(self.active().cloned().collect(), Some(job.clone())));
        }
        // Each write to a pod is work for the API server and the kubelet, and this one the grant would soon replace.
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

    fn while_running(&mut self, job: &Job, layout: &Layout) {
        let nodes = hostlist::expand(&job.nodes).unwrap_or_default();
        if let Some(reason) = notice::early_stop(self.active(), job, self.inputs) {
            let steps = self.active().filter_map(|pod| {
                let why = notice::why(pod, job, reason, self.inputs);
                let Decision::Take(action) = self.inputs.stop(pod, job, why) else {
                    return None;
                };
                Some(match notice::warning(pod, job, self.inputs) {
                    Some(warning) if pod.annotations.warning.as_ref() != Some(&warning.message) => {
                        Step::WarnAndStop(pod.clone(), warning, action)
                    }
                    _ => Step::Stop(pod.clone(), action),
                })
            });
            return self.plan.steps.extend(steps);
        }
        // Its owner can take nodes from a job that runs, and Slurm then hands them on at once.
        if self.has_started() && (1..layout.nodes() as usize).contains(&nodes.len()) {
            return self.stop_all(&Stop::ended(StopReason::NodeFailure, job.id).of(job));
        }
        let (master, mut slots) = (self.master(), None);
        for pod in self.active() {
            if pod.annotations.granted {
                self.update(pod, StatusUpdate::of(job));
                let warning = notice::warning(pod, job, self.inputs);
                if warning.as_ref().map(|warning| &warning.message) != pod.annotations.warning.as_ref() {
                    self.plan.steps.push(Step::Warn(pod.clone(), warning));
                }
                let moved = master.filter(|master| pod.annotations.master.as_deref().is_some_and(|old| old != *master));
                self.plan
                    .steps
                    .extend(moved.map(|master| Step::SetMaster(pod.clone(), master.to_owned())));
                continue;
            }
            self.poll_at(PollRate::Imminent);
            // No step can run yet. A gated pod can be on its way to its node meanwhile.
            if job.is_in_prolog() && pod.node.is_some() {
                self.update(pod, StatusUpdate::of(job));
                continue;
            }
            let slot = slots
                .get_or_insert_with(|| layout.slots())
                .get(pod.annotations.rank.unwrap_or(0) as usize);
            let slot = slot.copied().unwrap_or_default();
            match self.next_step(pod, job, nodes.get(slot.node).map_or("", String::as_str), slot, master) {
                Ok(Some(step)) => self.plan.steps.push(step),
                Ok(None) if pod.annotations.state.as_ref() != Some(&job.state) => {
                    self.update(pod, StatusUpdate::of(job))
                }
                Ok(None) => {}
                Err(stop) if self.has_started() => self.stop(pod, stop.of(job)),
                Err(stop) => return self.stop_all(&stop.of(job)),
            }
        }
    }

    /// Rank 0's address, once the gang may start. For a single pod it is empty.
    fn master(&self) -> Option<&'a str> {
        if self.members.iter().all(|pod| pod.request.gang.is_none()) {
            return Some("");
        }
        let ready = self.has_started() || (self.missing() == 0 && self.active().all(|pod| pod.ip.is_some()));
        match self.active().find(|pod| pod.annotations.rank == Some(0)) {
            Some(first) => first.ip.as_deref().filter(|_| ready),
            None => self.members.iter().find_map(|pod| pod.annotations.master.as_deref()),
        }
    }

    /// The way of a pod whose job runs: to its node, then to its grant.
    fn next_step(
        &self,
        pod: &Arc<Pod>,
        job: &Job,
        node: &str,
        slot: Slot,
        master: Option<&str>,
    ) -> Result<Option<Step>, Stop> {
        let PlanInputs {
            now,
            nodes,
            queue,
            placement_seconds,
            ..
        } = self.inputs;
        let since = pod
            .annotations
            .pinned_at
            .unwrap_or_else(|| queue.seen_in_this_phase(job).max(pod.created));
        let late = *now >= since + placement_seconds;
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
        let Some(bound_to) = &pod.node else {
            return match nodes.in_kubernetes(node) {
                Some(target) if pod.gated.is_some() => {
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
            Some(_) => Ok(master.map(|master| {
                Step::Grant(Grant {
                    pod: pod.clone(),
                    job: job.clone(),
                    node: node.to_owned(),
                    slot,
                    master: master.to_owned(),
                })
            })),
            None => Ok(None),
        }
    }
}
