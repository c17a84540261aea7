//! Outages of any length, refused writes and slow answers.

use std::time::Duration;

use slurm_injector_sim::slurm::State;
use slurm_injector_sim::*;
use tokio::time::sleep;

use crate::simulate;

const HOUR: u64 = 3600;

/// Longer than a certificate lasts, than the lease, and than Slurm remembers a job.
fn two_hours_without(fault: Fault) {
    simulate(async {
        let cluster = Cluster::start(2, &[]).await;
        let stays = cluster.create(pod("stays").gpus(4).on("node1")).await;
        let ends = cluster.create(pod("ends").gpus(4).on("node2").runs_for(600)).await;
        ends.await_start().await;
        stays.await_start().await;
        let waits = cluster.create(pod("waits").on("node2")).await;
        let gated = cluster.create(pod("gated").by_slurm().on("node1")).await;
        let jobs = [stays.job().await, waits.job().await, gated.job().await];

        tokio::join!(
            cluster.suffer(fault, Duration::from_secs(2 * HOUR)),
            throughout(2 * HOUR, "the app runs", || stays.app_runs())
        );

        ends.await_phase("Succeeded").await;
        waits.await_start().await;
        assert_eq!(cluster.slurm().job(jobs[0]).state, State::Running);
        stays.delete();
        gated.await_start().await;
        assert_eq!([waits.job().await, gated.job().await], jobs[1..]);
        cluster.finish().await;
    });
}

#[test]
fn pods_outlast_two_hours_without_the_webhook() {
    two_hours_without(Fault::Webhook);
}

#[test]
fn pods_outlast_two_hours_without_the_api_server() {
    two_hours_without(Fault::ApiServer);
}

#[test]
fn pods_outlast_two_hours_without_the_login_host() {
    two_hours_without(Fault::LoginHost);
}

#[test]
fn pods_outlast_two_hours_without_slurmctld() {
    two_hours_without(Fault::Controller);
}

/// Short pods of every mode, and faults one after another. Every pod must do its work.
async fn work_through(faults: &[Fault]) {
    let (cluster, mut pods) = (Cluster::start(4, &[]).await, Vec::new());
    for fault in faults {
        let name = |kind: &str| format!("{kind}-{}", pods.len());
        let gang = name("gang");
        let specs = [
            pod(&name("auto")),
            pod(&name("gated")).by_slurm(),
            pod(&name("a")).in_gang(&gang, 2),
            pod(&name("b")).in_gang(&gang, 2),
        ];
        let gpus = fastrand::u32(1..=4);
        for spec in specs {
            pods.push(cluster.create(spec.gpus(gpus).runs_for(fastrand::u64(1..60))).await);
        }
        sleep(Duration::from_millis(fastrand::u64(..4000))).await;
        cluster
            .suffer(fault.clone(), Duration::from_secs(fastrand::u64(1..90)))
            .await;
        sleep(Duration::from_secs(20)).await;
    }
    until(900, "every pod ends", || {
        pods.iter().all(|pod| pod.phase() != "Pending")
    })
    .await;
    let failed: Vec<_> = pods
        .iter()
        .filter(|pod| pod.phase() != "Succeeded")
        .map(|pod| (&pod.name, pod.annotation("reason")))
        .collect();
    assert_eq!(failed, []);
    cluster.finish().await;
}

#[test]
fn every_pod_does_its_work_while_half_of_the_writes_are_refused() {
    simulate(work_through(&[const { Fault::RefusedWrites }; 4]));
}

#[test]
fn every_pod_does_its_work_while_answers_are_slow() {
    simulate(work_through(&[
        Fault::SlowSlurm,
        Fault::SlowApiServer,
        Fault::SlowSlurm,
        Fault::SlowApiServer,
    ]));
}

#[test]
fn a_pod_whose_job_slurm_forgets_before_the_leader_has_seen_it_does_not_wait_for_good() {
    simulate(async {
        let cluster = Cluster::start(1, &[]).await;
        cluster.slurm().sbatch("--gres=gpu:4");
        let waiting = cluster.create(pod("waiting")).await;
        until(10, "it has a job", || !cluster.slurm().jobs_of_pods().is_empty()).await;
        cluster.stop_webhook();
        let job = cluster.slurm().jobs_of_pods()[0];
        cluster.slurm().run(&format!("scancel {job}"));
        sleep(Duration::from_secs(600)).await;
        cluster.start_webhook().await;
        waiting.await_phase("Failed").await;
    });
}

/// Whether the pod came to have two jobs, which is up to chance.
async fn lose_the_first_of_two_jobs() -> bool {
    let (cluster, seconds) = (Cluster::start(1, &[]).await, Duration::from_secs);
    let ((), late) = tokio::join!(
        cluster.suffer(Fault::LoginHost, seconds(10)),
        cluster.create(pod("late").by_slurm())
    );
    let lose = async {
        for _ in 0..1000 {
            sleep(Duration::from_millis(100)).await;
            let jobs = cluster.slurm().jobs_of_pods();
            if let [first, second] = jobs[..]
                && cluster.slurm().job(first).state == State::Running
            {
                cluster
                    .slurm()
                    .sbatch("--partition=urgent --nodelist=node1 --gres=gpu:4 --time=6");
                cluster.suffer(Fault::Webhook, seconds(330)).await;
                return Some(second);
            }
        }
        None
    };
    let (second, (), ()) = tokio::join!(
        lose,
        cluster.suffer(Fault::ApiServer, seconds(200)),
        cluster.suffer(Fault::LateSubmissions, seconds(200)),
    );
    let Some(second) = second else { return false };
    late.await_start().await;
    assert_eq!(late.job().await, second);
    let verdict = cluster.slurm().timeline.check_safety();
    assert_eq!(
        (verdict.violations, verdict.limits),
        (vec![], vec![Limit::ForgottenJob])
    );
    true
}

#[test]
fn a_pod_takes_its_late_second_job_once_slurm_has_forgotten_the_first() {
    assert!((1..100).any(|seed| runtime::run(seed, lose_the_first_of_two_jobs()).unwrap()));
}

#[test]
fn a_job_that_arrives_between_two_looks_is_not_taken_for_a_hidden_one() {
    simulate(async {
        let cluster = Cluster::start(1, &[]).await;
        cluster.bring_own_user("alice");
        cluster.slurm().hides_jobs = true;
        cluster.slurm().hides_until_listed_by = Some("alice");
        sleep(Duration::from_secs(1)).await;
        cluster.create(pod("late").by_slurm()).await.await_start().await;
        cluster.finish().await;
    });
}

#[test]
fn a_job_behind_one_that_slurm_puts_off_does_not_blame_its_login() {
    simulate(async {
        let cluster = Cluster::start(1, &[]).await;
        cluster.bring_own_user("alice");
        cluster.slurm().put_off = Some("a");
        sleep(Duration::from_secs(1)).await;
        let create = async {
            cluster.create(pod("a").by_slurm()).await;
            sleep(Duration::from_secs(2)).await;
            cluster.create(pod("b").by_slurm()).await
        };
        let (behind, ()) = tokio::join!(create, cluster.suffer(Fault::LoginHost, Duration::from_secs(5)));
        until(120, "the second runs", || {
            assert!(!behind.annotation("reason").contains("makes no job"));
            behind.has_started()
        })
        .await;
    });
}
