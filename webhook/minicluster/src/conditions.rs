//! How one phase becomes a status with conditions.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

use super::group::Group;
use super::layout::Layout;
use super::status::{ClusterPhase, Progress, Status};

/// The status that follows the MiniCluster's present one, with the counts left as they were.
pub fn next_status(layout: &Layout<'_>, progress: &Progress, now: &Time) -> Status {
    let before = layout.cluster.status.as_ref();
    let phase = progress.reason.phase();
    let condition = |(kind, holds): (&str, bool)| {
        let status = if holds { "True" } else { "False" };
        let same = before.and_then(|before| before.conditions.iter().find(|c| c.type_ == kind && c.status == status));
        Condition {
            type_: kind.into(),
            status: status.into(),
            reason: progress.reason.to_string(),
            message: if holds { progress.message.clone() } else { String::new() },
            last_transition_time: same.map_or(now, |same| &same.last_transition_time).clone(),
            observed_generation: layout.cluster.metadata.generation,
        }
    };
    let mut kinds = vec![
        ("Queued", phase == ClusterPhase::Queued),
        ("Running", phase == ClusterPhase::Running),
        ("Finished", phase.is_final()),
    ];
    if layout.group == Group::FluxOperator {
        kinds.extend([
            ("JobRequested", phase == ClusterPhase::Pending),
            (
                "JobWaitingForResources",
                matches!(phase, ClusterPhase::Queued | ClusterPhase::Starting),
            ),
            ("JobRunning", phase == ClusterPhase::Running),
            // It stays true, as under the operator, or a script that waits for it could miss a short job.
            (
                "JobMiniClusterReady",
                phase == ClusterPhase::Running || phase.is_final(),
            ),
            ("JobFinished", phase.is_final()),
        ]);
    }
    Status {
        phase,
        message: progress.message.clone(),
        jobid: before.map(|before| before.jobid.clone()).unwrap_or_default(),
        size: before.map_or(0, |before| before.size),
        minimum_size: layout.least,
        maximum_size: layout.greatest,
        selector: layout.scale_selector(),
        conditions: kinds.into_iter().map(condition).collect(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::layout::example;
    use crate::status::Reason;

    fn at(second: i64) -> Time {
        Time(jiff::Timestamp::from_second(second).unwrap())
    }

    #[test]
    fn the_first_size_stays_the_bound_and_a_condition_keeps_its_time_until_it_turns() {
        let mut cluster = example(json!({ "size": 4, "minSize": 2, "containers": [] }));
        cluster.status = Some(next_status(&Layout::of(&cluster), &Reason::Queued.because(""), &at(1)));
        cluster.spec.size = 3;
        let status = next_status(&Layout::of(&cluster), &Reason::Running.because(""), &at(2));
        assert_eq!((status.minimum_size, status.maximum_size), (2, 4));
        let seen = status
            .conditions
            .iter()
            .map(|c| (c.status.as_str(), c.last_transition_time.0.as_second()));
        assert_eq!(Vec::from_iter(seen), [("False", 2), ("True", 2), ("False", 1)]);
    }
}
