//! The pods on a node that select it by our labels. A kubelet that restarts fails each pod whose selector or required
//! affinity no longer holds, so such a label changes only once the pod has gone.

use std::collections::BTreeMap;

use common::api::keys::node::{LABEL_PREFIX, SHARED, SPARED};
use common::k8s::{Constraints, Node, fit};
use k8s_openapi::api::core::v1 as core;

pub type Labels = BTreeMap<String, String>;

#[derive(Debug, PartialEq)]
pub struct Resident {
    pub node: String,
    selects: Constraints,
    /// Its kubelet has taken it on.
    has_started: bool,
}

impl Resident {
    /// A DaemonSet follows the labels by its own selector, as the agent does. Its controller replaces the affinity of
    /// its pods, so what they have of that is from admission.
    pub fn read(pod: core::Pod) -> Option<Self> {
        let (spec, status) = (pod.spec?, pod.status.unwrap_or_default());
        let affinity = spec.affinity.and_then(|affinity| affinity.node_affinity);
        let required = affinity.and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution);
        let is_daemon = pod
            .metadata
            .owner_references
            .iter()
            .flatten()
            .any(|owner| owner.kind == "DaemonSet");
        let resident = Self {
            node: spec.node_name?,
            selects: Constraints {
                selector: spec.node_selector.filter(|_| !is_daemon).unwrap_or_default(),
                terms: required.map(|it| it.node_selector_terms).unwrap_or_default(),
                ..Constraints::default()
            },
            has_started: status.start_time.is_some(),
        };
        let has_finished = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
        let needs_ours = resident.keys().any(|key| key.starts_with(LABEL_PREFIX));
        (needs_ours && !has_finished).then_some(resident)
    }

    fn keys(&self) -> impl Iterator<Item = &String> {
        let requirements = self
            .selects
            .terms
            .iter()
            .flat_map(|term| term.match_expressions.iter().flatten());
        self.selects.selector.keys().chain(requirements.map(|it| &it.key))
    }

    fn fits(&self, labels: &Labels) -> bool {
        let node = Node {
            name: self.node.clone(),
            labels: labels.clone(),
            ..Node::default()
        };
        fit::selects(&self.selects, &node)
    }
}

/// All of the node's labels, as near to `wanted` as its residents allow.
///
/// `SHARED` never waits, or a pod could keep the node open to others. The pods that keep off it are spared by name.
pub fn reachable(present: &Labels, wanted: &Labels, residents: &[&Resident]) -> Labels {
    let change = |labels: &mut Labels, name: &str| match wanted.get(name) {
        Some(value) => labels.insert(name.to_owned(), value.clone()),
        None => labels.remove(name),
    };
    let mut labels = present.clone();
    labels.retain(|name, _| name != SHARED && !name.starts_with(SPARED));
    let unshared = labels.clone();
    change(&mut labels, SHARED);
    let shut_out = residents
        .iter()
        .filter(|pod| pod.has_started && !pod.fits(&labels) && pod.fits(&unshared));
    let marks = Vec::from_iter(shut_out.filter_map(|pod| pod.keys().find(|key| key.starts_with(SPARED))));
    labels.extend(marks.into_iter().map(|mark| (mark.clone(), "true".to_owned())));

    let dependent = Vec::from_iter(residents.iter().filter(|pod| pod.fits(&labels)));
    let differing = Vec::from_iter(differences(&labels, wanted));
    // All at once first, since a pod's terms can be alternatives.
    for names in [&differing[..]].into_iter().chain(differing.chunks(1)) {
        let mut changed = labels.clone();
        names.iter().for_each(|name| _ = change(&mut changed, name));
        if changed != labels && dependent.iter().all(|pod| pod.fits(&changed)) {
            labels = changed;
        }
    }
    labels
}

/// The names of our labels that differ, but for the marks of spared pods.
pub fn differences<'a>(one: &'a Labels, other: &'a Labels) -> impl Iterator<Item = String> {
    let names = one.keys().chain(other.keys().filter(|name| !one.contains_key(*name)));
    let ours = names.filter(|name| name.starts_with(LABEL_PREFIX) && !name.starts_with(SPARED));
    ours.filter(|name| one.get(*name) != other.get(*name)).cloned()
}

