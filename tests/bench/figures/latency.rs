//! How long one pod takes to start and to give its GPU back. Apps stamp the kernel's uptime, which all hosts share.

use std::time::Duration;

use serde_json::json;
use slurm_injector_tests::*;

use crate::{median, report};

pub const ROUNDS: usize = 7;
pub const NODES: [(&str, &str); 2] = [("node1", "with the agent"), ("node2", "without")];

pub fn uptime() -> f64 {
    first_number(&std::fs::read_to_string("/proc/uptime").unwrap())
}

fn first_number(text: &str) -> f64 {
    text.split(' ').next().unwrap().parse().unwrap()
}

/// An app that stamps its start and its end in the lab's directory. It ends on SIGTERM, or after `seconds`.
pub fn stamping(lab: &Lab, name: &str, seconds: u32) -> PodSpec {
    let dir = format!("/lab/{}", lab.namespace);
    pod(name)
        .script(&format!(
            "end() {{ cat /proc/uptime >/stamps/{name}.end; exit; }}; trap end TERM
            cat /proc/uptime >/stamps/{name}.start; sleep {seconds} & wait; end"
        ))
        .spec(json!({ "volumes": [{ "name": "stamps", "hostPath": { "path": dir, "type": "DirectoryOrCreate" } }] }))
        .container(json!({ "volumeMounts": [{ "name": "stamps", "mountPath": "/stamps" }] }))
}

/// The same app behind an idle sidecar and an init container that does nothing.
pub fn floor(app: PodSpec) -> PodSpec {
    let image = "lab.local/busybox:1";
    app.unlabelled().spec(json!({ "initContainers": [
        { "name": "idle", "image": image, "restartPolicy": "Always", "command": ["sh", "-c", "trap exit TERM; sleep 3600 & wait"] },
        { "name": "nothing", "image": image, "command": ["true"] },
    ] }))
}

pub fn stamp(lab: &Lab, name: &str, which: &str) -> f64 {
    let path = state_dir().join(&lab.namespace).join(format!("{name}.{which}"));
    first_number(&until(
        "an app leaves its stamp",
        || std::fs::read_to_string(&path).unwrap_or_default(),
        |text| text.ends_with('\n'),
    ))
}

/// Keeps the rounds out of step with the one- and three-second cycles of the kubelet and of Slurm.
pub fn idle_a_while() {
    std::thread::sleep(Duration::from_millis(fastrand::u64(1000..4000)));
}

/// For 3 s after it has started a pod, the kubelet has syncs of its own queued ahead of any change.
fn let_the_kubelet_settle() {
    std::thread::sleep(Duration::from_secs(2));
    idle_a_while();
}

pub fn start(lab: &Lab) {
    NODES.into_iter().for_each(|(node, kind)| start_on(lab, node, kind));
}

fn start_on(lab: &Lab, node: &str, kind: &str) {
    let time = |name: String, shape: &dyn Fn(PodSpec) -> PodSpec| {
        let name = format!("{node}-{name}");
        idle_a_while();
        let created = uptime();
        let pod = lab.create(&shape(stamping(lab, &name, 600).on(node)));
        let seconds = stamp(lab, &name, "start") - created;
        pod.delete();
        pod.await_deleted();
        seconds
    };
    let round = |n| {
        (
            time(format!("floor-{n}"), &floor),
            time(format!("ours-{n}"), &|app| app.gpus(1)),
        )
    };
    let (floors, ours) = (0..ROUNDS).map(round).unzip();
    let (floor, ours) = (median(floors), median(ours));
    report(
        &format!("Create to the app's start, {kind}"),
        format!("{ours:.2} s, floor {floor:.2} s: {:.2}x", ours / floor),
    );
    let plain = median(
        (0..ROUNDS)
            .map(|n| time(format!("bare-{n}"), &PodSpec::unlabelled))
            .collect(),
    );
    report(
        "The same, beside a plain pod",
        format!("{ours:.2} s, floor {plain:.2} s: {:.2}x", ours / plain),
    );
}

