//! Slurm's partitions, and what each allows.

use super::{Node, field, list, number};
use crate::api::request::{Request, SlurmOption};
use crate::units::duration;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Partition {
    pub name: String,
    pub default: bool,
    /// Whether it is up, and open to every account.
    pub open: bool,
    pub tier: u32,
    pub is_up: bool,
    /// Whether a partition of a higher tier can preempt its jobs.
    pub is_preemptible: bool,
    /// Whether a job that is preempted is suspended, and later runs on.
    pub suspends: bool,
    /// Its own `OverTimeLimit`, if it has one.
    pub over_time_minutes: Option<u32>,
    pub most_minutes: u64,
    pub default_memory: DefaultMemory,
    pub most_memory: MostMemory,
    most_nodes: u32,
    accounts: Access,
    qos: Access,
}

/// What a job gets that asks for no memory, in MiB.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct DefaultMemory {
    per_gpu: Option<u64>,
    per_cpu: Option<u64>,
    per_node: Option<u64>,
}

impl DefaultMemory {
    pub(super) fn parse<'a>(setting: impl Fn(&str) -> Option<&'a str>) -> Self {
        let amount = |text: Option<&str>| text?.parse().ok().filter(|mib| *mib > 0);
        let mut defaults = setting("JobDefaults").into_iter().flat_map(|list| list.split(','));
        Self {
            per_gpu: amount(defaults.find_map(|entry| entry.strip_prefix("DefMemPerGPU="))),
            per_cpu: amount(setting("DefMemPerCPU")),
            per_node: amount(setting("DefMemPerNode")),
        }
    }

    /// A partition's, where it sets none, is the cluster's.
    #[must_use]
    pub fn or(self, cluster: Self) -> Self {
        Self {
            per_gpu: self.per_gpu.or(cluster.per_gpu),
            ..if self.per_cpu.or(self.per_node).is_some() {
                self
            } else {
                cluster
            }
        }
    }

    /// Nothing if that is the whole node's.
    pub fn mib_for(self, request: &Request) -> Option<u64> {
        let times = |each: Option<u64>, count: u64| each?.checked_mul(count).filter(|mib| *mib > 0);
        times(self.per_gpu, request.gpu_count())
            .or(times(self.per_cpu, request.cpus()))
            .or(self.per_node)
    }
}

/// `MaxMemPerCPU` or `MaxMemPerNode`, in MiB.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct MostMemory {
    per_cpu: Option<u64>,
    per_node: Option<u64>,
}

impl MostMemory {
    pub(super) fn parse<'a>(setting: impl Fn(&str) -> Option<&'a str>) -> Self {
        let [per_cpu, per_node] =
            ["MaxMemPerCPU", "MaxMemPerNode"].map(|name| setting(name)?.parse().ok().filter(|mib| *mib > 0));
        Self { per_cpu, per_node }
    }

    /// A partition's, where it sets none, is the cluster's.
    #[must_use]
    pub fn or(self, cluster: Self) -> Self {
        if self == Self::default() { cluster } else { self }
    }

    /// Slurm gives a job more CPUs where its memory needs them.
    pub fn mib_on(self, node: &Node) -> u64 {
        let most = self.per_node.or(self.per_cpu.map(|mib| mib.saturating_mul(node.cpus)));
        most.unwrap_or(u64::MAX).min(node.memory_mib)
    }
}

/// A partition's `Allow…` and `Deny…` lists of one kind. An empty one has no effect.
#[derive(Debug, Clone, PartialEq, Eq)]
struct Access {
    allowed: Vec<String>,
    denied: Vec<String>,
}

impl Access {
    fn parse(line: &str, allow: &str, deny: &str) -> Self {
        let names = |key| {
            Some(list(line, key))
                .filter(|names| *names != ["ALL"])
                .unwrap_or_default()
        };
        Self {
            allowed: names(allow),
            denied: names(deny),
        }
    }

    /// Nothing if that depends on the user's default, which we do not know.
    fn admits(&self, name: Option<&String>) -> Option<bool> {
        let has = |list: &[String], name: &str| list.iter().any(|listed| listed.eq_ignore_ascii_case(name));
        match name {
            Some(name) if self.allowed.is_empty() => Some(!has(&self.denied, name)),
            Some(name) => Some(has(&self.allowed, name)),
            None => self.allowed.is_empty().then_some(true),
        }
    }
}

/// Reads a value of `OverTimeLimit`.
pub(super) fn over_time_minutes(text: &str) -> Option<u32> {
    text.parse().ok().or((text == "UNLIMITED").then_some(u32::MAX))
}

impl Partition {
    pub(super) fn parse(line: &str) -> Option<Self> {
        let allows_all = |key| field(line, key).is_none_or(|value| value == "ALL");
        let is_up = field(line, "State").is_none_or(|state| state == "UP");
        let preempt_modes = list(line, "PreemptMode");
        let has_mode = |mode: &str| preempt_modes.iter().any(|it| it == mode);
        Some(Self {
            name: field(line, "PartitionName")?.to_owned(),
            default: field(line, "Default") == Some("YES"),
            open: is_up && allows_all("AllowGroups") && allows_all("AllowAccounts"),
            tier: number(line, "PriorityTier").unwrap_or(1),
            is_up,
            suspends: has_mode("SUSPEND"),
            is_preemptible: ["CANCEL", "REQUEUE", "SUSPEND"].into_iter().any(has_mode),
            over_time_minutes: field(line, "OverTimeLimit").and_then(over_time_minutes),
            most_minutes: field(line, "MaxTime")
                .and_then(duration::parse)
                .map_or(u64::MAX, |time| time.as_secs() / 60),
            default_memory: DefaultMemory::parse(|key| field(line, key)),
            most_memory: MostMemory::parse(|key| field(line, key)),
            most_nodes: number(line, "MaxNodes").unwrap_or(u32::MAX),
            accounts: Access::parse(line, "AllowAccounts", "DenyAccounts"),
            qos: Access::parse(line, "AllowQos", "DenyQos"),
        })
    }

    /// Whether its limits allow the request, or nothing if only Slurm can tell.
    pub(super) fn allows(&self, request: &Request) -> Option<bool> {
        let account = request.options.get(&SlurmOption::Account);
        let answers = [
            Some(u64::from(request.minutes.unwrap_or(0)) <= self.most_minutes),
            Some(request.nodes() <= self.most_nodes),
            self.accounts.admits(account),
            self.qos.admits(request.options.get(&SlurmOption::Qos)),
            // Closed by `AllowGroups`.
            (self.open || !self.is_up || !self.accounts.allowed.is_empty()).then_some(true),
        ];
        match answers.contains(&Some(false)) {
            true => Some(false),
            false => (!answers.contains(&None)).then_some(true),
        }
    }
}
