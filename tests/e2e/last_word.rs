//! Promise 4: when Slurm ends a job, the pod is gone before the next job has its GPUs.

use serde_json::json;
use slurm_injector_tests::*;

use crate::support::*;

#[derive(Clone, Copy)]
enum Cause {
    Cancel,
    Preempt,
    TimeLimit,
}

const NODES: [&str; 2] = ["node1", "node2"];

/// Starts these pods on each node, the one with the agent and the one without, and queues a job for all of its GPUs.
fn fill_the_nodes(lab: &Lab, specs: &[PodSpec], options: &str) -> (Vec<Pod>, [u32; 2]) {
    let on_node = |node: &str| {
        let create = |spec: &PodSpec| {
            let name = format!("{}-{node}", spec.json["metadata"]["name"].as_str().unwrap());
            let spec = spec.clone().merge(json!({ "metadata": { "name": name } }));
            lab.create(&spec.gpus(4 / specs.len() as u32).on(node))
        };
        specs.iter().map(create).collect::<Vec<_>>()
    };
    let pods = NODES.map(on_node).concat();
    pods.iter().for_each(|pod| drop(pod.await_start()));
    let all_gone: Vec<_> = pods.iter().map(|pod| format!("! {}", pod.app_check())).collect();
    let next = NODES.map(|node| {
        lab.submit(
            &format!("--nodelist {node} --gres gpu:4 {options}"),
            &all_gone.join(" && "),
        )
    });
    (pods, next)
}

fn ids(jobs: impl Iterator<Item = u32>) -> String {
    jobs.map(|job| format!(" {job}")).collect()
}

/// Ends the jobs of a polite and a stubborn pod, which share a node's GPUs, with a job waiting for all of them.
fn end_jobs(cause: Cause, words: &[&str]) {
    // Slurm may preempt more jobs than it needs to.
    let (lab, options) = match cause {
        Cause::Preempt => (Lab::alone(), "--hold --partition urgent"),
        _ => (Lab::both_nodes(), ""),
    };
    let (pods, next) = fill_the_nodes(&lab, &[pod("polite"), stubborn("stubborn")], options);
    let jobs = ids(pods.iter().map(Pod::job));
    // A shim that gets no answer in 3 s has its pod evicted, and the kubelet then removes the logs.
    let logs = pods.iter().map(|pod| {
        let command = format!("kubectl -n {} logs --follow {} -c main", lab.namespace, pod.name);
        std::thread::spawn(in_this_lab(move || run(&command)))
    });
    let logs: Vec<_> = logs.collect();
    match cause {
        Cause::Cancel => drop(run(&format!("scancel {jobs}"))),
        Cause::TimeLimit => drop(run(&format!(
            "for job in {jobs}; do scontrol update job $job EndTime=now+2; done"
        ))),
        Cause::Preempt => drop(run(&format!("scontrol release {},{}", next[0], next[1]))),
    }
    next.into_iter().for_each(|job| assert_no_overlap(&lab, job));
    for (pod, log) in pods.iter().zip(logs) {
        pod.await_phase("Failed");
        assert!(
            log.join().unwrap().contains("terminated"),
            "{} got no SIGTERM",
            pod.name
        );
        assert!(
            pod.get()["status"]["conditions"]
                .to_string()
                .contains("DisruptionTarget")
        );
        // The pod is stopped first, and its reason is replaced once Slurm has told it.
        until(
            "the reason is on the pod and in an Event",
            || (pod.annotation("reason"), lab.events()),
            |(reason, events)| words.iter().any(|words| reason.contains(words)) && events.contains(reason),
        );
    }
}

#[test]
fn scancel_stops_the_pod_before_the_next_job_starts() {
    end_jobs(Cause::Cancel, &["was cancelled"]);
}

/// Light enough for an emulated machine, on which four pods at once leave the webhook too slow to mark them in time.
#[test]
fn one_pod_on_each_node_overlaps_nothing_after_scancel() {
    let lab = Lab::both_nodes();
    let (pods, next) = fill_the_nodes(&lab, &[stubborn("stubborn")], "");
    run(&format!("scancel {}", ids(pods.iter().map(Pod::job))));
    next.into_iter().for_each(|job| assert_no_overlap(&lab, job));
}

#[test]
fn preemption_stops_the_pod_before_the_next_job_starts() {
    end_jobs(Cause::Preempt, &["was preempted"]);
}

#[test]
fn the_time_limit_stops_the_pod_before_the_next_job_starts() {
    end_jobs(Cause::TimeLimit, &["time limit"]);
}

#[test]
fn the_default_grace_period_fits_within_kill_wait_and_so_does_a_shim_that_stays_silent() {
    let lab = Lab::both_nodes();
    let (pods, next) = fill_the_nodes(&lab, &["slow", "silent"].map(|name| pod(name).app(App::Stubborn)), "");
    for silent in pods.iter().filter(|pod| pod.name.starts_with("silent")) {
        assert!(silent.signal(&silent.node(), "/slurm-shim", "STOP"));
    }
    run(&format!("scancel {}", ids(pods.iter().map(Pod::job))));
    next.into_iter().for_each(|job| assert_no_overlap(&lab, job));
}

#[test]
fn preemption_overlaps_no_stubborn_pod_whose_shim_stays_silent() {
    let lab = Lab::alone();
    let (pods, next) = fill_the_nodes(&lab, &[pod("silent").app(App::Stubborn)], "--hold --partition urgent");
    for silent in &pods {
        assert!(silent.signal(&silent.node(), "/slurm-shim", "STOP"));
    }
    run(&format!("scontrol release {},{}", next[0], next[1]));
    // The leader may have to delete such a pod, which is then gone by the time that the next job has run.
    for silent in &pods {
        silent.await_annotation("stopped", "Preempted");
    }
    next.into_iter().for_each(|job| assert_no_overlap(&lab, job));
}

#[test]
fn a_deleted_pod_holds_its_job_until_its_app_has_exited() {
    let lab = Lab::one_node();
    let pod = lab.create(&stubborn("slow").gpus(4).on(lab.node));
    pod.await_start();
    let (job, next) = (pod.job(), successor(&lab, &pod, ""));
    pod.delete();
    pod.await_log("main", "terminated");
    let state = lab.job_field(job, "JobState");
    assert!(
        state == "RUNNING" || !pod.app_runs(),
        "the job is {state} under a running app"
    );
    assert_no_overlap(&lab, next);
}

#[test]
fn a_job_can_ignore_the_loss_and_a_deployment_replaces_a_pod_that_was_never_ready() {
    let lab = Lab::shared();
    let ignore = json!({ "rules": [{ "action": "Ignore", "onPodConditions": [{ "type": "DisruptionTarget" }] }] });
    lab.apply(&pod("a-job").job(json!({ "podFailurePolicy": ignore })));
    lab.apply(
        &pod("b-server")
            .container(json!({ "readinessProbe": { "tcpSocket": { "port": 1 } } }))
            .deployment(1),
    );
    let first = lab.await_pods(2);
    for pod in &first {
        pod.await_start();
        run(&format!("scancel {}", pod.job()));
    }
    first[0].await_phase("Failed");
    first[1].await_deleted();
    let is_new = |pod: &Pod| first.iter().all(|old| old.uid != pod.uid);
    let second = until(
        "both are replaced",
        || lab.pods().into_iter().filter(is_new).collect::<Vec<_>>(),
        |new| new.len() == 2,
    );
    second.iter().for_each(|pod| drop(pod.await_start()));
    assert_eq!(lab.kubectl("get job a-job -o jsonpath={.status.failed}"), "");
}
