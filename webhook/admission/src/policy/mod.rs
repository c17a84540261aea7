//! Applies the PodRules and the guard: to a new pod, a template, a change to a pod, and a PodRule itself.

pub(super) mod creator;
pub mod guard;
mod limits;
mod matched;
mod tolerations;

use std::borrow::Cow;
use std::collections::{BTreeSet, HashSet};

use common::api::keys::annotation;
use common::text::one_line;
use serde::Deserialize;
use serde_json::{Value, json};

pub(crate) use self::matched::MatchedRules;
use super::{AdmissionInputs, AdmissionRequest, Denial, STAMP};
use crate::podspec::is_mirror;
use crate::podspec::json::{self, list, text};
use crate::podspec::scheduling::without_scheduling;
use crate::rules::selector::labels_of;
use crate::rules::spec::PodRuleSpec;
use crate::rules::{Creator, NamespaceRules, Rule};

const ANNOTATIONS: [&str; 2] = ["metadata", "annotations"];
const LABELS: [&str; 2] = ["metadata", "labels"];

/// Gives a new pod its labels and tolerations, and the record of its rules.
pub(crate) fn pod<'a>(
    pod: &mut Value,
    review: &'a AdmissionRequest,
    inputs: &AdmissionInputs<'a>,
    warnings: &mut Vec<String>,
) -> Result<MatchedRules<'a>, Denial> {
    let namespace = &review.namespace;
    if is_mirror(pod) {
        return Ok(MatchedRules::new(namespace, Vec::new()));
    }
    let here = inputs.rules.of_namespace(namespace);
    let matched = matching(pod, namespace, &here, &creator::of(pod, review, inputs), inputs);
    if !creator::is_controller(review, inputs) {
        json::retain_names(pod, &ANNOTATIONS, |name| name != STAMP);
    }
    // A controller whose selector no longer finds the pod would make another, without end.
    let is_selected = creator::controller_of(pod).is_some_and(|owner| owner["kind"] != "Job");
    drop_forged_labels(pod, &here, &matched, |_| is_selected, warnings)?;
    for (key, (value, _)) in matched.merged(|rule| &rule.labels) {
        *json::make(pod, &["metadata", "labels", key]) = value.into();
    }
    matched.add_tolerations(pod);
    matched.check_bounded(pod)?;
    if !matched.rules.is_empty() {
        let names: Vec<_> = matched.rules.iter().map(|rule| rule.name.as_str()).collect();
        *json::make(pod, &["metadata", "annotations", annotation::RULES]) = names.join(",").into();
    }
    Ok(matched)
}

/// The rules that a template's pods would have, if whoever sends the request made them.
pub(crate) fn template<'a>(
    template: &Value,
    review: &'a AdmissionRequest,
    inputs: &AdmissionInputs<'a>,
) -> MatchedRules<'a> {
    let here = inputs.rules.of_namespace(&review.namespace);
    matching(template, &review.namespace, &here, &review.user_info, inputs)
}

/// The rules of a new pod or of a template.
fn matching<'a>(
    pod: &Value,
    namespace: &'a str,
    here: &NamespaceRules<'a>,
    creator: &Creator,
    inputs: &AdmissionInputs<'_>,
) -> MatchedRules<'a> {
    let rules = here.matching(labels_of(pod), json::at(pod, &ANNOTATIONS), creator);
    MatchedRules {
        user: here.slurm_user(&rules, pod, creator, inputs.settings),
        ..MatchedRules::new(namespace, rules)
    }
}

/// Takes out the labels that rules own and do not give this pod. One that `is_needed` is refused instead.
fn drop_forged_labels(
    pod: &mut Value,
    here: &NamespaceRules<'_>,
    matched: &MatchedRules<'_>,
    is_needed: impl Fn(&str) -> bool,
    warnings: &mut Vec<String>,
) -> Result<(), Denial> {
    let given = matched.merged(|rule| &rule.labels);
    let mut forged = BTreeSet::new();
    for (key, value) in json::entries(json::at(pod, &LABELS)) {
        let owner = match given.get(key) {
            Some((given, _)) if value == given => continue,
            Some((_, rule)) => Some(*rule),
            None => here.owner_of(key),
        };
        let Some(owner) = owner else { continue };
        let problem = format!(
            "the label {key} belongs to PodRule {}, and no rule makes it {value} here",
            owner.name
        );
        if is_needed(key) {
            return Err(Denial::Forbidden(format!(
                "{problem}: take it out of the workload's template and selector"
            )));
        }
        warnings.push(format!("{problem}, so that value is ignored"));
        forged.insert(key.clone());
    }
    json::retain_names(pod, &LABELS, |key| !forged.contains(key));
    Ok(())
}

