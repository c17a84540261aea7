//! Keeps the agent's DaemonSet off the nodes where its pod cannot start, so that no install or rollout waits for that pod.

use std::time::Duration;

use common::api::agent::NAME;
use common::api::keys::node as label;
use common::k8s::Node;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1 as core;
use kube::api::PostParams;
use kube::runtime::watcher;
use kube::{Api, Client};
use runtime::k8s::Mirror;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::agents::AgentPod;

/// The values of [`label::AGENT_BLOCKED`].
const REFUSED: &str = "refused";
const NODE_DOWN: &str = "node-down";

const DOWN_TAINTS: [&str; 2] = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];
/// Between two trials. The DaemonSet's controller goes first, since a policy may allow it what it refuses us.
const PAUSE: Duration = Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(10);

/// Why the DaemonSet should keep off a node that has these agents. That would delete them, so one that runs stays.
pub fn reason(node: &Node, agents: &[&AgentPod], is_refused: bool) -> Option<&'static str> {
    let is_down = node
        .taints
        .iter()
        .any(|taint| DOWN_TAINTS.contains(&taint.key.as_str()));
    if is_refused && agents.is_empty() {
        Some(REFUSED)
    } else {
        (is_down && !agents.iter().any(|agent| agent.has_started)).then_some(NODE_DOWN)
    }
}

/// Whether an earlier leader found the pods refused.
pub fn was_refused(node: &Node) -> bool {
    node.labels.get(label::AGENT_BLOCKED).is_some_and(|why| why == REFUSED)
}

/// Tries the agent's pod for as long as the DaemonSet lacks pods or they are refused. Never returns.
pub async fn follow(client: &Client, is_refused: &watch::Sender<bool>) {
    let lacks_pods = Mirror::default();
    let read = |set: DaemonSet| {
        set.status
            .map(|it| it.current_number_scheduled < it.desired_number_scheduled)
    };
    let by_name = watcher::Config::default().fields(&format!("metadata.name={NAME}"));
    let try_pods = async {
        loop {
            let lacked = lacks_pods.filled().await.values().any(|lacks| **lacks);
            sleep(PAUSE).await;
            let lacks = lacked && lacks_pods.filled().await.values().any(|lacks| **lacks);
            let before = *is_refused.borrow();
            if !lacks && !before {
                continue;
            }
            match refusal(client).await {
                Ok(why) if why.is_some() != before => {
                    is_refused.send_replace(why.is_some());
                    match why {
                        Some(why) => tracing::warn!("The node agent cannot start; see `kubectl slurm doctor`: {why}"),
                        None => tracing::info!("The node agent's pods are no longer refused"),
                    }
                }
                Ok(_) => {}
                Err(error) => tracing::debug!("Cannot try the agent's pod: {error:#}"),
            }
        }
    };
    tokio::join!(
        lacks_pods.follow(Api::default_namespaced(client.clone()), by_name, read),
        try_pods
    );
}

/// Why the API server refuses the DaemonSet's pod, by a dry run. Nothing if it does not, or if there is no DaemonSet.
pub async fn refusal(client: &Client) -> anyhow::Result<Option<String>> {
    let set = timeout(
        TIMEOUT,
        Api::<DaemonSet>::default_namespaced(client.clone()).get_opt(NAME),
    )
    .await??;
    let Some(template) = set.and_then(|set| set.spec).map(|spec| spec.template) else {
        return Ok(None);
    };
    let mut pod = core::Pod {
        metadata: template.metadata.unwrap_or_default(),
        spec: template.spec,
        status: None,
    };
    pod.metadata.name = Some(format!("{NAME}-trial"));
    let dry_run = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    match timeout(TIMEOUT, Api::default_namespaced(client.clone()).create(&dry_run, &pod)).await? {
        Ok(_) => Ok(None),
        Err(kube::Error::Api(status)) if is_about_the_pod(status.code, &status.message) => Ok(Some(status.message)),
        Err(error) => Err(error.into()),
    }
}

/// Admission refuses with one of these codes. So does RBAC, which says nothing of the DaemonSet's controller.
fn is_about_the_pod(code: u16, message: &str) -> bool {
    [400, 403, 422].contains(&code) && !message.contains("cannot create resource")
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_node_is_blocked_only_while_its_agent_cannot_start() {
        let up = Node::default();
        let down = Node {
            taints: from_value(json!([{ "key": DOWN_TAINTS[1], "effect": "NoExecute" }])).unwrap(),
            ..Node::default()
        };
        let agent = |phase: &str| {
            let pod = json!({ "spec": { "nodeName": "a", "containers": [] }, "status": { "phase": phase } });
            AgentPod::read(from_value(pod).unwrap()).unwrap()
        };
        let (pending, running) = (agent("Pending"), agent("Running"));
        for (node, agents, is_refused, expected) in [
            (&up, &[][..], false, None),
            (&up, &[], true, Some(REFUSED)),
            (&up, &[&pending], true, None),
            (&down, &[], false, Some(NODE_DOWN)),
            (&down, &[&pending], false, Some(NODE_DOWN)),
            (&down, &[&running], true, None),
        ] {
            assert_eq!(reason(node, agents, is_refused), expected, "{agents:?} on {node:?}");
        }
    }

    #[test]
    fn an_outage_or_a_right_that_we_lack_is_no_refusal() {
        assert!(is_about_the_pod(403, "violates PodSecurity \"baseline:latest\""));
        assert!(!is_about_the_pod(403, "User \"a\" cannot create resource \"pods\""));
        assert!(!is_about_the_pod(500, "failed calling webhook"));
    }
}
