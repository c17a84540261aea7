//! Promises 2, 3 and 6: which jobs run, for how long, and who ends them.

use std::collections::BTreeMap;

use super::{CALM, Checker, Limit, RECOVERY, touches};
use crate::Fault;
use crate::random::START_TIMEOUT;
use crate::slurm::MIN_JOB_AGE;
use crate::timeline::{Ender, JobLife, NEVER, Seconds};

/// A keeper's nap before and after its lease, and Slurm's whole seconds.
const LEASE_SLACK: Seconds = 22.0;
/// What a shim that has had SIGTERM needs to end its job.
const RELEASE: Seconds = 5.0;

impl Checker<'_> {
    /// Promise 2. A second job may be in the queue, and does not start.
    pub(super) fn one_job_a_pod(&mut self) {
        let (timeline, mut last) = (self.timeline, BTreeMap::new());
        let first_use = |id: &u32| {
            let runs = timeline.pods.values().flat_map(|pod| &pod.runs);
            let its_runs = runs.filter(|run| run.grant.as_ref().is_some_and(|(used, _)| used == id));
            its_runs.map(|run| run.span.start).fold(NEVER, Seconds::min)
        };
        let is_used = |id: &u32| first_use(id) < NEVER;
        for (id, job) in timeline.jobs.iter().filter(|(_, job)| job.held.start < NEVER) {
            let Some(earlier) = job.name.as_ref().and_then(|name| last.insert(name, id)) else {
                continue;
            };
            let first = &timeline.jobs[earlier];
            let follows = first.held.end <= job.held.start;
            let was_renamed = timeline.jobs.values().any(|it| it.name == job.name && it.was_renamed);
            let is_late = timeline.had(&(first.submitted - RECOVERY..job.submitted + 1.0), |it| {
                *it == Fault::LateSubmissions
            });
            let forgotten = first.ended + MIN_JOB_AGE as Seconds - 1.0;
            let was_slow_from = |start| timeline.had(&(start..forgotten), Fault::slows_the_leader);
            // A job that came late waits in the queue meanwhile, so the leader must have been away to the last.
            let is_forgotten = first.was_lost
                || (job.submitted >= forgotten && was_slow_from(first.submitted))
                || (is_late && first_use(id) >= forgotten && was_slow_from(forgotten - RECOVERY));
            if is_late && (follows || was_renamed) && !is_used(id) {
                self.verdict.limits.push(Limit::LateSecondJob);
            } else if is_forgotten && follows && !is_used(earlier) {
                self.verdict.limits.push(Limit::ForgottenJob);
            } else {
                self.breach(2, format!("jobs {earlier} and {id} both ran for one pod"));
            }
        }
    }

    /// Promise 3. The shim, the reaper and the keeper each have a time by which they must have ended the job.
    pub(super) fn ends_with_its_pods(&mut self, id: u32, job: &JobLife) {
        let (timeline, pods) = (self.timeline, self.pods_of(job));
        let ends = pods.iter().map(|pod| pod.ended.unwrap_or(NEVER));
        let unneeded = ends.fold(job.submitted, Seconds::max);
        let is_touched = |fault: &Fault| touches(fault, &pods, &job.user);
        let by_reaper = timeline.calm(unneeded, CALM, is_touched);
        let lease_end = unneeded.max(job.held.start) + job.lease + LEASE_SLACK;
        // The lease stands still while a job is suspended.
        let by_keeper = match job.warned() {
            NEVER => timeline.calm(lease_end, 1.0, |fault| *fault == Fault::Controller),
            _ => NEVER,
        };
        // The shim needs a certificate, which it has for half an hour at least if the webhook answered as it started.
        let by_shim = match pods[..] {
            [pod] if pod.shim_was_told && !pod.is_in_gang() && !pod.runs.is_empty() => {
                let start = pod.runs[0].span.start;
                let is_slurms =
                    |fault: &Fault| is_touched(fault) && !matches!(fault, Fault::Webhook | Fault::ApiServer);
                let can = unneeded < start + 1500.0
                    && job.submitted < start
                    && !timeline.had(&(pod.created - CALM..start + RELEASE), is_touched)
                    && !timeline.had(&(start..unneeded + RELEASE), is_slurms);
                if can { unneeded + RELEASE } else { NEVER }
            }
            _ => NEVER,
        };
        let by_timeout = match pods[..] {
            [pod] if pod.lacks_image => {
                // The count starts anew after a suspension.
                let resumed = job.suspensions.last().map_or(job.held.start, |span| span.end);
                let pulled = pod.unblocked(resumed);
                timeline.calm(pulled, START_TIMEOUT + CALM, is_touched)
            }
            _ => NEVER,
        };
        let (due, ended) = (
            by_reaper.min(by_keeper).min(by_shim).min(by_timeout),
            job.ended.min(self.now),
        );
        if ended > due {
            self.breach(
                3,
                format!("job {id} was not needed from {unneeded:.1} s, was due to end by {due:.1} s, and lasted until {ended:.1} s"),
            );
        }
    }

    /// Promise 6.
    pub(super) fn tenants_gain_nothing(&mut self) {
        for uid in &self.timeline.shells {
            self.breach(6, format!("{} ran its own command", self.timeline.pods[uid].name));
        }
        for (id, job) in &self.timeline.jobs {
            if let Some(Ender::Pod(uid)) = &job.ender
                && !job.name.as_ref().is_some_and(|name| name.ends_with(&format!(".{uid}")))
            {
                let name = &self.timeline.pods[uid].name;
                self.breach(6, format!("{name} ended job {id}, which is not its own"));
            }
        }
    }
}
