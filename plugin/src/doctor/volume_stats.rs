//! How soon the kubelets of the shared nodes notice a full volume. Without the webhook, that is how a pod is stopped.

use std::time::Duration;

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
    // Also those with an agent, which can be away.
    let mappings = checkup.slurm.iter().flatten().flat_map(|facts| &facts.twins);
    let shared = mappings
        .filter(|mapping| mapping.slurm.is_some())
        .map(|mapping| mapping.kubernetes.clone());
    let ask = async |node: String| {
        let period = period_of(cluster, &node).await.map_err(describe);
        (node, period)
    };
    futures::stream::iter(shared).map(ask).buffered(AT_ONCE).collect().await
}

async fn period_of(cluster: &Cluster, node: &str) -> anyhow::Result<String> {
    let request = hyper::Request::get(format!("/api/v1/nodes/{node}/proxy/configz")).body(Vec::new())?;
    let config: Value = tokio::time::timeout(TIMEOUT, cluster.client.request(request)).await??;
    let period = config["kubeletconfig"]["volumeStatsAggPeriod"].as_str();
    period
        .map(str::to_owned)
        .ok_or_else(|| anyhow::anyhow!("its configuration does not say"))
}

pub fn judge(periods: &[Period]) -> Finding {
    // Go writes what is under a second in smaller units. A negative period turns the statistics off.
    let is_short = |period: &str| {
        let seconds = period.strip_suffix('s').and_then(|seconds| seconds.parse::<f64>().ok());
        !period.starts_with('-') && (period.ends_with("ms") || seconds.is_some_and(|s| s <= LONGEST.as_secs_f64()))
    };
    let slow = periods
        .iter()
        .filter_map(|(node, period)| Some((node, period.as_ref().ok().filter(|it| !is_short(it))?)));
    let slow: Vec<_> = slow.map(|(node, period)| format!("{period} on {node}")).collect();
    match periods
        .iter()
        .find_map(|(node, period)| Some((node, period.as_ref().err()?)))
    {
        _ if !slow.is_empty() => Finding::warn(
            format!(
                "volumeStatsAggPeriod is {}, so while the webhook is down a pod can overlap the next job",
                some_of(slow.iter().map(String::as_str))
            ),
            "Set volumeStatsAggPeriod to 5s or less in the kubelet's configuration on the shared nodes.",
        ),
        Some((node, why)) => Finding::skip(&format!("cannot ask the kubelet of {node}: {why}")),
        None if periods.is_empty() => Finding::skip("no shared node is known"),
        None => Finding::pass("volumeStatsAggPeriod is 5s or less on every shared node"),
    }
}

#[cfg(test)]
mod tests {
    use super::super::finding::Verdict::*;
    use super::*;

    #[test]
    fn a_kubelet_that_looks_seldom_is_a_warning_and_one_that_cannot_be_asked_no_pass() {
        let with = |period: &str| judge(&[("a".into(), Ok("4s".into())), ("b".into(), Ok(period.into()))]).outcome;
        assert_eq!(
            ["500ms", "2.5s", "5s", "6s", "1m0s", "-1s"].map(with),
            [Pass, Pass, Pass, Warn, Warn, Warn]
        );
        assert_eq!(
            judge(&[("a".into(), Ok("4s".into())), ("b".into(), Err("forbidden".into()))]).outcome,
            Skip
        );
    }
}
