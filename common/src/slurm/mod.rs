//! Slurm's commands, and the parsers of what they print.

mod allocation;
mod cluster;
mod features;
pub mod history;
mod job;
pub mod keeper;
mod occupancy;
mod partition;
mod partition_choice;
pub mod reply;
pub mod sbatch;
pub mod script;
mod terms;
mod user;

pub use allocation::Allocation;
pub use cluster::{ClusterInfo, Config, Node, NodeIndex, Shards};
pub use job::{Job, JobName, JobPhase, JobState};
pub use occupancy::{Gpu, Holder, Occupancy};
pub use partition::{DefaultMemory, Partition};
pub use terms::Terms;
pub use user::{Account, AdminLevel};

use crate::units::{Gres, hostlist};

/// The value of the first `key=value` word. Free text comes late in Slurm's lines, so it cannot stand in.
fn field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    let value = line
        .split_whitespace()
        .find_map(|word| word.strip_prefix(key)?.strip_prefix('='));
    value.filter(|value| !matches!(*value, "" | "(null)" | "N/A"))
}

fn number<T: std::str::FromStr>(line: &str, key: &str) -> Option<T> {
    field(line, key)?.parse().ok()
}

/// No GPU has more shards, and no node more GPUs. It bounds what a forged line can cost.
const MOST_UNITS: usize = 4096;

/// The resources in a field, each with the indexes of its devices where Slurm tells them. A GPU's is there once for each
/// of its shards.
fn indexed_gres(line: &str, key: &str) -> impl Iterator<Item = (Gres, Vec<u32>)> {
    Gres::parse_printed(field(line, key).unwrap_or_default()).map(|(gres, detail)| {
        let counts = match detail.strip_prefix("IDX:").and_then(hostlist::indexes) {
            Some(indexes) if !gres.is_shard() => return (gres, indexes),
            // Before 23.11, when a job's shards were all on one GPU.
            Some(indexes) => Vec::from_iter(indexes.first().map(|index| (*index, gres.count))),
            None => Vec::from_iter((0..).zip(shard_counts(detail).map(|(used, _)| used))),
        };
        let units = counts
            .into_iter()
            .flat_map(|(index, count)| (0..count).map(move |_| index));
        (gres, units.take(MOST_UNITS).collect())
    })
}

/// Reads such as `2/4,0/4`: the used and all shards of each GPU. From 26.05, `-/4` is a GPU that a job has whole.
fn shard_counts(detail: &str) -> impl Iterator<Item = (u64, u64)> {
    let pairs = detail.split(',').filter_map(|pair| pair.split_once('/'));
    pairs.map(|(used, all)| (used.parse().unwrap_or(0), all.parse().unwrap_or(0)))
}

/// Nothing if there are several.
fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}

fn list(line: &str, key: &str) -> Vec<String> {
    let items = field(line, key).into_iter().flat_map(|items| items.split(','));
    items.map(str::to_owned).collect()
}
