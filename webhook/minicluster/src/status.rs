//! A MiniCluster's status, and how one phase becomes conditions.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::group::Group;
use super::layout::Layout;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    #[default]
    Pending,
    Queued,
    Starting,
    Running,
    Succeeded,
    Failed,
}

impl Phase {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

/// What the controller last saw.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    /// Pending until the Job exists, Queued until Slurm grants the nodes, Starting until the pods have met.
    pub phase: Phase,
    /// The phase in words: what it waits for, or how it ended.
    pub message: String,
    /// The id of the Slurm job that the first `minimumSize` pods share. Empty until it is submitted.
    pub jobid: String,
    /// The pods that are up.
    pub size: u32,
    /// The least size.
    pub minimum_size: u32,
    /// The greatest size.
    pub maximum_size: u32,
    /// The label selector of the pods.
    pub selector: String,
    /// Queued, Running and Finished, and in the Flux Operator's group its five too.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

/// Where a MiniCluster stands.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Progress {
    pub phase: Phase,
    /// One word.
    pub reason: String,
    pub message: String,
}

impl Progress {
    pub fn new(phase: Phase, reason: impl Into<String>, message: impl AsRef<str>) -> Self {
        Self {
            phase,
            reason: reason.into(),
            message: common::text::one_line(message.as_ref()),
        }
    }
}

impl Status {
    /// The status that follows the MiniCluster's present one, with the counts left as they were.
    pub fn next(layout: &Layout<'_>, progress: &Progress, now: &Time) -> Self {
        let before = layout.cluster.status.as_ref();
        let phase = progress.phase;
        let condition = |(kind, holds): (&str, bool)| {
            let status = if holds { "True" } else { "False" };
            let same =
                before.and_then(|before| before.conditions.iter().find(|c| c.type_ == kind && c.status == status));
            Condition {
                type_: kind.into(),
                status: status.into(),
                reason: progress.reason.clone(),
                message: if holds { progress.message.clone() } else { String::new() },
                last_transition_time: same.map_or(now, |same| &same.last_transition_time).clone(),
                observed_generation: layout.cluster.metadata.generation,
            }
        };
        let mut kinds = vec![
            ("Queued", phase == Phase::Queued),
            ("Running", phase == Phase::Running),
            ("Finished", phase.is_final()),
        ];
        if layout.group == Group::FluxOperator {
            kinds.extend([
                ("JobRequested", phase == Phase::Pending),
                (
                    "JobWaitingForResources",
                    matches!(phase, Phase::Queued | Phase::Starting),
                ),
                ("JobRunning", phase == Phase::Running),
                // It stays true, as under the operator, or a script that waits for it could miss a short job.
                ("JobMiniClusterReady", phase == Phase::Running || phase.is_final()),
                ("JobFinished", phase.is_final()),
            ]);
        }
        Self {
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

    pub fn finished(&self) -> Option<&Condition> {
        self.conditions
            .iter()
            .find(|condition| condition.type_ == "Finished" && self.phase.is_final())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::layout::example;

    fn at(second: i64) -> Time {
        Time(jiff::Timestamp::from_second(second).unwrap())
    }

    #[test]
    fn the_first_size_stays_the_bound_and_a_condition_keeps_its_time_until_it_turns() {
        let mut cluster = example(json!({ "size": 4, "minSize": 2, "containers": [] }));
        cluster.status = Some(Status::next(
            &Layout::of(&cluster),
            &Progress::new(Phase::Queued, "Queued", ""),
            &at(1),
        ));
        cluster.spec.size = 3;
        let status = Status::next(
            &Layout::of(&cluster),
            &Progress::new(Phase::Running, "Running", ""),
            &at(2),
        );
        assert_eq!((status.minimum_size, status.maximum_size), (2, 4));
        let seen = status
            .conditions
            .iter()
            .map(|c| (c.status.as_str(), c.last_transition_time.0.as_second()));
        assert_eq!(Vec::from_iter(seen), [("False", 2), ("True", 2), ("False", 1)]);
    }
}
