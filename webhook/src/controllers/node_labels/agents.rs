//! The node agents' pods. An agent has no right in the API server, so the leader labels its node and gives it the key and its settings.

use std::time::Duration;

use admission::{GpuResource, Settings};
use anyhow::Context as _;
use common::api::agent::{HIDING_FILE, Hiding, KEY_FILE, NAME};
use common::k8s::bypass::SWARM_VARIABLE;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Api;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher;
use runtime::k8s::Mirror;
use serde_json::json;

use crate::context::Context;

/// How soon a ConfigMap that was edited or deleted is put right.
const REFRESH: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq)]
pub struct AgentPod {
    pub name: String,
    /// Absent until it is bound.
    pub node: Option<String>,
    pub has_started: bool,
    pub is_ready: bool,
    /// Its DaemonSet.
    owner: Option<OwnerReference>,
}

impl AgentPod {
    pub fn read(pod: core::Pod) -> Option<Self> {
        let status = pod.status?;
        let mut conditions = status.conditions.into_iter().flatten();
        let is_ready = conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True");
        let agent = Self {
            name: pod.metadata.name.unwrap_or_default(),
            node: pod.spec?.node_name,
            has_started: status.phase.as_deref() == Some("Running"),
            is_ready,
            owner: pod.metadata.owner_references.into_iter().flatten().next(),
        };
        pod.metadata.deletion_timestamp.is_none().then_some(agent)
    }
}

/// Never returns.
pub async fn follow(context: &Context, agents: &Mirror<AgentPod>) {
    let config = watcher::Config::default().labels(&format!("app={NAME}"));
    tokio::join!(
        agents.follow(Api::default_namespaced(context.client.clone()), config, AgentPod::read),
        publish_key(context, agents)
    );
}

async fn publish_key(context: &Context, agents: &Mirror<AgentPod>) {
    let (mut changes, mut keys) = (agents.changes(), context.state.mirror.changes());
    loop {
        let pause = match agents.filled().await.values().next() {
            Some(agent) if let Err(error) = apply_key(context, agent).await => {
                tracing::warn!("Cannot write the ConfigMap {NAME}, without which no agent starts: {error:#}");
                RETRY
            }
            _ => REFRESH,
        };
        tokio::select! {
            _ = changes.changed() => {}
            _ = keys.changed() => {}
            () = tokio::time::sleep(pause) => {}
        }
    }
}

/// The DaemonSet owns the ConfigMap, so that both go together.
async fn apply_key(context: &Context, agent: &AgentPod) -> anyhow::Result<()> {
    let Context { state, settings, .. } = context;
    let key = runtime::tls::grant_signer(state)
        .context("there is no key yet")?
        .public_key();
    let owners = agent.owner.iter().map(
        |owner| json!({ "apiVersion": owner.api_version, "kind": owner.kind, "name": owner.name, "uid": owner.uid }),
    );
    let mut wanted = json!({
        "apiVersion": "v1", "kind": "ConfigMap",
        "metadata": { "name": NAME, "ownerReferences": Vec::from_iter(owners) },
        "data": { KEY_FILE: key },
    });
    if !settings.rules.allow_uninjected_gpus {
        wanted["data"][HIDING_FILE] = json!(hiding(settings, context.namespace())).to_string().into();
    }
    let api = Api::<core::ConfigMap>::default_namespaced(context.client.clone());
    api.patch(
        NAME,
        &PatchParams::apply(common::api::NAME).force(),
        &Patch::Apply(wanted),
    )
    .await?;
    Ok(())
}

fn hiding(settings: &Settings, own_namespace: &str) -> Hiding {
    let unserved = [own_namespace, "kube-system"].map(|name| format!("^{name}$"));
    let exempt = settings.rules.guard_exempt_namespaces.sources().map(str::to_owned);
    let variables = settings.device_variables().into_iter().chain([SWARM_VARIABLE]);
    Hiding {
        exempt_namespaces: exempt.chain(unserved).collect(),
        variables: variables
            .map(|name| (name.to_owned(), GpuResource::hidden(name).to_owned()))
            .collect(),
    }
}
