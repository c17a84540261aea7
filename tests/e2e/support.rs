//! What several tests do.

use serde_json::{Value, json};
use slurm_injector_tests::*;

/// The lease in `tests/lab/settings.env`, and a margin.
pub const PAST_THE_LEASE: u64 = 13;

/// Queues a job for all GPUs of the pod's node. It fails if the pod's app has a process when it starts.
pub fn successor(lab: &Lab, pod: &Pod, options: &str) -> u32 {
    lab.submit(
        &format!("--nodelist {} --gres gpu:4 {options}", pod.node()),
        &format!("! {}", pod.app_check()),
    )
}

#[track_caller]
pub fn assert_no_overlap(lab: &Lab, successor: u32) {
    let state = || lab.job_field(successor, "JobState");
    let state = until("the next job has run", state, |state| {
        state == "COMPLETED" || state == "FAILED"
    });
    assert_eq!(state, "COMPLETED", "the next job started while the pod's app still ran");
}

/// Every job of this pod that Slurm remembers and that ever ran.
pub fn jobs_that_ran(pod: &Pod) -> Vec<u32> {
    let rows = run("squeue --all --states all --noheader --format '%i %j %N'");
    let ran = rows
        .lines()
        .filter(|row| row.contains(&pod.uid) && row.contains(" node"));
    ran.map(|row| row.split(' ').next().unwrap().parse().unwrap()).collect()
}

/// A new account of the site's, which the test's namespace brings as its own. `sbatch` is a script of the test's.
pub fn bring_own_user(lab: &Lab, sbatch: &str) -> String {
    let user = lab.namespace.replace('-', "");
    add_user(&user);
    let script = format!(
        "set -e; cd /home/{user}; cat >bin/sbatch; chmod +x bin/sbatch
        ssh-keygen -q -t ecdsa -N '' -f key; cp key.pub .ssh/authorized_keys; chown -R {user} .
        kubectl -n {} create secret generic {NAME}-ssh --from-literal user={user} --from-file id_ecdsa=key",
        lab.namespace
    );
    with_input("head", &script, &format!("#!/bin/sh\n{sbatch}\n")).unwrap();
    user
}

pub const REAL_SBATCH: &str = r#"exec /usr/bin/sbatch "$@""#;

/// Puts a file back as it is now when the test ends, and then runs `then`.
pub fn restore_afterwards(lab: &Lab, path: &str, then: impl FnOnce() + 'static) {
    let (path, before) = (path.to_owned(), run(&format!("cat {path}")) + "\n");
    lab.afterwards(move || {
        with_input("head", &format!("cat >{path}"), &before).unwrap();
        then();
    });
}

/// Restarts the webhook with the second login host after the first, until the test ends.
pub fn use_both_login_hosts(lab: &Lab) {
    let destination = |hosts: &str| {
        let flag = format!("--webhook-ssh-destination=k8s@{hosts}");
        let patch = json!([{ "op": "replace", "path": "/spec/template/spec/containers/0/args/0", "value": flag }]);
        webhook::change(&format!("patch deployment {NAME} --type json --patch '{patch}'"));
    };
    lab.afterwards(move || destination("login.lab.example"));
    destination("login.lab.example,login2.lab.example");
}

pub fn patch_node(lab: &Lab, node: &str, patch: Value, undo: Value) {
    let path = format!("/api/v1/nodes/{node}");
    assert!(request("PATCH", &path, &patch).is_ok());
    lab.afterwards(move || assert!(request("PATCH", &path, &undo).is_ok()));
}

pub fn node_label(node: &str, label: &str) -> String {
    let labels = &get(&format!("/api/v1/nodes/{node}"))["metadata"]["labels"];
    labels[format!("{NAME}/{label}")]
        .as_str()
        .unwrap_or_default()
        .to_owned()
}

/// An app that ignores SIGTERM, with a grace period short enough for a test.
pub fn stubborn(name: &str) -> PodSpec {
    pod(name)
        .app(App::Stubborn)
        .spec(json!({ "terminationGracePeriodSeconds": 4 }))
}

/// Fields of the job's record, once the job has ended.
pub fn accounted(job: u32, fields: &str) -> String {
    let read = |fields: &str| run(&format!("sacct -XnP --jobs {job} --format {fields}"));
    // On Slurm 22.05 a short job's end can be stored before its submit line.
    let is_whole = |row: &String| row.starts_with("20") && !row.ends_with('|');
    until("the job is whole in sacct", || read("End,SubmitLine"), is_whole);
    read(fields)
}

/// Gives these users the role `edit` in the test's namespace.
pub fn let_edit(lab: &Lab, users: &[&str]) {
    for user in users {
        lab.kubectl(&format!("create rolebinding {user} --clusterrole edit --user {user}"));
        eventually("the role holds", || {
            lab.try_kubectl(&format!("auth can-i create pods --as {user}"))
        });
    }
}

/// The outcome of one of `doctor`'s checks, with its message and its fix.
pub fn doctor_says(lab: &Lab, flags: &str, name: &str) -> String {
    let report = run(&format!(
        "kubectl slurm -n {} doctor {flags} -o json || true",
        lab.namespace
    ));
    let report: Value = serde_json::from_str(&report).unwrap();
    let mut checks = report["items"].as_array().unwrap().iter();
    let check = checks.find(|check| check["check"] == name).unwrap();
    format!(
        "{} {} {}",
        check["outcome"].as_str().unwrap(),
        check["message"],
        check["fix"]
    )
}

/// An app that exits with 0 on SIGTERM, its work undone.
pub fn exits_with_0(name: &str) -> PodSpec {
    pod(name).script("trap 'exit 0' TERM; echo started; sleep 600 & wait")
}

/// Returns once the new kubelet has checked the node's pods again, which it does before it starts another.
pub fn restart_kubelet(lab: &Lab, node: &str) {
    restart(&[&format!("{node}-kubelet")]);
    let witness = lab.create(&pod("witness").unlabelled().on(node).script("true"));
    witness.await_phase("Succeeded");
    witness.delete();
}
