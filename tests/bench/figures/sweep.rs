//! Many short tasks on few GPUs, where each second between two tasks is lost to the site.

use serde_json::json;
use slurm_injector_tests::*;

use crate::latency::{self, uptime};
use crate::{median, report};

/// For each GPU.
const TASKS: u32 = 4;
const SECONDS: u32 = 10;

pub fn sweep(lab: &Lab) {
    sweep_on(lab, None, "on both nodes");
    for (node, kind) in latency::NODES {
        sweep_on(lab, Some(node), kind);
    }
}

fn sweep_on(lab: &Lab, node: Option<&str>, kind: &str) {
    let gpus = if node.is_some() { 4 } else { 8 };
    let (tasks, nodelist) = (
        TASKS * gpus,
        node.map(|node| format!("--nodelist {node}")).unwrap_or_default(),
    );
    let began = uptime();
    let array = lab.submit(
        &format!("--array 1-{tasks} --gres gpu:1 {nodelist}"),
        &format!("sleep {SECONDS}"),
    );
    run(&format!("while [[ $(squeue -h -j {array}) ]]; do sleep 0.25; done"));
    let floor = uptime() - began;

    let time = |name: &str, shape: fn(PodSpec) -> PodSpec, parallelism: u32| {
        let began = uptime();
        let task = shape(pod(name).script(&format!("date +%s; sleep {SECONDS}")));
        let task = node.into_iter().fold(task, PodSpec::on);
        lab.apply(&task.job(json!({ "completions": tasks, "parallelism": parallelism })));
        lab.kubectl(&format!("wait --for condition=Complete job/{name} --timeout 10m"));
        uptime() - began
    };
    let without_slurm = time("plain", latency::floor, gpus);
    lab.kubectl("delete job plain --cascade=foreground");
    report(
        "The sweep with an idle sidecar and no Slurm",
        format!(
            "{without_slurm:.1} s, floor {floor:.1} s: {:.2}x",
            without_slurm / floor
        ),
    );
    let ours = time("sweep", |task| task.gpus(1), 2 * gpus);
    report(
        &format!("A sweep of {tasks} tasks of 10 s, {kind}"),
        format!("{ours:.1} s, floor {floor:.1} s: {:.2}x", ours / floor),
    );

    lab.await_no_jobs();
    let idle = |pod: &Pod| {
        let times = run(&format!(
            "SLURM_TIME_FORMAT=%s squeue -h -t all -j {} -o '%S %e'",
            pod.job()
        ));
        let times = format!("{times} {}", pod.log("main"));
        let times: Vec<f64> = times.split_whitespace().map(|time| time.parse().unwrap()).collect();
        (times[2] - times[0], times[1] - times[2] - f64::from(SECONDS))
    };
    let (before, after): (Vec<_>, Vec<_>) = lab.pods().iter().map(idle).unzip();
    let show = |seconds: Vec<f64>| {
        format!(
            "mean {:.1} s, median {} s",
            seconds.iter().sum::<f64>() / f64::from(tasks),
            median(seconds)
        )
    };
    report("A pod's idle GPU, before its app starts", show(before));
    report("The same, after its app ends", show(after));
    lab.kubectl("delete job sweep --cascade=foreground");
}
