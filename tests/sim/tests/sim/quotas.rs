//! A namespace's jobs stay within its ResourceQuota.

use serde_json::json;
use slurm_injector_sim::*;

use crate::simulate;

const TOO_FEW: &str = "the ResourceQuota gpus allows";

async fn with_quota(hard: u32, used_by_plain_pods: u32) -> Cluster {
    let cluster = Cluster::start(2, &[]).await;
    cluster.set_gpu_quota(hard, used_by_plain_pods).await;
    cluster.start_webhook().await;
    cluster
}

fn running(pods: &[Pod]) -> usize {
    pods.iter().filter(|pod| pod.app_runs()).count()
}

#[test]
fn a_burst_in_every_mode_never_has_more_gpus_than_plain_pods_leave_even_under_new_leaders() {
    simulate(async {
        let cluster = with_quota(3, 1).await;
        let mut pods = Vec::new();
        for number in 0..15 {
            let spec = pod(&format!("p{number}")).runs_for(10);
            let spec = match number % 5 {
                0 => spec,
                1 => spec.by_slurm(),
                2 => spec.key("node-specification-mode", "manual").key("node", "node2"),
                3 => spec.spec(&json!({ "nodeName": "node1" })),
                _ => spec.gpus(0).key("ngpus", "1"),
            };
            pods.push(cluster.create(spec).await);
        }
        let mut most = 0;
        for seconds in [1, 2, 3, 5, 8, 13, 200] {
            throughout(seconds, "at most two have a job", || {
                most = running(&pods).max(most);
                cluster.slurm().jobs_of_pods().len() <= 2
            })
            .await;
            cluster.start_webhook().await;
        }
        assert_eq!(most, 2);
        assert!(pods.iter().all(|pod| pod.phase() == "Succeeded"));
    });
}

#[test]
fn a_lowered_quota_stops_no_pod_and_a_deleted_one_lets_all_go() {
    simulate(async {
        let cluster = with_quota(2, 0).await;
        assert!(
            cluster
                .try_create(pod("large").gpus(3))
                .await
                .is_err_and(|why| why.contains(TOO_FEW))
        );
        let first = cluster.create(pod("first").gpus(2)).await;
        first.await_start().await;
        let second = cluster.create(pod("second")).await;
        second.await_reason(TOO_FEW).await;
        cluster.create(pod("none").gpus(0)).await.await_start().await;
        cluster.set_gpu_quota(0, 0).await;
        throughout(60, "only the first runs", || first.app_runs() && !second.has_started()).await;
        assert!(
            cluster
                .api
                .events_of("second")
                .iter()
                .any(|event| event.contains(TOO_FEW))
        );
        cluster.delete_gpu_quota().await;
        second.await_start().await;
        cluster.finish().await;
    });
}

#[test]
fn gangs_whose_members_come_in_turns_run_one_after_the_other() {
    simulate(async {
        let cluster = with_quota(3, 0).await;
        let mut pods = Vec::new();
        for (name, gang, gpus) in [
            ("x1", "x", 2),
            ("x2", "x", 2),
            ("a1", "a", 1),
            ("b1", "b", 1),
            ("a2", "a", 1),
            ("b2", "b", 1),
        ] {
            pods.push(cluster.create(pod(name).gpus(gpus).in_gang(gang, 2).runs_for(20)).await);
        }
        pods[0].await_reason("the gang needs 4: ask for fewer").await;
        pods[5]
            .await_reason("too few are free for the 2 that the gang needs")
            .await;
        until(120, "both gangs have run", || {
            assert!(running(&pods) <= 2);
            pods[2..].iter().all(|pod| pod.phase() == "Succeeded")
        })
        .await;
    });
}

#[test]
fn a_queued_gang_that_loses_a_member_gives_its_gpus_up_and_waits_for_them_again() {
    simulate(async {
        let cluster = with_quota(2, 0).await;
        let batch = cluster.slurm().sbatch("--nodelist=node1 --gres=gpu:4");
        let member = |name| pod(name).in_gang("g", 2);
        let (stays, leaves) = (cluster.create(member("a")).await, cluster.create(member("b")).await);
        let job = (leaves.job().await, stays.job().await).1;
        let single = cluster.create(pod("single").on("node2")).await;
        single.await_reason(TOO_FEW).await;
        leaves.delete();
        single.await_start().await;
        cluster.slurm().run(&format!("scancel {batch}"));
        let joins = cluster.create(member("c")).await;
        joins.await_reason(TOO_FEW).await;
        throughout(30, "the gang waits", || !stays.has_started()).await;
        single.delete();
        until(60, "both run", || stays.has_started() && joins.has_started()).await;
        assert_eq!(joins.job().await, job);
        cluster.finish().await;
    });
}
