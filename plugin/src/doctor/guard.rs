//! The workloads that the guard stops, or would stop if it were on. A node's network or storage may be among them.

use common::api::inspection::Checkup;
use common::api::keys::node::USUAL_TAINT;
use common::api::keys::{self, Key};
use common::api::{NAME, VENDORS_GPUS, is_served};
use common::k8s::{Constraints, Node, Pod, bypass, fit};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use k8s_openapi::api::core::v1::{self as core, PodSpec, PodTemplateSpec, Taint};
use kube::api::{ListParams, ObjectMeta};
use kube::{Resource, ResourceExt};
use regex::Regex;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::finding::{Finding, some_of};
use crate::cluster::{Cluster, describe};

#[derive(Debug, Default)]
pub struct GuardInputs {
    workloads: Vec<Workload>,
    injected_pods: Vec<ObjectMeta>,
    nodes: Vec<Node>,
    own_namespace: String,
}

#[derive(Debug, Clone, Default)]
struct Workload {
    kind: String,
    namespace: String,
    name: String,
    /// Of its pods.
    metadata: ObjectMeta,
    spec: PodSpec,
}

pub async fn gather(cluster: &Cluster) -> Result<GuardInputs, String> {
    let (nodes, pods) = (cluster.all::<core::Node>(), cluster.all::<core::Pod>());
    let (all, injected) = (ListParams::default(), ListParams::default().labels(Pod::SELECTOR));
    let (daemon_sets, deployments, stateful_sets, nodes, pods) = tokio::try_join!(
        workloads(cluster, |set: DaemonSet| Some(set.spec?.template)),
        workloads(cluster, |deployment: Deployment| Some(deployment.spec?.template)),
        workloads(cluster, |set: StatefulSet| Some(set.spec?.template)),
        nodes.list(&all),
        pods.list_metadata(&injected),
    )
    .map_err(describe)?;
    Ok(GuardInputs {
        workloads: [daemon_sets, deployments, stateful_sets].concat(),
        injected_pods: pods.into_iter().map(|pod| pod.metadata).collect(),
        nodes: nodes.into_iter().filter_map(Node::read).collect(),
        own_namespace: cluster.injector_namespace.clone(),
    })
}

async fn workloads<K>(cluster: &Cluster, template: impl Fn(K) -> Option<PodTemplateSpec>) -> kube::Result<Vec<Workload>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + std::fmt::Debug,
{
    let read = |object: K| {
        let (kind, namespace, name) = (K::kind(&()).into(), object.namespace()?, object.name_any());
        let PodTemplateSpec { metadata, spec } = template(object)?;
        Some(Workload {
            kind,
            namespace,
            name,
            metadata: metadata?,
            spec: spec?,
        })
    };
    let listed = cluster.all::<K>().list(&ListParams::default()).await?;
    Ok(listed.into_iter().filter_map(read).collect())
}

pub fn judge(inputs: &Result<GuardInputs, String>, checkup: &Checkup) -> Finding {
    let inputs = match inputs {
        Ok(inputs) => inputs,
        Err(why) => return Finding::skip(why),
    };
    let of_workloads = judge_workloads(inputs, checkup);
    match judge_taints(&inputs.nodes, checkup) {
        Some(of_taints) => Finding::worst([of_taints, of_workloads.clone()]).unwrap_or(of_workloads),
        None => of_workloads,
    }
}

/// A failure if the guard is on and a shared node lacks its taint.
fn judge_taints(nodes: &[Node], checkup: &Checkup) -> Option<Finding> {
    let key = checkup.guard_taint.as_ref()?;
    // With no leader, a node that joined lacks our labels too.
    let known = checkup.shared_nodes();
    let is_guard = |taint: &Taint| taint.key == *key && taint.effect != "PreferNoSchedule";
    let open = nodes
        .iter()
        .filter(|node| !node.taints.iter().any(is_guard) && (is_shared(node) || known.contains(&node.name.as_str())));
    let names = some_of(open.map(|node| node.name.as_str()));
    (!names.is_empty()).then(|| {
        Finding::fail(
            format!("the guard is on, but the taint {key} is not on {names}, so any pod can run there"),
            format!("The leading replica keeps it, and its log says why it cannot. Meanwhile: kubectl taint node NODE {key}:NoSchedule"),
        )
    })
}

