//! How soon the kubelets of the shared nodes notice a full volume. Without the webhook and the agent, that is how a pod is stopped.

use std::time::Duration;

use anyhow::Context;
use common::api::inspection::Checkup;
use futures::StreamExt;
use serde_json::Value;

use super::finding::{Finding, some_of};
use crate::cluster::{Cluster, describe};

const LONGEST: Duration = Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(5);
const AT_ONCE: usize = 32;

/// A node, and its `volumeStatsAggPeriod` or why that is not known.
type Period = (String, Result<String, String>);

pub async fn gather(cluster: &Cluster, checkup: &Checkup) -> Vec<Period> {
    let mut shared = checkup.shared_nodes();
    shared.retain(|node| !checkup.has_agent_on(node));
    let ask = async |node: &str| (node.to_owned(), period_of(cluster, node).await.map_err(describe));
    futures::stream::iter(shared).map(ask).buffered(AT_ONCE).collect().await
}

async fn period_of(cluster: &Cluster, node: &str) -> anyhow::Result<String> {
    let url = format!("/api/v1/nodes/{node}/proxy/configz");
    let config: Value = cluster.get_json(&url, TIMEOUT).await?;
    let period = config["kubeletconfig"]["volumeStatsAggPeriod"].as_str();
    period.map(str::to_owned).context("its configuration does not say")
}

/// `periods` are of those of the `shared` nodes that have no working agent.
pub fn judge(periods: &[Period], shared: usize) -> Finding {
    // Go writes what is under a second in smaller units. A negative period turns the statistics off.
    let is_short = |period: &str| {
        let seconds = period.strip_suffix('s').and_then(|seconds| seconds.parse::<f64>().ok());
        !period.starts_with('-') && (period.ends_with("ms") || seconds.is_some_and(|s| s <= LONGEST.as_secs_f64()))
    };
    let (mut slow, mut unknown) = (Vec::new(), None);
    for (node, period) in periods {
        match period {
            Ok(period) => slow.extend((!is_short(period)).then(|| format!("{period} on {node}"))),
            Err(why) => unknown = unknown.or(Some((node, why))),
        }
    }
    match unknown {
        _ if !slow.is_empty() => Finding::warn(
            format!(
                "volumeStatsAggPeriod is {}, so while the webhook is down a pod can overlap the next job",
                some_of(&slow)
            ),
            "Set volumeStatsAggPeriod to 5s or less in the kubelet's configuration on those nodes, or run the agent there.",
        ),
        Some((node, why)) => Finding::skip(format!("cannot ask the kubelet of {node}: {why}")),
        None if shared == 0 => Finding::skip("no shared node is known"),
        None if periods.is_empty() => {
            Finding::pass("every shared node has the agent, so any volumeStatsAggPeriod will do")
        }
        None => Finding::pass("volumeStatsAggPeriod is 5s or less on every shared node without the agent"),
    }
}

#[cfg(test)]
mod tests {
    use super::super::finding::Verdict::*;
    use super::*;

    #[test]
    fn a_kubelet_that_looks_seldom_is_a_warning_and_one_that_cannot_be_asked_no_pass() {
        let with = |period: &str| judge(&[("a".into(), Ok("4s".into())), ("b".into(), Ok(period.into()))], 2).outcome;
        assert_eq!(
            ["500ms", "2.5s", "5s", "6s", "1m0s", "-1s"].map(with),
            [Pass, Pass, Pass, Warn, Warn, Warn]
        );
        assert_eq!(
            judge(
                &[("a".into(), Ok("4s".into())), ("b".into(), Err("forbidden".into()))],
                2
            )
            .outcome,
            Skip
        );
        assert_eq!([0, 2].map(|shared| judge(&[], shared).outcome), [Skip, Pass]);
    }
}
