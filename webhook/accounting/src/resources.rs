//! The `Account` and `User` kinds. Doc comments become the text of `kubectl explain`.
#![allow(clippy::duplicated_attributes, reason = "printer columns share their types")]

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{CustomResourceDefinition, ValidationRule};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, CustomResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::limits::{Limits, NAME};

pub const ROOT: &str = "root";
/// Any name of an account or a partition that `sacctmgr` keeps as it is written.
/// It folds capitals, rewrites quotes, reads `,`, `=`, `\` and brackets itself, and prints `|` between columns.
const RECORD_NAME: &str = r#"^[^\pC\pZ\p{Lu},=|\\"'\[\]-]( ?[^\pC\pZ\p{Lu},=|\\"'\[\]])*$"#;

/// A Slurm account and its limits.
#[derive(CustomResource, Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "k8s-slurm-injector.io",
    version = "v1alpha1",
    kind = "Account",
    namespaced,
    status = "Status"
)]
#[kube(shortname = "slurmaccount", shortname = "slurmaccounts", shortname = "slurmacct")]
#[kube(category = "slurm", doc = "A Slurm account.")]
#[kube(printcolumn(name = "Account", type_ = "string", json_path = ".status.slurmName"))]
#[kube(printcolumn(name = "Parent", type_ = "string", json_path = ".spec.parentAccount"))]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[0].status"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[0].reason"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(
    name = "Message",
    type_ = "string",
    json_path = ".status.conditions[0].message",
    priority = "1"
))]
#[serde(rename_all = "camelCase")]
pub struct AccountSpec {
    /// The account's name in Slurm, in lower case. By default the object's name. It cannot change.
    #[schemars(length(max = 64), pattern(RECORD_NAME))]
    pub account_name: Option<String>,
    /// By default the account's name. Slurm keeps it in lower case and without quotes.
    #[schemars(length(max = 255), pattern(r"^[^\\\x00-\x1f]+$"))]
    pub description: Option<String>,
    /// Slurm keeps it in lower case and without quotes.
    #[serde(default = "root")]
    #[schemars(length(max = 255), pattern(r"^[^|\\\x00-\x1f]+$"))]
    pub organization: String,
    /// Slurm's name for the account above this one.
    #[serde(default = "root")]
    #[schemars(length(max = 64), pattern(RECORD_NAME))]
    pub parent_account: String,
    pub limits: Option<Limits>,
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
    pub controller_ref: Option<ControllerRef>,
}

/// A Slurm user and the accounts that it may use.
#[derive(CustomResource, Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "k8s-slurm-injector.io",
    version = "v1alpha1",
    kind = "User",
    namespaced,
    status = "Status"
)]
#[kube(
    shortname = "slurmuser",
    shortname = "slurmusers",
    category = "slurm",
    doc = "A Slurm user."
)]
#[kube(printcolumn(name = "User", type_ = "string", json_path = ".status.slurmName"))]
#[kube(printcolumn(name = "Admin", type_ = "string", json_path = ".spec.adminLevel"))]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[0].status"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[0].reason"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(
    name = "Message",
    type_ = "string",
    json_path = ".status.conditions[0].message",
    priority = "1"
))]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.defaultAccount) || self.associations.exists(a, a.account == self.defaultAccount)",
    "message": "defaultAccount must be the account of one of the associations",
}]))]
pub struct UserSpec {
    /// The login name. By default the object's name. It cannot change.
    #[schemars(length(max = 64), pattern("^[A-Za-z0-9_][A-Za-z0-9._@-]*$"))]
    pub user_name: Option<String>,
    #[serde(default)]
    pub admin_level: AdminLevel,
    /// The account of a job that names none. By default the first association's.
    #[schemars(length(max = 64))]
    pub default_account: Option<String>,
    /// All of the user's associations on the cluster. Any other is removed.
    #[schemars(length(min = 1, max = 128))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["account", "partition"]))]
    pub associations: Vec<Association>,
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
    pub controller_ref: Option<ControllerRef>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Association {
    /// Slurm's name for the account.
    #[schemars(length(max = 64), pattern(RECORD_NAME))]
    #[schemars(extend("x-kubernetes-validations" = [{ "rule": "self != 'root'", "message": "root is off limits" }]))]
    pub account: String,
    /// In lower case; Slurm matches it in any case. Empty means every partition.
    #[serde(default)]
    #[schemars(length(max = 64), pattern(format!("^$|{RECORD_NAME}")))]
    pub partition: String,
    pub limits: Option<Limits>,
}

/// The Slurm cluster. By default that of the login host. It cannot change.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ControllerRef {
    /// Slurm's ClusterName, in lower case. Unless a cluster has that name, "slurm" means the login host's.
    #[schemars(length(max = 64), pattern(NAME))]
    pub name: String,
    /// Has no effect. Manifests written for slurm-operator may have it.
    #[schemars(length(max = 63))]
    pub namespace: Option<String>,
}

