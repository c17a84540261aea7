//! The cluster as `scontrol` shows it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::partition::{MostMemory, over_time_minutes};
use super::{DefaultMemory, Partition, features, field, list, number, only, shard_counts};
use crate::Epoch;
use crate::api::request::{Request, SlurmOption};
use crate::budget::Budget;
use crate::units::Gres;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ClusterInfo {
    pub nodes: BTreeMap<String, Node>,
    pub partitions: Vec<Partition>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Node {
    pub name: String,
    pub hostname: Option<String>,
    pub partitions: Vec<String>,
    /// Whether it takes new jobs.
    pub available: bool,
    /// Slurm fills the nodes with the lowest first.
    pub weight: u32,
    /// Its place in Slurm's list, which goes by name or by topology. Of like nodes, Slurm fills the first.
    pub position: usize,
    pub cpus: u64,
    pub used_cpus: u64,
    pub memory_mib: u64,
    pub used_memory_mib: u64,
    pub gres: Vec<Gres>,
    pub used_gres: Vec<Gres>,
    /// One for each GPU, in the order of the types.
    pub shards: Vec<Shards>,
    pub features: Vec<String>,
    /// Whether a reservation holds it now.
    pub is_reserved: bool,
    /// Whether backfill keeps what is free of it for a job that waits.
    pub is_planned: bool,
    /// That reservation's name, which Slurm tells from 23.02.
    pub reservation: Option<String>,
}

/// The shards of one GPU.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Shards {
    pub kind: Option<String>,
    pub used: u64,
    pub all: u64,
}

