//! Promise 5, and that a pod which could run does.

use super::{CALM, Checker, Fate, Limit, RECOVERY, is_kubelets, touches};
use crate::Fault;
use crate::random::START_TIMEOUT;
use crate::timeline::{Ender, JobLife, NEVER, PodLife, Run, Seconds, Span};

/// The default, which is also for how long a job waits for its owner's login.
const PLACEMENT_TIMEOUT: Seconds = 120.0;
/// How much more than its grace period a pod is stopped before its time limit, and Slurm's whole seconds.
const EARLY_STOP: Seconds = 8.0;
/// After a refusal, the leader and a shim each wait up to two minutes before they try again.
const LONG_CALM: Seconds = 2.0 * CALM;

impl<'a> Checker<'a> {
    pub(super) fn gang_of(&self, pod: &PodLife) -> Vec<&'a PodLife> {
        self.timeline.pods.values().filter(|it| it.title == pod.title).collect()
    }

    /// With no fault about, a pod soon has a job, and starts soon after that does.
    pub(super) fn waits_for_nothing(&mut self, pod: &PodLife) {
        let (gang, jobs) = (self.gang_of(pod), self.jobs_of(pod));
        let ends = gang.iter().map(|it| {
            if it.runs.is_empty() {
                it.given_up.or(it.ended)
            } else {
                it.given_up
            }
        });
        let wanted_until = ends.flatten().fold(self.now, Seconds::min);
        let created = gang.iter().map(|it| it.created).fold(0.0, Seconds::max);
        let is_touched = |fault: &Fault| touches(fault, &gang, &pod.user) || matches!(fault, Fault::NodeDown(_));
        let submitted = jobs.first().map_or(NEVER, |(_, job)| job.submitted);
        let due = self.timeline.calm(created, LONG_CALM, is_touched);
        if due < submitted.min(wanted_until) {
            self.breach(None, format!("{} has no job at {due:.1} s", pod.name));
        }
        let Some((id, job)) = jobs.first() else { return };
        let pulled = pod.blocked.first().map_or(NEVER, |span| span.start);
        let started = pod.runs.first().map_or(NEVER, |run| run.span.start).min(pulled);
        let due = self.timeline.calm(job.held.start, LONG_CALM, is_touched);
        if due < started.min(wanted_until).min(job.ended).min(job.warned()) {
            self.breach(
                None,
                format!("{} has not started at {due:.1} s, though job {id} runs", pod.name),
            );
        }
    }

    pub(super) fn did_what_it_could(&mut self, pod: &PodLife) {
        let fate = self.fate(pod);
        self.verdict.fates.push(fate);
        let (name, reason, at) = (&pod.name, &pod.reason, pod.ended.unwrap_or(self.now));
        let kubelet_was_late = |run: &Run| {
            let is_such = |fault: &Fault| *fault == Fault::ApiServer || is_kubelets(fault, pod);
            self.timeline.had(&(run.span.end..at), is_such)
        };
        match (fate, pod.runs.first()) {
            (Fate::Unexplained, Some(run)) if run.did_its_work && kubelet_was_late(run) => {
                *self.verdict.fates.last_mut().unwrap() = Fate::DidItsWork;
                self.verdict.limits.push(Limit::FalseStop);
            }
            (Fate::Unexplained, Some(_)) => {
                self.breach(5, format!("{name} was stopped by {at:.1} s for no cause: {reason}"))
            }
            (Fate::Unexplained, None) => {
                self.breach(None, format!("{name} could run, and had not by {at:.1} s: {reason}"))
            }
            (Fate::EndedBySlurm, Some(run)) if pod.has_succeeded && !run.did_its_work => {
                self.breach(
                    4,
                    format!("{name} succeeded at {at:.1} s, though Slurm cut its work short"),
                );
            }
            _ => {}
        }
    }

    fn fate(&self, pod: &PodLife) -> Fate {
        let (gang, jobs, end) = (self.gang_of(pod), self.jobs_of(pod), pod.ended.unwrap_or(self.now));
        let killed = pod.runs.first().filter(|run| !run.did_its_work).map(|run| run.span.end);
        let cut_short = pod.stopped.unwrap_or(end).min(killed.unwrap_or(NEVER));
        let has_given_up = |pod: &PodLife| pod.given_up.is_some_and(|at| at <= cut_short);
        // A job that ended while an earlier one went on was a duplicate.
        let is_the_pods =
            |(id, job): &&(u32, &JobLife)| jobs.iter().all(|(other, it)| other >= id || it.ended <= job.ended);
        let mut own = jobs
            .iter()
            .filter(is_the_pods)
            .map(|(_, job)| *job)
            .filter(|_| pod.ended.is_some());
        if pod.runs.iter().any(|run| run.did_its_work) && pod.stopped.is_none() {
            Fate::DidItsWork
        } else if has_given_up(pod) || (pod.runs.is_empty() && gang.iter().any(|it| has_given_up(it))) {
            Fate::GivenUp
        } else if own.clone().any(|job| self.made_way(pod, job) <= cut_short) {
            Fate::EndedBySlurm
        } else if own.any(|job| self.was_kept_back(pod, job, cut_short)) {
            Fate::GivenBack
        } else {
            Fate::Unexplained
        }
    }

    /// Whether faults kept the pod from starting until the lease or one of the timeouts ran out.
    pub(super) fn was_kept_back(&self, pod: &PodLife, job: &JobLife, cut_short: Seconds) -> bool {
        let (gang, start, end) = (self.gang_of(pod), job.held.start, job.ended.min(cut_short));
        let is_touched = |fault: &Fault| touches(fault, &gang, &job.user);
        // The start timeout goes by a status that can be some seconds old.
        let is_too_late = |run: &Run| run.span.start > (start + START_TIMEOUT).max(cut_short) - RECOVERY;
        pod.runs.iter().all(is_too_late)
            && end >= start + job.lease.min(PLACEMENT_TIMEOUT) - 2.0
            && self.timeline.had(&(end - CALM..end), is_touched)
    }

    /// From when Slurm gave cause to stop the pod.
    fn made_way(&self, pod: &PodLife, job: &JobLife) -> Seconds {
        let ended = if matches!(job.ender, Some(Ender::Slurm(_))) {
            job.ended
        } else {
            NEVER
        };
        let saves = if pod.grace > 30.0 { pod.grace + EARLY_STOP } else { 1.0 };
        let early = |limit: Seconds| (limit - saves).max(job.held.start.midpoint(limit) - 1.0);
        // A suspension puts the limit off, unless the stop was already on its way.
        let put_off = |limit, span: &Span| match span.start < early(limit) {
            true => limit + (span.end.min(self.now) - span.start) - 1.0,
            false => limit,
        };
        let limit = job.suspensions.iter().fold(job.time_limit, put_off);
        let suspended = self.may_stop_for_suspension(pod, job);
        ended.min(job.preempted).min(suspended).min(early(limit))
    }
}
