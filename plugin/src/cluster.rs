//! The API server, found as kubectl finds it.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use hyper::StatusCode;
use hyper::header::WARNING;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, Resource};
use serde::de::DeserializeOwned;

#[derive(Debug, Default, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct Target {
    /// The namespace, if not the context's.
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,
    /// The kubeconfig file, if not $KUBECONFIG or ~/.kube/config.
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context.
    #[arg(long, global = true)]
    pub context: Option<String>,
    /// The kubeconfig's cluster.
    #[arg(long, global = true)]
    pub cluster: Option<String>,
    /// The kubeconfig's user.
    #[arg(long, global = true)]
    pub user: Option<String>,
    /// A user to impersonate.
    #[arg(long = "as", global = true, value_name = "USER")]
    pub as_user: Option<String>,
    /// A group to impersonate. It may be repeated.
    #[arg(long, global = true, value_name = "GROUP")]
    pub as_group: Vec<String>,
    /// The namespace that the webhook runs in.
    #[arg(long, global = true, value_name = "NAMESPACE", env = "SLURM_INJECTOR_NAMESPACE", default_value = common::api::NAME)]
    pub injector_namespace: String,
}

pub struct Cluster {
    pub client: Client,
    /// Whether `--namespace` named the client's namespace.
    pub namespace_given: bool,
    pub injector_namespace: String,
}

#[derive(Debug)]
pub struct Reply {
    pub status: StatusCode,
    pub warnings: Vec<String>,
    pub body: String,
}

impl Cluster {
    pub async fn connect(target: &Target) -> anyhow::Result<Self> {
        let options = KubeConfigOptions {
            context: target.context.clone(),
            cluster: target.cluster.clone(),
            user: target.user.clone(),
        };
        let config = match kubeconfig(target) {
            Ok(file) => Config::from_custom_kubeconfig(file, &options)
                .await
                .map_err(anyhow::Error::from),
            Err(error) if target.kubeconfig.is_none() => Config::incluster().map_err(|_| error),
            Err(error) => Err(error),
        };
        let mut config = config.context("cannot use the kubeconfig (see --kubeconfig and --context)")?;
        if let Some(namespace) = target.namespace.as_ref().filter(|namespace| !namespace.is_empty()) {
            config.default_namespace.clone_from(namespace);
        }
        check_name("namespace", &config.default_namespace)?;
        check_name("namespace", &target.injector_namespace)?;
        if target.as_user.is_some() || !target.as_group.is_empty() {
            config.auth_info.impersonate.clone_from(&target.as_user);
            config.auth_info.impersonate_groups = Some(target.as_group.clone());
        }
        config.connect_timeout = Some(Duration::from_secs(10));
        // A 503 is an answer here: it says why the webhook is not ready.
        config.default_retry = false;
        Ok(Self {
            client: Client::try_from(config).context("cannot use the kubeconfig")?,
            namespace_given: target.namespace.is_some(),
            injector_namespace: target.injector_namespace.clone(),
        })
    }

    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    pub fn all<K: Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    pub fn namespaced<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::default_namespaced(self.client.clone())
    }

    /// The injector's own pods of one `app`, but for those that are being deleted.
    pub async fn own_pods(&self, app: &str) -> Result<(Api<Pod>, Vec<Pod>), String> {
        let api = Api::<Pod>::namespaced(self.client.clone(), &self.injector_namespace);
        let of_app = ListParams::default().labels(&format!("app={app}"));
        let mut pods = api.list(&of_app).await.map_err(describe)?.items;
        pods.retain(|pod| pod.metadata.deletion_timestamp.is_none());
        Ok((api, pods))
    }

    pub async fn get_json<T: DeserializeOwned>(&self, url: &str, limit: Duration) -> anyhow::Result<T> {
        let request = hyper::Request::get(url).body(Vec::new())?;
        Ok(tokio::time::timeout(limit, self.client.request(request)).await??)
    }

    /// For a call whose warnings, or whose answer on failure, kube would drop.
    pub async fn send(&self, request: hyper::Request<Vec<u8>>) -> anyhow::Result<Reply> {
        let (head, body) = self.client.send(request.map(Into::into)).await?.into_parts();
        let warnings = head
            .headers
            .get_all(WARNING)
            .iter()
            .map(|line| warning(&String::from_utf8_lossy(line.as_ref())));
        let body = String::from_utf8_lossy(&body.collect_bytes().await?).into_owned();
        Ok(Reply {
            status: head.status,
            warnings: warnings.collect(),
            body,
        })
    }
}

pub fn kubeconfig(target: &Target) -> anyhow::Result<Kubeconfig> {
    let listed = std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty());
    match (&target.kubeconfig, listed) {
        (Some(path), _) => Ok(Kubeconfig::read_from(path)?),
        (None, Some(list)) => merge_listed(&list),
        (None, None) => Ok(Kubeconfig::read()?),
    }
}

/// As kubectl does, it passes over a file that is missing.
fn merge_listed(list: &OsStr) -> anyhow::Result<Kubeconfig> {
    let mut files = std::env::split_paths(list).filter(|path| path.exists()).peekable();
    ensure!(
        files.peek().is_some(),
        "no file that KUBECONFIG lists exists: {}",
        list.display()
    );
    files.try_fold(Kubeconfig::default(), |merged, path| {
        Ok(merged.merge(Kubeconfig::read_from(path)?)?)
    })
}

/// A name goes into a URL as it is.
pub fn check_name(kind: &str, name: &str) -> anyhow::Result<()> {
    let plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b".-".contains(&byte);
    let valid = name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.bytes().all(plain);
    ensure!(valid, "{name:?} cannot be the name of a {kind}");
    Ok(())
}

impl Reply {
    /// Why the call failed, in the words of the API server or of what it passed the call to.
    pub fn complaint(&self) -> String {
        let status: serde_json::Value = serde_json::from_str(&self.body).unwrap_or_default();
        match status["message"].as_str().unwrap_or(&self.body).trim() {
            "" => self.status.to_string(),
            message => message.to_owned(),
        }
    }
}

/// The text of `299 - "TEXT"`.
fn warning(header: &str) -> String {
    let quoted = header.splitn(3, ' ').nth(2).unwrap_or(header);
    serde_json::from_str(quoted).unwrap_or_else(|_| quoted.to_owned())
}

/// An error with its causes, each said once, and without the API server's whole `Status`.
pub fn describe(error: impl Into<anyhow::Error>) -> String {
    let (error, mut parts) = (error.into(), Vec::<String>::new());
    for cause in error.chain() {
        let text = match cause.downcast_ref() {
            Some(kube::Error::Api(status)) => {
                parts.push(status.message.clone());
                break;
            }
            Some(kube::Error::Service(_) | kube::Error::HyperError(_)) => "cannot reach the API server".to_owned(),
            _ => cause.to_string(),
        };
        if !parts.last().is_some_and(|last| last.contains(&text)) {
            parts.push(text);
        }
    }
    parts.join(": ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warning_loses_its_code_and_quotes() {
        assert_eq!(warning(r#"299 - "\"x\" is ignored""#), r#""x" is ignored"#);
    }

    #[test]
    fn a_name_cannot_change_the_url() {
        assert!(check_name("pod", "a.b-0").is_ok());
        assert!(
            ["", "..", "a/log", "a?watch=1", "a b"]
                .iter()
                .all(|name| check_name("pod", name).is_err())
        );
    }
}
