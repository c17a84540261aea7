//! The checks that need no answer from the webhook.

use std::time::Duration;

use common::api::{CONFIGURATION, NAME};
use common::text::count;
use hyper::StatusCode;
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{ListParams, LogParams};
use kube::{Api, ResourceExt};

use super::finding::{Finding, release, some_of};
use crate::cluster::{Cluster, describe};
use crate::pods;

/// The first with ValidatingAdmissionPolicy.
const OLDEST_SERVER: (u32, u32) = (1, 30);
/// The first that runs native sidecars by default.
const OLDEST_KUBELET: (u32, u32) = (1, 29);
const POLICIES: [&str; 3] = [
    "k8s-slurm-injector-freeze",
    "k8s-slurm-injector-bindings",
    "k8s-slurm-injector-quota",
];
const VERSION: &str = env!("CARGO_PKG_VERSION");
const TIMEOUT: Duration = Duration::from_secs(4);

/// Each node's name and version, or why they are not known.
type Kubelets = Result<Vec<(String, String)>, String>;

pub async fn kubelets(cluster: &Cluster) -> Kubelets {
    let nodes = cluster.all::<Node>().list(&ListParams::default()).await;
    let kubelet = |node: Node| Some((node.name_any(), node.status?.node_info?.kubelet_version));
    Ok(nodes.map_err(describe)?.into_iter().filter_map(kubelet).collect())
}

pub fn version(server: &str, kubelets: &Kubelets) -> Finding {
    let is_old = |(_, version): &&(String, String)| release(version).is_some_and(|found| found < OLDEST_KUBELET);
    let old = some_of(kubelets.iter().flatten().filter(is_old).map(|(name, _)| name.as_str()));
    match (release(server), kubelets) {
        (None, _) => Finding::warn(
            format!("cannot read the version {server:?}"),
            "Make sure that it is 1.30 or later.",
        ),
        (Some(found), _) if found < OLDEST_SERVER => Finding::fail(
            format!("{server} has no ValidatingAdmissionPolicy"),
            "Upgrade Kubernetes to 1.30 or later.",
        ),
        _ if !old.is_empty() => Finding::fail(
            format!("the kubelet of {old} runs no native sidecars, and the shim is one"),
            "Upgrade those kubelets to 1.29 or later.",
        ),
        (_, Ok(all)) => Finding::pass(format!("{server}, with {}", count(all.len() as u64, "node"))),
        (_, Err(why)) => Finding::skip(format!("the server is {server}, and the kubelets are not known: {why}")),
    }
}

#[derive(Debug, Clone)]
pub struct Replica {
    pub name: String,
    pub is_running: bool,
    /// Why it is not Ready.
    pub problem: Option<String>,
}

pub async fn replicas(cluster: &Cluster) -> Result<Vec<Replica>, String> {
    let (api, mut all) = cluster.own_pods(NAME).await?;
    all.retain(|pod| !pods::has_finished(pod));
    all.sort_by_key(|pod| std::cmp::Reverse(pod.creation_timestamp().map(|time| time.0)));
    let look = async |pod: &Pod| {
        let problem = match pods::condition(pod, "Ready") {
            Some(ready) if ready.status == "True" => None,
            _ => Some(why_not_ready(cluster, &api, pod).await),
        };
        Replica {
            name: pod.name_any(),
            is_running: pods::runs(pod),
            problem,
        }
    };
    Ok(futures::future::join_all(all.iter().map(look)).await)
}

