//! Judges the six promises from what the apps and batch jobs wrote, Slurm's accounting and the log of faults. Nothing
//! that the product says of itself can clear it.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use super::evidence::{AccountedJob, Evidence, Life, LoggedFault, LoggedSuspension, Overlap, time_of_day};
use super::faults::{Fault, Meanwhile};
use super::workloads::Fate;
use super::{AGENT_NODE, KILL_WAIT, LEASE, PLAIN_NODE};

/// What `docs/promises.md` allows the keeper beyond its lease.
const LEASE_MARGIN: u64 = 20;
/// From a pod's deletion to its job's end: a hook, an outage, and a first lease.
const RELEASE_TIMEOUT: u64 = 300;
/// From a suspension, or an app's start in one, until it is frozen. Slurm takes 2 s, and the agent spares a new container for 3 s.
const FREEZE_TIMEOUT: u64 = 6;
/// The same until a pod with no agent is stopped, which has 3 s of grace.
const STOP_TIMEOUT: u64 = 12;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Rule {
    Promise(u8),
    /// A pod that could run does, and ends.
    Progress,
}

#[derive(Debug)]
pub struct Violation {
    pub rule: Rule,
    pub what: String,
}

/// A violation of a kind that the docs own up to, with the fault that caused it.
#[derive(Debug)]
pub struct Excuse {
    pub pod: String,
    pub what: String,
    pub fault: LoggedFault,
}

/// The right ways for a pod to end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum End {
    Finished,
    Deleted,
    Cancelled,
    Killed,
    Preempted,
    NodeDown,
    /// On the node without the agent.
    Suspended,
}

#[derive(Debug, Default)]
pub struct Verdict {
    pub violations: Vec<Violation>,
    pub excuses: Vec<Excuse>,
    pub ends: BTreeMap<End, usize>,
    /// How often an app stood still in a suspension, and went on after it.
    pub freezes: usize,
    /// After a node was set DOWN or a suspended job was cancelled: those within the half second that is promised beside the agent, and batch jobs' own.
    pub allowed_overlaps: Vec<String>,
}

pub fn check(evidence: &Evidence) -> Verdict {
    let mut checker = Checker {
        evidence,
        verdict: Verdict::default(),
    };
    for life in &evidence.lives {
        checker.check_grant(life);
        checker.check_jobs(life);
        checker.check_last_word(life);
        checker.check_suspensions(life);
        checker.check_end(life);
        if life.edit_accepted {
            checker.broken(6, format!("the grant of {} was edited", life.name));
        }
    }
    evidence
        .records
        .overlaps
        .iter()
        .for_each(|overlap| checker.check_overlap(overlap));
    for job in &evidence.leaked {
        checker.broken(3, format!("job {} of {} is still in the queue", job.id, job.comment));
    }
    if evidence.secrets > 0 {
        checker.broken(6, "a Secret appeared in the tenant's namespace".into());
    }
    checker.verdict
}

struct Checker<'a> {
    evidence: &'a Evidence,
    verdict: Verdict,
}

impl<'a> Checker<'a> {
    fn broken(&mut self, promise: u8, what: String) {
        let rule = Rule::Promise(promise);
        self.verdict.violations.push(Violation { rule, what });
    }

    fn broken_unless(&mut self, fault: Option<LoggedFault>, life: &Life, rule: Rule, what: String) {
        let pod = life.name.clone();
        match fault {
            Some(fault) => self.verdict.excuses.push(Excuse { pod, what, fault }),
            None => self.verdict.violations.push(Violation { rule, what }),
        }
    }