impl Shards {
    pub fn free(&self) -> u64 {
        self.all.saturating_sub(self.used)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Config {
    pub cluster: String,
    pub version: String,
    /// Where the controller has `slurm.conf`.
    pub path: String,
    pub kill_wait_seconds: i64,
    pub over_time_minutes: u32,
    /// Whether a partition's tier decides which job preempts which.
    pub preempts_by_partition: bool,
    pub can_preempt: bool,
    /// Whether accounting keeps a job's comment.
    pub stores_comments: bool,
    /// Whether nodes run a Prolog that the queue does not show. It shows one only under `PrologFlags=Alloc`.
    pub hides_prolog: bool,
    /// The UID of `SlurmUser`.
    pub slurm_uid: Option<u32>,
    pub default_memory: DefaultMemory,
    pub most_memory: MostMemory,
    /// Whether a job is held to its memory, by the controller's `cgroup.conf`.
    pub constrains_memory: bool,
}

impl Config {
    pub fn budget(&self) -> Budget {
        Budget {
            kill_wait: self.kill_wait_seconds,
        }
    }

    /// Reads `scontrol show config`.
    pub fn parse(text: &str) -> Option<Self> {
        let setting = |name: &str| {
            let mut settings = text.lines().filter_map(|line| line.split_once('='));
            settings
                .find(|(key, _)| key.trim() == name)?
                .1
                .split_whitespace()
                .next()
        };
        let prolog = setting("Prolog").or(setting("Prolog[0]"));
        let has_flag = |flag| setting("PrologFlags").is_some_and(|flags| flags.split(',').any(|it| it == flag));
        Some(Self {
            hides_prolog: prolog.is_some_and(|path| path != "(null)") && (!has_flag("Alloc") || has_flag("NoHold")),
            cluster: setting("ClusterName")?.to_owned(),
            version: setting("SLURM_VERSION")?.to_owned(),
            path: setting("SLURM_CONF").unwrap_or_default().to_owned(),
            kill_wait_seconds: setting("KillWait")?.parse::<u16>().ok()?.into(),
            over_time_minutes: setting("OverTimeLimit").and_then(over_time_minutes).unwrap_or(0),
            preempts_by_partition: setting("PreemptType").is_some_and(|kind| kind.ends_with("partition_prio")),
            can_preempt: setting("PreemptType").is_some_and(|kind| kind != "(null)" && !kind.ends_with("none")),
            stores_comments: setting("AccountingStoreFlags").is_some_and(|flags| flags.contains("job_comment")),
            slurm_uid: setting("SlurmUser").and_then(|user| user.split(['(', ')']).nth(1)?.parse().ok()),
            default_memory: DefaultMemory::parse(setting),
            most_memory: MostMemory::parse(setting),
            constrains_memory: setting("ConstrainRAMSpace") == Some("yes")
                && setting("TaskPlugin").is_some_and(|plugins| plugins.contains("cgroup")),
        })
    }

    /// For how long Slurm lets a job of this partition run past its time limit.
    pub fn over_time_seconds(&self, info: &ClusterInfo, partition: Option<&str>) -> Epoch {
        let partition = info.partitions.iter().find(|it| Some(it.name.as_str()) == partition);
        60 * Epoch::from(
            partition
                .and_then(|it| it.over_time_minutes)
                .unwrap_or(self.over_time_minutes),
        )
    }
}

impl ClusterInfo {
    /// Reads `scontrol --oneliner --details show node` and `show partition`.
    pub fn parse(nodes: &str, partitions: &str) -> Self {
        let nodes = nodes
            .lines()
            .filter(|line| line.starts_with("NodeName="))
            .filter_map(Node::parse)
            .enumerate()
            .map(|(position, node)| Node { position, ..node });
        let partitions = partitions.lines().filter(|line| line.starts_with("PartitionName="));
        Self {
            nodes: nodes.map(|node| (node.name.clone(), node)).collect(),
            partitions: partitions.filter_map(Partition::parse).collect(),
        }
    }

    /// Slurm's node for a Kubernetes name. One of the two may carry a domain that the other lacks.
    pub fn find_node(&self, name: &str) -> Option<&Node> {
        self.find_directly(name)
            .or_else(|| find_among(self.nodes.values(), name))
    }

    fn find_directly(&self, name: &str) -> Option<&Node> {
        self.nodes.get(name).or_else(|| self.nodes.get(short(name)))
    }
}

fn short(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}

fn find_among<'a>(nodes: impl Iterator<Item = &'a Node>, name: &str) -> Option<&'a Node> {
    let is_short_for = |one: &str, long: &str| short(long).eq_ignore_ascii_case(one) || one == long;
    let answers_to = |own: &str| is_short_for(own, name) || is_short_for(name, own);
    let found = nodes.filter(|node| answers_to(&node.name) || node.hostname.as_deref().is_some_and(answers_to));
    // A guess between two nodes would hand out the wrong machine's GPUs.
    only(found)
}

/// Does what [`ClusterInfo::find_node`] does for many names, without a search of all nodes for each.
#[derive(Debug)]
pub struct NodeIndex<'a> {
    info: &'a ClusterInfo,
    by_short_name: HashMap<String, Vec<&'a Node>>,
}

impl<'a> NodeIndex<'a> {
    pub fn new(info: &'a ClusterInfo) -> Self {
        let mut by_short_name: HashMap<_, Vec<_>> = HashMap::new();
        for node in info.nodes.values() {
            let names = [&node.name].into_iter().chain(&node.hostname);
            for name in BTreeSet::from_iter(names.map(|name| short(name).to_ascii_lowercase())) {
                by_short_name.entry(name).or_default().push(node);
            }
        }
        Self { info, by_short_name }
    }

    pub fn find(&self, name: &str) -> Option<&'a Node> {
        let alike = || self.by_short_name.get(&short(name).to_ascii_lowercase());
        self.info
            .find_directly(name)
            .or_else(|| find_among(alike()?.iter().copied(), name))
    }
}

