//! A fake `slurmctld`, with the keepers of its jobs. `tests/e2e/fake_slurm.rs` holds it against the lab's Slurm.
//!
//! Nodes have four GPUs, and nothing else ever runs out. Waiting jobs start in order of priority wherever they fit,
//! with no reservation for the first.

mod commands;
mod login_host;
mod scripts;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use common::Epoch;
use common::units::hostlist;
pub(crate) use login_host::LoginHost;
pub use scripts::Session;

use crate::checker::Checker;

const GPUS: u32 = 4;
const KILL_WAIT: Epoch = 30;
const MIN_JOB_AGE: Epoch = 300;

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
    /// `PrivateData=jobs`: a user sees no other's.
    pub hides_jobs: bool,
    /// No step can start, as when `srun`'s ports are closed.
    pub blocks_steps: bool,
    /// The RPCs that the controller has had.
    pub calls: u64,
    pub squeues: u64,
    pub logins: u64,
    pub checker: Checker,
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
    /// How and when it ended.
    ending: Option<(State, Epoch)>,
}

#[derive(Debug, Clone)]
struct Keeper {
    pods: Vec<String>,
    lease: Epoch,
    first_lease: Epoch,
    lingers: bool,
    last_beat: Option<Epoch>,
    is_released: bool,
    /// Those of its pods' outcomes.
    exit_codes: Vec<u8>,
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
        Some(self.start? + 60 * self.option("time").parse::<Epoch>().ok()?)
    }

    fn is_live(&self) -> bool {
        matches!(
            self.state,
            State::Pending | State::Running | State::Suspended | State::Completing
        )
    }

    fn has_processes(&self, checker: &Checker) -> bool {
        self.keeper
            .iter()
            .flat_map(|keeper| &keeper.pods)
            .any(|pod| checker.sandboxes.contains(pod))
    }
}

impl Slurm {
    pub fn new(nodes: usize) -> Self {
        Self {
            controller_is_up: true,
            sshd_is_up: true,
            latency: Duration::from_millis(50),
            squeue_delay: Duration::ZERO,
            script_delay: Duration::ZERO,
            most_jobs: usize::MAX,
            put_off: None,
            hides_jobs: false,
            blocks_steps: false,
            calls: 0,
            squeues: 0,
            logins: 0,
            checker: Checker::default(),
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

    /// Those that are in the queue.
    pub fn jobs_of_pods(&self) -> Vec<u32> {
        self.jobs
            .iter()
            .filter(|(_, job)| job.is_live() && job.keeper.is_some())
            .map(|(id, _)| *id)
            .collect()
    }

    /// The GPUs that a pod's job holds on a node.
    pub(crate) fn held_for(&self, pod: &str, node: usize) -> Option<Vec<u32>> {
        let is_the_pods = |job: &&Job| {
            job.keeper
                .iter()
                .flat_map(|keeper| &keeper.pods)
                .any(|known| known == pod)
        };
        self.jobs
            .values()
            .filter(|job| job.is_live())
            .filter(is_the_pods)
            .find_map(|job| job.allocation.get(&node).cloned())
    }

    /// Does what the passing of time calls for. The scheduler runs at most once a second.
    pub fn tick(&mut self) {
        if !self.controller_is_up {
            return;
        }
        let now = common::now();
        self.jobs
            .retain(|_, job| job.is_live() || job.ending.is_some_and(|(_, at)| now < at + MIN_JOB_AGE));
        let changes: Vec<_> = self
            .jobs
            .iter()
            .filter_map(|(id, job)| Some((*id, self.next_state(job, now)?)))
            .collect();
        for (id, state) in changes {
            match self.jobs[&id].state {
                State::Completing => self.free(id, state),
                _ => self.end(id, state),
            }
        }
        if self.needs_scheduling && self.scheduled_at < now {
            (self.needs_scheduling, self.scheduled_at) = (false, now);
            self.schedule();
        }
    }

    /// The keeper's rule, and Slurm's own limits.
    fn next_state(&self, job: &Job, now: Epoch) -> Option<State> {
        let lease_is_over = |keeper: &Keeper| {
            let end = keeper
                .last_beat
                .map_or(job.start.unwrap() + keeper.first_lease, |beat| beat + keeper.lease);
            keeper.is_released || now >= end || (job.allocation.len() == 1 && !keeper.exit_codes.is_empty())
        };
        match (job.state, job.ending) {
            (State::Running, _) if job.limit().is_some_and(|limit| now >= limit) => Some(State::Timeout),
            (State::Running, _)
                if job.keeper.as_ref().is_some_and(lease_is_over) && !job.has_processes(&self.checker) =>
            {
                let codes = &job.keeper.as_ref()?.exit_codes;
                Some(match codes.iter().all(|code| *code == 0) {
                    false => State::Failed,
                    true if codes.len() >= job.allocation.len() => State::Completed,
                    true => State::Cancelled,
                })
            }
            (State::Completing, Some((state, at))) => {
                let lingers =
                    job.keeper.as_ref().is_some_and(|keeper| keeper.lingers) && job.has_processes(&self.checker);
                (!lingers || now >= at + KILL_WAIT).then_some(state)
            }
            _ => None,
        }
    }

    fn end(&mut self, id: u32, state: State) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.ending.is_none()) else {
            return;
        };
        job.ending = Some((state, common::now()));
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
        self.needs_scheduling = true;
        tracing::info!("Job {id} ends as {state}");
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
    }

