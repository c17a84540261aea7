//! Reads where a MiniCluster stands from its Job and pods.

use common::api::keys::annotation;
use common::text::count;
use k8s_openapi::api::batch::v1::JobStatus;

use super::layout::Layout;
use super::member::Member;
use super::status::{ClusterPhase, Progress, Reason};

/// `refusal` is why the Job last failed to create a pod.
pub fn assess(layout: &Layout<'_>, job: &JobStatus, members: &[Member<'_>], refusal: Option<&str>) -> Progress {
    let of_rank = |rank| members.iter().copied().find(|member| member.rank == rank);
    let lead = of_rank(0);
    let was_running = layout
        .cluster
        .status
        .as_ref()
        .is_some_and(|status| status.phase == ClusterPhase::Running);
    let is_running = was_running || lead.is_some_and(Member::is_up);
    let failure = |rank| match of_rank(rank) {
        Some(member) => member.failure(),
        None => Reason::PodLost.because(format!("the pod of rank {rank} was deleted")),
    };

    // The pod tells first. The Job remembers each rank's result when the pod is gone.
    let lead_phase = lead.and_then(Member::phase);
    let failed = ranks(job.failed_indexes.as_deref());
    if lead_phase == Some("Succeeded") || ranks(job.completed_indexes.as_deref()).contains(&0) {
        return Reason::Succeeded.because("rank 0 exited with code 0");
    }
    if lead_phase == Some("Failed") || failed.contains(&0) {
        return failure(0);
    }
    if let Some(end) = job
        .conditions
        .iter()
        .flatten()
        .find(|c| c.type_ == "Failed" && c.status == "True")
    {
        let reason = Reason::Kubernetes(end.reason.as_deref().unwrap_or("Failed").into());
        return reason.because(end.message.as_deref().unwrap_or_default());
    }
    // Rank 0 would wait for such a pod for ever, and hold the nodes.
    let never_joined = |rank: &u32| {
        let joined =
            |member: Member<'_>| member.joined_before_it_ended() || layout.role().is_none() && member.end().is_some();
        *rank < layout.least && !of_rank(*rank).is_some_and(joined)
    };
    if !is_running && let Some(rank) = failed.iter().copied().find(never_joined) {
        return failure(rank);
    }

    let mut waiting = members.iter().filter(|member| member.is_live() && !member.is_up());
    let obstacle = waiting
        .find_map(|member| member.obstacle())
        .or(refusal.map(str::to_owned));
    let with_obstacle = |state: String| {
        obstacle
            .iter()
            .fold(state, |state, obstacle| format!("{state}: {obstacle}"))
    };
    if is_running {
        let up = format!("{} of {} up", size(members), count(layout.spec.size, "pod"));
        Reason::Running.because(with_obstacle(up))
    } else if lead.is_some_and(|lead| lead.annotation(annotation::GRANTED).is_some()) {
        Reason::Starting.because(with_obstacle("the pods are starting".into()))
    } else if let Some(refusal) = refusal {
        Reason::PodsRefused.because(refusal)
    } else {
        Reason::Queued.because(with_obstacle("waiting for Slurm".into()))
    }
}

fn ranks(indexes: Option<&str>) -> Vec<u32> {
    indexes.and_then(common::units::hostlist::indexes).unwrap_or_default()
}

