//! Promises 1 to 3 when our own parts, or Kubernetes' parts, die.

use serde_json::json;
use slurm_injector_tests::*;

use crate::support::*;

fn kill_shim(pod: &Pod) {
    let restarts = || {
        pod.get()["status"]["initContainerStatuses"][0]["restartCount"]
            .as_u64()
            .unwrap_or(0)
    };
    let before = restarts();
    assert!(pod.signal(&pod.node(), "/slurm-shim", "KILL"));
    until("the shim is back", restarts, |now| *now > before);
}

#[test]
fn a_shim_killed_while_submitting_ends_up_with_one_job() {
    let lab = Lab::shared();
    // Each call stalls, as against a busy controller, and makes its job later, whatever became of its caller.
    let stalling = r#"case $* in *--test-only*) ;; *) echo >>~/calls; until [ -e ~/go ]; do sleep 0.1; done ;; esac"#;
    let user = bring_own_user(&lab, &format!("{stalling}\n{REAL_SBATCH}"));
    let calls = |count: &str| {
        until(
            "sbatch is called",
            || try_run(&format!("wc -l </home/{user}/calls")),
            |n| n.as_deref() == Ok(count),
        )
    };
    let pod = lab.create(&pod("twice").by_kubernetes());
    calls("1").unwrap();
    kill_shim(&pod);
    calls("2").unwrap();
    run(&format!("touch /home/{user}/go"));
    pod.await_start();
    until("the second job is cancelled", || lab.jobs(), |jobs| jobs.len() == 1);
    assert_eq!(jobs_that_ran(&pod), [pod.job()]);
}

#[test]
fn a_shim_killed_while_waiting_or_holding_finds_its_job_again() {
    let lab = Lab::one_node();
    let batch = lab.occupy(lab.node, 4);
    let (waiting, holding) = (
        lab.create(&pod("waiting").gpus(1).on(lab.node)),
        lab.create(&pod("holding")),
    );
    holding.await_start();
    let jobs = [waiting.job(), holding.job()];
    kill_shim(&waiting);
    kill_shim(&holding);
    assert!(!waiting.app_runs());
    run(&format!("scancel {batch}"));
    waiting.await_start();
    holding.await_log("slurm-shim", "Granted");
    assert_eq!(
        [jobs_that_ran(&waiting), jobs_that_ran(&holding)],
        jobs.map(|job| [job])
    );
    assert!(holding.app_runs() && lab.jobs().len() == 2);
}

#[test]
fn a_pod_whose_sandbox_dies_does_no_work_on_its_old_grant() {
    let lab = Lab::shared();
    let pod = lab.create(
        &pod("reborn")
            .spec(json!({ "restartPolicy": "OnFailure" }))
            .script("echo started; trap 'exit 1' TERM; sleep 600 & wait"),
    );
    pod.await_start();
    let job = pod.job();
    assert!(pod.signal(&pod.node(), "'/pause -P'", "KILL"));
    pod.await_phase("Failed");
    lab.await_no_jobs();
    assert_eq!(jobs_that_ran(&pod), [job]);
    assert_eq!(pod.get()["status"]["containerStatuses"][0]["restartCount"], 0);
}

#[test]
fn after_a_forced_delete_the_job_ends_once_the_processes_have() {
    let lab = Lab::one_node();
    let pod = lab.create(&stubborn("forced").gpus(4).on(lab.node));
    pod.await_start();
    let next = successor(&lab, &pod, "");
    lab.kubectl("delete pod forced --force --grace-period 0");
    assert_no_overlap(&lab, next);
}

#[test]
fn with_the_kubelet_dead_and_then_all_of_kubernetes_a_job_lasts_as_long_as_its_pods_processes() {
    let lab = Lab::alone();
    let pods =
        [("forgotten", "node1"), ("stranded", "node2")].map(|(name, node)| lab.create(&pod(name).gpus(4).on(node)));
    let [forgotten, stranded] = &pods;
    let next = pods.each_ref().map(|pod| {
        pod.await_start();
        successor(&lab, pod, "")
    });
    let jobs = [forgotten.job(), stranded.job()];
    lab.afterwards(webhook::replace);
    lab.stop("node1-kubelet");
    lab.kubectl("delete pod forgotten --force --grace-period 0");
    for service in ["node2-kubelet", "controllers", "scheduler", "apiserver"] {
        lab.stop(service);
    }
    for node in ["node1", "node2"] {
        try_on(node, "pkill -KILL -f '^/(slurm-shim|k8s-slurm-injector)'").unwrap();
    }
    let both_run = || jobs.iter().all(|job| lab.job_field(*job, "JobState") == "RUNNING");
    throughout(PAST_THE_LEASE, "the jobs of running apps are held", both_run);

    for (pod, node) in pods.iter().zip(["node1", "node2"]) {
        on(
            node,
            &format!(
                "grep -ls pod{} /proc/[0-9]*/cgroup | cut -d / -f 3 | xargs kill -KILL || true",
                pod.uid
            ),
        );
    }
    next.into_iter().for_each(|job| assert_no_overlap(&lab, job));
}
