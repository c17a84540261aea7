//! Promise 4: when Slurm ends a job, its pod is stopped, with the reason.

use std::time::Duration;

use slurm_injector_sim::*;
use tokio::time::sleep;

use crate::simulate;

/// Preempts a pod that uses all of its grace period, and returns the broken promises.
async fn preempt(cluster: &Cluster, victim: PodSpec, meanwhile: impl FnOnce()) -> Vec<String> {
    let victim = cluster.create(victim.gpus(4).on("node1").ignores_sigterm()).await;
    victim.await_start().await;
    meanwhile();
    let next = cluster
        .slurm()
        .sbatch("--partition=urgent --nodelist=node1 --gres=gpu:4");
    until(60, "the next job runs", || cluster.slurm().job(next).start.is_some()).await;
    cluster.violations()
}

#[test]
fn preemption_overlaps_nothing_even_with_no_webhook() {
    simulate(async {
        let cluster = Cluster::start(1, &[]).await;
        assert_eq!(
            preempt(&cluster, pod("victim"), || cluster.stop_webhook()).await,
            [""; 0]
        );
    });
}

#[test]
fn a_time_limit_of_hours_stops_the_pod_even_with_no_login_host() {
    simulate(async {
        let cluster = Cluster::start(1, &[]).await;
        let limited = cluster.create(pod("limited").gpus(4).key("time", "2h")).await;
        limited.await_start().await;
        let next = cluster.slurm().sbatch("--gres=gpu:4");
        cluster.slurm().sshd_is_up = false;
        throughout(7190, "the app runs", || limited.app_runs()).await;
        until(40, "the next job runs", || cluster.slurm().job(next).start.is_some()).await;
        assert_eq!(limited.annotation("stopped"), "TimeLimit");
        cluster.finish().await;
    });
}

#[test]
fn a_pod_that_slurm_refuses_fails_with_slurms_words_in_either_mode() {
    simulate(async {
        let cluster = Cluster::start(1, &[]).await;
        for spec in [pod("auto"), pod("gated").by_slurm()] {
            let refused = cluster.create(spec.key("account", "nobody")).await;
            refused.await_phase("Failed").await;
            assert!(refused.annotation("reason").contains("Invalid account") && !refused.has_started());
            assert_eq!(refused.annotation("stopped"), "Refused");
        }
        cluster.finish().await;
    });
}

#[test]
fn a_job_cancelled_in_the_queue_fails_its_pod_and_a_suspended_one_stops_it() {
    simulate(async {
        let cluster = Cluster::start(1, &[]).await;
        let running = cluster.create(pod("running").gpus(4)).await;
        running.await_start().await;
        let waiting = cluster.create(pod("waiting")).await;
        let jobs = [running.job().await, waiting.job().await];
        cluster.slurm().run(&format!("scancel {}", jobs[1]));
        waiting.await_phase("Failed").await;
        assert_eq!(
            (waiting.annotation("stopped").as_str(), waiting.has_started()),
            ("Cancelled", false)
        );

        cluster.slurm().run(&format!("scontrol suspend {}", jobs[0]));
        running.await_phase("Failed").await;
        assert_eq!(running.annotation("stopped"), "Suspended");
        until(30, "no job is left", || cluster.slurm().jobs_of_pods().is_empty()).await;
        cluster.finish().await;
    });
}

#[test]
fn a_stop_waits_for_no_squeue_and_its_reason_follows() {
    simulate(async {
        let cluster = Cluster::start(1, &[]).await;
        let victim = cluster.create(pod("victim").gpus(4)).await;
        victim.await_start().await;
        cluster.slurm().squeue_delay = Duration::from_secs(25);
        // For an squeue that is already on its way.
        tokio::time::sleep(Duration::from_secs(1)).await;
        cluster
            .slurm()
            .sbatch("--partition=urgent --nodelist=node1 --gres=gpu:4");
        until(4, "the app ends", || !victim.app_runs()).await;
        assert_eq!(victim.annotation("stopped"), "Ended");
        victim.await_reason("was preempted").await;
        assert_eq!(victim.annotation("stopped"), "Preempted");
        cluster.finish().await;
    });
}

