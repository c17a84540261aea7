//! Beside the agent, a pod stands still while its job is suspended, and loses nothing.

use serde_json::json;
use slurm_injector_sim::*;

use crate::{begin, judge, pause, simulate, with_agents};

async fn scontrol(verb: &str, cluster: &Cluster, pod: &Pod) {
    let job = pod.job().await;
    cluster.slurm().run(&format!("scontrol {verb} {job}"));
}

async fn frozen(spec: PodSpec) -> (Cluster, Pod) {
    let cluster = with_agents(1, &[0]).await;
    let pod = cluster.create(spec).await;
    pod.await_start().await;
    pause(5).await;
    scontrol("suspend", &cluster, &pod).await;
    until(2, "it is frozen", || pod.is_frozen()).await;
    (cluster, pod)
}

#[test]
fn time_slices_cost_a_gang_neither_its_work_nor_its_time_limit() {
    simulate(async {
        let cluster = with_agents(2, &[0, 1]).await;
        let member = |name| pod(name).in_gang("gang", 2).key("time", "3").runs_for(150);
        let pods = [cluster.create(member("a")).await, cluster.create(member("b")).await];
        until(60, "both run", || pods.iter().all(Pod::app_runs)).await;
        for _ in 0..4 {
            pause(30).await;
            scontrol("suspend", &cluster, &pods[0]).await;
            pause(60).await;
            assert!(pods.iter().all(Pod::is_frozen));
            scontrol("resume", &cluster, &pods[0]).await;
        }
        judge(&cluster, &[]).await;
        assert_eq!(pods.map(|pod| pod.phase()), ["Succeeded"; 2]);
    });
}

#[test]
fn a_gang_with_a_member_that_has_no_agent_is_stopped_whole() {
    simulate(async {
        let cluster = with_agents(2, &[0]).await;
        let member = |name| pod(name).in_gang("gang", 2);
        let pods = [cluster.create(member("a")).await, cluster.create(member("b")).await];
        until(60, "both run", || pods.iter().all(Pod::app_runs)).await;
        scontrol("suspend", &cluster, &pods[0]).await;
        judge(&cluster, &[]).await;
        assert_eq!(pods.map(|pod| pod.annotation("stopped")), ["Suspended"; 2]);
    });
}

#[test]
fn a_frozen_pod_outlasts_its_first_time_limit_whatever_is_down() {
    let shim = Fault::Shim("pod".into());
    for fault in [
        Fault::Controller,
        Fault::LoginHost,
        Fault::Webhook,
        Fault::Runtime(0),
        shim,
    ] {
        simulate(async {
            let (cluster, pod) = frozen(pod("pod").key("time", "1").runs_for(30)).await;
            begin(&cluster, fault, 200);
            pause(300).await;
            scontrol("resume", &cluster, &pod).await;
            judge(&cluster, &[]).await;
            assert_eq!(pod.phase(), "Succeeded");
        });
    }
}

#[test]
fn a_frozen_pod_takes_the_sigterm_of_a_delete_and_gives_its_job_back() {
    simulate(async {
        let (cluster, pod) = frozen(pod("pod")).await;
        pod.delete();
        until(3, "the app exits by itself", || !pod.app_runs()).await;
        until(5, "no job is left", || cluster.slurm().jobs_of_pods().is_empty()).await;
        judge(&cluster, &[]).await;
    });
}

#[test]
fn scancel_kills_a_frozen_pod_before_the_next_job_has_its_gpus() {
    simulate(async {
        let (cluster, pod) = frozen(pod("pod").gpus(4).ignores_sigterm()).await;
        let job = pod.job().await;
        cluster.slurm().sbatch("--gres=gpu:4 --time=1");
        cluster.slurm().run(&format!("scancel {job}"));
        until(1, "the app is killed", || !pod.app_runs()).await;
        judge(&cluster, &[]).await;
        assert_eq!(pod.phase(), "Failed");
    });
}

#[test]
fn scancel_kills_a_frozen_gang_at_once() {
    simulate(async {
        let cluster = with_agents(2, &[0, 1]).await;
        let member = |name| pod(name).in_gang("gang", 2).ignores_sigterm();
        let pods = [cluster.create(member("a")).await, cluster.create(member("b")).await];
        until(60, "both run", || pods.iter().all(Pod::app_runs)).await;
        scontrol("suspend", &cluster, &pods[0]).await;
        until(5, "both are frozen", || pods.iter().all(Pod::is_frozen)).await;
        let job = pods[0].job().await;
        cluster.slurm().run(&format!("scancel {job}"));
        until(1, "both are killed", || !pods.iter().any(Pod::app_runs)).await;
        judge(&cluster, &[]).await;
    });
}

#[test]
fn a_pod_is_stopped_with_a_reason_before_its_liveness_probe_fails_though_slurm_is_away_or_its_agent_crashes() {
    for fault in [None, Some((Fault::LoginHost, 60)), Some((Fault::Agent(0), 2))] {
        simulate(async {
            let (cluster, pod) = frozen(pod("pod").probed_every(30)).await;
            throughout(15, "it is frozen", || pod.is_frozen()).await;
            if let Some((fault, seconds)) = fault {
                begin(&cluster, fault, seconds);
            }
            throughout(11, "it is frozen", || pod.is_frozen()).await;
            until(8, "the app ends", || !pod.app_runs()).await;
            judge(&cluster, &[]).await;
            assert_eq!(pod.annotation("stopped"), "Suspended");
        });
    }
}

#[test]
fn a_suspended_pod_waits_for_an_agent_that_is_soon_back_and_is_stopped_if_none_comes() {
    for fault in [Fault::Agent(0), Fault::AgentRemoved(0), Fault::BlindAgent(0)] {
        for (away, phase) in [(1, "Succeeded"), (45, "Succeeded"), (400, "Failed")] {
            simulate(async {
                let (cluster, pod) = frozen(pod("pod").runs_for(200)).await;
                pause(5).await;
                begin(&cluster, fault.clone(), away);
                pause(120).await;
                if pod.is_frozen() {
                    scontrol("resume", &cluster, &pod).await;
                }
                judge(&cluster, &[]).await;
                assert_eq!(pod.phase(), phase, "{fault:?} for {away} s");
            });
        }
    }
}

#[test]
fn a_pod_whose_job_is_suspended_while_it_saves_for_the_kubelet_keeps_that_time() {
    simulate(async {
        let cluster = with_agents(1, &[0]).await;
        let saver = pod("pod").spec(&json!({ "terminationGracePeriodSeconds": 20 }));
        let saver = cluster.create(saver.ignores_sigterm()).await;
        saver.await_start().await;
        saver.delete();
        pause(5).await;
        scontrol("suspend", &cluster, &saver).await;
        judge(&cluster, &[]).await;
    });
}

#[test]
fn a_checkpoint_has_one_sigterm_and_its_whole_time_though_its_job_is_suspended() {
    simulate(async {
        let cluster = with_agents(1, &[0]).await;
        let saver = pod("pod").spec(&json!({ "terminationGracePeriodSeconds": 100 }));
        let saver = cluster.create(saver.key("time", "5").ignores_sigterm()).await;
        until(300, "it is stopped", || !saver.annotation("stopped").is_empty()).await;
        pause(10).await;
        scontrol("suspend", &cluster, &saver).await;
        throughout(85, "it saves", || saver.app_runs() && !saver.is_frozen()).await;
        judge(&cluster, &[]).await;
        assert!(cluster.slurm().jobs_of_pods().is_empty());
    });
}
