//! The node agents, each by its own account. A node where the agent cannot work is one without it, and so no failure.

use std::collections::BTreeMap;
use std::time::Duration;

use common::api::agent::{NAME, PORT, STATUS_PATH, Status};
use common::api::inspection::can_hold_pods;
use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::finding::{Finding, some_of};
use crate::cluster::{Cluster, describe};
use crate::pods;

const TIMEOUT: Duration = Duration::from_secs(10);
const AT_ONCE: usize = 32;

/// A node, and what its agent says or why it says nothing.
type Answer = (String, Result<Status, String>);
/// The error is why the agents are not known.
pub type Answers = Result<Vec<Answer>, String>;

pub async fn gather(cluster: &Cluster) -> Answers {
    let (api, agents) = cluster.own_pods(NAME).await?;
    let ask = async |pod: Pod| {
        let url = format!("{}/{}:{PORT}/proxy{STATUS_PATH}", api.resource_url(), pod.name_any());
        let status = match pods::phase(&pod) {
            "Running" => cluster.get_json(&url, TIMEOUT).await.map_err(describe),
            phase => Err(format!("its pod is {phase}")),
        };
        (pods::node(&pod).unwrap_or("no node").to_owned(), status)
    };
    Ok(futures::stream::iter(agents).map(ask).buffered(AT_ONCE).collect().await)
}

/// What the node's agent says, if it can change containers.
fn with_nri<'a>(answers: &'a Answers, node: &str) -> Option<&'a Status> {
    let of_node = answers.iter().flatten().filter(|(name, _)| name == node);
    let mut statuses = of_node.flat_map(|(_, it)| it);
    statuses.find(|status| can_hold_pods(status) && status.runtime.is_some())
}

/// Hiding GPUs takes it.
pub fn has_nri(answers: &Answers, node: &str) -> bool {
    with_nri(answers, node).is_some()
}

/// Whether the node's agent hands GPUs over as CDI devices.
pub fn has_cdi(answers: &Answers, node: &str) -> bool {
    with_nri(answers, node).is_some_and(|status| status.has_cdi)
}

/// `refusal` is what the API server says to the agent's pod.
pub fn refused(refusal: &str, namespace: &str) -> Finding {
    if refusal.contains("violates PodSecurity") {
        return Finding::warn(
            format!("namespace {namespace} forbids privileged pods, so no agent can start"),
            format!("kubectl label --overwrite namespace {namespace} pod-security.kubernetes.io/enforce=privileged"),
        );
    }
    Finding::warn(
        format!("no agent can start: {refusal}"),
        format!("Let the DaemonSet {namespace}/{NAME} past that policy. Its pods then come by themselves."),
    )
}

/// `shared` is the nodes that both systems know.
pub fn judge(answers: &Answers, shared: &[&str]) -> Finding {
    let answers = match answers {
        Ok(answers) if answers.is_empty() => {
            return Finding::skip("no node runs the agent. Set agent.enabled=true, or apply deploy/agent.yaml");
        }
        Ok(answers) => answers,
        Err(why) => return Finding::skip(why),
    };
    // A site's nodes are alike, so each fault is told once.
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for (node, status) in answers {
        for fault in faults(status) {
            nodes.entry(fault).or_default().push(node);
        }
    }
    let warnings = nodes
        .into_iter()
        .map(|((what, fix), nodes)| Finding::warn(format!("on {}, {what}", some_of(nodes)), fix));
    Finding::worst(warnings).unwrap_or_else(|| {
        let with = answers.iter().map(|(node, _)| node.as_str());
        let without = shared.iter().filter(|node| !with.clone().any(|other| other == **node));
        match some_of(without) {
            without if without.is_empty() => Finding::pass(format!("it works on every shared node: {}", some_of(with))),
            without => Finding::pass(format!("it works on {}, and is not on {without}", some_of(with))),
        }
    })
}

/// Each with its fix.
fn faults(status: &Result<Status, String>) -> Vec<(String, String)> {
    let status = match status {
        Ok(status) => status,
        Err(why) => {
            let fix = format!(
                "Read its pod's Events and log. It starts once the webhook has written the ConfigMap {NAME}, and the \
                 API server must reach its port {PORT}."
            );
            return vec![(format!("the agent does not answer: {why}"), fix)];
        }
    };
    let told = status.problems.iter().map(|problem| {
        let effect = if problem.is_fatal {
            "the agent holds no pod: "
        } else {
            ""
        };
        (format!("{effect}{}", problem.message), problem.fix.clone())
    });
    let mut faults = Vec::from_iter(told);
    let has_told = faults
        .iter()
        .any(|(what, fix)| what.contains("NRI") || fix.contains("NRI"));
    if can_hold_pods(status) && status.runtime.is_none() && !has_told {
        faults.push((
            "the agent has no NRI, so it gives no CDI devices and hides no GPUs from plain pods".into(),
            "Turn NRI on in the container runtime, with nri.sock in agent.nriDir.".into(),
        ));
    }
    faults
}

#[cfg(test)]
mod tests {
    use common::api::agent::ProblemReport;

    use super::super::finding::Verdict::*;
    use super::*;

    fn sound() -> Status {
        Status {
            has_cdi: false,
            runtime: Some("containerd 2.1".into()),
            problems: Vec::new(),
        }
    }

    fn blind() -> Status {
        let problem = ProblemReport {
            message: "no slurmd".into(),
            fix: String::new(),
            is_fatal: true,
        };
        Status {
            problems: vec![problem],
            ..sound()
        }
    }

    fn beside_a_sound_one(status: &Result<Status, String>) -> Answers {
        let others = ["b", "c"].map(|node| (node.into(), status.clone()));
        Ok([("a".into(), Ok(sound()))].into_iter().chain(others).collect())
    }

    #[test]
    fn a_node_where_the_agent_does_less_is_a_warning_that_says_why() {
        for (status, outcome, start) in [
            (Ok(sound()), Pass, "it works on a, b, c, and is not on d"),
            (Ok(blind()), Warn, "on b, c, the agent holds no pod: no slurmd"),
            (Ok(Status::default()), Warn, "on b, c, the agent has no NRI"),
            (
                Err("refused".into()),
                Warn,
                "on b, c, the agent does not answer: refused",
            ),
        ] {
            let finding = judge(&beside_a_sound_one(&status), &["a", "b", "c", "d"]);
            assert!(
                finding.outcome == outcome && finding.message.starts_with(start),
                "{finding:?}"
            );
        }
        assert_eq!(judge(&Ok(Vec::new()), &["a"]).outcome, Skip);
    }

    #[test]
    fn only_a_working_agent_with_nri_is_said_to_hide_gpus() {
        let statuses = [Ok(sound()), Ok(blind()), Ok(Status::default()), Err(String::new())];
        assert_eq!(
            statuses.map(|status| has_nri(&beside_a_sound_one(&status), "b")),
            [true, false, false, false]
        );
    }

    #[test]
    fn another_policy_than_pod_security_is_quoted_and_gets_no_label() {
        let finding = refused("denied by kyverno", "ours");
        assert!(finding.message.contains("kyverno") && !finding.fix.unwrap().contains("kubectl label"));
    }
}