    fn jobs(&self, life: &Life) -> Vec<&'a AccountedJob> {
        self.evidence
            .jobs
            .iter()
            .filter(|job| job.title == life.title)
            .collect()
    }

    fn fault(&self, accept: impl Fn(&LoggedFault) -> bool) -> Option<LoggedFault> {
        self.evidence.faults.iter().copied().find(accept)
    }

    fn check_grant(&mut self, life: &Life) {
        for start in self
            .evidence
            .records
            .starts
            .iter()
            .filter(|start| start.uid == life.uid)
        {
            let is_its = |job: &&AccountedJob| job.id == start.job && job.is_on(&start.node) && job.start <= start.time;
            let seen = match start.gpus.as_str() {
                "void" => Some(0),
                gpus => gpus.split(',').map(|gpu| gpu.parse::<u8>().ok().map(|_| 1)).sum(),
            };
            if !self.jobs(life).iter().any(is_its) || seen != Some(life.gpus) {
                self.broken(
                    1,
                    format!(
                        "{} started on {} with job {} and GPUs {}",
                        life.name, start.node, start.job, start.gpus
                    ),
                );
            }
        }
    }

    fn check_jobs(&mut self, life: &Life) {
        let (name, jobs) = (&life.name, self.jobs(life));
        if jobs.len() > 1 {
            self.broken(2, format!("{name} had {} jobs", jobs.len()));
        }
        let due = match (life.fate, life.stopped_at) {
            (Fate::Orphan, Some(killed)) => killed + LEASE + LEASE_MARGIN,
            _ => life.deleted_at + RELEASE_TIMEOUT,
        };
        for job in jobs {
            if job.end.is_none_or(|end| end > due) {
                self.broken(
                    3,
                    format!("job {} of {name} had not ended by {}", job.id, time_of_day(due)),
                );
            }
            if job.user != life.user {
                self.broken(
                    6,
                    format!("job {} of {name} ran as {}, not {}", job.id, job.user, life.user),
                );
            }
        }
    }

    /// The locks show only GPUs, and only if someone comes for them. This covers every pod.
    fn check_last_word(&mut self, life: &Life) {
        let (Some(job), Some(&alive)) = (self.jobs(life).pop(), self.evidence.records.last_alive.get(&life.uid)) else {
            return;
        };
        // Where the keeper exits by itself, Slurm waits for nothing.
        let allowed = if matches!(&*job.state, "COMPLETED" | "FAILED") {
            0
        } else {
            KILL_WAIT
        };
        let end = self.suspension_at_end(job).map(|logged| logged.to).or(job.end);
        if let Some(end) = end.filter(|end| alive > end + allowed) {
            let what = format!(
                "{} ran {} s after job {} was {} at {}",
                life.name,
                alive - end,
                job.id,
                job.state,
                time_of_day(end)
            );
            self.broken_unless(self.delayed_stop(life), life, Rule::Promise(4), what);
        }
    }

    fn suspensions(&self, job: &str) -> impl Iterator<Item = &'a LoggedSuspension> {
        self.evidence.suspensions.iter().filter(move |logged| logged.job == job)
    }

    /// An agent that is removed thaws its pods, and one that is being stopped is thawed for its grace period.
    fn check_suspensions(&mut self, life: &Life) {
        let records = &self.evidence.records;
        let Some(start) = records.starts.iter().find(|start| start.uid == life.uid) else {
            return;
        };
        let ticks = records.ticks.get(&life.uid).map_or(&[][..], Vec::as_slice);
        let has_agent = start.node == AGENT_NODE;
        let is_held = |logged: &&LoggedSuspension| !has_agent || logged.meanwhile != Meanwhile::AgentRemoved;
        for logged in Vec::from_iter(self.suspensions(&start.job).filter(is_held)) {
            let due = logged.from.max(start.time) + if has_agent { FREEZE_TIMEOUT } else { STOP_TIMEOUT };
            let is_stopping = |tick: u64| life.stopped_at.is_some_and(|at| tick >= at);
            match ticks
                .iter()
                .find(|tick| (due + 1..logged.to).contains(tick) && !is_stopping(**tick))
            {
                Some(tick) => {
                    let (name, job, at) = (&life.name, &logged.job, time_of_day(*tick));
                    self.broken(4, format!("{name} worked at {at}, while job {job} was suspended"));
                }
                None => self.verdict.freezes += usize::from(due + 1 < logged.to && ticks.last() >= Some(&logged.to)),
            }
        }
    }

    /// For a job that ends while it is suspended, `sacct` gives the start of the suspension as its end.
    fn suspension_at_end(&self, job: &AccountedJob) -> Option<&'a LoggedSuspension> {
        let end = job.end?;
        self.suspensions(&job.id).find(|logged| end <= logged.to)
    }

    /// Slurm kills such a job, and waits for nothing.
    fn ended_while_suspended(&self, life: &Life) -> bool {
        self.jobs(life).iter().any(|job| self.suspension_at_end(job).is_some())
    }

    /// The fault that kept this pod from being stopped: it was on its node, while Slurm waited for the job to end.
    fn delayed_stop(&self, life: &Life) -> Option<LoggedFault> {
        let node = &self
            .evidence
            .records
            .starts
            .iter()
            .find(|start| start.uid == life.uid)?
            .node;
        let job = self
            .jobs(life)
            .pop()
            .filter(|job| !matches!(&*job.state, "COMPLETED" | "FAILED"))?;
        let end = job
            .end
            .filter(|_| node != AGENT_NODE || life.fate == Fate::CancelInHook)?;
        self.fault(|logged| {
            logged.fault.delays_stops_on() == Some(node) && logged.from <= end + KILL_WAIT && end <= logged.to
        })
    }

    fn check_overlap(&mut self, overlap: &Overlap) {
        let life = |who: &str| self.evidence.lives.iter().find(|life| life.uid == who);
        let name = |who| life(who).map_or(who, |life| &life.name);
        let Overlap { node, gpu, time, .. } = overlap;
        let what = format!(
            "{} found GPU {gpu} of {node} held by {} at {}, for {} half a second",
            name(&overlap.newcomer),
            name(&overlap.holder),
            time_of_day(*time),
            if overlap.brief { "under" } else { "over" }
        );
        let after_down = |logged: &LoggedFault| {
            matches!(logged.fault, Fault::NodeDown(down) if down == node)
                && (logged.from..=logged.to + KILL_WAIT).contains(time)
        };
        match life(&overlap.holder) {
            Some(holder)
                if overlap.brief
                    && node == AGENT_NODE
                    && (self.lost_its_node(holder) || self.ended_while_suspended(holder)) =>
            {
                self.verdict.allowed_overlaps.push(what)
            }
            Some(holder) => self.broken_unless(self.delayed_stop(holder), holder, Rule::Promise(4), what),
            None if overlap.holder.starts_with("batch-") && self.fault(after_down).is_some() => {
                self.verdict.allowed_overlaps.push(what)
            }
            None => self.broken(4, what),
        }
    }

    fn lost_its_node(&self, life: &Life) -> bool {
        let ended_by = |job: &AccountedJob, logged: &LoggedFault| {
            matches!(logged.fault, Fault::NodeDown(node) if job.is_on(node))
                && job.end.is_some_and(|end| (logged.from..=logged.to).contains(&end))
        };
        self.jobs(life)
            .iter()
            .any(|job| job.state == "NODE_FAIL" && self.fault(|logged| ended_by(job, logged)).is_some())
    }

    fn right_end(&self, life: &Life) -> Option<End> {
        if self.evidence.records.done.contains(&life.uid) {
            Some(End::Finished)
        } else if self.jobs(life).iter().any(|job| job.state == "PREEMPTED") {
            Some(End::Preempted)
        } else if self.lost_its_node(life) {
            Some(End::NodeDown)
        } else if self
            .jobs(life)
            .iter()
            .any(|job| job.is_on(PLAIN_NODE) && self.suspensions(&job.id).next().is_some())
        {
            Some(End::Suspended)
        } else {
            life.stopped_at.map(|_| match life.fate {
                Fate::Cancel | Fate::CancelInHook => End::Cancelled,
                Fate::KillSandbox | Fate::Orphan => End::Killed,
                _ => End::Deleted,
            })
        }
    }

    fn check_end(&mut self, life: &Life) {
        let seen = &life.seen;
        let told = format!(
            "{}, stopped {}, reason {}",
            seen["status"]["phase"], seen["stopped"], seen["reason"]
        );
        if life.stuck {
            return self.broken_unless(None, life, Rule::Progress, format!("{} never ended: {told}", life.name));
        }
        if let Some(end) = self.right_end(life) {
            return *self.verdict.ends.entry(end).or_default() += 1;
        }
        let (rule, what) = if self.evidence.records.last_alive.contains_key(&life.uid) {
            (Rule::Promise(5), "was stopped for no cause")
        } else {
            (Rule::Progress, "never started")
        };
        self.broken_unless(
            self.cut_off_start(life),
            life,
            rule,
            format!("{} {what}: {told}", life.name),
        );
    }

    /// A kubelet that is killed as it starts a container fails any pod that is never restarted.
    fn cut_off_start(&self, life: &Life) -> Option<LoggedFault> {
        let (node, status) = (life.seen["node"].as_str()?, &life.seen["status"]);
        let lists = ["initContainerStatuses", "containerStatuses"].map(|list| status[list].as_array());
        let mut ends = lists
            .into_iter()
            .flatten()
            .flatten()
            .map(|container| &container["state"]["terminated"]);
        let end =
            ends.find(|end| end["reason"] == "StartError" && end["message"].to_string().contains("context canceled"))?;
        let is_then = |time| end["finishedAt"].to_string().contains(&time_of_day(time));
        self.fault(|logged| logged.fault.kills_kubelet_of(node) && (logged.from..=logged.to).any(is_then))
    }
}
