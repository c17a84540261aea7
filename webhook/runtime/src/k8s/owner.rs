//! Reads the object that a pod was made for, such as a JobSet.

use std::time::Duration;

use common::api::Owner;
use common::k8s::json::make;
use kube::api::{ApiResource, DynamicObject};
use kube::{Api, Client};
use serde_json::{Value, json};

const TIMEOUT: Duration = Duration::from_secs(3);

/// Null if it does not exist. Of its metadata only the owners are kept.
pub async fn read_owner(client: &Client, namespace: &str, owner: &Owner) -> kube::Result<Value> {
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
