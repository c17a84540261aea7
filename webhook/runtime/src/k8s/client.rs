//! The client of the API server, the calls that every crate makes, and what its errors mean.

use std::fmt::Debug;
use std::time::Duration;

use anyhow::Context;
use kube::api::{ListParams, PartialObjectMeta, Patch, PatchParams};
use kube::{Api, Client, Config, Resource};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Without it, a call on a connection that has gone silent waits for ever. Watches share the client, and may be silent
/// until the API server ends them after 290 s.
const READ_TIMEOUT: Duration = Duration::from_secs(300);

pub async fn client() -> anyhow::Result<Client> {
    let no_cluster = "cannot find a Kubernetes cluster to run in";
    let mut config = Config::infer().await.context(no_cluster)?;
    config.read_timeout = Some(READ_TIMEOUT);
    // Or the time that a connection lay idle in the pool would count against its next watch.
    config.reset_reader_on_write = true;
    Client::try_from(config).context(no_cluster)
}

/// What `keep` makes of each object. It reads by pages, since a cluster's Jobs may not fit in our memory together.
/// A kind whose CRD is not installed has no objects.
pub async fn list<K, T>(api: &Api<K>, mut params: ListParams, keep: impl Fn(K) -> Option<T>) -> kube::Result<Vec<T>>
where
    K: Clone + DeserializeOwned + Debug,
{
    params.limit.get_or_insert(200);
    let mut kept = Vec::new();
    loop {
        let page = match api.list(&params).await {
            Err(kube::Error::Api(status)) if status.code == 404 => return Ok(kept),
            page => page?,
        };
        kept.extend(page.items.into_iter().filter_map(&keep));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(kept);
        }
    }
}

/// Applies a merge patch, and reads back only the metadata.
pub async fn merge<K>(api: &Api<K>, name: &str, patch: &Value) -> kube::Result<PartialObjectMeta<K>>
where
    K: Resource + Clone + DeserializeOwned + Debug,
{
    api.patch_metadata(name, &PatchParams::default(), &Patch::Merge(patch))
        .await
}

/// Whether the object has changed or gone since we read it.
pub fn is_outdated(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if [404, 409].contains(&status.code))
}
