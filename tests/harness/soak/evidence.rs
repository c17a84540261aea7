//! What a run has recorded. Times are seconds since the epoch, on the one clock that all the lab's hosts share.

use std::collections::{HashMap, HashSet};
use std::fmt::{self, Display, Formatter};

use serde_json::{Value, json};

use super::faults::{Fault, Meanwhile};
use super::workloads::{Fate, Shape};
use crate::NAME;

#[derive(Debug, Default)]
pub struct Evidence {
    pub lives: Vec<Life>,
    pub records: Records,
    /// The jobs that ever ran.
    pub jobs: Vec<AccountedJob>,
    pub faults: Vec<LoggedFault>,
    pub suspensions: Vec<LoggedSuspension>,
    /// What was still in the queue long after the last pod.
    pub leaked: Vec<crate::Job>,
    pub secrets: usize,
    /// How often slurmctld logged that a user was over the rate limit.
    pub rate_limit_hits: usize,
}

/// One pod, as the soak saw it.
#[derive(Debug, Clone)]
pub struct Life {
    pub name: String,
    pub uid: String,
    /// What starts the name of its job.
    pub title: String,
    pub shape: Shape,
    pub fate: Fate,
    /// Whom its job must belong to.
    pub user: String,
    pub gpus: usize,
    pub created_at: u64,
    /// When the soak deleted it, killed it or cancelled its job. After a restart of slurmctld, `sacct` does not know who did.
    pub stopped_at: Option<u64>,
    pub deleted_at: u64,
    pub gone: bool,
    pub stuck: bool,
    pub edit_accepted: bool,
    pub waited_on_submit_limit: bool,
    /// Its `node`, `status`, and the annotations `stopped` and `reason`, at the last look.
    pub seen: Value,
}

impl Life {
    pub fn new(shape: Shape, fate: Fate) -> Self {
        Self {
            name: String::new(),
            uid: String::new(),
            title: String::new(),
            shape,
            fate,
            user: String::new(),
            gpus: 0,
            created_at: 0,
            stopped_at: None,
            deleted_at: 0,
            gone: false,
            stuck: false,
            edit_accepted: false,
            waited_on_submit_limit: false,
            seen: Value::Null,
        }
    }

    pub fn see(&mut self, pod: &Value) {
        let [stopped, reason] =
            ["stopped", "reason"].map(|key| &pod["metadata"]["annotations"][format!("{NAME}/{key}")]);
        self.waited_on_submit_limit |= reason == "AssocMaxSubmitJobLimit";
        self.seen =
            json!({ "node": pod["spec"]["nodeName"], "stopped": stopped, "reason": reason, "status": pod["status"] });
    }

    pub fn is_over(&self) -> bool {
        self.gone || matches!(self.seen["status"]["phase"].as_str(), Some("Succeeded" | "Failed"))
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct LoggedFault {
    pub fault: Fault,
    pub from: u64,
    pub to: u64,
}

impl Display for LoggedFault {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} at {} for {} s",
            self.fault,
            time_of_day(self.from),
            self.to - self.from
        )
    }
}

#[derive(Debug, Clone)]
pub struct LoggedSuspension {
    pub job: String,
    pub from: u64,
    pub to: u64,
    pub meanwhile: Meanwhile,
}

/// In UTC, as the lab's logs have it.
pub fn time_of_day(time: u64) -> String {
    format!("{:02}:{:02}:{:02}", time / 3600 % 24, time / 60 % 60, time % 60)
}

#[derive(Debug, Clone)]
pub struct AccountedJob {
    pub id: String,
    pub title: String,
    pub user: String,
    /// Its first word.
    pub state: String,
    pub start: u64,
    /// For a job that Slurm ended, when it began to.
    pub end: Option<u64>,
    pub nodes: String,
}

impl AccountedJob {
    pub const FIELDS: &str = "JobID,User,State,Start,End,NodeList,JobName";

    /// Nothing for a job that never ran.
    pub fn parse(row: &str) -> Option<Self> {
        let [id, user, state, start, end, nodes, name] = row.split('|').collect::<Vec<_>>()[..] else {
            panic!("not a row of sacct: {row}")
        };
        Some(Self {
            id: id.to_owned(),
            title: name.split('.').next()?.to_owned(),
            user: user.to_owned(),
            state: state.split(' ').next()?.to_owned(),
            start: start.parse().ok()?,
            end: end.parse().ok(),
            nodes: nodes.starts_with("node").then(|| nodes.to_owned())?,
        })
    }

    pub fn is_on(&self, node: &str) -> bool {
        self.nodes == node || self.nodes == "node[1-2]"
    }
}

/// What `tests/soak/*.sh` wrote. Pods go by their UIDs, and batch jobs as `batch-ID`.
#[derive(Debug, Default)]
pub struct Records {
    pub starts: Vec<Start>,
    pub last_alive: HashMap<String, u64>,
    /// The seconds in which each app worked.
    pub ticks: HashMap<String, Vec<u64>>,
    pub done: HashSet<String>,
    pub overlaps: Vec<Overlap>,
    pub batch_jobs: usize,
}

#[derive(Debug, Clone)]
pub struct Start {
    pub uid: String,
    pub time: u64,
    pub node: String,
    pub job: String,
    pub gpus: String,
}

#[derive(Debug, Clone)]
pub struct Overlap {
    pub newcomer: String,
    pub holder: String,
    pub time: u64,
    pub node: String,
    pub gpu: String,
    /// The holder was gone within half a second.
    pub brief: bool,
}

impl Records {
    pub fn parse(text: &str) -> Self {
        let mut records = Self::default();
        for line in text.lines() {
            let number = |word: &str| word.parse().unwrap_or_else(|_| panic!("a torn record: {line}"));
            match line.split(' ').collect::<Vec<_>>()[..] {
                ["app", uid, time, node, job, gpus] => {
                    records.last_alive.insert(uid.into(), number(time));
                    records.starts.push(Start {
                        uid: uid.into(),
                        time: number(time),
                        node: node.into(),
                        job: job.into(),
                        gpus: gpus.into(),
                    });
                }
                ["alive", uid, time] => {
                    records.last_alive.insert(uid.into(), number(time));
                    records.ticks.entry(uid.into()).or_default().push(number(time));
                }
                ["done", uid] => drop(records.done.insert(uid.into())),
                ["batch", _] => records.batch_jobs += 1,
                ["overlap", newcomer, time, node, gpu, holder] => records.overlaps.push(Overlap {
                    newcomer: newcomer.into(),
                    holder: holder.into(),
                    time: number(time),
                    node: node.into(),
                    gpu: gpu.into(),
                    brief: false,
                }),
                ["brief", newcomer, gpu] => (records.overlaps.iter_mut())
                    .filter(|overlap| overlap.newcomer == newcomer && overlap.gpu == gpu)
                    .for_each(|overlap| overlap.brief = true),
                _ => panic!("a torn record: {line}"),
            }
        }
        records
    }
}
