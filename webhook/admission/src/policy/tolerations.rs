//! Adds tolerations to a pod. Eviction goes by the first one that matches a taint, so their order matters.

use serde_json::{Value, json};

use crate::podspec::json::{self, list, text};
use crate::rules::spec::Toleration;

const PATH: [&str; 2] = ["spec", "tolerations"];
/// The API server gives each pod a toleration of these, unless it has one.
const DEFAULT_KEYS: [&str; 2] = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];
const DEFAULT_SECONDS: i64 = 300;

/// Adds one at the end, unless the pod has it.
pub(crate) fn tolerate(pod: &mut Value, ours: &Toleration) {
    if !list(json::at(pod, &PATH)).iter().any(|theirs| is_same(ours, theirs)) {
        json::make_list(pod, &PATH).push(json!(ours));
    }
}

/// Adds the rules' tolerations, the winner's first. Each goes before those of the pod's that would hide its time.
pub(crate) fn add<'a>(pod: &mut Value, of_rules: impl Iterator<Item = &'a Toleration>) {
    let mut winners: Vec<&Toleration> = Vec::new();
    for ours in of_rules {
        tolerate(pod, ours);
        let all = json::make_list(pod, &PATH);
        let has_won = |theirs: &Value| winners.iter().any(|winner| is_same(winner, theirs));
        all.retain(|theirs| !replaces(ours, theirs) || has_won(theirs));
        let hides = |theirs: &Value| competes(ours, theirs) && !has_won(theirs);
        if let (Some(first), Some(own)) = (all.iter().position(hides), all.iter().position(|it| is_same(ours, it)))
            && first < own
        {
            all[first..=own].rotate_right(1);
        }
        winners.push(ours);
    }
}

fn is_same(ours: &Toleration, theirs: &Value) -> bool {
    [text(&theirs["key"]), text(&theirs["value"]), text(&theirs["effect"])] == [&ours.key, &ours.value, &ours.effect]
        && (theirs["operator"] == "Exists") == (ours.operator == "Exists")
        && theirs["tolerationSeconds"].as_i64() == ours.toleration_seconds
}

/// Whether both could match one `NoExecute` taint, for different times.
fn competes(ours: &Toleration, theirs: &Value) -> bool {
    let key = text(&theirs["key"]);
    [ours.effect.as_str(), text(&theirs["effect"])]
        .iter()
        .all(|effect| ["", "NoExecute"].contains(effect))
        && (key == ours.key || key.is_empty() || ours.key.is_empty())
        && theirs["tolerationSeconds"].as_i64() != ours.toleration_seconds
}

/// Whether it is a default that the API server would not have added, had the pod come with ours.
fn replaces(ours: &Toleration, theirs: &Value) -> bool {
    let is_default = DEFAULT_KEYS.contains(&text(&theirs["key"])) && theirs["tolerationSeconds"] == DEFAULT_SECONDS;
    is_default && competes(ours, theirs) && theirs["key"] == ours.key
}
