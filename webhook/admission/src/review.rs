//! The messages of AdmissionReview v1. kube's own types would refuse a review that lacks a field which we never read.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use common::k8s::claims::Known;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::{Decision, Denial};
use crate::inject::undo;
use crate::podspec::json;
use crate::podspec::keys::MOST_MESSAGES;
use crate::rules::Creator;

#[derive(Debug, Deserialize)]
pub struct Review {
    pub request: AdmissionRequest,
}

/// The request in a review.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AdmissionRequest {
    pub uid: String,
    pub kind: Kind,
    pub operation: String,
    #[serde(default)]
    pub sub_resource: String,
    #[serde(default)]
    pub namespace: String,
    #[serde(default)]
    pub user_info: Creator,
    #[serde(default, deserialize_with = "without_managed_fields")]
    pub object: Value,
    #[serde(default)]
    pub old_object: Value,
    /// What [`owner_to_read`](super::owner_to_read) names, if that exists.
    #[serde(skip)]
    pub owner: Value,
    /// Of the claims of [`Self::new_pod`].
    #[serde(skip)]
    pub claims: Known,
}

impl AdmissionRequest {
    /// The pod that is being made, or the template of a workload's.
    pub fn new_pod(&self) -> &Value {
        match self.kind.kind.as_str() {
            "Pod" if self.operation == "CREATE" => &self.object,
            "CronJob" => &self.object["spec"]["jobTemplate"]["spec"]["template"],
            _ => &self.object["spec"]["template"],
        }
    }

    /// The same, with the claims that its author wrote. A copy of an injected pod names ours.
    pub fn new_pod_as_written(&self) -> Cow<'_, Value> {
        let mut pod = Cow::Borrowed(self.new_pod());
        if !pod["spec"]["resourceClaims"].is_null() {
            undo::undo(pod.to_mut());
        }
        pod
    }
}

/// They are much of an object, which is copied and compared, and nothing here reads or edits them.
fn without_managed_fields<'de, D: Deserializer<'de>>(source: D) -> Result<Value, D::Error> {
    let mut object = Value::deserialize(source)?;
    json::retain_names(&mut object, &["metadata"], |name| name != "managedFields");
    Ok(object)
}

#[derive(Debug, Deserialize)]
pub struct Kind {
    pub kind: String,
}

impl Decision {
    /// The AdmissionReview that answers.
    pub fn into_review(mut self, uid: &str) -> String {
        self.warnings.dedup();
        self.warnings.truncate(MOST_MESSAGES);
        let mut review = json!({
            "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview",
            "response": { "uid": uid, "allowed": self.result.is_ok(), "warnings": self.warnings },
        });
        let response = &mut review["response"];
        match self.result {
            Ok(patch) if patch.is_empty() => {}
            Ok(patch) => {
                response["patchType"] = "JSONPatch".into();
                response["patch"] = BASE64.encode(patch.to_json()).into();
            }
            Err(denial) => {
                let code = if matches!(denial, Denial::Forbidden(_)) {
                    403
                } else {
                    400
                };
                response["status"] = json!({ "code": code, "message": denial.to_string() });
            }
        }
        serde_json::to_string(&review).unwrap_or_default()
    }
}
