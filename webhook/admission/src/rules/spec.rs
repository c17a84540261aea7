//! A PodRule as it is written. The comments here are what `kubectl explain` shows.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// What admission does to the pods that match.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "k8s-slurm-injector.io", version = "v1alpha1", kind = "PodRule")]
#[kube(doc = "Gives pods tolerations, labels, limits and Slurm keys, by who made them and what they are.")]
#[kube(printcolumn = r#"{"name": "Priority", "type": "integer", "jsonPath": ".spec.priority"}"#)]
#[kube(printcolumn = r#"{"name": "Account", "type": "string", "jsonPath": ".spec.slurm.enforce.account"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[serde(deny_unknown_fields)]
pub struct PodRuleSpec {
    /// The higher wins a conflict, and then the name that sorts first.
    #[serde(default)]
    pub priority: i64,
    /// All that are given must hold. With none, the rule is for every pod.
    pub r#match: Option<Match>,
    /// Labels that the pod is created with. In the rule's namespaces no one else can set these keys.
    pub labels: Option<BTreeMap<String, String>>,
    /// Added to pods and to Deployments' templates, beside their own.
    pub tolerations: Option<Vec<Toleration>>,
    /// What the pod asks of Slurm.
    pub slurm: Option<Slurm>,
    /// What the pod may not exceed.
    pub limits: Option<Limits>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Match {
    /// The pod is in one of these.
    pub namespaces: Option<Vec<String>>,
    /// Selects by the namespace's labels.
    pub namespace_selector: Option<LabelSelector>,
    /// Selects by the pod's labels.
    pub pod_selector: Option<LabelSelector>,
    /// The pod's user is one of these, or of serviceAccounts.
    pub users: Option<Vec<String>>,
    /// The pod's user is one of these, each as NAMESPACE/NAME, or of users.
    pub service_accounts: Option<Vec<String>>,
    /// The pod's user is in one of these, by its request, by an OpenShift Group, or by members.
    pub groups: Option<Vec<String>>,
    /// Users who count as members of groups.
    pub members: Option<Vec<String>>,
    /// A label or an annotation that names the user for whom a notebook's controller made the pod.
    pub user_label: Option<UserLabel>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UserLabel {
    /// Such as opendatahub.io/user. Where the label is missing or hashed, the annotation of this key is read.
    pub key: String,
    /// The label is believed only if one of these users made the pod or its workload.
    pub creators: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct LabelSelector {
    pub match_labels: Option<BTreeMap<String, String>>,
    pub match_expressions: Option<Vec<Requirement>>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Requirement {
    pub key: String,
    pub operator: Operator,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Toleration {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub key: String,
    /// Equal, which is the default, or Exists.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub operator: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub value: String,
    /// NoSchedule, PreferNoSchedule or NoExecute. By default all three.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub effect: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub toleration_seconds: Option<i64>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Slurm {
    /// With true, a pod is injected unless it opts out. With false, it is not injected.
    pub inject: Option<bool>,
    /// Keys, such as time or partition, for a pod that does not say.
    pub defaults: Option<BTreeMap<String, Scalar>>,
    /// Keys that beat the pod's own.
    pub enforce: Option<BTreeMap<String, Scalar>>,
    /// Submits the job as the pod's own user. A pod whose user this does not map is refused.
    pub run_as: Option<RunAs>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RunAs {
    /// A user whose name ends so is the Slurm user that the rest names. An empty one takes names as they are.
    pub strip_suffix: Option<String>,
    /// Slurm's user for each of these users. It beats stripSuffix.
    pub names: Option<BTreeMap<String, String>>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Limits {
    /// Each image, as the pod writes it, must match one of these. `*` stands for any text.
    pub images: Option<Vec<String>>,
    /// The most CPU for the whole pod, such as 2 or 500m.
    pub max_cpu: Option<Scalar>,
    /// The most memory for the whole pod, such as 8Gi.
    pub max_memory: Option<Scalar>,
    /// The most GPUs for the whole pod.
    pub max_gpus: Option<i64>,
    /// Refuses a container that has no limit on what maxCpu or maxMemory caps.
    pub require_limits: Option<bool>,
    /// Ends each refusal. Say here what to do, or whom to ask.
    pub message: Option<String>,
}

/// Text that YAML may have read as a number or a boolean.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Scalar(Value);

impl Scalar {
    pub(crate) fn text(&self) -> Option<String> {
        match &self.0 {
            Value::String(text) => Some(text.trim().to_owned()),
            Value::Number(_) | Value::Bool(_) => Some(self.0.to_string()),
            _ => None,
        }
    }
}

impl std::fmt::Display for Scalar {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text().unwrap_or_else(|| self.0.to_string()))
    }
}

impl JsonSchema for Scalar {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Scalar".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "x-kubernetes-preserve-unknown-fields": true })
    }
}
