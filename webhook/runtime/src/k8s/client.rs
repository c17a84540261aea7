//! The client of the API server, and what its errors mean.

use std::time::Duration;

use anyhow::Context;
use kube::{Client, Config};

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

/// Whether the object has changed or gone since we read it.
pub fn is_outdated(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if [404, 409].contains(&status.code))
}