/// By its readiness probe, else by the end of its log, else by Kubernetes.
async fn why_not_ready(cluster: &Cluster, api: &Api<Pod>, pod: &Pod) -> String {
    let name = pod.name_any();
    let probe = async {
        let containers = &pod.spec.as_ref().filter(|_| pods::runs(pod))?.containers;
        let mut ports = containers.iter().flat_map(|it| &it.ports).flatten();
        let port = ports.find(|it| it.name.as_deref() == Some("metrics"))?.container_port;
        let url = format!("{}/{name}:{port}/proxy/readyz", api.resource_url());
        let reply = cluster
            .send(hyper::Request::get(url).body(Vec::new()).ok()?)
            .await
            .ok()?;
        match reply.status {
            StatusCode::OK => Some("the kubelet has not seen its probe pass yet".to_owned()),
            // The proxy's own failure is JSON.
            StatusCode::SERVICE_UNAVAILABLE if !reply.body.starts_with('{') => {
                Some(reply.body.trim().replace('\n', "; "))
            }
            _ => None,
        }
    };
    if let Ok(Some(why)) = tokio::time::timeout(TIMEOUT, probe).await {
        return why;
    }
    let tail = LogParams {
        tail_lines: Some(20),
        ..LogParams::default()
    };
    let log = tokio::time::timeout(TIMEOUT, api.logs(&name, &tail)).await;
    by_log_and_status(pod, &log.ok().and_then(Result::ok).unwrap_or_default())
}

fn by_log_and_status(pod: &Pod, log: &str) -> String {
    let complaint = log
        .lines()
        .rev()
        .find(|line| line.starts_with("error: ") || line.contains("Not ready: "));
    let stuck = || {
        pods::containers(pod)
            .find_map(pods::stuck)
            .map(|(word, message)| format!("{word}: {message}"))
    };
    let known = complaint.or(pods::unschedulable(pod)).map(str::to_owned).or_else(stuck);
    known.unwrap_or_else(|| format!("it is {} and has not said why", pods::phase(pod)))
}

/// `answer` is the version of the replica that was asked, or why none answered.
pub fn webhook(namespace: &str, replicas: &Result<Vec<Replica>, String>, answer: Result<&str, &str>) -> Finding {
    let replicas = match replicas {
        Ok(replicas) => replicas,
        Err(why) => {
            let fix = format!("Run this as an administrator, or with the Role {NAME}-doctor of namespace {namespace}.");
            return Finding::fail(format!("cannot list its pods: {why}"), fix);
        }
    };
    let ready = replicas.iter().filter(|replica| replica.problem.is_none()).count();
    let tally = format!("{ready} of {} ready", count(replicas.len() as u64, "replica"));
    let troubled = replicas
        .iter()
        .find_map(|replica| Some((&replica.name, replica.problem.as_ref()?)));
    match (troubled, answer) {
        _ if replicas.is_empty() => Finding::fail(
            format!("namespace {namespace} has no pod of the webhook, so labelled pods are refused"),
            format!(
                "See `kubectl -n {namespace} describe deployment {NAME}`. If there is none, install the injector, or \
                 name its namespace with --injector-namespace."
            ),
        ),
        (Some((name, why)), _) => {
            let fix = format!("Mend that, and any failure below. `kubectl -n {namespace} logs {name}` has more.");
            let judge = if ready == 0 || answer.is_err() {
                Finding::fail
            } else {
                Finding::warn
            };
            judge(format!("{tally}. {name}: {why}"), fix)
        }
        (None, Err(why)) => Finding::fail(
            format!("{tally}, but none can be asked: {why}"),
            format!("You need the Role {NAME}-doctor, and the API server must reach port 8444 of the webhook's pods."),
        ),
        (None, Ok(version)) if version != VERSION => Finding::warn(
            format!("{tally}, at version {version}, and this plugin is {VERSION}"),
            "Use the plugin of the webhook's release.",
        ),
        (None, Ok(version)) => Finding::pass(format!("{tally}, version {version}")),
    }
}

#[derive(Debug)]
pub struct Registration {
    /// Absent if the configuration is.
    pub has_bundle: Option<bool>,
    missing_policies: Vec<&'static str>,
}

pub async fn registration(cluster: &Cluster) -> Result<Registration, String> {
    let configurations = cluster.all::<MutatingWebhookConfiguration>();
    let found = configurations.get_opt(CONFIGURATION).await.map_err(describe)?;
    let hooks = found.map(|found| found.webhooks.unwrap_or_default());
    let has_bundle = hooks.map(|hooks| hooks.iter().all(|it| it.client_config.ca_bundle.is_some()));
    let policies = cluster.all::<ValidatingAdmissionPolicy>();
    let bindings = cluster.all::<ValidatingAdmissionPolicyBinding>();
    let mut missing_policies = Vec::new();
    for name in POLICIES {
        let policy = policies.get_metadata_opt(name).await.map_err(describe)?;
        let binding = bindings.get_metadata_opt(name).await;
        missing_policies.extend((policy.is_none() || binding.map_err(describe)?.is_none()).then_some(name));
    }
    Ok(Registration {
        has_bundle,
        missing_policies,
    })
}

