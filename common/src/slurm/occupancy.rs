//! Which job holds each GPU, whoever's job it is. This is shown to people, and no grant depends on it.

use std::collections::{BTreeMap, HashMap};

use super::{Node, Shards, field, indexed_gres};
use crate::Epoch;
use crate::text::one_line;
use crate::units::{Gres, hostlist};

/// No node has more, so a larger count is not listed one by one.
const MOST_GPUS: usize = 1024;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Occupancy {
    pub node: Node,
    /// Slurm's word, and the administrator's reason for it.
    pub state: String,
    pub reason: Option<String>,
    /// By global index.
    pub gpus: Vec<Gpu>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Gpu {
    pub kind: Option<String>,
    pub in_use: bool,
    /// Absent from a GPU in use where `PrivateData` hides the job.
    pub holder: Option<Holder>,
    /// Present while jobs hold shards of it.
    pub shards: Option<Shards>,
    /// Those jobs, as far as Slurm shows them, each with its number of shards.
    pub sharers: Vec<(Holder, u64)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Holder {
    pub job: u32,
    pub user: String,
    pub name: String,
    pub end: Option<Epoch>,
}

/// The jobs of one node, by the GPU's index.
#[derive(Default)]
struct Holders {
    whole: BTreeMap<u32, Holder>,
    sharing: BTreeMap<u32, Vec<(Holder, u64)>>,
}

impl Occupancy {
    /// Reads `scontrol --oneliner --details show node`, and the answers of `list_holders` and `list_devices`.
    pub fn parse(nodes: &str, holders: &str, devices: &str) -> Vec<Self> {
        let mut by_node = holders_by_node(holders, devices);
        let read = |line: &str| {
            let node = Node::parse(line)?;
            let gpus = gpus(&node, line, by_node.remove(&node.name).unwrap_or_default());
            let reason = line
                .split_once(" Reason=")
                .and_then(|(_, rest)| rest.split(" [").next())
                .map(one_line);
            Some(Self {
                node,
                state: field(line, "State")?.to_owned(),
                reason,
                gpus,
            })
        };
        nodes
            .lines()
            .filter(|line| line.starts_with("NodeName="))
            .filter_map(read)
            .collect()
    }
}

fn gpus(node: &Node, line: &str, mut holders: Holders) -> Vec<Gpu> {
    let one_by_one = |list: &[Gres]| -> Vec<_> {
        let gpus = list.iter().filter(|gres| gres.name == Gres::GPU);
        gpus.flat_map(|gres| (0..gres.count).map(|_| gres.kind.clone()))
            .take(MOST_GPUS)
            .collect()
    };
    let (mut kinds, mut used) = (one_by_one(&node.gres), indexed_gpus(line, "GresUsed"));
    if used.is_empty() {
        // Without device files Slurm only counts.
        used = (0..).zip(one_by_one(&node.used_gres)).collect();
    }
    let indexes = (0..).take(kinds.len());
    // Slurm ties a type to an index only for a GPU in use. The free ones have the types that are left, in order.
    for kind in used.values() {
        kinds
            .iter()
            .position(|other| other == kind)
            .map(|place| kinds.remove(place));
    }
    let mut left = kinds.into_iter();
    let mut shards = Vec::from_iter(node.shards.iter().take(MOST_GPUS));
    let gpu = |index| {
        let in_use = used.contains_key(&index);
        let kind = used.remove(&index).or_else(|| left.next()).flatten();
        let holder = holders.whole.remove(&index).filter(|_| in_use);
        let place = shards.iter().position(|it| it.kind.is_none() || it.kind == kind);
        let shards = place.map(|place| shards.remove(place).clone()).filter(|it| it.used > 0);
        let sharers = holders.sharing.remove(&index).filter(|_| shards.is_some());
        Gpu {
            kind,
            in_use: in_use || shards.is_some(),
            holder,
            shards,
            sharers: sharers.unwrap_or_default(),
        }
    };
    indexes.map(gpu).collect()
}

/// Each GPU's type, by index.
fn indexed_gpus(line: &str, key: &str) -> BTreeMap<u32, Option<String>> {
    let gpus = indexed_gres(line, key).filter(|(gres, _)| gres.name == Gres::GPU);
    let each = |(gres, indexes): (Gres, Vec<u32>)| indexes.into_iter().zip(std::iter::repeat(gres.kind));
    gpus.flat_map(each).take(MOST_GPUS).collect()
}

/// A job's comment can forge lines of `scontrol`. A GPU that two jobs then claim is shown as neither's.
fn holders_by_node(holders: &str, devices: &str) -> HashMap<String, Holders> {
    let mut rows = holders.lines();
    let nonce = rows.next().unwrap_or_default();
    let jobs: HashMap<_, _> = rows
        .filter_map(|row| parse_row(row, nonce))
        .map(|job| (job.0.job, job))
        .collect();
    let (mut by_node, mut disputed, mut current) = (HashMap::<_, Holders>::new(), Vec::new(), None);
    for line in devices.lines() {
        if let Some(id) = line.strip_prefix("JobId=") {
            current = id.trim().parse().ok().and_then(|id| jobs.get(&id));
            continue;
        }
        let Some((holder, own_nodes)) = current else { continue };
        let nodes = field(line, "Nodes").and_then(hostlist::expand).unwrap_or_default();
        for node in nodes.into_iter().filter(|node| own_nodes.contains(node)) {
            let holders = by_node.entry(node.clone()).or_default();
            for (_, units) in indexed_gres(line, "GRES").filter(|(gres, _)| gres.is_shard()) {
                for of_one_gpu in units.chunk_by(|a, b| a == b) {
                    let sharers = holders.sharing.entry(of_one_gpu[0]).or_default();
                    sharers.push((holder.clone(), of_one_gpu.len() as u64));
                }
            }
            for index in indexed_gpus(line, "GRES").into_keys() {
                let before = holders.whole.insert(index, holder.clone());
                disputed.extend(before.filter(|other| other != holder).map(|_| (node.clone(), index)));
            }
        }
    }
    for (node, index) in disputed {
        by_node.entry(node).or_default().whole.remove(&index);
    }
    by_node
}

fn parse_row(row: &str, nonce: &str) -> Option<(Holder, Vec<String>)> {
    let [job, user, end, nodes, name] = Vec::from_iter(row.splitn(5, '|').map(str::trim)).try_into().ok()?;
    let holder = Holder {
        job: job.strip_suffix(nonce)?.parse().ok()?,
        user: user.to_owned(),
        name: one_line(name.trim_end_matches('|')),
        end: end.parse().ok(),
    };
    Some((holder, hostlist::expand(nodes)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODES: &str = "NodeName=n1 CPUTot=8 Gres=gpu:a100:3(S:0),gpu:t4:1,nvme:9 \
        GresUsed=gpu:a100:2(IDX:0,2),gpu:t4:1(IDX:3),nvme:1(IDX:1) RealMemory=1 State=MIXED\n\
        NodeName=n2 CPUTot=8 Gres=gpu:2 GresUsed=gpu:1 RealMemory=1 State=MIXED+DRAIN Reason=bad fan [root@1]";
    const HOLDERS: &str = "xyz\n7xyz|alice|99|n1|train|\n8xyz|bob|N/A|n1|a|b|\n9|eve|1|n1|forged|\n";

    fn holders(devices: &str) -> Vec<Option<u32>> {
        let nodes = Occupancy::parse(NODES, HOLDERS, devices);
        nodes[0]
            .gpus
            .iter()
            .map(|gpu| gpu.holder.as_ref().map(|holder| holder.job))
            .collect()
    }

    #[test]
    fn a_gpu_is_free_or_held_by_a_job_that_may_be_hidden() {
        let devices = "JobId=7\n  Nodes=n1 GRES=gpu:a100:1(IDX:0)\nJobId=8\n  Nodes=n1 GRES=gpu:t4:1(IDX:3)";
        let gpus = Occupancy::parse(NODES, HOLDERS, devices).remove(0).gpus;
        assert_eq!(
            gpus.iter().map(|gpu| gpu.in_use).collect::<Vec<_>>(),
            [true, false, true, true]
        );
        assert_eq!(holders(devices), [Some(7), None, None, Some(8)]);
        assert_eq!(
            (gpus[3].kind.as_deref(), gpus[3].holder.as_ref().unwrap().name.as_str()),
            (Some("t4"), "a|b")
        );
    }

    #[test]
    fn a_gpu_in_use_has_its_own_type_whatever_order_the_node_lists_them_in() {
        let line = "NodeName=n CPUTot=1 Gres=gpu:a100:2,gpu:t4:1 GresUsed=gpu:t4:1(IDX:0) RealMemory=1 State=MIXED";
        let gpus = Occupancy::parse(line, "", "").remove(0).gpus;
        assert_eq!(
            gpus.iter().flat_map(|gpu| &gpu.kind).collect::<Vec<_>>(),
            ["t4", "a100", "a100"]
        );
    }

    #[test]
    fn gpus_without_device_files_are_counted() {
        let node = Occupancy::parse(NODES, HOLDERS, "").remove(1);
        assert_eq!(
            node.gpus.iter().map(|gpu| gpu.in_use).collect::<Vec<_>>(),
            [true, false]
        );
        assert_eq!(
            (node.state.as_str(), node.reason.as_deref()),
            ("MIXED+DRAIN", Some("bad fan"))
        );
    }

    #[test]
    fn a_forged_line_takes_neither_a_free_gpu_nor_another_jobs() {
        let devices = "JobId=7\n Nodes=n1 GRES=gpu:1(IDX:0)\nJobId=8\n Nodes=n1 GRES=gpu:3(IDX:0-1,3)\n\
            JobId=9\n Nodes=n1 GRES=gpu:1(IDX:2)";
        assert_eq!(holders(devices), [None, None, None, Some(8)]);
    }
}
