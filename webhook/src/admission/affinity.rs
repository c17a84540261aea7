//! Node affinity: a pod requires a node that could ever serve it, and prefers one that is free now.

use common::keys::node as label;
use common::request::{Mode, Request};
use serde_json::{Value, json};

use super::json::{self, list, object};
use crate::node_labels::{gres_label, partition_label};

const NODE_AFFINITY: [&str; 3] = ["spec", "affinity", "nodeAffinity"];
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";
const TERMS: [&str; 2] = [REQUIRED, "nodeSelectorTerms"];
const PARTS: [&str; 2] = ["matchExpressions", "matchFields"];

pub fn add(pod: &mut Value, request: &Request) {
    let ours = required(request);
    if ours.is_empty() {
        return;
    }
    let affinity = json::make(pod, &NODE_AFFINITY);
    let terms = json::make_list(affinity, &TERMS);
    // Terms are alternatives, so each of the user's is combined with each of ours.
    let combine = |theirs: Value| match is_empty(&theirs) {
        // It matches no node, and must go on doing so.
        true => vec![theirs],
        false => ours.iter().map(|our| both(theirs.clone(), our)).collect(),
    };
    *terms = if terms.is_empty() { ours } else { terms.drain(..).flat_map(combine).collect() };
    if let Some(preferred) = preferred(request) {
        json::make_list(affinity, &[PREFERRED]).push(preferred);
    }
}

/// Takes out what `add` and a pin to `pinned` put in.
pub fn remove(pod: &mut Value, request: &Request, pinned: Option<&str>) {
    let Some(affinity) = json::find(pod, &NODE_AFFINITY) else { return };
    let ours: Vec<_> = required(request).into_iter().chain(pinned.map(on_node)).collect();
    json::retain_items(affinity, &TERMS, |term| {
        let was_empty = is_empty(term);
        for part in PARTS {
            let added = ours.iter().flat_map(|our| list(&our[part]));
            json::retain_items(term, &[part], |requirement| !added.clone().any(|ours| ours == requirement));
            if list(&term[part]).is_empty() {
                json::retain_names(term, &[], |name| name != part);
            }
        }
        was_empty || !is_empty(term)
    });
    if let Some(Value::Array(terms)) = json::find(affinity, &TERMS) {
        terms.dedup();
    }
    if list(json::at(affinity, &TERMS)).is_empty() {
        json::retain_names(affinity, &[], |name| name != REQUIRED);
    }
    let preferred = preferred(request);
    json::retain_items(affinity, &[PREFERRED], |entry| Some(&*entry) != preferred.as_ref());
}

fn is_empty(term: &Value) -> bool {
    PARTS.iter().all(|part| list(&term[part]).is_empty())
}

fn both(mut term: Value, ours: &Value) -> Value {
    for part in PARTS.into_iter().filter(|part| !ours[part].is_null()) {
        json::make_list(&mut term, &[part]).extend_from_slice(list(&ours[part]));
    }
    term
}

fn on_node(name: &str) -> Value {
    json!({ "matchFields": [{ "key": "metadata.name", "operator": "In", "values": [name] }] })
}

fn all_of(requirements: impl IntoIterator<Item = Value>) -> Value {
    object([("matchExpressions", requirements.into_iter().collect())])
}

fn at_least(label: &str, amount: u64) -> Option<Value> {
    let below = amount.min(i64::MAX as u64).checked_sub(1)?;
    Some(object([("key", label.into()), ("operator", "Gt".into()), ("values", vec![below.to_string()].into())]))
}

fn required(request: &Request) -> Vec<Value> {
    match request.mode {
        Mode::Slurm => Vec::new(),
        Mode::Manual => request.node.iter().map(|node| on_node(node)).collect(),
        Mode::Auto => {
            let sizes =
                [at_least(label::CPUS, request.cpus()), at_least(label::MEMORY, request.memory_mib.unwrap_or(0))];
            let gres =
                request.all_gres().map(|gres| at_least(&gres_label(&gres.name, gres.kind.as_deref())?, gres.count));
            let able: Vec<_> = sizes.into_iter().chain(gres).flatten().collect();
            let in_partition = |name| partition_label(name).map(|key| json!({ "key": key, "operator": "Exists" }));
            match &request.partition {
                Some(names) => {
                    names.split(',').map(|name| all_of(able.iter().cloned().chain(in_partition(name)))).collect()
                }
                None if request.can_do_without_slurm() => {
                    vec![all_of(able), all_of([json!({ "key": label::CPUS, "operator": "DoesNotExist" })])]
                }
                None => vec![all_of(able)],
            }
        }
    }
}

fn preferred(request: &Request) -> Option<Value> {
    let free = [
        at_least(label::FREE_CPUS, request.cpus()),
        at_least(label::FREE_MEMORY, request.memory_mib.unwrap_or(0)),
        at_least(label::FREE_GPUS, request.gpu_count()),
    ];
    let preference = all_of(free.into_iter().flatten());
    (request.mode == Mode::Auto).then(|| object([("weight", 100.into()), ("preference", preference)]))
}