pub fn size(members: &[Member<'_>]) -> u32 {
    members.iter().map(|member| u32::from(member.is_up())).sum()
}

/// Whether a finished cluster has pods that will end by themselves. While rank 0 lives, none will.
pub fn workers_are_leaving(members: &[Member<'_>]) -> bool {
    let lead = members
        .iter()
        .filter(|member| member.is_live())
        .find(|member| member.rank == 0);
    lead.is_none() && members.iter().any(|member| member.is_live() && member.node().is_some())
}

/// Whether some rank has neither a pod nor a result.
pub fn lacks_pods(layout: &Layout<'_>, job: &JobStatus, members: &[Member<'_>]) -> bool {
    let ended = ranks(job.failed_indexes.as_deref()).len() + ranks(job.completed_indexes.as_deref()).len();
    ended + members.iter().filter(|member| member.is_live()).count() < layout.spec.size as usize
}

#[cfg(test)]
mod tests {
    use common::api::minicluster::JOINED;
    use serde_json::{Value, json};

    use super::*;
    use crate::layout;
    use crate::member::{self, members};

    fn main_is(phase: &str, started: bool, state: &Value) -> Value {
        let main = json!({ "name": "sim", "started": started, "state": state });
        let annotations = json!({ annotation::GRANTED: "1 CPU" });
        json!({ "metadata": { "annotations": annotations }, "status": { "phase": phase, "containerStatuses": [main] } })
    }

    fn up() -> Value {
        main_is("Running", true, &json!({}))
    }

    fn at_the_roll_call() -> Value {
        main_is("Running", false, &json!({}))
    }

    fn exited(code: i32, message: Option<&str>) -> Value {
        main_is(
            "Failed",
            false,
            &json!({ "terminated": { "exitCode": code, "reason": "Error", "message": message } }),
        )
    }

    fn progress(job: Value, pods: &[Value]) -> (ClusterPhase, String) {
        let cluster = layout::example(json!({ "size": 2, "containers": [{ "image": "i", "command": "true" }] }));
        let pods: Vec<_> = (0..)
            .zip(pods)
            .map(|(rank, changes)| member::example(rank, changes))
            .collect();
        let progress = assess(
            &Layout::of(&cluster),
            &serde_json::from_value(job).unwrap(),
            &members(&pods),
            None,
        );
        (progress.reason.phase(), progress.message)
    }

    #[test]
    fn each_wait_says_what_it_is_for() {
        let queued = json!({ "metadata": { "annotations": { annotation::REASON: "Resources" } } });
        assert_eq!(
            progress(json!({}), std::slice::from_ref(&queued)),
            (ClusterPhase::Queued, "waiting for Slurm: Resources".into())
        );
        let pulling = main_is("Pending", false, &json!({ "waiting": { "message": "no such image" } }));
        let starting = (ClusterPhase::Starting, "the pods are starting: no such image".into());
        assert_eq!(progress(json!({}), &[at_the_roll_call(), pulling]), starting);
        assert_eq!(
            progress(json!({}), &[up(), queued]),
            (ClusterPhase::Running, "1 of 2 pods up: Resources".into())
        );
    }

    #[test]
    fn the_result_is_that_of_rank_0_even_with_its_pod_gone() {
        assert_eq!(
            progress(json!({ "completedIndexes": "0", "failedIndexes": "1" }), &[]).0,
            ClusterPhase::Succeeded
        );
        assert_eq!(progress(json!({ "failedIndexes": "0-1" }), &[]).0, ClusterPhase::Failed);
        let failed = progress(json!({ "completedIndexes": "1" }), &[exited(3, Some(JOINED))]);
        assert_eq!(failed, (ClusterPhase::Failed, "sim-0-x exited with code 3".into()));
    }

    #[test]
    fn a_worker_fails_the_cluster_only_if_rank_0_would_wait_for_it_for_ever() {
        let phase = |pods: &[Value]| progress(json!({ "failedIndexes": "1" }), pods).0;
        assert_eq!(phase(&[at_the_roll_call(), exited(1, None)]), ClusterPhase::Failed);
        assert_eq!(phase(&[at_the_roll_call()]), ClusterPhase::Failed);
        assert_eq!(
            phase(&[at_the_roll_call(), exited(1, Some(JOINED))]),
            ClusterPhase::Starting
        );
        assert_eq!(phase(&[up()]), ClusterPhase::Running);
    }

    #[test]
    fn at_the_end_only_a_worker_that_has_a_node_and_has_lost_rank_0_is_waited_for() {
        let leaving = |pods: [Value; 2]| {
            let pods: Vec<_> = (0..)
                .zip(&pods)
                .map(|(rank, changes)| member::example(rank, changes))
                .collect();
            workers_are_leaving(&members(&pods))
        };
        let placed = json!({ "spec": { "nodeName": "a" } });
        assert!(leaving([exited(0, None), placed.clone()]));
        assert!(!leaving([exited(0, None), json!({})]));
        assert!(!leaving([placed.clone(), placed]));
    }
}
