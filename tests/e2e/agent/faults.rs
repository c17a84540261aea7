//! An agent that is killed, frozen or removed stops no pod.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use super::{app_log, locker, locking, signal_agent, tethers};
use crate::support::*;

fn set_agent_unready() {
    let of_agent = &items(&format!(
        "/api/v1/namespaces/{NAME}/pods?labelSelector=app={NAME}-agent"
    ))[0];
    let name = of_agent["metadata"]["name"].as_str().unwrap();
    let unready = json!({ "status": { "conditions": [{ "type": "Ready", "status": "False" }] } });
    assert!(
        request(
            "PATCH",
            &format!("/api/v1/namespaces/{NAME}/pods/{name}/status"),
            &unready
        )
        .is_ok()
    );
}

#[test]
fn the_tether_stands_in_while_the_agent_is_away_and_a_new_agent_takes_stock() {
    let lab = Lab::alone();
    let hook = json!({ "lifecycle": { "postStart": { "exec": { "command": ["sleep", "600"] } } } });
    let before = lab.create(&pod("before").gpus(1).on(agent::NODE));
    before.await_start();
    let await_tethers = |pod: &Pod, count| {
        until(
            "the heartbeat has changed its way",
            || tethers(pod),
            |seen| *seen == count,
        )
    };

    lab.afterwards(|| _ = try_on(agent::NODE, "pkill -CONT -f '^/slurm-agent'"));
    signal_agent("STOP");
    await_tethers(&before, 1);
    signal_agent("KILL");
    await_tethers(&before, 0);

    lab.remove_agent();
    await_tethers(&before, 1);
    let [meanwhile, ended] = ["meanwhile", "ended"].map(|name| {
        let spec = locking(&lab, name).gpus(1).container(hook.clone());
        let pod = lab.create(&spec.spec(json!({ "terminationGracePeriodSeconds": 2 })));
        until("it starts with no agent", || app_log(&lab, name), |log| !log.is_empty());
        pod
    });
    // Its hook keeps the kubelet from stopping it, and nothing of its job is left.
    run(&format!("scancel --full --signal KILL {}", ended.job()));
    until("its job has gone", || lab.jobs().len(), |jobs| *jobs == 2);
    assert!(ended.app_runs());

    agent::start();
    ended.await_app_gone();
    await_tethers(&before, 0);
    await_tethers(&meanwhile, 0);
    assert!(before.app_runs() && before.annotation("stopped").is_empty());
    assert_eq!(before.get()["status"]["containerStatuses"][0]["restartCount"], 0);
    let next = locker(&lab, &["meanwhile"], 0.0);
    run(&format!("scancel {} {}", before.job(), meanwhile.job()));
    assert_no_overlap(&lab, next);
}

#[test]
fn an_agent_that_dies_while_it_stops_a_pod_leaves_that_to_the_kubelet() {
    let lab = Lab::alone();
    // The agent must be gone within the grace period, and a second one must still fit within KillWait.
    let pod = lab.create(
        &locking(&lab, "left")
            .gpus(4)
            .spec(json!({ "terminationGracePeriodSeconds": 12 })),
    );
    pod.await_start();
    let next = locker(&lab, &["left"], 0.0);
    run(&format!("scancel {}", pod.job()));
    pod.await_annotation("stopped", "");
    lab.remove_agent();
    assert_no_overlap(&lab, next);
    assert_eq!(app_log(&lab, "left"), "started\nterminated\nterminated\n");
}

#[test]
fn an_agent_that_dies_late_in_a_stop_gives_the_pod_no_second_grace_period() {
    let lab = Lab::alone();
    let pod = lab.create(&locking(&lab, "late").gpus(4));
    pod.await_start();
    let next = locker(&lab, &["late"], 0.0);
    run(&format!("scancel {}", pod.job()));
    pod.await_annotation("stopped", "");
    throughout(10, "it has its grace period", || pod.app_runs());
    lab.remove_agent();
    assert_no_overlap(&lab, next);
    assert_eq!(app_log(&lab, "late"), "started\nterminated\nterminated\n");
}

