//! Decides what to do, from the pods and Slurm's queue. No I/O and no clock.

use std::collections::BTreeMap;
use std::sync::Arc;

use common::Epoch;
use common::api::layout::Layout;
use common::api::{Reason, ReasonCode, StopReason};
use common::budget::Budget;
use common::k8s::{Pod, Progress};
use common::slurm::{Job, JobPhase};
use common::units::hostlist;

use super::inputs::PlanInputs;
use super::job_pods::{JobPlan, JobPods};
use super::notice;
use super::poll::PollRate;
use super::status::StatusUpdate;
use super::step::Step;
use super::stop::{self, Action, Decision, Stop};
use super::submit::gang;

/// For how long after one of our jobs has ended Slurm is likely to start the next.
const HANDOVER: Epoch = 3;
/// The oldest that a listing should be while one of its jobs needs watching.
const WATCHED_AGE: Epoch = 8;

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
    plan.steps.extend(gang::plan(inputs.pods, inputs.owners));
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

impl JobPods<'_> {
    fn stop(&mut self, pod: &Arc<Pod>, why: Stop) {
        self.plan.steps.push(Step::Stop(pod.clone(), Action::usual(pod, why)));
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

    /// "Could not ask" is not "gone". Only the clock can end a job now. An agent needs no clock, since it sees the end,
    /// and the job of its pod may have been suspended, which puts the limit off.
    fn unable_to_ask(&mut self, why: &str, recorded: Option<u32>) {
        for pod in self.active() {
            let limit = pod.annotations.end.zip(self.inputs.over_time_seconds(pod));
            match recorded {
                Some(id)
                    if pod.annotations.granted
                        && pod.annotations.agent != Some(true)
                        && limit.is_some_and(|(end, over)| self.inputs.now >= end + over + Budget::OVERTIME) =>
                {
                    self.stop(pod, Stop::ended(StopReason::TimeLimit, id));
                }
                // Any other pod has a shim to say so.
                None if pod.gated.is_some() && pod.is_placed_by_slurm() => self.update(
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
        let stops_on_suspend = self.inputs.stops_on_suspend(self.members);
        let witness = self
            .members
            .iter()
            .find(|pod| pod.annotations.granted)
            .unwrap_or(&first);
        if let Some(ending) = stop::ending(witness, job, self.has_started(), stops_on_suspend) {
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
            // No step can run yet. A gated pod stays so, since a job whose Prolog fails may get another node.
            if job.is_in_prolog() {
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
}