#[test]
fn a_pod_stops_though_slurmctld_dies_just_after_ending_its_job() {
    simulate(async {
        let cluster = Cluster::start(1, &[]).await;
        let (victim, other) = (cluster.create(pod("victim")).await, cluster.create(pod("other")).await);
        until(60, "both run", || victim.has_started() && other.has_started()).await;
        let job = victim.job().await;
        cluster.slurm().run(&format!("scancel {job}"));
        cluster.slurm().controller_is_up = false;
        until(4, "the app ends", || !victim.app_runs()).await;
        throughout(60, "the other runs", || other.app_runs()).await;
        cluster.slurm().controller_is_up = true;
        cluster.finish().await;
    });
}

#[test]
fn a_pod_that_cannot_be_patched_is_deleted_even_if_its_shim_is_paused() {
    for victim in [pod("live"), pod("paused").pauses_its_shim()] {
        simulate(async {
            let cluster = Cluster::start(1, &[]).await;
            let fill = || cluster.api.faults().full_annotations = true;
            assert_eq!(preempt(&cluster, victim, fill).await, [""; 0]);
            assert!(cluster.api.pod_names().is_empty());
        });
    }
}

#[test]
fn a_stop_does_not_wait_behind_submissions_and_grants() {
    simulate(async {
        let cluster = Cluster::start(3, &[]).await;
        cluster.slurm().sbatch("--nodelist=node1 --gres=gpu:4");
        let waiting = cluster.create(pod("waiting").by_slurm().on("node1")).await;
        let job = waiting.job().await;
        cluster.slurm().script_delay = Duration::from_secs(100);
        for spec in [pod("gated").by_slurm(), pod("a").on("node2"), pod("b").on("node3")] {
            cluster.create(spec).await;
        }
        tokio::time::sleep(Duration::from_secs(5)).await;
        cluster.slurm().run(&format!("scancel {job}"));
        until(4, "the pod fails", || waiting.phase() == "Failed").await;
    });
}

#[test]
fn a_renamed_job_stays_its_pods_and_waits_for_no_other_of_its_new_name() {
    simulate(async {
        let cluster = Cluster::start(1, &[]).await;
        let batch = cluster.slurm().sbatch("--gres=gpu:4");
        let pods = [
            cluster.create(pod("auto")).await,
            cluster.create(pod("gated").by_slurm()).await,
        ];
        let jobs = [pods[0].job().await, pods[1].job().await];
        for job in jobs {
            cluster
                .slurm()
                .run(&format!("scontrol update JobId={job} JobName=mine"));
        }
        cluster.start_webhook().await;
        cluster.slurm().run(&format!("scancel {batch}"));
        until(60, "both run", || pods.iter().all(Pod::app_runs)).await;
        assert_eq!(cluster.slurm().jobs_of_pods().len(), 2);
        cluster.finish().await;
    });
}

#[test]
fn a_paused_shim_overlaps_nothing_whenever_its_job_ends() {
    for (quiet_for, is_preempted) in (0..70)
        .step_by(3)
        .flat_map(|seconds| [(seconds, true), (seconds, false)])
    {
        simulate(async {
            let cluster = Cluster::start(1, &[]).await;
            let victim = pod("victim").gpus(4).ignores_sigterm().pauses_its_shim();
            let victim = cluster.create(victim).await;
            victim.await_start().await;
            tokio::time::sleep(Duration::from_secs(quiet_for)).await;
            let (job, partition) = (victim.job().await, if is_preempted { "urgent" } else { "main" });
            let next = cluster
                .slurm()
                .sbatch(&format!("--partition={partition} --nodelist=node1 --gres=gpu:4"));
            if !is_preempted {
                cluster.slurm().run(&format!("scancel {job}"));
            }
            until(40, "the next job runs", || cluster.slurm().job(next).start.is_some()).await;
            cluster.finish().await;
        });
    }
}

#[test]
fn a_pod_whose_job_is_cancelled_in_an_outage_keeps_its_logs() {
    for seconds in [20, 23, 26] {
        simulate(async {
            let cluster = Cluster::start(1, &[]).await;
            let victim = cluster.create(pod("victim")).await;
            victim.await_start().await;
            let job = victim.job().await;
            cluster.slurm().sshd_is_up = false;
            cluster.slurm().run(&format!("scancel {job}"));
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            cluster.slurm().sshd_is_up = true;
            victim.await_phase("Failed").await;
        });
    }
}

