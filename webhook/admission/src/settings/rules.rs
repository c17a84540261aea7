//! The flags of the rules and of the guard.

use clap::Args;
use common::units::is_label_key;
use serde_json::{Value, json};

use super::Patterns;

const CONTROLLERS: [&str; 8] = [
    "system:kube-controller-manager",
    "system:serviceaccount:kube-system:cronjob-controller",
    "system:serviceaccount:kube-system:daemon-set-controller",
    "system:serviceaccount:kube-system:deployment-controller",
    "system:serviceaccount:kube-system:job-controller",
    "system:serviceaccount:kube-system:replicaset-controller",
    "system:serviceaccount:kube-system:replication-controller",
    "system:serviceaccount:kube-system:statefulset-controller",
];

#[derive(Debug, Clone, Args)]
pub struct RuleFlags {
    /// The key of the taint that the leader keeps on each node that Slurm knows. Injected pods tolerate it, and other pods are kept off those nodes.
    #[arg(long, value_name = "KEY", value_parser = taint_key)]
    pub guard_taint: Option<String>,
    /// Lets pods that are not injected have the GPUs of the nodes that Slurm knows, so that both can hand out the same one.
    #[arg(long)]
    pub allow_uninjected_gpus: bool,
    /// Regular expressions, with commas, for the namespaces that the guard leaves alone.
    #[arg(
        long,
        value_name = "PATTERNS",
        default_value = "^kube-,^openshift-,^(nvidia-)?gpu-operator$,^nvidia-(device-plugin|dra-driver-gpu)$"
    )]
    pub guard_exempt_namespaces: Patterns,
    /// Users, with commas, that make pods for workloads, where those are not kube-controller-manager's usual ones.
    #[arg(long, value_name = "USERS", value_delimiter = ',')]
    pub workload_controllers: Vec<String>,

    /// Pods and Deployments with this label get one toleration, as from a PodRule. Its variable, like those of the next five, has no prefix: `MATCH_LABEL_KEY`.
    #[arg(long, value_name = "KEY", env = "MATCH_LABEL_KEY")]
    match_label_key: Option<String>,
    /// That label's value. By default any.
    #[arg(long, value_name = "VALUE", env = "MATCH_LABEL_VALUE", requires = "match_label_key")]
    match_label_value: Option<String>,
    /// That toleration's key.
    #[arg(long, value_name = "KEY", env = "TOLERATION_KEY", requires = "match_label_key")]
    toleration_key: Option<String>,
    /// Its operator.
    #[arg(
        long,
        value_name = "OPERATOR",
        env = "TOLERATION_OPERATOR",
        requires = "match_label_key"
    )]
    toleration_operator: Option<String>,
    /// Its value.
    #[arg(long, value_name = "VALUE", env = "TOLERATION_VALUE", requires = "match_label_key")]
    toleration_value: Option<String>,
    /// Its effect.
    #[arg(long, value_name = "EFFECT", env = "TOLERATION_EFFECT", requires = "match_label_key")]
    toleration_effect: Option<String>,
}

impl RuleFlags {
    /// The spec of the PodRule that `MATCH_LABEL_KEY` and its five companions define.
    pub(crate) fn rule_spec(&self) -> Option<Value> {
        let text = |flag: &Option<String>| flag.as_deref().unwrap_or_default().trim().to_owned();
        let (key, value) = (text(&self.match_label_key), text(&self.match_label_value));
        let selector = match value.is_empty() {
            _ if key.is_empty() => return None,
            true => json!({ "matchExpressions": [{ "key": key, "operator": "Exists" }] }),
            false => json!({ "matchLabels": { key: value } }),
        };
        let toleration = json!({
            "key": text(&self.toleration_key),
            "operator": text(&self.toleration_operator),
            "value": text(&self.toleration_value),
            "effect": text(&self.toleration_effect),
        });
        Some(json!({ "match": { "podSelector": selector }, "tolerations": [toleration] }))
    }

    /// The users whose word on a pod's creator is taken.
    pub fn controllers(&self) -> impl Iterator<Item = &str> {
        CONTROLLERS
            .into_iter()
            .chain(self.workload_controllers.iter().map(|user| user.trim()))
    }
}

/// Takes a whole taint too, as `kubectl taint` does.
fn taint_key(text: &str) -> Result<String, &'static str> {
    let key = text.split(['=', ':']).next().filter(|key| is_label_key(key));
    key.map(str::to_owned)
        .ok_or("use a taint's key, such as k8s-slurm-injector/shared")
}
