//! Nodes that are not as the agent would like them.

use serde_json::json;
use slurm_injector_sim::*;

use crate::{begin, judge, pause, simulate, with_agents};

#[test]
fn a_checkpoint_has_one_sigterm_and_its_whole_time_whatever_the_node_lacks() {
    let runtime = vec![Fault::Runtime(0), Fault::AgentUnready(0)];
    for faults in [
        runtime,
        vec![Fault::AgentUnready(0)],
        vec![Fault::NoNri(0)],
        vec![Fault::FullTmp(0)],
    ] {
        simulate(async {
            let cluster = with_agents(1, &[0]).await;
            cluster.slurm().grace_time = 300;
            let saver = pod("saver").spec(&json!({ "terminationGracePeriodSeconds": 100 }));
            let saver = cluster.create(saver.gpus(4).ignores_sigterm()).await;
            saver.await_start().await;
            cluster
                .slurm()
                .sbatch("--partition=urgent --nodelist=node1 --gres=gpu:4 --time=1");
            until(30, "it is stopped", || !saver.annotation("stopped").is_empty()).await;
            pause(10).await;
            faults.into_iter().for_each(|fault| begin(&cluster, fault, 40));
            throughout(85, "it saves", || saver.app_runs()).await;
            until(10, "it is killed", || !saver.app_runs()).await;
            judge(&cluster, &[]).await;
        });
    }
}

#[test]
fn without_nri_a_container_that_starts_after_its_job_is_killed_at_once() {
    simulate(async {
        let cluster = with_agents(1, &[0]).await;
        begin(&cluster, Fault::NoNri(0), 100);
        let late = cluster.create(pod("late").pulls_for(10).ignores_sigterm()).await;
        let job = late.job().await;
        pause(6).await;
        cluster.slurm().run(&format!("scancel {job}"));
        judge(&cluster, &[Limit::NoNri]).await;
    });
}

#[test]
fn where_the_agent_cannot_see_slurm_a_pod_runs_and_is_stopped_as_without_it() {
    simulate(async {
        let cluster = with_agents(1, &[0]).await;
        let before = cluster.create(pod("before").ignores_sigterm()).await;
        before.await_start().await;
        begin(&cluster, Fault::BlindAgent(0), 600);
        let after = cluster.create(pod("after").ignores_sigterm()).await;
        after.await_start().await;
        pause(30).await;
        for pod in [&before, &after] {
            assert_eq!(pod.annotation("agent"), "false");
            let job = pod.job().await;
            cluster.slurm().run(&format!("scancel {job}"));
        }
        judge(&cluster, &[]).await;
        assert_eq!([before.phase(), after.phase()], ["Failed"; 2]);
    });
}

#[test]
fn neither_a_failed_squeue_nor_a_restart_of_the_shim_costs_a_second_sigterm() {
    for (fault, seconds) in [(Fault::Controller, 40), (Fault::Shim("saver".into()), 1)] {
        simulate(async {
            let cluster = with_agents(1, &[0]).await;
            let saver = cluster.create(pod("saver").ignores_sigterm()).await;
            saver.await_start().await;
            let job = saver.job().await;
            cluster.slurm().run(&format!("scancel {job}"));
            pause(3).await;
            begin(&cluster, fault, seconds);
            judge(&cluster, &[]).await;
            assert_eq!(saver.phase(), "Failed");
        });
    }
}