/// Whether deleting the resource deletes the record in Slurm (Delete) or leaves it (Orphan).
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DeletionPolicy {
    #[default]
    Delete,
    Orphan,
}

/// Slurm's AdminLevel. A level above None needs the setting --accounting-admin-levels.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::AsRefStr)]
pub enum AdminLevel {
    #[default]
    None,
    Operator,
    Administrator,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    /// The name in Slurm.
    pub slurm_name: Option<String>,
    /// The Slurm cluster that holds the record.
    pub cluster: Option<String>,
    pub ownership: Option<Ownership>,
    pub observed_generation: Option<i64>,
    /// One condition, Ready.
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

/// How the record in Slurm came to be this resource's. Without it the record is never changed or deleted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Ownership {
    // Stored before the record is made, so that a crash in between does not leave it a stranger's.
    Creating,
    Created,
    Adopted,
}

impl UserSpec {
    pub fn default_account(&self) -> &str {
        let first = self.associations.first().map(|association| &association.account);
        self.default_account.as_ref().or(first).map_or("", String::as_str)
    }
}

fn root() -> String {
    ROOT.to_owned()
}

pub fn crds() -> Vec<CustomResourceDefinition> {
    let not_its_own_parent = rule(
        format!("self.spec.parentAccount != {}", slurm_name("self", "accountName")),
        "an account cannot be its own parentAccount",
    );
    let account = [name_rules("accountName"), vec![not_its_own_parent]].concat();
    vec![
        with_rules(Account::crd(), account),
        with_rules(User::crd(), name_rules("userName")),
    ]
}

/// Only a rule at the top can see the object's name, which stands in for a missing field.
fn name_rules(field: &str) -> Vec<ValidationRule> {
    let name = slurm_name("self", field);
    let cluster = |object| format!("(has({object}.spec.controllerRef) ? {object}.spec.controllerRef.name : '')");
    vec![
        rule(
            format!("{name} == {}", slurm_name("oldSelf", field)),
            &format!("{field} cannot change"),
        ),
        rule(
            format!("{} == {}", cluster("self"), cluster("oldSelf")),
            "controllerRef cannot change",
        ),
        rule(format!("{name}.lowerAscii() != '{ROOT}'"), "root is off limits"),
        rule(
            format!("size({name}) <= 64"),
            &format!("a name in Slurm has at most 64 characters: set {field}"),
        ),
    ]
}

fn slurm_name(object: &str, field: &str) -> String {
    format!("(has({object}.spec.{field}) ? {object}.spec.{field} : {object}.metadata.name)")
}

fn rule(rule: String, message: &str) -> ValidationRule {
    ValidationRule {
        rule,
        message: Some(message.to_owned()),
        ..Default::default()
    }
}

fn with_rules(mut crd: CustomResourceDefinition, rules: Vec<ValidationRule>) -> CustomResourceDefinition {
    let versions = crd.spec.versions.iter_mut();
    for schema in versions.filter_map(|version| version.schema.as_mut()?.open_api_v3_schema.as_mut()) {
        schema.x_kubernetes_validations = Some(rules.clone());
    }
    crd
}
