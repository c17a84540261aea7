//! A fake `slurmctld`. `tests/e2e/fake_slurm.rs` holds it against the lab's Slurm.
//!
//! Nodes have four GPUs, and nothing else ever runs out.

mod commands;
mod keeper;
mod login_host;
mod scheduler;
mod scripts;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use common::Epoch;
pub(crate) use keeper::GANG_DELAY;
pub(crate) use login_host::LoginHost;
pub use scripts::Session;
use tokio::time::Instant;

use self::keeper::Keeper;
use crate::Safeguard;
use crate::timeline::{Ender, JobLife, NEVER, Timeline};

pub(crate) const GPUS: u32 = 4;
pub(crate) const KILL_WAIT: Duration = Duration::from_secs(30);
pub(crate) const LATENCY: Duration = Duration::from_millis(50);
pub(crate) const MIN_JOB_AGE: Epoch = 300;

pub struct Slurm {
    pub controller_is_up: bool,
    pub sshd_is_up: bool,
    /// The longest time that a script takes.
    pub latency: Duration,
    /// How much longer each `squeue` takes.
    pub squeue_delay: Duration,
    /// How much longer each other script of the webhook's takes.
    pub script_delay: Duration,
    /// `MaxSubmitJobs`.
    pub most_jobs: usize,
    /// A submit filter says "try again" to the jobs whose names start so.
    pub put_off: Option<&'static str>,
    /// The default partition refuses every job, and a further one, `cpu`, holds the same nodes.
    pub bars_main: bool,
    /// `PrivateData=jobs`: a user sees no other's.
    pub hides_jobs: bool,
    /// `hides_jobs` ends once this user lists the queue, as if the jobs had arrived just then.
    pub hides_until_listed_by: Option<&'static str>,
    /// No step can start, as when `srun`'s ports are closed.
    pub blocks_steps: bool,
    /// The RPCs that the controller has had.
    pub calls: u64,
    pub squeues: u64,
    /// The jobs that `bars_main` has refused.
    pub refusals: u64,
    pub logins: u64,
    /// The UIDs of the pods that have processes, which is what a keeper looks for.
    pub sandboxes: BTreeSet<String>,
    pub timeline: Timeline,
    pub grace_time: Epoch,
    pub(crate) refuses_calls: bool,
    pub(crate) delays_submissions: bool,
    /// The users whose certificates sshd refuses.
    pub(crate) withdrawn: BTreeSet<&'static str>,
    /// The nodes whose `/tmp` has no free inode.
    pub(crate) full_tmp: BTreeSet<usize>,
    pub(crate) off: Option<Safeguard>,
    /// Submissions that have timed out and are still on their way.
    late: Vec<(Instant, Job)>,
    down: BTreeSet<usize>,
    jobs: BTreeMap<u32, Job>,
    last_id: u32,
    /// The job that holds each GPU of each node.
    holders: Vec<[Option<u32>; GPUS as usize]>,
    needs_scheduling: bool,
    scheduled_at: Epoch,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "UPPERCASE")]
pub enum State {
    #[default]
    Pending,
    Running,
    Suspended,
    Completing,
    Completed,
    Failed,
    Cancelled,
    Preempted,
    Timeout,
    #[strum(serialize = "NODE_FAIL")]
    NodeFail,
}

#[derive(Debug, Clone, Default)]
pub struct Job {
    pub state: State,
    pub reason: &'static str,
    pub start: Option<Epoch>,
    /// The options of `sbatch`, without their dashes.
    pub options: BTreeMap<String, String>,
    user: String,
    /// The name of its script's file.
    script: String,
    priority: u32,
    is_held: bool,
    /// The GPUs that it got on each node.
    allocation: BTreeMap<usize, Vec<u32>>,
    keeper: Option<Keeper>,
    preempted_at: Option<Epoch>,
    suspended_at: Option<Epoch>,
    /// In the suspensions that are over.
    seconds_suspended: Epoch,
    /// How and when it ended.
    ending: Option<(State, Epoch)>,
}

pub(crate) fn node_name(index: usize) -> String {
    format!("node{}", index + 1)
}

pub(crate) fn node_index(name: &str) -> usize {
    name.trim_start_matches("node").parse::<usize>().unwrap() - 1
}

impl Job {
    pub fn option(&self, name: &str) -> &str {
        self.options.get(name).map_or("", String::as_str)
    }

    fn gpus(&self) -> usize {
        self.option("gres")
            .rsplit(':')
            .next()
            .and_then(|count| count.parse().ok())
            .unwrap_or(0)
    }

    fn limit(&self) -> Option<Epoch> {
        Some(self.start? + self.seconds_suspended + 60 * self.option("time").parse::<Epoch>().ok()?)
    }