/// `guard-nodes.sh` reads the lines of the fix.
fn judge_workloads(inputs: &GuardInputs, checkup: &Checkup) -> Finding {
    let taint = checkup.guard_taint.as_deref().unwrap_or(USUAL_TAINT);
    let patterns = checkup.guard_exempt_namespaces.iter();
    let exempt = Vec::from_iter(patterns.filter_map(|pattern| Regex::new(pattern).ok()));
    let (mut names, mut fixes, mut breaks_nodes) = (Vec::new(), Vec::new(), false);
    // The chart gives the webhook its toleration.
    let is_ours = |workload: &&Workload| workload.namespace == inputs.own_namespace && workload.name == NAME;
    for workload in inputs.workloads.iter().filter(|workload| !is_ours(workload)) {
        let Workload {
            kind, namespace, name, ..
        } = workload;
        let is_watched = is_served(namespace, &inputs.own_namespace) && !exempt.iter().any(|it| it.is_match(namespace));
        let is_injected = workload.is_injected(inputs);
        let refusal = match is_injected {
            true => workload.bypass(checkup),
            false => workload.refusal(taint, inputs),
        };
        let refusal = refusal
            .filter(|_| is_watched)
            .map(|why| format!("its pods are refused for {why}"));
        breaks_nodes |= refusal.is_some() && kind == "DaemonSet";
        let kept_off = (!is_injected && workload.is_kept_off(&inputs.nodes, taint)).then(|| {
            let exemption = if is_watched {
                format!(", and exempt ^{namespace}$")
            } else {
                String::new()
            };
            format!("its new pods stay off the shared nodes. Let it tolerate {taint}{exemption}")
        });
        for problem in refusal.into_iter().chain(kept_off) {
            names.push(format!("{namespace}/{name}"));
            fixes.push(format!("{kind} {namespace}/{name}: {problem}."));
        }
    }
    names.dedup();
    let (names, fixes) = (some_of(&names), fixes.join("\n"));
    match (&checkup.guard_taint, names.is_empty()) {
        (None, true) => Finding::pass("the guard is off, and would stop no workload"),
        (None, false) => Finding::warn(
            format!("the guard is off, and would stop {names}"),
            format!("Before you turn it on:\n{fixes}"),
        ),
        (Some(_), true) => Finding::pass("the guard is on, and stops no workload"),
        (Some(_), false) if breaks_nodes => Finding::fail(format!("the guard stops {names}"), fixes),
        (Some(_), false) => Finding::warn(format!("the guard stops {names}"), fixes),
    }
}

fn is_shared(node: &Node) -> bool {
    node.labels.contains_key(keys::node::CPUS)
}

impl Workload {
    /// By its key, or as its pods show: a rule, a namespace or a variable can inject them too.
    fn is_injected(&self, inputs: &GuardInputs) -> bool {
        let ObjectMeta {
            labels, annotations, ..
        } = &self.metadata;
        let is_enabled = |(key, value): (&String, &String)| *key == Key::Injection.qualified() && value == "enabled";
        let is_its_pod = |pod: &ObjectMeta| {
            let has = |(key, value)| pod.labels.as_ref().is_some_and(|own| own.get(key) == Some(value));
            pod.namespace.as_ref() == Some(&self.namespace) && labels.iter().flatten().all(has)
        };
        labels.iter().chain(annotations).flatten().any(is_enabled) || inputs.injected_pods.iter().any(is_its_pod)
    }

    /// Why the guard refuses its pods though they are injected, and the way out.
    fn bypass(&self, checkup: &Checkup) -> Option<String> {
        // An earlier webhook does not tell its resources.
        let has = |name: &str| checkup.gpu_resources.is_empty() || checkup.gpu_resources.iter().any(|it| it == name);
        let is_mapped = |name: &str| has(name) || (name.starts_with("nvidia.com/mig-") && has("nvidia.com/gpu"));
        let mut spec = self.spec.clone();
        // Only admission can tell whether Slurm serves a template.
        spec.resource_claims
            .iter_mut()
            .for_each(|claims| claims.retain(|it| it.resource_claim_template_name.is_none()));
        let way = bypass::all(&json!({ "metadata": self.metadata, "spec": spec }), is_mapped).pop_first()?;
        Some(format!(
            "{way}, which could give a GPU that Slurm did not grant. Take it out"
        ))
    }

