//! Promise 4, where nothing outside the node can keep it.

use serde_json::json;
use slurm_injector_tests::*;

use super::{app_log, locker, locking};
use crate::support::*;

fn await_app(lab: &Lab, name: &str) {
    until("the app holds its lock", || app_log(lab, name), |log| !log.is_empty());
}

#[test]
fn a_hook_that_hangs_overlaps_nothing_and_no_container_starts_after_the_end() {
    let lab = Lab::agent_node();
    let hook = json!({ "lifecycle": { "postStart": { "exec": { "command": ["sleep", "600"] } } } });
    let mut spec = locking(&lab, "hooked")
        .gpus(4)
        .container(hook)
        .spec(json!({ "terminationGracePeriodSeconds": 3 }));
    let late = locking(&lab, "late").container(json!({ "name": "late" })).json["spec"]["containers"][0].take();
    spec.json["spec"]["containers"].as_array_mut().unwrap().push(late);
    let pod = lab.create(&spec);
    await_app(&lab, "hooked");
    let next = locker(&lab, &["hooked"], 0.0);
    run(&format!("scancel {}", pod.job()));
    assert_no_overlap(&lab, next);
    pod.await_phase("Failed");
    assert_eq!(
        [app_log(&lab, "hooked"), app_log(&lab, "late")],
        ["started\nterminated\n", ""]
    );
    let refusal = format!("slurm-agent: Slurm job {} does not run on this node", pod.job());
    until(
        "the kubelet tells of the refusal",
        || lab.events(),
        |events| events.contains(&refusal),
    );
}

#[test]
fn an_app_that_exits_with_0_on_slurms_sigterm_has_not_succeeded() {
    let lab = Lab::shared();
    let spec = |n| {
        pod(&format!("polite-{n}"))
            .on(agent::NODE)
            .script("trap 'exit 0' TERM; echo started; sleep 600 & wait")
    };
    let pods = [1, 2, 3].map(|n| lab.create(&spec(n)));
    for pod in &pods {
        pod.await_start();
        run(&format!("scancel {}", pod.job()));
    }
    for pod in &pods {
        let phase = until(
            "it has ended",
            || pod.field("/status/phase"),
            |phase| phase == "Failed" || phase == "Succeeded",
        );
        assert_eq!(phase, "Failed");
        assert!(
            pod.get()["status"]["conditions"]
                .to_string()
                .contains("DisruptionTarget")
        );
    }
}

#[test]
fn with_nothing_of_kubernetes_and_no_login_host_the_pod_still_goes_first() {
    let lab = Lab::alone();
    let pod = lab.create(
        &locking(&lab, "stranded")
            .gpus(4)
            .spec(json!({ "terminationGracePeriodSeconds": 3 })),
    );
    await_app(&lab, "stranded");
    let (job, next) = (pod.job(), locker(&lab, &["stranded"], 0.0));
    let in_pod = format!(
        "cat /proc/[0-9]*/cgroup 2>/dev/null | grep -c 'pod{}' || true",
        pod.uid.replace('-', "[-_]")
    );
    let processes = || on(agent::NODE, &in_pod);
    assert_ne!(processes(), "0");
    lab.afterwards(webhook::replace);
    for service in ["node1-kubelet", "node1-containerd", "apiserver", "sshd"] {
        lab.stop(service);
    }
    // Or its wish to report would hold the job until just before KillWait.
    assert!(pod.signal(agent::NODE, "/slurm-shim", "KILL"));
    run(&format!("scancel {job}"));
    assert_no_overlap(&lab, next);
    assert_eq!(app_log(&lab, "stranded"), "started\nterminated\n");
    assert_eq!(processes(), "0");
}

