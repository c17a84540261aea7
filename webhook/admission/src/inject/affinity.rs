//! Node affinity: a pod requires a node that could ever serve it, and prefers one that is free now.

use std::collections::{BTreeSet, HashSet};

use common::api::keys::node::{gres_label, partition_label};
use common::api::keys::{Key, node as label};
use common::api::request::{Mode, Request};
use serde_json::{Value, json};

use super::avoid;
use crate::podspec::json::{self, list, text};
use crate::{AdmissionInputs, Denial};

const NODE_AFFINITY: [&str; 3] = ["spec", "affinity", "nodeAffinity"];
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";
const TERMS: [&str; 2] = [REQUIRED, "nodeSelectorTerms"];
const PARTS: [&str; 2] = ["matchExpressions", "matchFields"];
/// Of the required terms with ours merged in, in bytes. etcd stores no pod that is much larger.
const LARGEST: usize = 1 << 20;

pub(crate) fn add(pod: &mut Value, request: &Request, inputs: &AdmissionInputs<'_>) {
    let ours = our_terms(pod, request, inputs);
    if ours.is_empty() {
        return;
    }
    require(pod, ours);
    if let Some(preferred) = preferred(request) {
        json::make_list(json::make(pod, &NODE_AFFINITY), &[PREFERRED]).push(preferred);
    }
}

/// Keeps a pod that is not injected off the nodes that Slurm knows. Should its own node join Slurm, the leader gives
/// that a label with the pod's `mark`, which no other pod can have.
pub(crate) fn keep_off_shared_nodes(pod: &mut Value, mark: &str) {
    let mark: String = mark.chars().filter(char::is_ascii_alphanumeric).take(32).collect();
    let outside = json!({ "key": label::SHARED, "operator": "DoesNotExist" });
    let spared = json!({ "key": format!("{}{mark}", label::SPARED), "operator": "Exists" });
    require(pod, vec![all_of([outside]), all_of([spared])]);
}

pub(crate) fn is_kept_off_shared_nodes(pod: &Value) -> bool {
    let terms = list(json::at(json::at(pod, &NODE_AFFINITY), &TERMS));
    terms
        .iter()
        .flat_map(|term| list(&term["matchExpressions"]))
        .any(is_mark)
}

/// Takes out what `keep_off_shared_nodes` put in.
pub(crate) fn allow_shared_nodes(pod: &mut Value) {
    if is_kept_off_shared_nodes(pod) {
        remove_required(pod, |requirement| {
            is_mark(requirement) || requirement["key"] == label::SHARED
        });
    }
}

fn is_mark(requirement: &Value) -> bool {
    text(&requirement["key"]).starts_with(label::SPARED)
}

fn require(pod: &mut Value, ours: Vec<Value>) {
    let terms = json::make_list(json::make(pod, &NODE_AFFINITY), &TERMS);
    // Terms are alternatives, so each of the user's is combined with each of ours.
    let combine = |theirs: Value| match is_empty(&theirs) {
        // It matches no node, and must go on doing so.
        true => vec![theirs],
        false => ours.iter().map(|our| both(theirs.clone(), our)).collect(),
    };
    *terms = if terms.is_empty() {
        ours
    } else {
        terms.drain(..).flat_map(combine).collect()
    };
}

/// Refuses, before any is built, a pod whose terms and ours have too many combinations.
pub(crate) fn check_size(pod: &Value, request: &Request, inputs: &AdmissionInputs<'_>) -> Result<(), Denial> {
    let theirs = list(json::at(json::at(pod, &NODE_AFFINITY), &TERMS));
    if theirs.is_empty() {
        return Ok(());
    }
    let ours = our_terms(pod, request, inputs);
    let [their_bytes, our_bytes] =
        [serde_json::to_vec(theirs), serde_json::to_vec(&ours)].map(|text| text.map_or(0, |text| text.len()));
    let merged = their_bytes
        .saturating_mul(ours.len())
        .saturating_add(our_bytes.saturating_mul(theirs.len()));
    if merged <= LARGEST {
        return Ok(());
    }
    Err(Denial::Invalid(format!(
        "the pod's {} node affinity terms, each combined with {} of ours, come to {} KiB, and the limit is {} KiB: \
         use fewer terms or partitions, or set {} to slurm",
        theirs.len(),
        ours.len(),
        merged >> 10,
        LARGEST >> 10,
        Key::Mode.qualified()
    )))
}