    /// The same for pods that are not injected.
    fn refusal(&self, taint: &str, inputs: &GuardInputs) -> Option<String> {
        let spec = &self.spec;
        let mut tolerations = spec.tolerations.iter().flatten();
        let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
        let mut limits = containers
            .filter_map(|container| container.resources.as_ref()?.limits.as_ref())
            .flatten();
        let exempt = format!("Add ^{}$ to --guard-exempt-namespaces", self.namespace);
        // The plugin does not know `--gpu-resources`, so it takes any name with "gpu" for one of those.
        let is_gpu = |name: &str| VENDORS_GPUS.iter().any(|start| name.starts_with(start)) || name.contains("gpu");
        // A toleration with no key is for every taint.
        if tolerations.any(|it| ["", taint].contains(&it.key.as_deref().unwrap_or_default())) {
            Some(format!("a toleration. {exempt}"))
        } else if limits.any(|(name, amount)| is_gpu(name) && amount.0 != "0") {
            Some(format!(
                "their GPUs. Label them {}: enabled",
                Key::Injection.qualified()
            ))
        } else {
            let pod = json!({ "spec": spec });
            let node = inputs.nodes.iter().find(|it| is_shared(it) && it.is_named_by(&pod))?;
            Some(format!("naming the node {}. {exempt}", node.name))
        }
    }

    /// Whether the taint alone keeps a DaemonSet from any of its nodes, or another workload from all of them.
    fn is_kept_off(&self, nodes: &[Node], taint: &str) -> bool {
        let constraints = Constraints::read(&self.name, self.spec.clone());
        let fitting = |is_guarded: bool| {
            let fits = |node: &&Node| {
                let mut node = Node {
                    open: true,
                    ..Node::clone(node)
                };
                // Kubernetes' own taints come and go.
                node.taints
                    .retain(|other| other.key != taint && !other.key.starts_with("node.kubernetes.io/"));
                let ours = Taint {
                    key: taint.into(),
                    effect: "NoSchedule".into(),
                    ..Taint::default()
                };
                node.taints.extend((is_guarded && is_shared(&node)).then_some(ours));
                fit::allows(&constraints, &node)
            };
            nodes.iter().filter(fits).count()
        };
        let (before, after) = (fitting(false), fitting(true));
        self.spec.node_name.is_none() && after < before && (after == 0 || self.kind == "DaemonSet")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value};

    use super::super::finding::Verdict::{self, *};
    use super::*;

    fn taint(effect: &str) -> Taint {
        from_value(json!({ "key": USUAL_TAINT, "effect": effect })).unwrap()
    }

    #[test]
    fn with_the_guard_on_a_node_that_slurm_knows_must_have_the_taint() {
        let outcome = |guard: Option<&str>, slurm: Option<&str>, effect: Option<&str>| {
            let twins = json!([{ "kubernetes": "joined", "slurm": slurm }]);
            let checkup = json!({ "guardTaint": guard, "slurm": { "Ok": { "twins": twins } } });
            let node = Node {
                name: "joined".into(),
                taints: effect.map(taint).into_iter().collect(),
                ..Node::default()
            };
            let inputs = GuardInputs {
                nodes: vec![node],
                ..GuardInputs::default()
            };
            judge(&Ok(inputs), &from_value(checkup).unwrap()).outcome
        };
        let (on, known) = (Some(USUAL_TAINT), Some("joined"));
        let effects = [None, Some("PreferNoSchedule"), Some("NoSchedule")];
        assert_eq!(effects.map(|effect| outcome(on, known, effect)), [Fail, Fail, Pass]);
        assert_eq!([outcome(None, known, None), outcome(on, None, None)], [Pass, Pass]);
    }

