//! The keepers of our jobs, and what else a node shows of Slurm. They go on while `slurmctld` is down.

use std::time::Duration;

use agent::JobState;
use common::Epoch;
use common::api::Outcome;
use tokio::time::Instant;

use super::{Job, KILL_WAIT, Slurm, State};
use crate::Safeguard;

/// After SIGTERM, a gang's keeper waits so long for a pulse before it takes that for the job's end.
pub(crate) const GANG_DELAY: Duration = Duration::from_secs(2);

/// One stands for those of all the job's nodes.
#[derive(Debug, Clone, Default)]
pub(super) struct Keeper {
    pub(super) pods: Vec<String>,
    pub(super) lease: Epoch,
    pub(super) first_lease: Epoch,
    pub(super) lingers: bool,
    pub(super) last_beat: Option<Epoch>,
    pub(super) is_released: bool,
    /// Its pods' outcomes, with their UIDs.
    pub(super) exit_codes: Vec<(String, u8)>,
    pub(super) terminated_at: Option<Instant>,
    pub(super) has_exited: bool,
}

impl Keeper {
    /// The state in which it ends its job.
    pub(super) fn result(&self) -> State {
        match self.exit_codes.iter().all(|(_, code)| *code == 0) {
            false => State::Failed,
            true if self.has_every_outcome() => State::Completed,
            true => State::Cancelled,
        }
    }

    fn has_every_outcome(&self) -> bool {
        self.pods
            .iter()
            .all(|pod| self.exit_codes.iter().any(|(whose, _)| whose == pod))
    }
}

impl Slurm {
    pub(super) fn run_keepers(&mut self) {
        let leaving = Vec::from_iter(
            self.jobs
                .iter()
                .filter(|(_, job)| self.keeper_exits(job))
                .map(|(id, _)| *id),
        );
        for id in leaving {
            self.keeper(id).unwrap().has_exited = true;
        }
    }

    /// The keeper's rule.
    fn keeper_exits(&self, job: &Job) -> bool {
        let (Some(keeper), Some(start)) = (job.keeper.as_ref().filter(|it| !it.has_exited), job.start) else {
            return false;
        };
        let has_processes = || keeper.pods.iter().any(|pod| self.sandboxes.contains(pod));
        if let Some(at) = keeper.terminated_at {
            return !keeper.lingers || !has_processes() || at.elapsed() >= KILL_WAIT;
        }
        let lease_end = keeper
            .last_beat
            .map_or(start + job.seconds_suspended + keeper.first_lease, |beat| {
                beat + keeper.lease
            });
        let has_lapsed = common::now() >= lease_end && !self.lacks(Safeguard::Lease);
        let is_over = has_lapsed || keeper.is_released || (job.allocation.len() == 1 && keeper.has_every_outcome());
        job.state == State::Running
            && is_over
            && (!has_processes() || (has_lapsed && self.lacks(Safeguard::ProcessCheck)))
    }

    fn keeper(&mut self, id: u32) -> Option<&mut Keeper> {
        self.jobs
            .get_mut(&id)?
            .keeper
            .as_mut()
            .filter(|keeper| !keeper.has_exited)
    }

    /// What a job's keeper shows, and whether the job is suspended.
    pub(crate) fn seen_from_node(&self, id: u32) -> (JobState, bool) {
        let job = self.jobs.get(&id);
        let Some((job, keeper)) = job.and_then(|job| Some((job, job.keeper.as_ref().filter(|it| !it.has_exited)?)))
        else {
            return (JobState::Gone, false);
        };
        let delay = GANG_DELAY * u32::from(job.allocation.len() > 1);
        let is_full = job.allocation.keys().any(|node| self.full_tmp.contains(node));
        let shown = keeper
            .terminated_at
            .filter(|_| !is_full || !self.lacks(Safeguard::SpareFile));
        let age = shown.and_then(|at| at.elapsed().checked_sub(delay));
        (
            age.map_or(JobState::Running, JobState::Ending),
            job.state == State::Suspended,
        )
    }

    /// The age of the keeper's record of SIGTSTP.
    pub(crate) fn since_last_suspension(&self, id: u32) -> Option<Duration> {
        let start = self.timeline.jobs.get(&id)?.suspensions.last()?.start;
        Some(Duration::from_secs_f64(self.timeline.now() - start))
    }

    /// Whether a job other than `own` has started on any of these GPUs within that time.
    pub(crate) fn has_new_job(&self, node: usize, gpus: &[u32], age: Duration, own: u32) -> bool {
        let holders = gpus.iter().filter_map(|gpu| self.holders[node][*gpu as usize]);
        let since = self.timeline.now() - age.as_secs_f64();
        holders
            .filter(|id| *id != own)
            .any(|id| self.timeline.jobs[&id].held.start >= since)
    }

    fn has_room_for(&self, pod: &str) -> bool {
        let node = self.timeline.pods.get(pod).and_then(|life| life.node);
        node.is_none_or(|node| !self.full_tmp.contains(&node))
    }

    pub(crate) fn beat(&mut self, id: u32, pod: &str) {
        let has_room = self.has_room_for(pod);
        if let Some(keeper) = self.keeper(id).filter(|_| has_room) {
            keeper.last_beat = Some(common::now());
            if !keeper.pods.iter().any(|known| known == pod) {
                keeper.pods.push(pod.to_owned());
            }
        }
    }

    /// Tells whether its file could be written.
    pub(crate) fn record_outcome(&mut self, id: u32, pod: &str, outcome: Outcome) -> bool {
        let has_room = self.has_room_for(pod);
        let is_heard = has_room && !self.lacks(Safeguard::Release);
        if let Some(keeper) = self.keeper(id).filter(|_| is_heard) {
            keeper.exit_codes.push((pod.to_owned(), outcome.code));
        }
        has_room
    }

    /// The job that holds a node for a pod, with its GPUs there.
    pub(crate) fn held_for(&self, pod: &str, node: usize) -> Option<(u32, Vec<u32>)> {
        let is_the_pods = |job: &Job| {
            job.keeper
                .iter()
                .flat_map(|keeper| &keeper.pods)
                .any(|known| known == pod)
        };
        let mut jobs = self.jobs.iter().filter(|(_, job)| job.is_live() && is_the_pods(job));
        jobs.find_map(|(id, job)| Some((*id, job.allocation.get(&node)?.clone())))
    }
}
