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
pub use cluster::{ClusterInfo, Config, Node, NodeIndex};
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

/// The resources in a field, each with the indexes of its devices where Slurm tells them.
fn indexed_gres(line: &str, key: &str) -> impl Iterator<Item = (Gres, Vec<u32>)> {
    let indexes = |detail: &str| hostlist::indexes(detail.strip_prefix("IDX:")?);
    let listed = Gres::parse_printed(field(line, key).unwrap_or_default());
    listed.map(move |(gres, detail)| (gres, indexes(detail).unwrap_or_default()))
}

/// Nothing if there are several.
fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}

fn list(line: &str, key: &str) -> Vec<String> {
    let items = field(line, key).into_iter().flat_map(|items| items.split(','));
    items.map(str::to_owned).collect()
}