impl Node {
    pub(super) fn parse(line: &str) -> Option<Self> {
        const CLOSED: [&str; 7] = [
            "DOWN",
            "DRAIN",
            "FAIL",
            "FUTURE",
            "MAINTENANCE",
            "NOT_RESPONDING",
            "INVALID_REG",
        ];
        let printed = |key| Gres::parse_printed(field(line, key).unwrap_or_default());
        let gres = |key| printed(key).map(|(gres, _)| gres).collect();
        let mut flags = field(line, "State")?.split('+').map(|flag| flag.trim_end_matches('*'));
        let shards = printed("GresUsed").filter(|(gres, _)| gres.is_shard());
        let shards = shards.flat_map(|(gres, detail)| {
            shard_counts(detail).map(move |(used, all)| Shards {
                kind: gres.kind.clone(),
                used,
                all,
            })
        });
        Some(Self {
            name: field(line, "NodeName")?.to_owned(),
            hostname: field(line, "NodeHostName").map(str::to_owned),
            partitions: list(line, "Partitions"),
            available: !flags.clone().any(|flag| CLOSED.contains(&flag)),
            weight: number(line, "Weight").unwrap_or(1),
            position: 0,
            cpus: number(line, "CPUEfctv").or_else(|| number(line, "CPUTot"))?,
            used_cpus: number(line, "CPUAlloc").unwrap_or(0),
            memory_mib: number::<u64>(line, "RealMemory")?.saturating_sub(number(line, "MemSpecLimit").unwrap_or(0)),
            used_memory_mib: number(line, "AllocMem").unwrap_or(0),
            gres: gres("Gres"),
            used_gres: gres("GresUsed"),
            shards: shards.collect(),
            features: list(line, "AvailableFeatures"),
            is_planned: flags.clone().any(|flag| flag == "PLANNED"),
            is_reserved: flags.any(|flag| flag == "RESERVED"),
            reservation: field(line, "ReservationName").map(str::to_owned),
        })
    }

    /// The GPUs of which a job holds a shard. No job can have one of those whole.
    pub fn shared_gpus(&self) -> u64 {
        self.shards.iter().filter(|gpu| gpu.used > 0).count() as u64
    }

    /// The GPUs that no job has whole, with their places in `shards`.
    pub fn open_shards(&self) -> impl Iterator<Item = (usize, &Shards)> {
        let whole = self.used_gres.iter().filter(|gres| gres.name == Gres::GPU);
        let whole = whole.fold(0, |sum, gres| gres.count.saturating_add(sum));
        let of = |is_shared| {
            self.shards
                .iter()
                .enumerate()
                .filter(move |(_, gpu)| (gpu.used > 0) == is_shared)
        };
        of(true).chain(of(false).skip(whole.try_into().unwrap_or(usize::MAX)))
    }

    /// To Slurm a MIG device is a GPU like any other, so a job that names no type could get one.
    pub fn may_give_a_slice_for(&self, request: &Request) -> bool {
        let is_untyped = |gres: &Gres| gres.name == Gres::GPU && gres.kind.is_none();
        request.all_gres().any(is_untyped) && self.gres.iter().any(Gres::is_slice)
    }

    pub fn is_in(&self, partition: &str) -> bool {
        self.partitions.iter().any(|own| own == partition)
    }

    /// False only if it surely lacks what the request's `constraint` asks for.
    pub fn has_features_for(&self, request: &Request) -> bool {
        let constraint = request.options.get(&SlurmOption::Constraint);
        constraint.is_none_or(|constraint| features::may_meet(&self.features, constraint))
    }