    fn schedule(&mut self) {
        let mut first_of_name = BTreeMap::new();
        let mut waiting = Vec::new();
        for (id, job) in self.jobs.iter_mut().filter(|(_, job)| job.is_live()) {
            let first = *first_of_name.entry(job.option("job-name").to_owned()).or_insert(*id);
            match job.state {
                State::Pending if first != *id && job.option("dependency") == "singleton" => job.reason = "Dependency",
                State::Pending if !job.is_held => waiting.push((Reverse(job.priority), *id)),
                _ => {}
            }
        }
        waiting.sort();
        let mut reason = "Resources";
        let is_full = self.holders.iter().flatten().all(Option::is_some);
        for (_, id) in waiting {
            // A long queue would otherwise search every node for each job.
            let job = Some(&self.jobs[&id]).filter(|job| !is_full || job.gpus() == 0);
            match job.and_then(|job| self.find_nodes(job)) {
                Some(allocation) => self.start(id, allocation),
                None => {
                    self.jobs.get_mut(&id).unwrap().reason = std::mem::replace(&mut reason, "Priority");
                    self.preempt_for(id);
                }
            }
        }
    }

    fn find_nodes(&self, job: &Job) -> Option<BTreeMap<usize, Vec<u32>>> {
        let named = |option| {
            Vec::from_iter(
                hostlist::expand(job.option(option))
                    .unwrap()
                    .iter()
                    .map(|name| node_index(name)),
            )
        };
        let (required, excluded, gpus) = (named("nodelist"), named("exclude"), job.gpus());
        let needed = job.option("nodes").parse().unwrap_or(1);
        let nodes = if required.is_empty() {
            (0..self.holders.len()).collect()
        } else {
            required
        };
        let fitting = nodes
            .into_iter()
            .filter(|node| !excluded.contains(node))
            .filter_map(|node| {
                let free: Vec<_> = (0..GPUS)
                    .filter(|gpu| self.holders[node][*gpu as usize].is_none())
                    .take(gpus)
                    .collect();
                (free.len() == gpus).then_some((node, free))
            });
        Some(fitting.take(needed).collect::<BTreeMap<_, _>>()).filter(|found| found.len() == needed)
    }

    /// A job of the partition `urgent` preempts all that hold GPUs of the node that it names.
    fn preempt_for(&mut self, id: u32) {
        let job = &self.jobs[&id];
        if job.option("partition") == "urgent" {
            let victims = self.holders[node_index(job.option("nodelist"))];
            victims
                .into_iter()
                .flatten()
                .for_each(|victim| self.end(victim, State::Preempted));
        }
    }

    fn start(&mut self, id: u32, allocation: BTreeMap<usize, Vec<u32>>) {
        let job = self.jobs.get_mut(&id).unwrap();
        let gpus = allocation
            .iter()
            .flat_map(|(node, gpus)| gpus.iter().map(|gpu| (*node, *gpu)));
        gpus.clone()
            .for_each(|(node, gpu)| self.holders[node][gpu as usize] = Some(id));
        self.checker
            .job_starts(id, job.keeper.as_ref().map(|_| job.script.as_str()), gpus);
        tracing::info!("Job {id} starts on {} nodes", allocation.len());
        (job.state, job.reason, job.start, job.allocation) = (State::Running, "None", Some(common::now()), allocation);
    }
}
