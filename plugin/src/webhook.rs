//! Asking the webhook, through the API server's proxy.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use common::api::NAME;
use common::api::inspection::{AUDIENCE, Question, TOKEN_HEADER};
use common::api::protocol::PORT;
use hyper::StatusCode;
use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::Api;
use kube::api::PostParams;
use serde::de::DeserializeOwned;

use crate::cluster::Cluster;

/// The shortest that the API server grants.
const TOKEN_SECONDS: i64 = 600;
/// Above the webhook's own deadlines, so that it is the one to say what is slow.
const TIMEOUT: Duration = Duration::from_secs(90);
const INSTALL: &str = "install the injector, or name its namespace with --injector-namespace";
const SAME_RELEASE: &str = "use the plugin of the webhook's release";

#[derive(Debug, Clone, Copy)]
pub enum Replica<'a> {
    /// Any that is Ready, through the Service.
    Any,
    Named(&'a str),
}

pub async fn ask<T: DeserializeOwned>(
    cluster: &Cluster,
    replica: Replica<'_>,
    question: Question,
) -> anyhow::Result<T> {
    let (namespace, account) = (&cluster.injector_namespace, question.account());
    let token = token(cluster, namespace, account)
        .await
        .map_err(|error| match code(&error) {
            Some(403) => anyhow!(
                "you may not ask the webhook this. An administrator can allow it: \
             kubectl -n {namespace} create rolebinding NAME --role {account} --user YOU"
            ),
            Some(404) => anyhow!("namespace {namespace} has no service account {account}: {INSTALL}"),
            _ => error,
        })?;
    get(cluster, replica, question.path(), &token).await
}

/// For what concerns the client's namespace. A token of any of its service accounts proves a right to it.
pub async fn ask_as_tenant<T: DeserializeOwned>(cluster: &Cluster, path: &str) -> anyhow::Result<T> {
    let namespace = cluster.namespace();
    let token = token(cluster, namespace, "default").await.map_err(|error| match code(&error) {
        Some(403) => anyhow!(
            "you may not ask this of namespace {namespace}. It takes the right to make a token of its service account \
             `default`, which the roles edit and admin give"
        ),
        Some(404) => anyhow!("there is no namespace {namespace}, or it has no service account `default`"),
        _ => error,
    })?;
    get(cluster, Replica::Any, path, &token).await
}

/// The token may be empty.
pub async fn get<T: DeserializeOwned>(
    cluster: &Cluster,
    replica: Replica<'_>,
    path: &str,
    token: &str,
) -> anyhow::Result<T> {
    let namespace = &cluster.injector_namespace;
    let proxy = match replica {
        Replica::Any => format!("services/https:{NAME}:shims"),
        Replica::Named(pod) => format!("pods/https:{pod}:{PORT}"),
    };
    let request = hyper::Request::get(format!("/api/v1/namespaces/{namespace}/{proxy}/proxy{path}"));
    let request = request.header(TOKEN_HEADER, token).body(Vec::new())?;
    let reply = tokio::time::timeout(TIMEOUT, cluster.send(request))
        .await
        .context("the webhook does not answer")??;
    let complaint = reply.complaint();
    match reply.status {
        StatusCode::OK => serde_json::from_str(&reply.body)
            .with_context(|| format!("cannot read the webhook's answer: {SAME_RELEASE}")),
        StatusCode::NOT_FOUND if complaint == "no such path" => {
            bail!("the webhook does not know this command: {SAME_RELEASE}")
        }
        _ if complaint.contains("no endpoints") => {
            bail!("no replica of the webhook is ready: see `kubectl slurm doctor`")
        }
        StatusCode::NOT_FOUND | StatusCode::FORBIDDEN if complaint.starts_with("services ") => {
            bail!("cannot reach the webhook in namespace {namespace}: {INSTALL} ({complaint})")
        }
        _ => bail!("the webhook says: {complaint}"),
    }
}

async fn token(cluster: &Cluster, namespace: &str, account: &str) -> anyhow::Result<String> {
    let spec = TokenRequestSpec {
        audiences: vec![AUDIENCE.to_owned()],
        expiration_seconds: Some(TOKEN_SECONDS),
        bound_object_ref: None,
    };
    let request = TokenRequest {
        spec,
        ..Default::default()
    };
    let api = Api::<ServiceAccount>::namespaced(cluster.client.clone(), namespace);
    let granted = api
        .create_token_request(account, &PostParams::default(), &request)
        .await?;
    Ok(granted.status.context("the API server gave no token")?.token)
}

fn code(error: &anyhow::Error) -> Option<u16> {
    match error.downcast_ref()? {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}