    /// Whether the node, if it were empty, could run one pod of the request.
    pub fn could_serve(&self, request: &Request) -> bool {
        self.partitions.iter().any(|name| request.may_use_partition(name))
            && request.cpus() <= self.cpus
            && request.memory_mib.is_none_or(|mib| mib <= self.memory_mib)
            && request.all_gres().all(|gres| gres.count <= gres.count_in(&self.gres))
            && !self.may_give_a_slice_for(request)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cluster() -> ClusterInfo {
        ClusterInfo::parse(
            "NodeName=gpu1 CPUAlloc=2 CPUEfctv=62 CPUTot=64 Gres=gpu:a100:4(S:0-1) GresUsed=gpu:a100:1(IDX:0) \
             NodeHostName=gpu1 OS=Linux 6.1 #1 RealMemory=1000 AllocMem=10 State=MIXED Partitions=main,urgent\n\
             NodeName=cpu1.a.example CPUTot=8 Gres=(null) RealMemory=1 State=IDLE+DRAIN Partitions=urgent,slow \
             Reason=CPUTot=999 Gres=gpu:9\n\
             NodeName=twin.a CPUTot=8 RealMemory=1 State=IDLE\nNodeName=twin.b CPUTot=8 RealMemory=1 State=IDLE",
            "PartitionName=urgent Default=NO PriorityTier=10 State=UP\nPartitionName=main Default=YES State=UP\n\
             PartitionName=slow Default=NO PriorityTier=1 State=UP",
        )
    }

    #[test]
    fn memory_is_constrained_only_by_the_cgroup_plugin() {
        let constrains = |(plugins, word)| {
            let text = "ClusterName = a\nSLURM_VERSION = 1\nKillWait = 30 sec";
            let text = format!("{text}\nTaskPlugin = {plugins}\nConstrainRAMSpace = {word}");
            Config::parse(&text).unwrap().constrains_memory
        };
        let sites = [
            ("task/affinity,task/cgroup", "yes"),
            ("cgroup", "no"),
            ("affinity", "yes"),
        ];
        assert_eq!(sites.map(constrains), [true, false, false]);
    }

    #[test]
    fn a_prolog_is_hidden_unless_the_job_is_held_for_it() {
        let hides = |lines: &str| {
            let config = format!("ClusterName = a\nSLURM_VERSION = 1\nKillWait = 30 sec\n{lines}");
            Config::parse(&config).unwrap().hides_prolog
        };
        assert!(hides("Prolog = /p\nPrologFlags = (null)") && hides("Prolog[0] = /p\nPrologFlags = Alloc,NoHold"));
        assert!(!hides("Prolog = (null)") && !hides("Prolog[0] = /p\nPrologFlags = Alloc,Contain"));
    }

    #[test]
    fn free_text_does_not_change_a_node() {
        let node = &cluster().nodes["cpu1.a.example"];
        assert_eq!((node.cpus, node.gres.len(), node.available), (8, 0, false));
    }

    #[test]
    fn a_gpu_with_a_shard_in_use_is_counted() {
        let line =
            "NodeName=n CPUTot=1 RealMemory=1 State=MIXED GresUsed=gpu:a100:0(IDX:N/A),shard:a100:3(2/4,0/4,1/4)";
        assert_eq!(Node::parse(line).unwrap().shared_gpus(), 2);
    }

    #[test]
    fn a_whole_gpu_on_a_node_with_shards_is_counted_once() {
        let line = "NodeName=n CPUTot=1 RealMemory=1 State=MIXED GresUsed=gpu:a100:1(IDX:0),shard:a100:1(-/4,1/4,0/4)";
        let node = Node::parse(line).unwrap();
        assert_eq!((node.used_gres[0].count, node.shared_gpus()), (1, 1));
        assert_eq!(Vec::from_iter(node.open_shards().map(|(_, gpu)| gpu.free())), [3, 4]);
    }

    #[test]
    fn a_short_name_and_a_full_one_are_the_same_node() {
        let cluster = cluster();
        let found = |name| {
            assert_eq!(NodeIndex::new(&cluster).find(name), cluster.find_node(name));
            cluster.find_node(name).map(|node| node.name.as_str())
        };
        assert_eq!(found("gpu1.lab.example"), Some("gpu1"));
        assert_eq!(found("cpu1"), Some("cpu1.a.example"));
        assert_eq!(found("cpu1.b.example"), None);
        assert_eq!(found("twin"), None);
    }

    #[test]
    fn the_default_partition_is_chosen_where_it_holds_the_node() {
        let cluster = cluster();
        let chosen = |name: &str| {
            cluster
                .partition_for_request(&Request::default(), &[&cluster.nodes[name]])
                .map(|p| p.name.as_str())
        };
        assert_eq!(
            (chosen("gpu1"), chosen("cpu1.a.example"), chosen("twin.a")),
            (Some("main"), Some("slow"), None)
        );
    }
}
