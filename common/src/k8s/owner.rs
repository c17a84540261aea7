//! Reads an operator's object, and how its work has ended.

use std::time::Duration;

use kube::api::{ApiResource, DynamicObject};
use kube::{Api, Client};
use serde_json::{Value, json};

use super::json::{list, make, text};
use crate::api::Owner;

const TIMEOUT: Duration = Duration::from_secs(3);

/// Null if it does not exist. Of its metadata only the owners are kept.
pub async fn read(client: &Client, namespace: &str, owner: &Owner) -> kube::Result<Value> {
    let resource = ApiResource {
        group: owner.api_version.split('/').next().unwrap_or_default().to_owned(),
        version: String::new(),
        api_version: owner.api_version.clone(),
        kind: String::new(),
        plural: owner.plural.clone(),
    };
    let api = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource);
    let found = tokio::time::timeout(TIMEOUT, api.get(&owner.name)).await;
    match found.map_err(|late| kube::Error::Service(late.into()))? {
        // With no CRD, the answer is plain text and has no reason.
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(Value::Null),
        found => {
            let DynamicObject { metadata, mut data, .. } = found?;
            *make(&mut data, &["metadata", "ownerReferences"]) = json!(metadata.owner_references);
            Ok(data)
        }
    }
}

pub fn has_succeeded(object: &Value) -> bool {
    // A RayJob has no conditions.
    has_condition(object, &["Succeeded", "Completed"]) || object["status"]["jobStatus"] == "SUCCEEDED"
}

/// Its operator makes no more pods for it.
pub fn has_ended(object: &Value) -> bool {
    has_succeeded(object) || has_condition(object, &["Failed"])
}

fn has_condition(object: &Value, types: &[&str]) -> bool {
    let mut conditions = list(&object["status"]["conditions"]).iter();
    conditions.any(|it| it["status"] == "True" && types.contains(&text(&it["type"])))
}
