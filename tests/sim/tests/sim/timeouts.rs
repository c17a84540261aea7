//! No job holds GPUs for a pod that cannot start.

use slurm_injector_sim::*;

use crate::simulate;

async fn is_released_after_five_minutes(cluster: &Cluster, spec: PodSpec, why: &str) {
    let stuck = cluster.create(spec).await;
    stuck.job().await;
    throughout(290, "the job is held", || !cluster.slurm().jobs_of_pods().is_empty()).await;
    stuck.await_phase("Failed").await;
    assert_eq!(stuck.annotation("stopped"), "StartTimeout");
    assert!(
        stuck.annotation("reason").contains(why),
        "{}",
        stuck.annotation("reason")
    );
    until(10, "the job is released", || cluster.slurm().jobs_of_pods().is_empty()).await;
}

#[test]
fn a_pod_with_no_image_or_no_step_gives_its_job_back_and_a_running_one_keeps_it() {
    simulate(async {
        let cluster = Cluster::start(1, &["--start-timeout=5m"]).await;
        is_released_after_five_minutes(&cluster, pod("no-image").without_image(), "ImagePullBackOff").await;
        cluster.slurm().blocks_steps = true;
        is_released_after_five_minutes(&cluster, pod("no-probe"), "waiting for task launch").await;
        is_released_after_five_minutes(&cluster, pod("no-tether").gpus(0), "cannot start a step").await;
        cluster.slurm().blocks_steps = false;
        let healthy = cluster.create(pod("healthy")).await;
        healthy.await_start().await;
        throughout(400, "the app runs", || healthy.app_runs()).await;
        cluster.finish().await;
    });
}

#[test]
fn a_job_that_the_sites_account_cannot_see_is_given_back() {
    simulate(async {
        let cluster = Cluster::start(1, &[]).await;
        cluster.bring_own_user("alice");
        cluster.slurm().hides_jobs = true;
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        for spec in [pod("hidden"), pod("gated").by_slurm()] {
            let hidden = cluster.create(spec).await;
            hidden.await_reason("PrivateData=jobs").await;
            hidden.await_phase("Failed").await;
            until(10, "the job is released", || cluster.slurm().jobs_of_pods().is_empty()).await;
        }
    });
}
