//! Judges a [`Timeline`] by the six promises, with the limits that `docs/promises.md` gives them.

use std::collections::BTreeMap;
use std::fmt;

use crate::Fault;
use crate::slurm::{GANG_DELAY, KILL_WAIT, MIN_JOB_AGE, State};
use crate::timeline::{Ender, JobLife, NEVER, PodLife, Run, Seconds, Span, Timeline, meet};

/// With no fault for so long, the product must have caught up. Its longest back-off is a minute.
const CALM: Seconds = 90.0;
/// For how long after a fault the product may still be reconnecting.
const RECOVERY: Seconds = 30.0;
/// The leader allows a kubelet so long to tell how a pod ended.
const LATE_STATUS: Seconds = 120.0;
/// What the agent has to kill a pod for whose job Slurm did not wait.
const AGENT_OVERLAP: Seconds = 0.5;
/// A keeper's nap before and after its lease, and Slurm's whole seconds.
const LEASE_SLACK: Seconds = 22.0;
/// What an agent or a tether needs to learn of a job's end, which a gang's keeper shows only after 2 s.
const NOTICE: Seconds = 2.5;
/// That of the random runs.
const START_TIMEOUT: Seconds = 600.0;
const RELEASE: Seconds = 5.0;
/// How long before its time limit a pod may be stopped, for the longest grace period in a run.
const EARLY_STOP: Seconds = 100.0;

#[derive(Debug, Default)]
pub struct Verdict {
    pub violations: Vec<Violation>,
    /// Each time that a promise gave way where its documented limits say that it does.
    pub limits: Vec<Limit>,
    /// One for each pod.
    pub fates: Vec<Fate>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Violation {
    /// Nothing for a pod that could have run, and did not.
    pub promise: Option<u8>,
    pub what: String,
}

/// The first five are of a node on which no agent was at work.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Limit {
    SlurmDidNotWait,
    KubeletAway,
    HookOrPull,
    /// The shim had no tether, and the leader could not read the queue or write to the pod.
    NobodyHeard,
    /// The kubelet restarted a container as its job ended.
    Restart,
    /// A gang's member started on a node that had just been set DOWN, before its keeper showed the job's end.
    GangDelay,
    /// An app exited with 0 on the agent's SIGTERM, and its pod could not be failed in time.
    FalseSuccess,
    /// A submission that had timed out made a second job, which started once the first had ended or either was renamed.
    /// No app used both.
    LateSecondJob,
    /// Slurm forgot a job before the leader could write it to its pod, which then got another. No app used the first.
    ForgottenJob,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fate {
    DidItsWork,
    /// Deleted by its user, or failed by its own fault. So too for the rest of a gang that had not started.
    GivenUp,
    EndedBySlurm,
    /// Its job started, and faults kept the pod from starting until the job was given back.
    GivenBack,
    Unexplained,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.promise {
            Some(promise) => write!(f, "promise {promise}: {}", self.what),
            None => f.write_str(&self.what),
        }
    }
}

impl Timeline {
    /// Promises 1, 2, 4 and 6, which hold at any moment, and whatever a test does to the fakes.
    pub fn check_safety(&self) -> Verdict {
        let mut checker = Checker::new(self);
        checker.safety();
        checker.verdict
    }

    /// All six, and that each pod which could run did. Every fault must be on the timeline.
    pub fn check(&self) -> Verdict {
        let mut checker = Checker::new(self);
        checker.safety();
        for (id, job) in self.jobs.iter().filter(|(_, job)| job.name.is_some()) {
            checker.ends_with_its_pods(*id, job);
        }
        self.pods.values().for_each(|pod| checker.did_what_it_could(pod));
        checker.verdict
    }
}

struct Checker<'a> {
    timeline: &'a Timeline,
    now: Seconds,
    verdict: Verdict,
}

/// Whether a fault can delay anything in the life of one of these pods, whose job is that user's.
fn touches(fault: &Fault, pods: &[&PodLife], user: &str) -> bool {
    match fault {
        Fault::Kubelet(node)
        | Fault::KubeletCutOff(node)
        | Fault::Agent(node)
        | Fault::NodeDown(node)
        | Fault::CleanedTmp(node) => pods.iter().any(|pod| pod.node == Some(*node)),
        Fault::Shim(name) => pods.iter().any(|pod| pod.name == *name),
        Fault::Withdrawal(who) => *who == user,
        _ => true,
    }
}