#[test]
fn a_keeper_that_is_blind_leaves_the_app_its_time_all_the_same() {
    let lab = Lab::alone();
    let hide = |hidepid: u32, mode: u32| {
        let cgroups = format!("find /sys/fs/cgroup -maxdepth 2 -name 'kubepods*' -exec chmod {mode} {{}} +");
        on(
            agent::NODE,
            &format!("mount -o remount,hidepid={hidepid} /proc && {cgroups}"),
        );
    };
    lab.afterwards(move || hide(0, 755));
    hide(2, 700);
    let script = "trap 'sleep 2; echo saved; exit 1' TERM; echo started; sleep 600 & wait";
    let pod = lab.create(&pod("unseen").script(script).gpus(4).on(agent::NODE));
    pod.await_start();
    let next = lab.submit("--nodelist node1 --gres gpu:4", "true");
    run(&format!("scancel {}", pod.job()));
    lab.await_job(next, "COMPLETED");
    assert_eq!(pod.log("main"), "started\nsaved\n");
}

#[test]
fn a_node_that_is_set_down_and_resumed_overlaps_by_half_a_second_at_most() {
    let lab = Lab::alone();
    let pod = lab.create(&locking(&lab, "downed").gpus(4));
    await_app(&lab, "downed");
    let next = locker(&lab, &["downed"], 0.5);
    // Under `ReturnToService=2` the node can be back before it is resumed, which is then refused.
    run("scontrol update NodeName=node1 State=DOWN Reason=test &&
        { scontrol update NodeName=node1 State=RESUME || sinfo -hn node1 -o %T | grep -v down; }");
    assert_no_overlap(&lab, next);
    pod.await_phase("Failed");
}

#[test]
fn so_does_a_slurmctld_that_has_lost_its_state() {
    let lab = Lab::alone();
    // With no file at all Slurm 26.05 does not start, so it gets the one that it saves now, of an empty queue.
    let needs_a_file = run("slurmctld -V").contains(" 26.");
    if needs_a_file {
        restart(&["slurmctld"]);
        run("cp /lab/slurm/job_state /tmp");
    }
    let member = |name| {
        locking(&lab, name)
            .gpus(2)
            .key("gang", "g")
            .key("gang-size", "2")
            .spec(json!({ "nodeSelector": null }))
    };
    let pods = [member("a"), member("b"), locking(&lab, "single").gpus(2)].map(|spec| lab.create(&spec));
    pods.iter().for_each(|pod| drop(pod.await_start()));
    let here: Vec<_> = pods
        .iter()
        .filter(|pod| pod.node() == agent::NODE)
        .map(|pod| &*pod.name)
        .collect();
    let last = run("squeue --all --states all --noheader --format %A | sort -n | tail -n 1");
    // So that no id is used twice, which would confuse later tests.
    restore_afterwards(&lab, "/etc/slurm/slurm.conf", || restart(&["slurmctld"]));
    lab.stop("slurmctld");
    run(&format!(
        "rm /lab/slurm/job_state*; echo FirstJobId=$(({last} + 1)) >>/etc/slurm/slurm.conf"
    ));
    if needs_a_file {
        run("mv /tmp/job_state /lab/slurm");
    }
    lab.start("slurmctld");
    assert_no_overlap(&lab, locker(&lab, &here, 0.5));
    pods.iter().for_each(|pod| pod.await_phase("Failed"));
}

#[test]
#[ignore = "make test-long: it outlasts KillWait"]
fn without_the_cap_a_delete_gets_its_full_time_and_scancel_still_wins() {
    let lab = Lab::alone();
    lab.configure(&["SLURM_INJECTOR_CAP_GRACE_PERIOD=false"]);
    let slow = |name| {
        locking(&lab, name)
            .gpus(2)
            .spec(json!({ "terminationGracePeriodSeconds": 600 }))
    };
    let [deleted, cancelled] = ["deleted", "cancelled"].map(|name| lab.create(&slow(name)));
    for name in ["deleted", "cancelled"] {
        await_app(&lab, name);
    }
    let job = deleted.job();
    deleted.delete();
    run(&format!("scancel {}", cancelled.job()));
    cancelled.await_annotation("stopped", "");
    assert!(cancelled.app_runs(), "the stop is recorded while the app has its time");
    cancelled.await_phase("Failed");
    assert_eq!(app_log(&lab, "cancelled"), "started\nterminated\n");

    // By now it has had more than the cap would leave it.
    assert!(deleted.app_runs() && lab.job_field(job, "JobState") == "RUNNING");
    let next = locker(&lab, &["deleted"], 0.0);
    run(&format!("scancel {job}"));
    assert_no_overlap(&lab, next);
}