/// Records who changed a workload's template, and gives a Deployment's its tolerations.
pub(crate) fn workload<'a>(
    object: &mut Value,
    review: &'a AdmissionRequest,
    inputs: &AdmissionInputs<'a>,
    warnings: &mut Vec<String>,
) -> Result<MatchedRules<'a>, Denial> {
    let (namespace, kind) = (&review.namespace, review.kind.kind.as_str());
    let path: &[&str] = if kind == "CronJob" {
        &["spec", "jobTemplate", "spec", "template"]
    } else {
        &["spec", "template"]
    };
    let Some(template) = json::find(object, path) else {
        return Ok(MatchedRules::new(namespace, Vec::new()));
    };
    let (here, old) = (inputs.rules.of_namespace(namespace), json::at(&review.old_object, path));
    let old_unstamped = unstamped(old);
    // Whoever makes such an edit, as Kueue does when it resumes a Job, has no say in what the pods run or ask for.
    let keeps_user = !old.is_null() && without_scheduling(&unstamped(template)) == without_scheduling(&old_unstamped);
    let recorded = keeps_user.then(|| creator::recorded(old, review, inputs)).flatten();
    let creator = recorded.map_or_else(|| creator::of(template, review, inputs), Cow::Owned);
    let matched = matching(template, namespace, &here, &creator, inputs);
    // A Deployment's controller must find its ReplicaSet as it wrote it.
    if creator::is_controller(review, inputs) {
        return Ok(matched);
    }
    if unstamped(template) != old_unstamped {
        let is_selected = |key: &str| selects_by(&review.object, key);
        drop_forged_labels(template, &here, &matched, is_selected, warnings)?;
        if kind == "Deployment" {
            matched.add_tolerations(template);
            let mut rules = here.matching(labels_of(&review.object), &Value::Null, &creator);
            rules.retain(|rule| rule.reads_deployment_labels);
            MatchedRules::new(namespace, rules).add_tolerations(template);
        }
    }
    // An update that is about something else must neither change the user nor start a rollout.
    let stamp = match keeps_user || unstamped(template) == old_unstamped {
        true => old["metadata"]["annotations"][STAMP].as_str().map(str::to_owned),
        false => here.asks_who().then(|| creator::stamp(review, &inputs.rules.secret)),
    };
    set_stamp(template, &ANNOTATIONS, stamp);
    Ok(matched)
}

/// Records who made a MiniCluster, among the annotations that pass to its pods. They cannot change afterwards.
pub(crate) fn minicluster(object: &mut Value, review: &AdmissionRequest, inputs: &AdmissionInputs<'_>) {
    const PATH: [&str; 3] = ["spec", "pod", "annotations"];
    let asks_who = inputs.rules.of_namespace(&review.namespace).asks_who();
    let stamp = match &review.old_object {
        Value::Null => asks_who.then(|| creator::stamp(review, &inputs.rules.secret)),
        old => json::at(old, &PATH)[STAMP].as_str().map(str::to_owned),
    };
    set_stamp(object, &PATH, stamp);
}

fn set_stamp(object: &mut Value, annotations: &[&str], stamp: Option<String>) {
    match stamp {
        Some(stamp) => _ = json::make_object(object, annotations).insert(STAMP.into(), stamp.into()),
        None => json::retain_names(object, annotations, |name| name != STAMP),
    }
}

fn unstamped(template: &Value) -> Value {
    let mut template = template.clone();
    json::make_object(&mut template, &LABELS);
    json::make_object(&mut template, &ANNOTATIONS).remove(STAMP);
    template
}

fn selects_by(workload: &Value, key: &str) -> bool {
    let selector = &workload["spec"]["selector"];
    let by_expression = list(&selector["matchExpressions"])
        .iter()
        .any(|requirement| requirement["key"] == key);
    by_expression || !selector["matchLabels"][key].is_null() || selector[key].is_string()
}

