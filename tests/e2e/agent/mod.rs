//! The node agent, on node1.

mod confinement;
mod faults;
mod gpus;
mod last_word;
mod nodes;
mod signals;
mod suspension;

use serde_json::json;
use slurm_injector_tests::*;

use crate::support::doctor_says;

/// The tethers of a pod's job, as Slurm lists them.
fn tethers(pod: &Pod) -> usize {
    let steps = run(&format!("squeue --noheader --steps --jobs {} --format %j", pod.job()));
    steps.matches("slurm-tether").count()
}

fn signal_agent(name: &str) {
    on(agent::NODE, &format!("pkill -{name} -f '^/slurm-agent'"));
}

/// What `doctor` says of the agents, once it has this in it.
#[track_caller]
fn await_finding(lab: &Lab, part: &str) -> String {
    until(
        "doctor tells",
        || doctor_says(lab, "--no-trial", "agent"),
        |told| told.contains(part),
    )
}

/// Gives the pod a file on which its app holds a kernel lock for as long as it has a process. The app ignores SIGTERM.
fn locking(lab: &Lab, name: &str) -> PodSpec {
    let host = |name, path: &str| json!({ "name": name, "hostPath": { "path": path, "type": "DirectoryOrCreate" } });
    // The image has no flock, so this is the node's.
    let script = format!(
        "exec 3>/locks/{name}; cd /host/lib/*-linux-gnu; ./ld-linux*.so.? --library-path . /host/bin/flock 3 || exit
        trap 'echo terminated >>/locks/{name}.log' TERM; echo started | tee /locks/{name}.log
        while :; do sleep 600 & wait; done"
    );
    pod(name)
        .script(&script)
        .on(agent::NODE)
        .spec(json!({ "volumes": [host("locks", &format!("/lab/{}", lab.namespace)), host("usr", "/usr")] }))
        .container(json!({ "volumeMounts": [{ "name": "locks", "mountPath": "/locks" }, { "name": "usr", "mountPath": "/host" }] }))
}

/// What the app of `locking` has written. It needs no kubelet.
fn app_log(lab: &Lab, name: &str) -> String {
    std::fs::read_to_string(state_dir().join(&lab.namespace).join(format!("{name}.log"))).unwrap_or_default()
}

/// Queues a job for all GPUs of node1, which fails unless it gets the locks of these apps within so many seconds.
fn locker(lab: &Lab, names: &[&str], seconds: f64) -> u32 {
    let lock = |name| format!("flock --timeout {seconds} /lab/{}/{name} true", lab.namespace);
    lab.submit(
        "--nodelist node1 --gres gpu:4",
        &names.iter().map(lock).collect::<Vec<_>>().join(" && "),
    )
}

#[test]
fn a_running_pod_has_no_session_and_no_step_and_its_job_is_cancelled_as_ever() {
    let lab = Lab::shared();
    let [with, without] = ["node1", "node2"].map(|node| lab.create(&pod(node).on(node)));
    for pod in [&with, &without] {
        pod.await_start();
    }
    let sessions = |pod: &Pod| {
        let scripts = "pgrep -u k8s -af ' [s]lurm-hold ' | while read -r line; do base64 -d <<<${line##* }; done";
        run(&format!(
            "{scripts} 2>/dev/null | grep -c '^NAME=.*{}' || true",
            pod.uid
        ))
    };
    until("the session has closed", || sessions(&with), |count| count == "0");
    assert_ne!(sessions(&without), "0");
    // A shim starts a tether if the agent is slow to answer, and that step outlasts its session by a moment.
    until(
        "only the pod without an agent has a step",
        || [&with, &without].map(tethers),
        |counts| *counts == [0, 1],
    );
    let job = with.job();
    with.delete();
    lab.await_job(job, "CANCELLED");
}

#[test]
fn the_node_is_labelled_and_the_plugin_shows_it() {
    let lab = Lab::shared();
    assert!(agent::is_labelled());
    let rows = run("kubectl slurm nodes --no-headers | awk '{ print $1, $NF }' | sort -u");
    assert_eq!(rows, "node1 yes\nnode2 no");
    let told = doctor_says(&lab, "--no-trial", "agent");
    assert!(
        told.starts_with("pass \"it works on node1, and is not on node2"),
        "{told}"
    );
    let agent = run(&format!("kubectl -n {NAME} get pods -l app={NAME}-agent -o json"));
    assert!(!agent.contains("serviceAccountToken"), "{agent}");
}

#[test]
fn a_pod_that_shows_anothers_grant_gets_nothing_by_it() {
    let lab = Lab::agent_node();
    let owner = lab.create(&pod("owner").gpus(1).on(lab.node));
    owner.await_start();
    let copy = json!({ "downwardAPI": { "items": [{ "path": "signed-grant", "fieldRef": { "fieldPath": "metadata.annotations['copy']" } }] } });
    let thief = pod("thief")
        .unlabelled()
        .on(lab.node)
        .script("echo started /dev/nvidia*; trap exit TERM; sleep 600 & wait")
        .merge(json!({ "metadata": { "annotations": { "copy": owner.annotation("signed-grant") } } }))
        .spec(json!({ "volumes": [{ "name": "slurm-shim-pod", "projected": { "sources": [copy] } }] }))
        .container(json!({ "image": "lab.local/busybox:1", "volumeMounts": [{ "name": "slurm-shim-pod", "mountPath": "/copy" }] }));
    assert_eq!(lab.create(&thief).await_start(), "/dev/nvidia*");
    assert!(!agent::metrics().contains("thief"));
}
