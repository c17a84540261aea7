//! The real webhook as the only replica, and the two ways by which the fakes call it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::Bytes;
use common::api::protocol::Report;
use http_body_util::BodyExt;
use hyper::StatusCode;
use jobs::calls::Shims;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use webhook::api::admission::Admission;
use webhook::app;

use crate::{Cluster, NAMESPACE, Pod, PodSpec, Safeguard};

/// That of the shim's HTTPS client.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);

/// It stops when it is dropped.
pub(crate) struct Replica {
    parts: Arc<OnceLock<Parts>>,
    _task: JoinSet<()>,
}

#[derive(Clone)]
pub(crate) struct Parts {
    context: Arc<webhook::context::Context>,
    admission: Arc<Admission>,
    shims: Arc<Shims>,
}

impl Replica {
    pub(crate) fn launch(cluster: &Cluster) -> Self {
        let mut flags = vec!["--webhook-ssh-destination=k8s@login", "--installation-id=sim"];
        flags.extend(&cluster.site.flags);
        if let Some(flag) = cluster.site.off.and_then(|off| off.flag()) {
            flags.retain(|other| other.split('=').next() != flag.split('=').next());
            flags.push(flag);
        }
        let settings = common::flags::parse(&flags).unwrap();
        let context = app::connect(settings, cluster.api.client(), cluster.login_host(None), Arc::default());
        let (parts, mut task) = (Arc::new(OnceLock::new()), JoinSet::new());
        let slot = parts.clone();
        task.spawn(async move {
            let context = Arc::new(context.await.unwrap());
            slot.get_or_init(|| Parts {
                context: context.clone(),
                admission: Arc::new(Admission::new(context.clone())),
                shims: Arc::new(Shims::new(context.jobs.clone())),
            });
            tokio::join!(app::watch(context.clone()), app::lead(context));
        });
        Self { parts, _task: task }
    }
}

/// The replica, if its Service would send it calls.
pub(crate) fn ready(cluster: &Cluster) -> Option<Parts> {
    let parts = cluster.replica.lock().as_ref()?.parts.get().cloned();
    parts.filter(|parts| parts.context.readiness.waits().is_empty())
}

/// `kubectl slurm enroll`, until it succeeds.
pub(crate) async fn enroll(cluster: Cluster, user: &str) {
    loop {
        if let Some(parts) = ready(&cluster)
            && parts.context.slurm.owners.expect_enrolment(user).await.is_ok()
        {
            return;
        }
        tokio::time::sleep(Duration::from_secs(5)).await;
    }
}

/// The pod as admission leaves it, or why it is refused.
pub(crate) async fn admit(cluster: &Cluster, spec: &PodSpec) -> Result<Value, String> {
    let request = json!({ "operation": "CREATE", "object": spec.manifest, "userInfo": { "username": spec.creator } });
    review(cluster, request).await
}

/// The same for a kubelet's report of a pod's status.
pub(crate) async fn admit_status(cluster: &Cluster, old: &Value, status: &Value) -> Result<Value, String> {
    let mut pod = old.clone();
    json_patch::merge(&mut pod["status"], status);
    let request = json!({ "operation": "UPDATE", "subResource": "status", "object": pod, "oldObject": old });
    Ok(review(cluster, request).await?["status"].take())
}

async fn review(cluster: &Cluster, mut request: Value) -> Result<Value, String> {
    let admission = ready(cluster).ok_or("the webhook is down")?.admission;
    json_patch::merge(
        &mut request,
        &json!({ "uid": "1", "kind": { "kind": "Pod" }, "namespace": NAMESPACE }),
    );
    let review = json!({ "request": request }).to_string();
    let answer = admission
        .review(review.as_bytes())
        .await
        .map_err(|rejection| rejection.1)?;
    let answer: Value = serde_json::from_slice(&answer.collect().await.unwrap().to_bytes()).unwrap();
    if answer["response"]["allowed"] != true {
        return Err(answer["response"]["status"].to_string());
    }
    if let Some(patch) = answer["response"]["patch"].as_str() {
        let patch: json_patch::Patch = serde_json::from_slice(&BASE64.decode(patch).unwrap()).unwrap();
        json_patch::patch(&mut request["object"], &patch).unwrap();
    }
    Ok(request["object"].take())
}

/// One shim's way to the webhook.
pub(crate) struct Service {
    cluster: Cluster,
    token: String,
}

impl Service {
    pub(crate) fn of(pod: &Pod) -> Self {
        Self {
            cluster: pod.cluster.clone(),
            token: pod.name.clone(),
        }
    }
}

#[async_trait]
impl shim::Webhook for Service {
    async fn post(&self, path: &str, body: Vec<u8>) -> anyhow::Result<(StatusCode, Bytes)> {
        tokio::time::sleep(Duration::from_millis(5)).await;
        if self.cluster.lacks(Safeguard::AgentReport)
            && matches!(serde_json::from_slice(&body), Ok(Report::Agent { .. }))
        {
            anyhow::bail!("the report is lost");
        }
        let shims = ready(&self.cluster).context("cannot reach the webhook")?.shims;
        let call = shims.call(path, self.token.clone(), &body);
        let answer = tokio::time::timeout(CALL_TIMEOUT, call).await?;
        let answer = answer.unwrap_or_else(Into::into);
        Ok((answer.status(), answer.collect().await?.to_bytes()))
    }
}
