//! Nodes that are not as the agent would like them.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use super::signals::listening;
use super::{app_log, await_finding, locker, locking, signal_agent, tethers};
use crate::support::*;

/// An app gets Slurm's signal, and one that Kubernetes cannot stop is gone before the next job.
fn assert_the_agent_has_the_last_word(lab: &Lab) {
    let hook = json!({ "lifecycle": { "postStart": { "exec": { "command": ["sleep", "600"] } } } });
    let hooked = locking(lab, "hooked").gpus(4).container(hook);
    let hooked = lab.create(&hooked.spec(json!({ "terminationGracePeriodSeconds": 2 })));
    let signalled = lab.create(&listening("signalled").on(agent::NODE));
    signalled.await_start();
    until("it starts", || app_log(lab, "hooked"), |log| !log.is_empty());
    for pod in [&hooked, &signalled] {
        until("the agent holds it", || tethers(pod), |count| *count == 0);
    }
    run(&format!("scancel --full --signal USR1 {}", signalled.job()));
    signalled.await_log("main", "USR1");
    let next = locker(lab, &["hooked"], 0.0);
    run(&format!("scancel {} {}", hooked.job(), signalled.job()));
    assert_no_overlap(lab, next);
    assert_eq!(app_log(lab, "hooked"), "started\nterminated\n");
    lab.await_no_jobs();
}

/// Until the test ends.
fn disable_nri(lab: &Lab) {
    let set = |from: bool| {
        run(&format!(
            "sed -i 's/^  disable = {from}/  disable = {}/' /lab/node1/containerd.toml",
            !from
        ));
        restart(&["node1-containerd"]);
    };
    lab.afterwards(move || {
        set(true);
        agent::await_runtime();
    });
    set(false);
}

#[test]
fn without_nri_the_agent_is_ready_says_so_and_has_the_last_word() {
    let lab = Lab::alone();
    disable_nri(&lab);
    // One that has never heard from the runtime.
    lab.remove_agent();
    agent::start();
    let told = await_finding(&lab, "no NRI connection");
    assert!(told.starts_with("warn") && told.contains("still confines"), "{told}");
    assert_the_agent_has_the_last_word(&lab);
}

#[test]
fn without_nri_a_container_that_restarts_during_a_stop_is_killed_while_another_has_its_time() {
    let lab = Lab::alone();
    disable_nri(&lab);
    let mut spec = pod("two").on(agent::NODE).spec(json!({ "restartPolicy": "OnFailure" }));
    let quick = pod("").script("trap 'exit 1' TERM; echo started; sleep 600 & wait");
    let containers = [quick.container(json!({ "name": "quick" })), stubborn("")];
    spec.json["spec"]["containers"] = containers.map(|mut it| it.json["spec"]["containers"][0].take()).into();
    let pod = lab.create(&spec);
    pod.await_start();
    pod.await_log("quick", "started");
    run(&format!("scancel {}", pod.job()));
    let statuses = || pod.get()["status"]["containerStatuses"].take();
    let seen = until("the restart is killed", statuses, |statuses| {
        // It is 128 if the kill comes before the runtime has started it.
        let is_killed = |state| statuses[1][state]["terminated"]["exitCode"].as_u64() >= Some(128);
        is_killed("state") || is_killed("lastState")
    });
    assert!(seen[0]["state"]["running"].is_object(), "{seen}");
    pod.await_phase("Failed");
}

#[test]
fn without_nri_a_suspension_stops_a_pod_that_has_changed_its_root_and_freezes_one_that_mounts_our_name() {
    let lab = Lab::alone();
    disable_nri(&lab);
    let jailed = pod("jailed").script(
        "mkdir /jail; cp /bin/busybox /jail; mkdir /jail/dev; touch /jail/dev/null
        exec chroot /jail /busybox sh -c 'trap exit TERM; echo started; /busybox sleep 600 & wait'",
    );
    let mount = json!({ "name": "any", "mountPath": "/any", "subPathExpr": "$(POD_UID)/containers/slurm-shim/x" });
    let lookalike = pod("lookalike")
        .spec(json!({ "volumes": [{ "name": "any", "emptyDir": {} }] }))
        .container(json!({ "volumeMounts": [mount] }));
    let pods = [jailed, lookalike].map(|spec| lab.create(&spec.on(agent::NODE)));
    pods.iter().for_each(|pod| drop(pod.await_start()));
    // This one cannot have seen the app before its chroot.
    agent::restart();
    for pod in &pods {
        until("the agent holds it", || tethers(pod), |count| *count == 0);
        pod.await_annotation("agent", "true");
        run(&format!("scontrol suspend {}", pod.job()));
    }
    let [jailed, lookalike] = pods;
    jailed.await_phase("Failed");
    assert_eq!(jailed.annotation("stopped"), "Suspended");
    assert!(jailed.log("slurm-shim").contains("cannot stay frozen"));
    lookalike.await_log("slurm-shim", "the pod is frozen");
    let exec = format!("kubectl -n {} exec lookalike -c main -- true", lab.namespace);
    assert!(try_run(&exec).is_err_and(|why| why.contains("paused")));
    assert_eq!(lookalike.annotation("stopped"), "");
}