    fn is_live(&self) -> bool {
        matches!(
            self.state,
            State::Pending | State::Running | State::Suspended | State::Completing
        )
    }
}

impl Slurm {
    pub fn new(nodes: usize) -> Self {
        Self {
            controller_is_up: true,
            sshd_is_up: true,
            latency: LATENCY,
            squeue_delay: Duration::ZERO,
            script_delay: Duration::ZERO,
            most_jobs: usize::MAX,
            put_off: None,
            bars_main: false,
            hides_jobs: false,
            hides_until_listed_by: None,
            blocks_steps: false,
            calls: 0,
            squeues: 0,
            refusals: 0,
            logins: 0,
            sandboxes: BTreeSet::new(),
            timeline: Timeline::new(),
            grace_time: 0,
            refuses_calls: false,
            delays_submissions: false,
            withdrawn: BTreeSet::new(),
            full_tmp: BTreeSet::new(),
            off: None,
            late: Vec::new(),
            down: BTreeSet::new(),
            jobs: BTreeMap::new(),
            last_id: 0,
            holders: vec![Default::default(); nodes],
            needs_scheduling: false,
            scheduled_at: 0,
        }
    }

    pub fn job(&self, id: u32) -> &Job {
        &self.jobs[&id]
    }

    /// From its submission until its start.
    pub fn wait(&self, id: u32) -> Option<f64> {
        let life = &self.timeline.jobs[&id];
        Some(life.held.start - life.submitted).filter(|wait| wait.is_finite())
    }

    /// Those that are in the queue.
    pub fn jobs_of_pods(&self) -> Vec<u32> {
        self.live_jobs(|job| job.keeper.is_some())
    }

    fn lacks(&self, safeguard: Safeguard) -> bool {
        self.off == Some(safeguard)
    }

    /// Does what the passing of time calls for. The scheduler runs at most once a second.
    pub fn tick(&mut self) {
        self.run_keepers();
        if !self.controller_is_up {
            return;
        }
        let now = common::now();
        for (_, job) in Vec::from_iter(self.late.extract_if(.., |(at, _)| *at <= Instant::now())) {
            self.enqueue(job);
        }
        self.jobs
            .retain(|_, job| job.is_live() || job.ending.is_some_and(|(_, at)| now < at + MIN_JOB_AGE));
        let changes: Vec<_> = self
            .jobs
            .iter()
            .filter_map(|(id, job)| Some((*id, self.next_state(job, now)?)))
            .collect();
        for (id, state) in changes {
            match (self.jobs[&id].state, state) {
                (State::Completing, _) => self.free(id, state),
                (_, State::Timeout | State::Preempted) => self.end(id, state, Ender::Slurm(state)),
                _ => self.end(id, state, Ender::Keeper),
            }
        }
        if self.needs_scheduling && self.scheduled_at < now {
            (self.needs_scheduling, self.scheduled_at) = (false, now);
            self.schedule();
        }
    }

    fn next_state(&self, job: &Job, now: Epoch) -> Option<State> {
        let exited = job.keeper.as_ref().filter(|keeper| keeper.has_exited);
        match (job.state, job.ending) {
            (State::Running, _) if let Some(keeper) = exited => Some(keeper.result()),
            (State::Running | State::Suspended, _) if self.grace_end(job).is_some_and(|end| now >= end) => {
                Some(State::Preempted)
            }
            (State::Running, _) if job.limit().is_some_and(|limit| now >= limit) => Some(State::Timeout),
            (State::Completing, Some((state, _))) => (job.keeper.is_none() || exited.is_some()).then_some(state),
            _ => None,
        }
    }

    fn grace_end(&self, job: &Job) -> Option<Epoch> {
        Some(job.preempted_at? + self.grace_time)
    }

    fn enqueue(&mut self, job: Job) -> u32 {
        (self.last_id, self.needs_scheduling) = (self.last_id + 1, true);
        let life = JobLife {
            name: job.keeper.as_ref().map(|_| job.script.clone()),
            user: job.user.clone(),
            submitted: self.timeline.now(),
            gpus: Vec::new(),
            held: NEVER..NEVER,
            lease: job
                .keeper
                .as_ref()
                .map_or(NEVER, |keeper| keeper.lease.max(keeper.first_lease) as f64),
            time_limit: NEVER,
            preempted: NEVER,
            suspensions: Vec::new(),
            ended: NEVER,
            ender: None,
            lost_nodes: Vec::new(),
            was_lost: false,
            was_killed: false,
            was_renamed: false,
        };
        tracing::info!("Job {} is submitted by {}: {}", self.last_id, job.user, job.script);
        self.timeline.jobs.insert(self.last_id, life);
        self.jobs.insert(self.last_id, job);
        self.last_id
    }

