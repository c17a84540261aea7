//! Judges a [`Timeline`] by the six promises, with the limits that `docs/promises.md` gives them.

mod agents;
mod fates;
mod jobs;
mod runs;
mod suspensions;

use std::fmt;

use crate::Fault;
use crate::timeline::{JobLife, PodLife, Seconds, Timeline};

/// With no fault for so long, the product must have caught up. Its usual back-offs end at a minute.
const CALM: Seconds = 90.0;
/// For how long after a fault the product may still be reconnecting.
const RECOVERY: Seconds = 30.0;
/// What an agent or a tether needs to learn of a suspension, or of a job's end, which a gang's keeper shows only after 2 s.
const NOTICE: Seconds = 2.5;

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
    /// A runtime without NRI started a container after its job's end, and the agent killed it at its next look.
    NoNri,
    /// A job was suspended after its app had taken the kubelet's SIGTERM, and a fault kept its shim from learning that.
    FrozenWhileSaving,
    /// Slurm did not wait for a job, so the leader did not wait for the agent, and the app had a second SIGTERM.
    HurriedStop,
    /// An app came to its own end, and its pod was stopped before its kubelet could tell that.
    FalseStop,
    /// A submission that had timed out made a second job, which started once the first had ended or either was renamed.
    /// No app used it.
    LateSecondJob,
    /// Slurm forgot a job before the leader could write it to its pod, which then took another. No app used the first.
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
        for pod in self.pods.values() {
            checker.waits_for_nothing(pod);
            checker.did_what_it_could(pod);
            for run in &pod.runs {
                checker.rests_with_its_job(pod, run);
                checker.is_frozen_for_no_longer(pod, run);
                checker.has_one_sigterm(pod, run);
                checker.has_its_time(pod, run);
            }
        }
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
        | Fault::Runtime(node)
        | Fault::Agent(node)
        | Fault::AgentRemoved(node)
        | Fault::BlindAgent(node)
        | Fault::FullTmp(node)
        | Fault::NodeDown(node)
        | Fault::CleanedTmp(node) => pods.iter().any(|pod| pod.node == Some(*node)),
        Fault::Shim(name) => pods.iter().any(|pod| pod.name == *name),
        Fault::Withdrawal(who) => *who == user,
        Fault::NoNri(_) | Fault::AgentUnready(_) => false,
        _ => true,
    }
}

fn is_kubelets(fault: &Fault, pod: &PodLife) -> bool {
    matches!(fault, Fault::Kubelet(node) | Fault::KubeletCutOff(node) | Fault::Runtime(node) if pod.node == Some(*node))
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

    /// Lowest id first.
    fn jobs_of(&self, pod: &PodLife) -> Vec<(u32, &'a JobLife)> {
        let jobs = self.timeline.jobs.iter().filter(|(_, job)| job.is_for(pod));
        jobs.map(|(id, job)| (*id, job)).collect()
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
}