#[test]
fn an_agent_may_die_at_any_second_of_a_stop() {
    for (second, shim_dies_too) in (0..25).flat_map(|second| [(second, false), (second, true)]) {
        simulate(async {
            let site = Site {
                nodes: 1,
                agents: vec![0],
                ..Site::default()
            };
            let cluster = Cluster::start_at(site).await;
            let victim = cluster.create(pod("victim").ignores_sigterm()).await;
            victim.await_start().await;
            sleep(Duration::from_secs(10)).await;
            let job = victim.job().await;
            cluster.slurm().run(&format!("scancel {job}"));
            sleep(Duration::from_secs(second)).await;
            let faults = [
                Some(Fault::Agent(0)),
                shim_dies_too.then(|| Fault::Shim("victim".into())),
            ];
            let minute = |fault| cluster.suffer(fault, Duration::from_secs(60));
            futures::future::join_all(faults.into_iter().flatten().map(minute)).await;
            cluster.finish().await;
        });
    }
}

#[test]
fn a_stop_is_announced_though_the_shim_hangs_up_before_the_api_server_answers() {
    for (seconds, agents) in [1, 2, 4, 8, 20]
        .into_iter()
        .flat_map(|it| [(it, vec![]), (it, vec![0])])
    {
        simulate(async {
            let site = Site {
                nodes: 1,
                agents,
                ..Site::default()
            };
            let cluster = Cluster::start_at(site).await;
            let victim = cluster.create(pod("victim").ignores_sigterm()).await;
            victim.await_start().await;
            sleep(Duration::from_secs(10)).await;
            cluster.api.faults().patch_answer_delay = Duration::from_secs(seconds);
            let job = victim.job().await;
            cluster.slurm().run(&format!("scancel {job}"));
            sleep(Duration::from_secs(120)).await;
            // The Event may lack the cause, which only `squeue` tells.
            let events = cluster.api.events_of("victim");
            let tells_of_the_end = |event: &String| event.starts_with(&format!("Slurm job {job} was cancelled"));
            assert!(events.iter().any(tells_of_the_end), "after {seconds} s: {events:?}");
            // With slower answers the kubelet evicts the pod before it is marked, as when the API server is down.
            if seconds <= 8 {
                assert_eq!(victim.annotation("stopped"), "Cancelled", "after {seconds} s");
            }
        });
    }
}

#[test]
fn an_app_that_exits_with_0_on_sigterm_has_failed_whatever_is_down() {
    let shim = || Fault::Shim("victim".into());
    let outages = [
        vec![Fault::Webhook],
        vec![Fault::ApiServer],
        vec![shim()],
        vec![Fault::Webhook, shim()],
        vec![Fault::Webhook, Fault::Kubelet(0), shim()],
    ];
    for (faults, agents) in outages.iter().flat_map(|faults| [(faults, vec![]), (faults, vec![0])]) {
        simulate(async {
            let site = Site {
                nodes: 1,
                agents,
                ..Site::default()
            };
            let cluster = Cluster::start_at(site).await;
            let victim = cluster.create(pod("victim").exits_cleanly()).await;
            victim.await_start().await;
            let job = victim.job().await;
            let outage = faults
                .iter()
                .map(|fault| cluster.suffer(fault.clone(), Duration::from_secs(25)));
            let scancel = async {
                sleep(Duration::from_secs(2)).await;
                cluster.slurm().run(&format!("scancel {job}"));
            };
            tokio::join!(futures::future::join_all(outage), scancel);
            until(200, "the pod has failed, or is gone", || {
                assert_ne!(victim.phase(), "Succeeded", "{faults:?}");
                victim.phase() == "Failed" || cluster.api.pod_names().is_empty()
            })
            .await;
        });
    }
}

#[test]
fn a_pod_keeps_its_logs_if_the_api_server_fails_for_a_moment_as_it_is_stopped() {
    for agents in [vec![], vec![0]] {
        simulate(async {
            let site = Site {
                nodes: 1,
                agents,
                ..Site::default()
            };
            let cluster = Cluster::start_at(site).await;
            let victim = cluster.create(pod("victim").ignores_sigterm()).await;
            victim.await_start().await;
            let job = victim.job().await;
            sleep(Duration::from_secs(10)).await;
            cluster.api.faults().failing_patches = 2;
            cluster.slurm().run(&format!("scancel {job}"));
            victim.await_phase("Failed").await;
            assert_eq!(cluster.api.faults().failing_patches, 0);
            assert_eq!(victim.field("/metadata/deletionTimestamp"), "");
            cluster.finish().await;
        });
    }
}