#[cfg(test)]
mod tests {
    use common::api::keys::node::{AGENT, CPUS, GPUS};
    use serde_json::{Value, json};

    use super::*;

    fn resident(mut pod: Value) -> Option<Resident> {
        let base = json!({ "spec": { "nodeName": "a", "containers": [] } });
        json_patch::merge(&mut pod, &base);
        Resident::read(serde_json::from_value(pod).unwrap())
    }

    fn requiring(terms: &[Value], status: &Value) -> Resident {
        let terms = Vec::from_iter(terms.iter().map(|term| json!({ "matchExpressions": [term] })));
        let required = json!({ "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": terms } });
        resident(json!({ "spec": { "affinity": { "nodeAffinity": required } }, "status": status })).unwrap()
    }

    fn labels(pairs: &[(&str, &str)]) -> Labels {
        pairs
            .iter()
            .map(|(name, value)| (name.to_string(), value.to_string()))
            .collect()
    }

    #[test]
    fn only_the_labels_that_a_pod_needs_wait_for_it() {
        let by_agent = resident(json!({ "spec": { "nodeSelector": { AGENT: "true" } } })).unwrap();
        let by_gpus = requiring(&[json!({ "key": GPUS, "operator": "Gt", "values": ["2"] })], &json!({}));
        let present = labels(&[(AGENT, "true"), (GPUS, "4"), (CPUS, "8"), ("zone", "x")]);
        let (fewer, too_few) = (labels(&[(GPUS, "3")]), labels(&[(GPUS, "2")]));
        let both = [&by_agent, &by_gpus];
        assert_eq!(
            reachable(&present, &fewer, &both),
            labels(&[(AGENT, "true"), (GPUS, "3"), ("zone", "x")])
        );
        assert_eq!(
            reachable(&present, &too_few, &[&by_gpus]),
            labels(&[(GPUS, "4"), ("zone", "x")])
        );
        assert_eq!(
            reachable(&present, &too_few, &[]),
            labels(&[(GPUS, "2"), ("zone", "x")])
        );
    }

    #[test]
    fn a_finished_pod_holds_nothing_back_and_a_daemon_sets_only_what_admission_gave_it() {
        let spec = json!({ "nodeSelector": { AGENT: "true" } });
        let owner = json!({ "apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "1" });
        assert_eq!(
            resident(json!({ "spec": spec, "metadata": { "ownerReferences": [owner] } })),
            None
        );
        assert_eq!(resident(json!({ "spec": spec, "status": { "phase": "Failed" } })), None);
        let terms = json!([{ "matchExpressions": [{ "key": SHARED, "operator": "DoesNotExist" }] }]);
        let required = json!({ "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": terms } });
        let spec = json!({ "affinity": { "nodeAffinity": required } });
        assert!(resident(json!({ "spec": spec, "metadata": { "ownerReferences": [owner] } })).is_some());
    }

    #[test]
    fn a_node_that_joins_slurm_is_closed_at_once_and_spares_only_the_pods_that_run_there() {
        let (mark, started) = (format!("{SPARED}1"), json!({ "startTime": "2027-01-01T00:00:00Z" }));
        let [outside, spared, anywhere] = [(SHARED, "DoesNotExist"), (&mark, "Exists"), ("zone", "DoesNotExist")]
            .map(|(key, operator)| json!({ "key": key, "operator": operator }));
        let (joined, terms) = (labels(&[(SHARED, "true")]), [outside, spared.clone()]);
        let with_mark = reachable(&Labels::new(), &joined, &[&requiring(&terms, &started)]);
        assert_eq!(with_mark, labels(&[(SHARED, "true"), (&mark, "true")]));
        assert_eq!(
            reachable(&with_mark, &joined, &[&requiring(&terms, &started)]),
            with_mark
        );
        // One that is only bound, and one that has copied the mark of a pod which waits.
        for other in [requiring(&terms, &json!({})), requiring(&[anywhere, spared], &started)] {
            assert_eq!(reachable(&with_mark, &joined, &[&other]), joined);
        }
    }
}
