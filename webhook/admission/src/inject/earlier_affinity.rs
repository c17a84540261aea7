//! The node affinity that version 0.1 gave a pod in `auto` mode. A backup of such a pod still has it, and it would tie
//! the restored pod to what was true then.

use common::api::keys::node::{self as label, gres_label, partition_label};
use common::api::request::Request;
use serde_json::{Value, json};

use crate::podspec::json::text;

fn at_least(label: &str, amount: u64) -> Option<Value> {
    let below = amount.min(i64::MAX as u64).checked_sub(1)?;
    Some(json!({ "key": label, "operator": "Gt", "values": [below.to_string()] }))
}

/// The requirements in its terms.
pub(super) fn required(request: &Request) -> Vec<Value> {
    let gres = request
        .all_gres()
        .map(|gres| at_least(&gres_label(&gres.name, gres.kind.as_deref())?, gres.count));
    let partitions = request.partition.iter().flat_map(|names| names.split(','));
    let partitions = partitions.map(|name| Some(json!({ "key": partition_label(name)?, "operator": "Exists" })));
    let others = [
        at_least(label::CPUS, request.cpus()),
        at_least(label::MEMORY, request.memory_mib.unwrap_or(0)),
        Some(json!({ "key": label::CPUS, "operator": "DoesNotExist" })),
    ];
    gres.chain(partitions).chain(others).flatten().collect()
}

/// Whether a requirement names the nodes that Slurm would not have given it.
pub(super) fn avoids(requirement: &Value) -> bool {
    [label::NAME, label::UNAVAILABLE].contains(&text(&requirement["key"])) && requirement["operator"] == "NotIn"
}

pub(super) fn preferred(request: &Request) -> Value {
    let free = [
        at_least(label::FREE_CPUS, request.cpus()),
        at_least(label::FREE_MEMORY, request.memory_mib.unwrap_or(0)),
        at_least(label::FREE_GPUS, request.gpu_count()),
    ];
    json!({ "weight": 100, "preference": { "matchExpressions": Vec::from_iter(free.into_iter().flatten()) } })
}