/// Puts back the old pod's terms and preferences, where the new pod has them without ours.
pub(crate) fn restore(pod: &mut Value, old: &Value, old_without_ours: &Value) {
    let Some(affinity) = json::find(pod, &NODE_AFFINITY) else {
        return;
    };
    for part in [REQUIRED, PREFERRED] {
        let [old, theirs] = [old, old_without_ours].map(|pod| &json::at(pod, &NODE_AFFINITY)[part]);
        if let Some(new) = affinity.get_mut(part).filter(|new| *new == theirs) {
            new.clone_from(old);
        }
    }
}

/// Takes out what `add` and a pin to `pinned` put in.
pub(crate) fn remove(pod: &mut Value, request: &Request, pinned: Option<&str>) {
    let terms: Vec<_> = required(request).into_iter().chain(pinned.map(on_node)).collect();
    let ours: HashSet<_> = terms
        .iter()
        .flat_map(|term| PARTS.iter().flat_map(|part| list(&term[part])))
        .collect();
    remove_required(pod, |requirement| {
        ours.contains(requirement) || avoid::is_ours(requirement)
    });
    let preferred = preferred(request);
    if let Some(affinity) = json::find(pod, &NODE_AFFINITY) {
        json::retain_items(affinity, &[PREFERRED], |entry| Some(&*entry) != preferred.as_ref());
    }
}

fn remove_required(pod: &mut Value, is_ours: impl Fn(&Value) -> bool) {
    let Some(affinity) = json::find(pod, &NODE_AFFINITY) else {
        return;
    };
    json::retain_items(affinity, &TERMS, |term| {
        let was_empty = is_empty(term);
        for part in PARTS {
            json::retain_items(term, &[part], |requirement| !is_ours(requirement));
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
}

fn is_empty(term: &Value) -> bool {
    PARTS.iter().all(|part| list(&term[part]).is_empty())
}

fn both(mut term: Value, ours: &Value) -> Value {
    for part in PARTS.into_iter().filter(|part| !list(&ours[part]).is_empty()) {
        json::make_list(&mut term, &[part]).extend_from_slice(list(&ours[part]));
    }
    term
}

fn on_node(name: &str) -> Value {
    json!({ "matchFields": [{ "key": "metadata.name", "operator": "In", "values": [name] }] })
}

fn all_of(requirements: impl IntoIterator<Item = Value>) -> Value {
    json::object([("matchExpressions", requirements.into_iter().collect())])
}

fn at_least(label: &str, amount: u64) -> Option<Value> {
    let below = amount.min(i64::MAX as u64).checked_sub(1)?;
    Some(json!({ "key": label, "operator": "Gt", "values": [below.to_string()] }))
}

fn our_terms(pod: &Value, request: &Request, inputs: &AdmissionInputs<'_>) -> Vec<Value> {
    let avoided = inputs
        .cluster
        .map(|info| avoid::requirements(pod, request, info, inputs.nodes));
    let avoided = all_of(avoided.unwrap_or_default());
    required(request).into_iter().map(|term| both(term, &avoided)).collect()
}

fn required(request: &Request) -> Vec<Value> {
    match request.mode {
        Mode::Slurm => Vec::new(),
        Mode::Manual => request.node.iter().map(|node| on_node(node)).collect(),
        Mode::Auto => {
            let sizes = [
                at_least(label::CPUS, request.cpus()),
                at_least(label::MEMORY, request.memory_mib.unwrap_or(0)),
            ];
            let gres = request
                .all_gres()
                .map(|gres| at_least(&gres_label(&gres.name, gres.kind.as_deref())?, gres.count));
            let able: Vec<_> = sizes.into_iter().chain(gres).flatten().collect();
            let in_partition = |name| Some(json!({ "key": partition_label(name)?, "operator": "Exists" }));
            match &request.partition {
                Some(names) => {
                    let mut seen = BTreeSet::new();
                    let distinct = names.split(',').filter(|name| seen.insert(*name));
                    distinct
                        .map(|name| all_of(able.iter().cloned().chain(in_partition(name))))
                        .collect()
                }
                None if request.can_do_without_slurm() => {
                    let outside = json!({ "key": label::CPUS, "operator": "DoesNotExist" });
                    vec![all_of(able), all_of([outside])]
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
    (request.mode == Mode::Auto).then(|| {
        json::object([
            ("weight", 100.into()),
            ("preference", all_of(free.into_iter().flatten())),
        ])
    })
}
