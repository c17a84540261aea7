//! Limits as a spec gives them. Doc comments become the text of `kubectl explain`.

use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// A cluster's or a QOS's name. Lower case, since Slurm keeps it so; and nothing that means something in the name of an SQL table.
pub const NAME: &str = "^[a-z0-9_][a-z0-9._-]*$";
/// Slurm keeps counts as signed 32-bit numbers, and the largest stands for `fairshare: parent`.
const LARGEST_COUNT: u32 = 2_147_483_646;

/// A limit that is left out is cleared in Slurm, and so inherited from the account above.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.defaultQos) || !has(self.qos) || self.defaultQos in self.qos",
    "message": "defaultQos must be one of qos",
}]))]
pub struct Limits {
    /// Running jobs of each user.
    #[schemars(range(max = LARGEST_COUNT))]
    pub max_jobs: Option<u32>,
    /// Running and waiting jobs of each user.
    #[schemars(range(max = LARGEST_COUNT))]
    pub max_submit_jobs: Option<u32>,
    /// The longest time limit of a job: minutes, HH:MM:SS, D-HH:MM:SS, or a form such as 1h30m or 2d.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "time")]
    pub max_wall_per_job: Option<Scalar>,
    /// Resources of each job, such as {cpu: 8, mem: 32G, gres/gpu: 1}.
    #[serde(rename = "maxTRESPerJob", skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(schema_with = "tres")]
    pub max_tres_per_job: BTreeMap<String, Scalar>,
    /// Running jobs in all.
    #[schemars(range(max = LARGEST_COUNT))]
    pub grp_jobs: Option<u32>,
    /// Running and waiting jobs in all.
    #[schemars(range(max = LARGEST_COUNT))]
    pub grp_submit_jobs: Option<u32>,
    /// The running time of all jobs together, in the forms of maxWallPerJob.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "time")]
    pub grp_wall: Option<Scalar>,
    /// Resources of all running jobs together.
    #[serde(rename = "grpTRES", skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(schema_with = "tres")]
    pub grp_tres: BTreeMap<String, Scalar>,
    /// A number of shares, or `parent`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "shares")]
    pub fairshare: Option<Scalar>,
    /// Added to the priority of jobs.
    #[schemars(range(max = LARGEST_COUNT))]
    pub priority: Option<u32>,
    /// The qualities of service that jobs may ask for. They must exist in Slurm.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 64), inner(length(max = 64), pattern(NAME)))]
    pub qos: Vec<String>,
    /// The quality of service of a job that asks for none.
    #[schemars(length(max = 64), pattern(NAME))]
    pub default_qos: Option<String>,
}

/// A value that YAML may hold with or without quotes.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Scalar {
    Number(serde_json::Number),
    Text(String),
}

impl std::fmt::Display for Scalar {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Number(number) => number.fmt(formatter),
            Self::Text(text) => text.fmt(formatter),
        }
    }
}

fn scalar(pattern: &str, largest: u64) -> Schema {
    json_schema!({
        "x-kubernetes-int-or-string": true, "pattern": pattern, "minLength": 1, "minimum": 0, "maximum": largest,
    })
}

fn time(_: &mut SchemaGenerator) -> Schema {
    scalar(
        r"^((\d{1,4}-)?\d{1,7}(:\d{1,2}){0,2}|(\d{1,4}d)?(\d{1,6}h)?(\d{1,7}m)?(\d{1,9}s)?)$",
        9_999_999,
    )
}

fn shares(_: &mut SchemaGenerator) -> Schema {
    scalar(r"^(parent|\d{1,9})$", 999_999_999)
}

fn tres(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "object",
        "maxProperties": 32,
        "additionalProperties": scalar(r"^(\d{1,15}|\d{1,6}(\.\d{1,3})?[KMGT]i?)$", 999_999_999_999_999),
        "x-kubernetes-validations": [{
            "rule": "self.all(name, name.matches('^[a-z]+(/[A-Za-z0-9._:@-]+)?$'))",
            "message": "a TRES is named like cpu, mem, gres/gpu or gres/gpu:a100",
        }],
    })
}