fn is_kubelets(fault: &Fault, pod: &PodLife) -> bool {
    matches!(fault, Fault::Kubelet(node) | Fault::KubeletCutOff(node) if pod.node == Some(*node))
}

impl<'a> Checker<'a> {
    fn new(timeline: &'a Timeline) -> Self {
        Self {
            timeline,
            now: timeline.now(),
            verdict: Verdict::default(),
        }
    }

    fn breach(&mut self, promise: impl Into<Option<u8>>, what: String) {
        let promise = promise.into();
        self.verdict.violations.push(Violation { promise, what });
    }

    fn pods_of(&self, job: &JobLife) -> Vec<&'a PodLife> {
        self.timeline.pods.values().filter(|pod| job.is_for(pod)).collect()
    }

    fn has_agent(&self, pod: &PodLife, span: &Span) -> bool {
        let is_agents = |fault: &Fault| matches!(fault, Fault::Agent(node) if pod.node == Some(*node));
        pod.has_agent && !self.timeline.had(span, is_agents)
    }

    fn safety(&mut self) {
        for pod in self.timeline.pods.values() {
            for (number, run) in pod.runs.iter().enumerate() {
                self.starts_under_its_job(pod, run, number > 0);
                self.ends_with_its_job(pod, run);
            }
        }
        self.one_job_a_pod();
        self.tenants_gain_nothing();
    }

    /// Promise 1.
    fn starts_under_its_job(&mut self, pod: &PodLife, run: &Run, is_restart: bool) {
        let (name, sees, at) = (&pod.name, &run.gpus, run.span.start);
        let Some((id, granted)) = &run.grant else {
            let mut ran = self.timeline.jobs.values().filter(|job| job.is_for(pod));
            let over = ran.rfind(|job| job.held.start < at && job.ended <= at);
            let limit = over.and_then(|job| match self.has_agent(pod, &(at - 1.0..at)) {
                true => (pod.name != pod.title && at < job.ended + NOTICE).then_some(Limit::GangDelay),
                false => {
                    let is_prompt = is_restart && at < job.ended + KILL_WAIT.as_secs_f64();
                    self.limit(pod, job).or(is_prompt.then_some(Limit::Restart))
                }
            });
            return match limit {
                Some(limit) => self.verdict.limits.push(limit),
                None => self.breach(1, format!("{name} starts at {at:.1} s with no job")),
            };
        };
        let is_granted = match run.shares_node {
            true => sees.iter().all(|gpu| granted.contains(gpu)),
            false => sees == granted,
        };
        if !is_granted {
            self.breach(
                1,
                format!("{name} starts with GPUs {sees:?}, and Slurm granted {granted:?}"),
            );
        }
        if at > self.timeline.jobs[id].ended + NOTICE && self.has_agent(pod, &(at - 1.0..at)) {
            self.breach(1, format!("{name} starts at {at:.1} s, after the end of job {id}"));
        }
        let shares_a_gpu = |other: &Run| {
            other.grant.as_ref().is_some_and(|(job, _)| job == id)
                && other.span.contains(&at)
                && other.gpus.iter().any(|gpu| sees.contains(gpu))
        };
        let mut others = self
            .timeline
            .pods
            .values()
            .filter(|it| it.node == pod.node && it.name != *name);
        if let Some(other) = others.find(|other| other.runs.iter().any(shares_a_gpu)) {
            self.breach(1, format!("{name} starts on a GPU that {} uses", other.name));
        }
    }

    /// Promise 2. A second job may be in the queue, and does not start.
    fn one_job_a_pod(&mut self) {
        let (timeline, mut last) = (self.timeline, BTreeMap::new());
        for (id, job) in timeline.jobs.iter().filter(|(_, job)| job.held.start < NEVER) {
            let Some(other) = job.name.as_ref().and_then(|name| last.insert(name, id)) else {
                continue;
            };
            let is_used = |id| {
                timeline
                    .pods
                    .values()
                    .flat_map(|pod| &pod.runs)
                    .flat_map(|run| &run.grant)
                    .any(|(used, _)| used == id)
            };
            let first = &timeline.jobs[other];
            let is_late = timeline.had(&(first.submitted - RECOVERY..job.submitted + 1.0), |it| {
                *it == Fault::LateSubmissions
            });
            let forgotten = first.ended + MIN_JOB_AGE as Seconds - 1.0;
            let is_forgotten = first.was_lost
                || (job.submitted >= forgotten && timeline.had(&(first.submitted..forgotten), Fault::slows_the_leader));
            let was_renamed = timeline.jobs.values().any(|it| it.name == job.name && it.was_renamed);
            match first.held.end <= job.held.start {
                _ if is_late && was_renamed && !(is_used(id) && is_used(other)) => {
                    self.verdict.limits.push(Limit::LateSecondJob)
                }
                true if is_late && !is_used(id) => self.verdict.limits.push(Limit::LateSecondJob),
                true if is_forgotten && !is_used(other) => self.verdict.limits.push(Limit::ForgottenJob),
                _ => self.breach(2, format!("jobs {other} and {id} both ran for one pod")),
            }
        }
    }

    /// Promise 4. Where Slurm waits, the next job could start at any time, so it makes no difference whether one did.
    fn ends_with_its_job(&mut self, pod: &PodLife, run: &Run) {
        let Some((id, _)) = run.grant else { return };
        let (job, end) = (&self.timeline.jobs[&id], run.span.end.min(self.now));
        let has_agent = self.has_agent(pod, &(job.ended - 5.0..end));
        let must_end = match job.has_lost_node_of(pod) {
            true if has_agent => {
                let uses = |next: &&JobLife| {
                    next.gpus
                        .iter()
                        .any(|(node, gpu)| pod.node == Some(*node) && run.gpus.contains(gpu))
                };
                let later = self.timeline.jobs.values().filter(|next| next.held.start >= job.ended);
                let next = later.filter(uses).map(|next| next.held.start);
                let known = job.ended
                    + if pod.name == pod.title {
                        0.0
                    } else {
                        GANG_DELAY.as_secs_f64()
                    };
                next.fold(job.ended + KILL_WAIT.as_secs_f64(), Seconds::min).max(known) + AGENT_OVERLAP
            }
            true => job.ended,
            false => job.held.end,
        };
        if end <= must_end {
            return;
        }
        let unblocked = pod.blocked.iter().map(|span| span.end).fold(job.ended, Seconds::max);
        let is_touched = |fault: &Fault| touches(fault, &[pod], &job.user);
        let is_bounded = end <= self.timeline.calm(unblocked, CALM + LATE_STATUS, is_touched);
        match self.limit(pod, job).filter(|_| !has_agent && is_bounded) {
            Some(limit) => self.verdict.limits.push(limit),
            None => {
                let (name, late, at) = (&pod.name, end - must_end, job.ended);
                self.breach(
                    4,
                    format!("{name} outlasts job {id} by {late:.1} s. The job ended at {at:.1} s"),
                );
            }
        }
    }

    /// Why a pod with no agent may outlast this job.
    fn limit(&self, pod: &PodLife, job: &JobLife) -> Option<Limit> {
        let stop = job.ended..job.ended + KILL_WAIT.as_secs_f64();
        let has_tether = pod
            .tethered
            .iter()
            .any(|span| span.contains(&job.ended) && span.end > job.ended + NOTICE);
        let shim = Fault::Shim(pod.name.clone());
        let has_shim = !self.timeline.had(&(stop.start - 1.0..stop.end), |fault| *fault == shim);
        let knows_the_time = job.ender == Some(Ender::Slurm(State::Timeout)) && !pod.has_agent;
        let leader_is_slow = self
            .timeline
            .had(&(stop.start - RECOVERY..stop.end), Fault::slows_the_leader);
        if job.has_lost_node_of(pod) {
            Some(Limit::SlurmDidNotWait)
        } else if self.timeline.had(&stop, |fault| is_kubelets(fault, pod)) {
            Some(Limit::KubeletAway)
        } else if pod.blocked.iter().any(|span| meet(span, &stop)) {
            Some(Limit::HookOrPull)
        } else {
            (leader_is_slow && !(has_shim && (has_tether || knows_the_time))).then_some(Limit::NobodyHeard)
        }
    }

    /// Promise 6.
    fn tenants_gain_nothing(&mut self) {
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

    /// Promise 3. The shim, the reaper and the keeper each have a time by which they must have ended the job.
    fn ends_with_its_pods(&mut self, id: u32, job: &JobLife) {
        let (timeline, pods) = (self.timeline, self.pods_of(job));
        let ends = pods.iter().map(|pod| pod.ended.unwrap_or(NEVER));
        let unneeded = ends.fold(job.submitted, Seconds::max);
        let is_touched = |fault: &Fault| touches(fault, &pods, &job.user);
        let by_reaper = timeline.calm(unneeded, CALM, is_touched);
        let lease_end = unneeded.max(job.held.start) + job.lease + LEASE_SLACK;
        // The lease stands still while a job is suspended.
        let by_keeper = match job.warned {
            NEVER => timeline.calm(lease_end, 1.0, |fault| *fault == Fault::Controller),
            _ => NEVER,
        };
        // The shim needs a certificate, which it has for half an hour at least if the webhook answered as it started.
        let by_shim = match pods[..] {
            [pod] if pod.shim_was_told && pod.name == pod.title && !pod.runs.is_empty() => {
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
        let (due, ended) = (by_reaper.min(by_keeper).min(by_shim), job.ended.min(self.now));
        if ended > due {
            self.breach(
                3,
                format!("job {id} was not needed from {unneeded:.1} s, was due to end by {due:.1} s, and lasted until {ended:.1} s"),
            );
        }
    }

    /// Promise 5, and that a pod which could run does.
    fn did_what_it_could(&mut self, pod: &PodLife) {
        let fate = self.fate(pod);
        self.verdict.fates.push(fate);
        let (name, reason, at) = (&pod.name, &pod.reason, pod.ended.unwrap_or(self.now));
        match (fate, pod.runs.first()) {
            (Fate::Unexplained, Some(_)) => {
                self.breach(5, format!("{name} was stopped by {at:.1} s for no cause: {reason}"))
            }
            (Fate::Unexplained, None) => {
                self.breach(None, format!("{name} could run, and had not by {at:.1} s: {reason}"))
            }
            (Fate::EndedBySlurm, Some(run)) if pod.has_succeeded && !run.did_its_work => {
                let is_cut_off = |fault: &Fault| touches(fault, &[pod], "");
                match self.timeline.had(&(run.span.end - 2.0 * RECOVERY..at), is_cut_off) {
                    true => self.verdict.limits.push(Limit::FalseSuccess),
                    false => self.breach(
                        4,
                        format!("{name} succeeded at {at:.1} s, though Slurm cut its work short"),
                    ),
                }
            }
            _ => {}
        }
    }

    fn fate(&self, pod: &PodLife) -> Fate {
        let end = pod.ended.unwrap_or(self.now);
        let cut_short = pod.runs.first().filter(|run| !run.did_its_work).map(|run| run.span.end);
        let cut_short = pod.stopped.unwrap_or(end).min(cut_short.unwrap_or(NEVER));
        let jobs: Vec<_> = self.timeline.jobs.values().filter(|job| job.is_for(pod)).collect();
        let by_slurm = |job: &&JobLife| {
            let ended = matches!(job.ender, Some(Ender::Slurm(_))).then_some(job.ended);
            ended.unwrap_or(NEVER).min(job.warned).min(job.time_limit - EARLY_STOP) <= cut_short
        };
        let gang: Vec<_> = self.timeline.pods.values().filter(|it| it.title == pod.title).collect();
        let has_given_up = |pod: &PodLife| pod.given_up.is_some_and(|at| at <= cut_short);
        let was_kept_back = |job: &&JobLife| {
            let is_touched = |fault: &Fault| touches(fault, &gang, &job.user);
            // The start timeout goes by a status that can be some seconds old.
            let is_too_late = |run: &Run| run.span.start > (job.held.start + START_TIMEOUT).max(cut_short) - RECOVERY;
            pod.runs.iter().all(is_too_late)
                && job.held.start < end
                && self.timeline.calm(job.held.start, CALM, is_touched) > job.ended.min(end)
                && self.timeline.had(&(job.held.start - RECOVERY..end), is_touched)
        };
        if pod.runs.iter().any(|run| run.did_its_work) && pod.stopped.is_none() {
            Fate::DidItsWork
        } else if has_given_up(pod) || (pod.runs.is_empty() && gang.iter().any(|it| has_given_up(it))) {
            Fate::GivenUp
        } else if pod.ended.is_some() && jobs.iter().any(by_slurm) {
            Fate::EndedBySlurm
        } else if pod.ended.is_some() && jobs.iter().any(was_kept_back) {
            Fate::GivenBack
        } else {
            Fate::Unexplained
        }
    }
}