/// Holds a pod to its rules for the rest of its life. A Binding counts too, since its labels can pass to the pod.
pub(crate) fn change(review: &AdmissionRequest, inputs: &AdmissionInputs<'_>) -> Result<(), Denial> {
    let (namespace, pod, old) = (&review.namespace, &review.object, &review.old_object);
    if is_mirror(old) {
        return Ok(());
    }
    let here = inputs.rules.of_namespace(namespace);
    let (labels, old_labels) = (labels_of(pod), labels_of(old));
    let mut changed = labels
        .keys()
        .chain(old_labels.keys())
        .filter(|key| labels.get(*key) != old_labels.get(*key));
    if let Some((key, owner)) = changed.find_map(|key| Some((key, here.owner_of(key)?))) {
        return Err(Denial::Forbidden(format!(
            "the label {key} belongs to PodRule {}, and cannot change",
            owner.name
        )));
    }
    let (annotations, old_annotations) = (json::at(pod, &ANNOTATIONS), json::at(old, &ANNOTATIONS));
    if let Some(name) = [annotation::RULES, STAMP]
        .into_iter()
        .find(|name| annotations[name] != old_annotations[name])
    {
        return Err(Denial::Forbidden(format!(
            "the annotation {name} is admission's record, and cannot change"
        )));
    }
    if old.is_null() {
        return Ok(());
    }
    super::other_gpus::check_change(review, inputs)?;
    match old_labels.contains_key(annotation::STATUS) {
        true if review.sub_resource == "status" => {}
        true => guard::check_injected(pod, old, namespace, inputs.settings)?,
        false => guard::check_uninjected_change(pod, old, namespace, inputs.settings)?,
    }
    of_existing(review, inputs).check_spec(pod, old, inputs.settings)
}

/// The rules that a pod was made under, whoever changes it, and those that have come since.
pub(crate) fn of_existing<'a>(review: &'a AdmissionRequest, inputs: &AdmissionInputs<'a>) -> MatchedRules<'a> {
    let (here, old) = (inputs.rules.of_namespace(&review.namespace), &review.old_object);
    let annotations = json::at(old, &ANNOTATIONS);
    let recorded = text(&annotations[annotation::RULES]).split(',');
    let present = here.matching(labels_of(old), annotations, &review.user_info);
    let rules = here.by_names(present.iter().map(|rule| rule.name.as_str()).chain(recorded));
    MatchedRules::new(&review.namespace, rules)
}

/// Puts back the old pod's tolerations, where the new pod's differ only by what the rules and the guard gave it.
pub(crate) fn restore_tolerations(pod: &mut Value, review: &AdmissionRequest, inputs: &AdmissionInputs<'_>) {
    const PATH: [&str; 2] = ["spec", "tolerations"];
    let (namespace, old) = (&review.namespace, &review.old_object);
    let recorded = text(&json::at(old, &ANNOTATIONS)[annotation::RULES]).split(',');
    let mut again = json!({ "spec": { "tolerations": json::at(pod, &PATH) } });
    MatchedRules::new(namespace, inputs.rules.of_namespace(namespace).by_names(recorded)).add_tolerations(&mut again);
    if labels_of(old).contains_key(annotation::STATUS) {
        guard::add_toleration(&mut again, inputs.settings);
    }
    let [again, before] = [&again, old].map(|pod| list(json::at(pod, &PATH)).iter().collect::<HashSet<_>>());
    if again == before && !before.is_empty() {
        json::make(pod, &PATH).clone_from(json::at(old, &PATH));
    }
}

/// Slurm has one set of users, so two domains would share their accounts even in different namespaces.
pub(super) fn shared_logins(rule: &Value, inputs: &AdmissionInputs<'_>) -> Option<String> {
    let suffix = rule["spec"]["slurm"]["runAs"]["stripSuffix"].as_str()?;
    let mut others = inputs
        .rules
        .set
        .rules
        .iter()
        .filter(|other| rule["metadata"]["name"] != other.name);
    others.find_map(|other| {
        let (theirs, name) = (other.run_as.as_ref()?.rival_suffix(suffix)?, &other.name);
        Some(format!(
            "PodRule {name} strips {theirs:?}, so NAME{theirs} and NAME{} are one Slurm user: use runAs.names for one of the two",
            one_line(suffix)
        ))
    })
}

/// Refuses a bad PodRule.
pub(crate) fn rule(review: &AdmissionRequest, inputs: &AdmissionInputs<'_>) -> Result<(), Denial> {
    let (name, spec) = (text(&review.object["metadata"]["name"]), &review.object["spec"]);
    // The API server checks the schema after this call, and names the field of the wrong type, which serde does not.
    if PodRuleSpec::deserialize(spec).is_err() {
        return Ok(());
    }
    Rule::read(name, spec, inputs.settings)
        .map(drop)
        .map_err(Denial::Invalid)
}