pub fn admission(registration: &Result<Registration, String>) -> Finding {
    const APPLY: &str = "Apply deploy/webhooks.yaml, or run `helm upgrade` again.";
    match registration {
        Err(why) => Finding::skip(why),
        Ok(Registration { has_bundle: None, .. }) => Finding::fail(
            format!("{CONFIGURATION} is missing, so labelled pods run outside Slurm"),
            APPLY,
        ),
        Ok(found) if found.has_bundle == Some(false) => Finding::fail(
            format!("{CONFIGURATION} has no caBundle, so the API server does not trust the webhook"),
            "The webhook writes it once it runs. With a certificate of your own, put ca.crt beside it.",
        ),
        Ok(Registration { missing_policies, .. }) if !missing_policies.is_empty() => Finding::fail(
            format!(
                "{} is not in force, so a tenant can edit its pod's grant",
                missing_policies.join(" or ")
            ),
            APPLY,
        ),
        Ok(_) => Finding::pass("the webhook and its policies are registered"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::finding::Verdict::*;
    use super::*;
    use crate::pods::samples::{container, injected};

    #[test]
    fn an_old_server_or_one_old_kubelet_fails() {
        let with = |kubelet: &str| Ok(vec![("a".into(), "v1.34.0".into()), ("gpu7".into(), kubelet.into())]);
        let servers = [
            "v1.9.3",
            "v1.29.15",
            "v1.30.0-eks-036c24b",
            "v1.100.0+k3s1",
            "v2.0.0",
            "dev",
        ];
        assert_eq!(
            servers.map(|v| version(v, &with("v1.29.0")).outcome),
            [Fail, Fail, Pass, Pass, Pass, Warn]
        );
        let old = version("v1.31.0", &with("v1.28.9"));
        assert!(
            old.outcome == Fail && old.message.contains("kubelet of gpu7 runs"),
            "{old:?}"
        );
        assert_eq!(version("v1.31.0", &Err("forbidden".into())).outcome, Skip);
    }

    #[test]
    fn one_ready_replica_is_a_warning_and_none_a_failure() {
        let judge = |troubles: &[Option<&str>], answer| {
            let replica = |why: &Option<&str>| Replica {
                name: "a".into(),
                is_running: true,
                problem: why.map(Into::into),
            };
            webhook("ours", &Ok(troubles.iter().map(replica).collect()), answer).outcome
        };
        let same = Ok(env!("CARGO_PKG_VERSION"));
        assert_eq!(
            [&[None][..], &[None, Some("x")], &[Some("x")], &[]].map(|all| judge(all, same)),
            [Pass, Warn, Fail, Fail]
        );
        assert_eq!(
            [judge(&[None], Err("timed out")), judge(&[None], Ok("0.0.1"))],
            [Fail, Warn]
        );
    }

    #[test]
    fn a_replica_that_does_not_run_is_explained_by_its_log_or_its_kubelet() {
        let waiting = container(
            "a",
            json!({ "waiting": { "reason": "ErrImagePull", "message": "not found" } }),
        );
        let pod = injected(&[], json!({ "containerStatuses": [waiting] }));
        assert_eq!(by_log_and_status(&pod, ""), "ErrImagePull: not found");
        assert_eq!(
            by_log_and_status(&pod, "error: invalid value\n\nFor more, try '--help'."),
            "error: invalid value"
        );
    }

    #[test]
    fn a_registration_needs_its_configuration_and_its_bundle() {
        let judge = |has_bundle| {
            admission(&Ok(Registration {
                has_bundle,
                missing_policies: vec![],
            }))
            .outcome
        };
        assert_eq!([None, Some(false), Some(true)].map(judge), [Fail, Fail, Pass]);
    }
}
