//! Node affinity: what admission adds to it, and how that and the leader's additions are taken out again.

use std::collections::HashSet;

use common::api::keys::{annotation, node as label};
use common::api::request::{Mode, Request};
use common::k8s::Node;
use serde_json::{Value, json};

use super::earlier_affinity;
use crate::podspec::json::{self, list, text};

const NODE_AFFINITY: [&str; 3] = ["spec", "affinity", "nodeAffinity"];
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";
const TERMS: [&str; 2] = [REQUIRED, "nodeSelectorTerms"];
const PARTS: [&str; 2] = ["matchExpressions", "matchFields"];

pub(crate) fn add(pod: &mut Value, request: &Request) {
    if let Some(node) = &request.node {
        require(pod, vec![on_node(node)]);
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

/// Takes out what `add` and the leader put in.
pub(crate) fn remove(pod: &mut Value, request: &Request) {
    let annotations = &pod["metadata"]["annotations"];
    let is_offered = text(&annotations[annotation::PLACED_BY]).parse() == Ok(Mode::Kubernetes);
    let named = request.node.as_deref().or(annotations[annotation::PINNED].as_str());
    let on_named = named.map(|name| on_node(name)["matchFields"][0].take());
    let earlier: HashSet<_> = earlier_affinity::required(request).into_iter().collect();
    let earlier_preference = earlier_affinity::preferred(request);
    if let Some(affinity) = json::find(pod, &NODE_AFFINITY) {
        // The leader adds one requirement to the end of each term.
        json::retain_items(affinity, &TERMS, |term| {
            let is_offer = list(&term["matchExpressions"])
                .last()
                .is_some_and(|it| it["key"] == Node::HOSTNAME);
            !(is_offered && is_offer) || {
                json::make_list(term, &["matchExpressions"]).pop();
                !is_empty(term)
            }
        });
        let is_leaders = |entry: &Value| is_offered && entry["preference"]["matchExpressions"][0]["key"] == label::NAME;
        json::retain_items(affinity, &[PREFERRED], |entry| {
            !is_leaders(entry) && *entry != earlier_preference
        });
    }
    remove_required(pod, |it| {
        Some(it) == on_named.as_ref() || earlier.contains(it) || earlier_affinity::avoids(it)
    });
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
