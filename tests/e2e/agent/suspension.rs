//! A pod is frozen while its job is suspended.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use super::signal_agent;

/// It counts in a file, which a test can read with no help from the kubelet.
fn counter(lab: &Lab, name: &str) -> PodSpec {
    let script = format!(
        "trap 'echo terminated; exit 1' TERM; httpd -p 8080 -h /etc; echo started
        while :; do echo >>/counts/{name}; sleep 0.2; done"
    );
    let counts = json!({ "path": format!("/lab/{}", lab.namespace), "type": "DirectoryOrCreate" });
    pod(name)
        .script(&script)
        .on(agent::NODE)
        .spec(json!({ "volumes": [{ "name": "counts", "hostPath": counts }] }))
        .container(json!({ "volumeMounts": [{ "name": "counts", "mountPath": "/counts" }] }))
}

fn count(lab: &Lab, pod: &Pod) -> u64 {
    state_dir()
        .join(&lab.namespace)
        .join(&pod.name)
        .metadata()
        .map_or(0, |file| file.len())
}

fn scontrol(verb: &str, pods: &[&Pod]) {
    let jobs = Vec::from_iter(pods.iter().map(|pod| pod.job().to_string()));
    run(&format!("scontrol {verb} {}", jobs.join(",")));
}

fn freeze(pods: &[&Pod]) {
    pods.iter().for_each(|pod| drop(pod.await_start()));
    scontrol("suspend", pods);
    pods.iter()
        .for_each(|pod| drop(pod.await_log("slurm-shim", "the pod is frozen")));
}

fn await_work(lab: &Lab, pod: &Pod) {
    let before = count(lab, pod);
    until("the app goes on", || count(lab, pod), |now| *now > before + 1);
}

fn await_standstill(lab: &Lab, pod: &Pod) -> u64 {
    let mut counts = Vec::new();
    let last_five = || {
        counts.push(count(lab, pod));
        counts.last_chunk::<5>().copied()
    };
    until("the app stands still", last_five, |it| {
        it.is_some_and(|it| it[0] == it[4])
    })
    .unwrap()[0]
}

fn probed(lab: &Lab, name: &str, mut probe: Value) -> PodSpec {
    (probe["periodSeconds"], probe["timeoutSeconds"]) = (2.into(), 10.into());
    probe["failureThreshold"] = 4.into();
    counter(lab, name).container(json!({ "livenessProbe": probe }))
}

#[test]
fn a_pod_stands_still_with_its_job_and_loses_nothing_unless_a_probe_or_its_node_forbids_that() {
    let lab = Lab::shared();
    let [frozen, by_network, no_agent] = [
        probed(&lab, "frozen", json!({ "exec": { "command": ["true"] } })),
        probed(
            &lab,
            "by-network",
            json!({ "httpGet": { "port": 8080, "path": "/hostname" } }),
        ),
        counter(&lab, "no-agent").on("node2"),
    ]
    .map(|spec| lab.create(&spec));
    no_agent.await_start();
    scontrol("suspend", &[&no_agent]);
    freeze(&[&frozen, &by_network]);
    let so_far = await_standstill(&lab, &frozen);
    throughout(10, "it is frozen", || count(&lab, &frozen) == so_far);
    frozen.await_annotation("state", "SUSPENDED");
    let why = |pod: &Pod| lab.kubectl(&format!("slurm why {}", pod.name));
    assert!(why(&frozen).contains("is frozen") && why(&frozen).contains("by an administrator"));

    scontrol("resume", &[&frozen]);
    await_work(&lab, &frozen);
    frozen.await_annotation("state", "RUNNING");
    assert!(frozen.annotation("reason").is_empty() && frozen.log("main") == "started\n");
    for pod in [&by_network, &no_agent] {
        pod.await_phase("Failed");
        assert_eq!(
            [pod.annotation("stopped"), pod.log("main")],
            ["Suspended", "started\nterminated\n"]
        );
    }
}

#[test]
fn scancel_and_a_delete_end_a_frozen_pod() {
    let lab = Lab::shared();
    let [cancelled, deleted] = ["cancelled", "deleted"].map(|name| {
        let stays = json!({ "metadata": { "finalizers": ["example.com/logs"] } });
        lab.create(&counter(&lab, name).merge(stays))
    });
    for pod in [&cancelled, &deleted] {
        let path = pod.path.clone();
        lab.afterwards(move || drop(request("PATCH", &path, &json!({ "metadata": { "finalizers": null } }))));
    }
    freeze(&[&cancelled, &deleted]);
    await_standstill(&lab, &deleted);
    run(&format!("scancel {}", cancelled.job()));
    deleted.delete();
    cancelled.await_phase("Failed");
    deleted.await_phase("Failed");
    // By its trap, and not by the kubelet's SIGKILL.
    assert_eq!(
        deleted.get()["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"],
        1
    );
    lab.await_no_jobs();
}

#[test]
fn no_pod_stays_frozen_for_an_agent_that_dies_or_is_removed() {
    let lab = Lab::alone();
    let [resumed, suspended] = ["resumed", "suspended"].map(|name| lab.create(&counter(&lab, name)));
    freeze(&[&resumed, &suspended]);
    let so_far = await_standstill(&lab, &suspended);
    signal_agent("STOP");
    scontrol("resume", &[&resumed]);
    signal_agent("KILL");
    await_work(&lab, &resumed);
    assert_eq!(count(&lab, &suspended), so_far);

    lab.remove_agent();
    await_work(&lab, &suspended);
    agent::start();
    await_standstill(&lab, &suspended);
    scontrol("resume", &[&suspended]);
    await_work(&lab, &suspended);
    assert_eq!([resumed, suspended].map(|pod| pod.annotation("stopped")), ["", ""]);
}

#[test]
fn a_pod_that_is_preempted_by_suspension_goes_on_after_the_urgent_job() {
    let lab = Lab::alone();
    let reconfigure = || crate::support::restart(&["slurmctld"]);
    crate::support::restore_afterwards(&lab, "/etc/slurm/slurm.conf", reconfigure);
    run("sed -i 's/^PreemptMode=.*/PreemptMode=SUSPEND,GANG/' /etc/slurm/slurm.conf");
    reconfigure();
    let pod = lab.create(&counter(&lab, "preempted").key("ncpus", "64"));
    pod.await_start();
    let urgent = lab.submit(
        "--partition urgent --nodelist node1 --cpus-per-task 64",
        "exec sleep 600",
    );
    pod.await_log("slurm-shim", "the pod is frozen");
    await_standstill(&lab, &pod);
    pod.await_annotation("state", "SUSPENDED");
    assert!(lab.kubectl("slurm why preempted").contains("by preemption"));
    run(&format!("scancel {urgent}"));
    await_work(&lab, &pod);
    assert_eq!(pod.log("main"), "started\n");
}