#[test]
fn a_pod_that_selects_the_agents_label_outlives_the_agent_and_a_cancelled_one_fails_with_all_else_down() {
    let lab = Lab::alone();
    let by_label = json!({ "nodeSelector": { format!("{NAME}/slurm-agent"): "true" } });
    let selector = lab.create(&pod("selector").spec(by_label));
    let cancelled = lab.create(&exits_with_0("cancelled").on(agent::NODE));
    selector.await_start();
    cancelled.await_start();
    let job = cancelled.job();

    // Only the agent can tell of this end.
    lab.stop_webhook();
    assert!(cancelled.signal(agent::NODE, "/slurm-shim", "STOP"));
    run(&format!("scancel {job}"));
    lab.await_job(job, "CANCELLED");
    webhook::scale(2);
    let phase = until(
        "the pod has ended",
        || cancelled.field("/status/phase"),
        |phase| phase != "Running",
    );
    assert_eq!(phase, "Failed");

    // As when the kubelet has been down for a while.
    lab.stop("node1-kubelet");
    set_agent_unready();
    let stale = || get("/api/v1/nodes/node1")["metadata"]["annotations"][format!("{NAME}/slurm-stale-labels")].clone();
    until("the leader knows", stale, |stale| {
        *stale == format!("{NAME}/slurm-agent")
    });
    restart_kubelet(&lab, agent::NODE);
    assert!(selector.field("/status/phase") == "Running" && selector.app_runs());
    until("the label is true again", stale, Value::is_null);
}

#[test]
fn a_signal_and_the_end_reach_a_pod_though_the_nodes_tmp_has_no_free_inode() {
    let lab = Lab::alone();
    let script = "trap 'echo USR1' USR1; trap 'sleep 1; echo saved; exit 1' TERM; echo started; while :; do sleep 600 & wait; done";
    let pods = ["node1", "node2"].map(|node| {
        on(node, "mount -t tmpfs -o nr_inodes=100 small /tmp");
        lab.afterwards(move || drop(on(node, "umount --lazy /tmp")));
        lab.create(&pod(node).script(script).on(node))
    });
    for pod in &pods {
        pod.await_start();
        // It also takes the inode that the keeper frees with each heartbeat.
        let fill = format!(
            "fill() {{ while true 2>/dev/null >/tmp/filler$((n += 1)); do :; done; }}
            fill; mv /tmp/{NAME}.{}.*/beat /tmp || fill",
            pod.job()
        );
        on(&pod.node(), &fill);
    }
    run(&format!("scancel --full --signal USR1 {}", pods[0].job()));
    pods[0].await_log("main", "USR1");
    run(&format!("scancel {} {}", pods[0].job(), pods[1].job()));
    pods.iter().for_each(|pod| pod.await_phase("Failed"));
    assert_eq!(
        pods.map(|pod| pod.log("main")),
        ["started\nUSR1\nsaved\n", "started\nsaved\n"]
    );
}

#[test]
fn a_checkpoint_has_one_sigterm_and_its_whole_time_though_the_runtime_and_the_agents_readiness_go() {
    let lab = Lab::alone();
    lab.afterwards(|| drop(run("scontrol update PartitionName=main GraceTime=0")));
    run("scontrol update PartitionName=main GraceTime=600");
    let saver = locking(&lab, "saver").gpus(4);
    let saver = lab.create(&saver.spec(json!({ "terminationGracePeriodSeconds": 500 })));
    saver.await_start();
    lab.submit("--partition urgent --nodelist node1 --gres gpu:4", "true");
    let has_sigterm = |log: &String| log.contains("terminated");
    until("it saves", || app_log(&lab, "saver"), has_sigterm);

    lab.afterwards(|| _ = until("the label is back", agent::is_labelled, |is_labelled| *is_labelled));
    lab.stop("node1-kubelet");
    lab.stop("node1-containerd");
    set_agent_unready();
    until("the label has gone", agent::is_labelled, |is_labelled| !is_labelled);
    throughout(5, "the kubelet is not told to stop it", || {
        saver.app_runs() && saver.get()["spec"]["activeDeadlineSeconds"].is_null()
    });
    assert_eq!(app_log(&lab, "saver"), "started\nterminated\n");
}