/// The uptime at which the job leaves the queue. It starts looking at once, and gives its answer when joined.
fn watch_job(job: u32) -> std::thread::JoinHandle<f64> {
    let script = format!("while [[ $(squeue -h -t R,CG -j {job}) ]]; do sleep 0.04; done; cat /proc/uptime");
    std::thread::spawn(move || first_number(&run(&script)))
}

pub fn end(lab: &Lab) {
    NODES.into_iter().for_each(|(node, kind)| end_on(lab, node, kind));
}

fn end_on(lab: &Lab, node: &str, kind: &str) {
    let begin = |name: &str, seconds| {
        let name = &format!("{node}-{name}");
        let pod = lab.create(&stamping(lab, name, seconds).gpus(1).on(node));
        stamp(lab, name, "start");
        (pod.job(), pod)
    };
    let deleted = |n| {
        let (job, pod) = begin(&format!("deleted-{n}"), 600);
        idle_a_while();
        let freed = watch_job(job);
        pod.delete();
        freed.join().unwrap() - stamp(lab, &pod.name, "end")
    };
    let finished = |n| {
        let (job, pod) = begin(&format!("finished-{n}"), 2);
        watch_job(job).join().unwrap() - stamp(lab, &pod.name, "end")
    };
    let cancelled = |n| {
        let (job, pod) = begin(&format!("cancelled-{n}"), 600);
        let_the_kubelet_settle();
        let at = first_number(&run(&format!("cat /proc/uptime; scancel {job}")));
        let seconds = stamp(lab, &pod.name, "end") - at;
        lab.await_no_jobs();
        seconds
    };
    // What Slurm takes to free a plain job, and the kubelet to stop a plain pod by its deadline.
    let plain_job = |_| {
        let job = lab.occupy(node, 1);
        let freed = watch_job(job);
        let at = first_number(&run(&format!("cat /proc/uptime; scancel {job}")));
        freed.join().unwrap() - at
    };
    let plain_pod = |n| {
        let pod = lab.create(&floor(stamping(lab, &format!("{node}-plain-{n}"), 600).on(node)));
        stamp(lab, &pod.name, "start");
        let_the_kubelet_settle();
        let at = uptime();
        request("PATCH", &pod.path, &json!({ "spec": { "activeDeadlineSeconds": 1 } }));
        stamp(lab, &pod.name, "end") - at
    };
    let batch_script = |n| {
        let (name, dir) = (format!("{node}-batch-{n}"), format!("/lab/{}", lab.namespace));
        run(&format!("chmod 777 {dir}"));
        let script = format!(
            "trap 'cat /proc/uptime >{dir}/{name}.end; kill $!; exit' TERM; cat /proc/uptime >{dir}/{name}.start; sleep 600 & wait"
        );
        let job = lab.submit(&format!("--nodelist {node} --gres gpu:1"), &script);
        stamp(lab, &name, "start");
        idle_a_while();
        let at = first_number(&run(&format!("cat /proc/uptime; scancel {job}")));
        stamp(lab, &name, "end") - at
    };
    let of = |measure: &dyn Fn(usize) -> f64| median((0..5).map(measure).collect());
    let (slurm, kubelet, batch) = (of(&plain_job), of(&plain_pod), of(&batch_script));
    report(
        &format!("Exit to a free GPU, deleted, {kind}"),
        format!("{:.2} s, floor {slurm:.2} s", of(&deleted)),
    );
    report(
        "The same, on finishing by itself",
        format!("{:.2} s, floor {slurm:.2} s", of(&finished)),
    );
    report(
        "scancel to a polite app's end",
        format!(
            "{:.2} s, a plain pod {kubelet:.2} s, a batch job {batch:.2} s",
            of(&cancelled)
        ),
    );
}