    fn end(&mut self, id: u32, state: State, ender: Ender) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.ending.is_none()) else {
            return;
        };
        job.ending = Some((state, common::now()));
        // Slurm kills a suspended job, and so has nothing to wait for.
        let is_killed = job.state == State::Suspended;
        let lost = job
            .allocation
            .keys()
            .filter(|_| is_killed && matches!(ender, Ender::Slurm(_) | Ender::Webhook));
        let lost = Vec::from_iter(lost.copied());
        job.state = if job.state == State::Pending {
            state
        } else {
            State::Completing
        };
        job.reason = if state == State::Timeout {
            "TimeLimit"
        } else {
            job.reason
        };
        match &mut job.keeper {
            Some(keeper) if is_killed => keeper.has_exited = true,
            Some(keeper) => keeper.terminated_at = Some(Instant::now()),
            None => {}
        }
        self.needs_scheduling = true;
        tracing::info!("Job {id} ends as {state}, by {ender:?}");
        self.timeline.edit_job(id, |life, now| {
            (life.ended, life.ender, life.was_killed) = (now, Some(ender), is_killed);
            life.lost_nodes.extend(lost);
            life.suspensions
                .iter_mut()
                .for_each(|span| span.end = span.end.min(now));
        });
    }

    fn free(&mut self, id: u32, state: State) {
        let job = self.jobs.get_mut(&id).unwrap();
        job.state = state;
        for node in job.allocation.keys() {
            self.holders[*node]
                .iter_mut()
                .for_each(|holder| _ = holder.take_if(|holder| *holder == id));
        }
        self.needs_scheduling = true;
        self.timeline.edit_job(id, |life, now| life.held.end = now);
    }

    fn live_jobs(&self, is_such: impl Fn(&Job) -> bool) -> Vec<u32> {
        let jobs = self.jobs.iter().filter(|(_, job)| job.is_live() && is_such(job));
        jobs.map(|(id, _)| *id).collect()
    }

    /// Slurm waits for no process on a node that is DOWN. A job's other nodes complete as usual.
    pub(crate) fn set_down(&mut self, node: usize, is_down: bool) {
        self.needs_scheduling = true;
        if !is_down {
            self.down.remove(&node);
            return;
        }
        self.down.insert(node);
        for id in self.live_jobs(|job| job.allocation.contains_key(&node)) {
            self.end(id, State::NodeFail, Ender::Slurm(State::NodeFail));
            self.timeline.edit_job(id, |life, _| life.lost_nodes.push(node));
            if self.jobs[&id].allocation.len() == 1 {
                self.free(id, State::NodeFail);
            }
        }
        self.holders[node] = Default::default();
    }

    /// `slurmd` kills the jobs that `slurmctld` no longer knows. Ids go on from the last, as with accounting.
    pub(crate) fn lose_state(&mut self) {
        tracing::info!("slurmctld loses its state");
        for id in self.live_jobs(|_| true) {
            self.end(id, State::NodeFail, Ender::Slurm(State::NodeFail));
            self.free(id, State::NodeFail);
            let nodes = self.jobs[&id].allocation.keys();
            self.timeline.edit_job(id, |life, _| life.lost_nodes.extend(nodes));
        }
        for id in std::mem::take(&mut self.jobs).into_keys() {
            self.timeline.edit_job(id, |life, _| life.was_lost = true);
        }
    }

    /// Does nothing for a job that does not run.
    pub(crate) fn suspend(&mut self, id: u32) {
        if let Some(job) = self.jobs.get_mut(&id).filter(|job| job.state == State::Running) {
            tracing::info!("Job {id} is suspended");
            (job.state, job.suspended_at) = (State::Suspended, Some(common::now()));
            self.timeline
                .edit_job(id, |life, now| life.suspensions.push(now..NEVER));
        }
    }

    /// Does nothing for a job that has ended meanwhile. Its time limit and its keeper's lease have stood still.
    pub(crate) fn resume(&mut self, id: u32) {
        if let Some(job) = self.jobs.get_mut(&id).filter(|job| job.state == State::Suspended) {
            tracing::info!("Job {id} is resumed");
            let seconds = common::now() - job.suspended_at.take().unwrap();
            (job.state, job.seconds_suspended) = (State::Running, job.seconds_suspended + seconds);
            let last_beat = job.keeper.as_mut().and_then(|keeper| keeper.last_beat.as_mut());
            last_beat
                .into_iter()
                .for_each(|at| *at = (*at + seconds).min(common::now()));
            self.timeline
                .edit_job(id, |life, now| life.suspensions.last_mut().unwrap().end = now);
        }
    }
}