#[test]
fn jobs_in_a_pid_namespace_are_held_like_any_other() {
    let lab = Lab::alone();
    lab.stop("node1-slurmd");
    // The lab's made-up driver is a mount over /proc.
    let daemon = "mkdir -p /run/driver; setsid unshare --pid --fork --kill-child --mount sh -ec '
        mount --rbind /proc/driver /run/driver; mount -t proc proc /proc; mount --rbind /run/driver /proc/driver
        env --default-signal slurmd -D & wait'";
    let pid = on(
        agent::NODE,
        &format!("{daemon} </dev/null &>>/lab/log/node1-slurmd.log & echo $!"),
    );
    lab.afterwards(move || {
        on(
            agent::NODE,
            &format!("kill -KILL {pid}; while pgrep -x slurmd; do sleep 0.1; done"),
        );
    });
    assert_the_agent_has_the_last_word(&lab);
}

#[test]
fn where_the_agent_cannot_see_slurm_pods_run_as_without_it() {
    let lab = Lab::alone();
    let running = lab.create(&pod("running").gpus(1).on(agent::NODE));
    running.await_start();
    lab.afterwards(|| agent::set_host_pid(true));
    agent::set_host_pid(false);
    let told = await_finding(&lab, "slurmd is not among the node's processes");
    assert!(told.contains("works as one without an agent"), "{told}");
    let new = lab.create(&pod("new").gpus(3).on(agent::NODE));
    assert_eq!(new.await_start(), "1,2,3");
    for pod in [&running, &new] {
        pod.await_annotation("agent", "false");
        until("it has a tether", || tethers(pod), |count| *count == 1);
    }
    let next = successor(&lab, &new, "");
    run(&format!("scancel {} {}", running.job(), new.job()));
    assert_no_overlap(&lab, next);
    assert_eq!(new.await_log("main", "terminated"), "started 1,2,3\nterminated\n");
}

#[test]
#[ignore = "make test-long: it outlasts the agent's pause after a runtime's death"]
fn a_runtime_that_dies_of_its_own_list_is_left_alone_and_the_agent_stays_small() {
    let lab = Lab::alone();
    let data = serde_json::Map::from_iter((0..6).map(|n| (format!("V{n}"), "x".repeat(100_000).into())));
    let map = json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "name": "large" }, "data": data });
    assert!(request("POST", &lab.path("api/v1", "configmaps"), &map).is_ok());
    let from = ["A", "B"].map(|prefix| json!({ "prefix": prefix, "configMapRef": { "name": "large" } }));
    let mut large = pod("large")
        .unlabelled()
        .on(agent::NODE)
        .container(json!({ "envFrom": from }));
    let named = |n| large.clone().container(json!({ "name": format!("c{n}") })).json["spec"]["containers"][0].take();
    large.json["spec"]["containers"] = (0..12).map(named).collect::<Value>();
    let large = lab.create(&large);
    large.await_log("c11", "started");
    assert!(memory_kib("^/slurm-agent", "RssAnon")[0] < 8 << 10);

    // As systemd would.
    let mut deaths = 0;
    let mut keep_running = || {
        deaths += usize::from(try_on(agent::NODE, "ctr --connect-timeout 5s version").is_err());
        _ = try_lab(&["start", "node1-containerd"]);
        agent::status()
    };
    lab.afterwards(move || {
        large.delete();
        large.await_deleted();
        agent::restart();
        agent::await_runtime();
    });
    signal_agent("KILL");
    until("it stays away", &mut keep_running, |status| {
        status.contains("it stays away")
    });
    keep_running();
    assert_eq!(deaths, 2);
    assert!(await_finding(&lab, "died as the agent connected").starts_with("warn"));
    assert_the_agent_has_the_last_word(&lab);
}
