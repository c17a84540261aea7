//! Admits an edit of a waiting pod's `time` or `partition`, and records it for the leader.
//!
//! The admission policy lets these two annotations and the record change, and nothing else of ours. The API server
//! refuses such a change unless we answer.

use common::api::Edit;
use common::api::keys::{Key, annotation};
use common::api::request::Request;
use common::k8s::{Constraints, Pod, Progress, fit};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::podspec::json::{self, text};
use crate::podspec::keys::Keys;
use crate::podspec::request;
use crate::policy::{self, MatchedRules};
use crate::{AdmissionInputs, AdmissionRequest, Denial, check};

pub(crate) fn admit(
    pod: &mut Value,
    review: &AdmissionRequest,
    inputs: &AdmissionInputs<'_>,
    warnings: &mut Vec<String>,
) -> Result<(), Denial> {
    let old = &review.old_object;
    if old["metadata"]["labels"][annotation::STATUS].is_null() {
        return Ok(());
    }
    let has_changed = |name: &str| pod["metadata"]["annotations"][name] != old["metadata"]["annotations"][name];
    let changed = Vec::from_iter(Edit::KEYS.into_iter().filter(|key| has_changed(&key.qualified())));
    let Some(first) = changed.first() else {
        return match has_changed(annotation::EDIT) {
            true => Err(Denial::Forbidden(format!(
                "the annotation {} is admission's record, and cannot change",
                annotation::EDIT
            ))),
            false => Ok(()),
        };
    };
    let stored = Deserialize::deserialize(old).ok().and_then(Pod::read);
    let stored = stored.filter(waits).ok_or_else(|| {
        let key = first.qualified();
        Denial::Forbidden(format!(
            "{key} cannot change, since the pod no longer waits in Slurm's queue"
        ))
    })?;
    let matched = policy::of_existing(review, inputs);
    let asked = read(pod, &matched, inputs)?;
    let mut request = stored.request.clone();
    for key in &changed {
        check_is_free(*key, pod, &stored, &matched, inputs)?;
        let no_value = || {
            Denial::Invalid(format!(
                "a job that waits needs a value for {}: give one",
                key.qualified()
            ))
        };
        match key {
            Key::Time => request.minutes = Some(asked.minutes.ok_or_else(no_value)?),
            _ => request.partition = Some(asked.partition.clone().ok_or_else(no_value)?),
        }
    }
    request.node = stored.node.clone().or(request.node);
    check::against_slurm(&mut request, "", inputs)?;
    warnings.extend(check::too_long(&request, inputs));
    if changed.contains(&Key::Partition) && stored.node.is_none() && stored.gated.is_none() {
        check_offered_nodes(pod, &request, inputs)?;
    }
    let edit = stored.annotations.edit.unwrap_or_default().then(
        request.minutes.filter(|_| changed.contains(&Key::Time)),
        request.partition.filter(|_| changed.contains(&Key::Partition)),
    );
    *json::make(pod, &["metadata", "annotations", annotation::EDIT]) = json!(edit).to_string().into();
    Ok(())
}

/// The pod's gate has been lifted, so kube-scheduler may yet pick any node that its affinity names.
fn check_offered_nodes(pod: &Value, request: &Request, inputs: &AdmissionInputs<'_>) -> Result<(), Denial> {
    let constraints = Constraints::read("", Deserialize::deserialize(&pod["spec"]).unwrap_or_default());
    let offered = inputs.nodes.values().filter(|node| fit::selects(&constraints, node));
    let mut in_slurm = offered.filter_map(|node| node.in_slurm(inputs.cluster?));
    match in_slurm.find(|node| !node.partitions.iter().any(|name| request.may_use_partition(name))) {
        Some(node) => Err(Denial::Unservable(format!(
            "kube-scheduler may place the pod on {}, which is not in that partition: make a new pod",
            node.name
        ))),
        None => Ok(()),
    }
}

fn waits(pod: &Pod) -> bool {
    use common::slurm::JobState::{Configuring, Running, Suspended};

    let has_nodes = matches!(pod.annotations.state, Some(Configuring | Running | Suspended));
    pod.is_active() && pod.progress == Progress::Waiting && !pod.annotations.granted && !has_nodes
}

/// The time and the partition that a new pod like this one would ask for.
fn read(pod: &Value, matched: &MatchedRules<'_>, inputs: &AdmissionInputs<'_>) -> Result<Request, Denial> {
    let (own, mut keys) = (Keys::of_pod(pod), Keys::default());
    let all = matched.keys(pod, &own, inputs.settings, &mut Vec::new());
    for key in Edit::KEYS {
        keys.set(key, all.get(key).unwrap_or_default());
    }
    let bare = json!({ "spec": { "activeDeadlineSeconds": pod["spec"]["activeDeadlineSeconds"] } });
    request::build(
        &bare,
        &|_| Default::default(),
        &keys,
        None,
        inputs.settings,
        &mut Vec::new(),
    )
    .map_err(Denial::Invalid)
}

/// Refuses an edit that something else would overrule. It would seem to work, and do nothing.
fn check_is_free(
    key: Key,
    pod: &Value,
    stored: &Pod,
    matched: &MatchedRules<'_>,
    inputs: &AdmissionInputs<'_>,
) -> Result<(), Denial> {
    let name = key.qualified();
    // A gang's job also serves members that are yet to be made, under whichever rules.
    let of_a_gang = || {
        stored.request.gang.as_ref()?;
        inputs.rules.of_namespace(matched.namespace).enforcer_of(key)
    };
    if let Some(rule) = matched.enforcer_of(key).or_else(of_a_gang) {
        return Err(Denial::Forbidden(format!(
            "PodRule {} enforces {name}, so it cannot change",
            rule.name
        )));
    }
    if stored.request.is_enforced(key) {
        return Err(Denial::Forbidden(format!(
            "a PodRule enforced {name} when the pod was made, so it cannot change"
        )));
    }
    match Keys::of_pod(&json!({ "spec": pod["spec"] })).get(key) {
        Some(_) => Err(Denial::Invalid(format!(
            "{} in the env of pod {} beats {name}, and cannot change: make a new pod",
            key.env_name(),
            text(&pod["metadata"]["name"])
        ))),
        None => Ok(()),
    }
}
