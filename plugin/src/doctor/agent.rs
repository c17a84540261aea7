//! The node agents, each by its own account.

use std::time::Duration;

use common::api::agent::{NAME, PORT, STATUS_PATH, Status};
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

pub async fn gather(cluster: &Cluster) -> Result<Vec<Answer>, String> {
    let (api, agents) = cluster.own_pods(NAME).await?;
    let ask = async |pod: Pod| {
        let url = format!("{}/{}:{PORT}/proxy{STATUS_PATH}", api.resource_url(), pod.name_any());
        let status = match pods::phase(&pod) {
            "Running" => cluster.get_json(&url, TIMEOUT).await.map_err(describe),
            phase => Err(format!("its pod {} is {phase}", pod.name_any())),
        };
        (pods::node(&pod).unwrap_or("no node").to_owned(), status)
    };
    Ok(futures::stream::iter(agents).map(ask).buffered(AT_ONCE).collect().await)
}

/// `shared` is the nodes that both systems know.
pub fn judge(answers: &Result<Vec<Answer>, String>, shared: &[&str]) -> Finding {
    let answers = match answers {
        Ok(answers) if answers.is_empty() => return Finding::skip("the node agent is optional, and is not installed"),
        Ok(answers) => answers,
        Err(why) => return Finding::skip(why),
    };
    Finding::worst(answers.iter().flat_map(faults)).unwrap_or_else(|| {
        let with = answers.iter().map(|(node, _)| node.as_str());
        let without = shared.iter().filter(|node| !with.clone().any(|other| other == **node));
        match some_of(without) {
            without if without.is_empty() => Finding::pass(format!("it works on every shared node: {}", some_of(with))),
            without => Finding::pass(format!("it works on {}, and is not on {without}", some_of(with))),
        }
    })
}

fn faults((node, status): &Answer) -> Vec<Finding> {
    let status = match status {
        Ok(status) => status,
        Err(why) => {
            let fix = format!(
                "Read its pod's Events and log. It starts once the webhook has written the ConfigMap {NAME}, and the \
                 API server must reach its port {PORT}."
            );
            return vec![Finding::fail(
                format!("the agent on {node} does not answer: {why}"),
                fix,
            )];
        }
    };
    let found = status.problems.iter().map(|problem| {
        let finding = if problem.is_fatal { Finding::fail } else { Finding::warn };
        finding(format!("on {node}, {}", problem.message), problem.fix.clone())
    });
    found.collect()
}

#[cfg(test)]
mod tests {
    use common::api::agent::ProblemReport;

    use super::super::finding::Verdict::*;
    use super::*;

    #[test]
    fn the_worst_agent_decides_and_none_is_no_pass() {
        let with = |is_fatal| Status {
            problems: vec![ProblemReport {
                is_fatal,
                ..ProblemReport::default()
            }],
            ..Status::default()
        };
        let beside_a_sound_one = |status| {
            judge(
                &Ok(vec![("a".into(), Ok(Status::default())), ("b".into(), status)]),
                &["a", "b", "c"],
            )
        };
        assert_eq!(
            beside_a_sound_one(Ok(Status::default())).message,
            "it works on a, b, and is not on c"
        );
        let faulty = [Ok(with(false)), Ok(with(true)), Err("refused".into())];
        assert_eq!(
            faulty.map(|status| beside_a_sound_one(status).outcome),
            [Warn, Fail, Fail]
        );
        assert_eq!(judge(&Ok(Vec::new()), &["a"]).outcome, Skip);
    }
}