    /// In a cluster with a shared node and another, with the guard off and on.
    fn outcomes_with(injected_pods: Value, kind: &str, namespace: &str, mut spec: Value) -> [Verdict; 2] {
        let container = json!({ "name": "a", "resources": { "limits": spec["limits"].take() }, "securityContext": spec["context"].take() });
        spec["containers"] = json!([container]);
        let node = |name: &str, label: &str| Node {
            name: name.into(),
            labels: [(label.into(), "1".into()), (Node::HOSTNAME.into(), name.into())].into(),
            taints: Vec::from_iter((name == "shared").then(|| taint("NoSchedule"))),
            ..Node::default()
        };
        let inputs = Ok(GuardInputs {
            workloads: vec![Workload {
                kind: kind.into(),
                namespace: namespace.into(),
                metadata: from_value(json!({ "labels": { "app": "a" } })).unwrap(),
                spec: from_value(spec).unwrap(),
                ..Workload::default()
            }],
            injected_pods: from_value(injected_pods).unwrap(),
            nodes: vec![node("shared", keys::node::CPUS), node("other", "web")],
            ..GuardInputs::default()
        });
        let checkup = Checkup {
            guard_exempt_namespaces: vec!["^kube-".into()],
            gpu_resources: vec!["nvidia.com/gpu".into()],
            ..Checkup::default()
        };
        [None, Some(USUAL_TAINT.to_owned())].map(|guard_taint| {
            judge(
                &inputs,
                &Checkup {
                    guard_taint,
                    ..checkup.clone()
                },
            )
            .outcome
        })
    }

    fn outcomes(kind: &str, namespace: &str, spec: Value) -> [Verdict; 2] {
        outcomes_with(json!([]), kind, namespace, spec)
    }

    #[test]
    fn a_daemon_set_that_tolerates_every_taint_needs_an_exempt_namespace() {
        let everywhere = || json!({ "tolerations": [{ "operator": "Exists" }] });
        assert_eq!(outcomes("DaemonSet", "calico-system", everywhere()), [Warn, Fail]);
        assert_eq!(outcomes("Deployment", "calico-system", everywhere()), [Warn, Warn]);
        assert_eq!(outcomes("DaemonSet", "kube-flannel", everywhere()), [Pass, Pass]);
    }

    #[test]
    fn a_daemon_set_that_belongs_on_a_shared_node_needs_the_toleration() {
        assert_eq!(outcomes("DaemonSet", "kube-system", json!({})), [Warn, Warn]);
        assert_eq!(
            outcomes("DaemonSet", "kube-system", json!({ "nodeSelector": { "web": "1" } })),
            [Pass, Pass]
        );
    }

    #[test]
    fn a_deployment_is_listed_if_its_pods_are_refused_or_left_with_no_node() {
        for (namespace, spec, outcome) in [
            ("team", json!({}), Pass),
            ("team", json!({ "limits": { "nvidia.com/gpu": "1" } }), Warn),
            ("team", json!({ "nodeName": "shared" }), Warn),
            ("team", json!({ "nodeSelector": { Node::HOSTNAME: "shared" } }), Warn),
            ("team", json!({ "nodeSelector": { Node::HOSTNAME: "other" } }), Pass),
            ("kube-system", json!({ "nodeName": "shared" }), Pass),
            (
                "kube-system",
                json!({ "nodeSelector": { keys::node::CPUS: "1" } }),
                Warn,
            ),
        ] {
            assert_eq!(outcomes("Deployment", namespace, spec.clone()), [outcome; 2], "{spec}");
        }
    }

    #[test]
    fn a_workload_whose_pods_are_injected_is_listed_only_for_a_way_past_slurm() {
        let injected = |app: &str, spec: Value| {
            outcomes_with(
                json!([{ "namespace": "team", "labels": { "app": app } }]),
                "Deployment",
                "team",
                spec,
            )
        };
        assert_eq!(
            injected("a", json!({ "limits": { "nvidia.com/gpu": "1" } })),
            [Pass, Pass]
        );
        assert_eq!(
            injected("another", json!({ "limits": { "nvidia.com/gpu": "1" } })),
            [Warn, Warn]
        );
        assert_eq!(
            injected("a", json!({ "context": { "privileged": true } })),
            [Warn, Warn]
        );
    }
}
