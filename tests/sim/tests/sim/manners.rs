//! Our load on Slurm does not grow with the number of pods that wait.

use std::time::Duration;

use serde_json::json;
use slurm_injector_sim::*;
use tokio::time::sleep;

use crate::simulate;

#[test]
fn pods_over_a_submit_limit_wait_in_order_and_cost_little() {
    simulate(async {
        let (cluster, mut pods) = (Cluster::start(1, &[]).await, Vec::new());
        cluster.slurm().most_jobs = 2;
        for number in 0..40 {
            let spec = pod(&format!("p{number:02}")).runs_for(if number < 2 { 200 } else { 5 });
            pods.push(
                cluster
                    .create(if number % 2 == 0 { spec } else { spec.by_slurm() })
                    .await,
            );
            sleep(Duration::from_secs(if number < 2 { 5 } else { 1 })).await;
        }
        sleep(Duration::from_secs(20)).await;
        assert!(
            pods[2..]
                .iter()
                .all(|pod| pod.annotation("reason") == "AssocMaxSubmitJobLimit")
        );
        let (calls, logins) = cluster.load_in_a_minute().await;
        assert!(calls <= 55 && logins <= 3, "{calls} RPCs and {logins} logins");

        until(600, "all have done their work", || {
            pods.iter().all(|pod| pod.phase() == "Succeeded")
        })
        .await;
        let jobs = Vec::from_iter(pods.iter().map(|pod| pod.annotation("jobid").parse::<u32>().unwrap()));
        assert!(jobs.is_sorted(), "{jobs:?}");
        cluster.finish().await;
    });
}

/// Ten pods whose shims have logged out: five with a queued job, and five over the submit limit.
async fn long_queued(cluster: &Cluster) -> Vec<Pod> {
    cluster.slurm().sbatch("--gres=gpu:4");
    cluster.slurm().most_jobs = 5;
    let mut pods = Vec::new();
    for number in 0..10 {
        pods.push(cluster.create(pod(&format!("p{number}"))).await);
    }
    sleep(Duration::from_secs(60)).await;
    pods
}

#[test]
fn deleting_pods_that_have_waited_long_costs_no_login() {
    simulate(async {
        let cluster = Cluster::start(1, &[]).await;
        long_queued(&cluster).await;
        let before = cluster.slurm().logins;
        cluster.finish().await;
        // The replica checks the login host once a minute.
        let logins = cluster.slurm().logins - before;
        assert!(logins <= 2, "{logins} logins");
    });
}

#[test]
fn with_the_webhook_down_a_shim_that_has_logged_out_still_cancels_its_job() {
    simulate(async {
        let cluster = Cluster::start(1, &[]).await;
        let pods = long_queued(&cluster).await;
        cluster.slurm().most_jobs = 100;
        until(120, "all are queued", || cluster.slurm().jobs_of_pods().len() == 10).await;
        cluster.stop_webhook();
        pods.iter().for_each(Pod::delete);
        until(10, "no job is left", || cluster.slurm().jobs_of_pods().is_empty()).await;
    });
}

#[test]
fn a_cordon_changes_the_waiting_jobs_at_a_steady_pace() {
    simulate(async {
        let cluster = Cluster::start(4, &[]).await;
        cluster.slurm().sbatch("--nodes=4 --gres=gpu:4");
        for number in 0..100 {
            cluster.create(pod(&format!("p{number:02}")).by_slurm()).await;
        }
        until(60, "all are queued", || cluster.slurm().jobs_of_pods().len() == 100).await;
        let changed = || {
            let slurm = cluster.slurm();
            slurm
                .jobs_of_pods()
                .iter()
                .filter(|job| slurm.job(**job).option("exclude") == "node[2-3]")
                .count()
        };
        for node in ["node2", "node3"] {
            cluster
                .api
                .patch_node(node, &json!({ "spec": { "unschedulable": true } }));
        }
        sleep(Duration::from_secs(20)).await;
        assert!((10..=21).contains(&changed()), "{}", changed());
        until(120, "all are changed", || changed() == 100).await;
        cluster.finish().await;
    });
}

#[test]
fn a_pod_that_a_filter_puts_off_keeps_no_other_from_its_turn() {
    simulate(async {
        let cluster = Cluster::start(1, &[]).await;
        cluster.slurm().put_off = Some("a");
        let first = cluster.create(pod("a")).await;
        first.await_reason("try again later").await;
        sleep(Duration::from_secs(2)).await;
        let second = cluster.create(pod("b").by_slurm()).await;
        until(90, "the second runs", || second.has_started()).await;
        cluster.slurm().put_off = None;
        first.await_start().await;
        cluster.finish().await;
    });
}

#[test]
fn pods_that_the_default_partition_refuses_use_another_and_cost_few_refusals() {
    simulate(async {
        let cluster = Cluster::start(1, &[]).await;
        cluster.slurm().bars_main = true;
        // Until the partitions are read again.
        sleep(Duration::from_secs(180)).await;
        cluster.slurm().sbatch("--gres=gpu:4");
        for number in 0..100 {
            cluster.create(pod(&format!("p{number:02}")).by_slurm()).await;
        }
        until(60, "all are queued", || cluster.slurm().jobs_of_pods().len() == 100).await;
        let refusals = cluster.slurm().refusals;
        assert!((1..=3).contains(&refusals), "{refusals} refusals");
        cluster.finish().await;
    });
}

#[test]
fn a_thousand_pods_that_wait_in_auto_mode_cost_slurm_no_more_than_ten() {
    let calls = |count: usize| {
        runtime::run(1, async move {
            let cluster = Cluster::start(2, &[]).await;
            let batch = cluster.slurm().sbatch("--nodes=2 --gres=gpu:4");
            until(5, "the nodes are full", || cluster.slurm().job(batch).start.is_some()).await;
            cluster.stop_and_fill(pod("waiting"), count).await;
            cluster.start_webhook().await;
            until(300, "all are queued", || cluster.slurm().jobs_of_pods().len() == count).await;
            sleep(Duration::from_secs(60)).await;
            cluster.load_in_a_minute().await.0
        })
    };
    let [few, many] = [10, 1000].map(|count| calls(count).unwrap());
    assert!(many <= few + 2, "{many} calls for 1,000 pods, and {few} for 10");
}
