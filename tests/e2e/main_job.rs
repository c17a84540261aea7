//! A labelled pod waits for, holds and releases a job.

use std::collections::BTreeSet;

use serde_json::json;
use slurm_injector_tests::*;

#[test]
fn a_pod_gets_the_gpus_that_a_batch_job_left_and_gives_them_back() {
    let lab = Lab::one_node();
    lab.occupy(lab.node, 2);
    let app = pod("two")
        .gpus(2)
        .on(lab.node)
        .script("env; echo started $NVIDIA_VISIBLE_DEVICES; trap exit TERM; sleep 600 & wait");
    let pod = lab.create(&app.container(json!({ "resources": { "requests": { "cpu": "1500m", "memory": "512Mi" } } })));
    assert_eq!(pod.await_start(), "2,3");

    let [job] = &lab.jobs()[..] else {
        panic!("not one job: {:?}", lab.jobs())
    };
    assert_eq!(
        (job.id, &*job.state, &*job.user, &*job.nodes),
        (pod.job(), "RUNNING", "k8s", lab.node)
    );
    assert_eq!(
        [lab.job_field(job.id, "NumCPUs"), lab.job_field(job.id, "MinMemoryNode")],
        ["2", "512M"]
    );
    let env = pod.log("main");
    for line in [
        &format!("SLURM_JOB_ID={}", job.id),
        "SLURM_JOB_GPUS=2,3",
        "SLURM_JOB_PARTITION=main",
        "SLURM_CPUS_ON_NODE=2",
    ] {
        assert!(env.lines().any(|seen| seen == line), "{line} is not in {env}");
    }
    assert_eq!(pod.annotation("state"), "RUNNING");
    until(
        "the grant is an Event",
        || lab.events(),
        |events| events.contains("SlurmGranted: Granted job"),
    );
    let log = pod.log("slurm-shim");
    let expected = format!(
        "Asking Slurm for 2 CPUs, 512 MiB, 2 GPUs.\nThe job is {0}.\nGranted job {0} on {1}: 2 CPUs, 512 MiB, GPUs 2,3.",
        job.id, lab.node
    );
    assert_eq!(
        log.lines()
            .filter(|line| !line.starts_with("Waiting"))
            .collect::<Vec<_>>()
            .join("\n"),
        expected
    );
    assert!(items(&lab.path("api/v1", "secrets")).is_empty());
    assert!(!pod.get().to_string().contains("PRIVATE KEY"));

    lab.kubectl("delete pod two");
    lab.await_no_jobs();
    assert_eq!(lab.job_field(job.id, "JobState"), "CANCELLED");
}

#[test]
fn on_a_full_node_a_pod_waits_in_init_and_can_leave_the_queue() {
    let lab = Lab::one_node();
    let batch = lab.occupy(lab.node, 4);
    let [patient, impatient] = ["patient", "impatient"].map(|name| {
        let pod = lab.create(&pod(name).gpus(1).on(lab.node));
        pod.await_log("slurm-shim", "Waiting: ");
        pod
    });
    // Of the pods that wait in a partition, Slurm gives the first `Resources` and may give the others `Priority`.
    let log = until(
        "a reason is told",
        || patient.log("slurm-shim"),
        |log| log.contains("Resources") || log.contains("Priority"),
    );
    assert_eq!(
        (
            patient.field("/status/phase").as_str(),
            patient.annotation("state").as_str()
        ),
        ("Pending", "PENDING"),
        "{log}"
    );
    assert!(!patient.app_runs());

    let left = impatient.job();
    impatient.delete();
    lab.await_job(left, "CANCELLED");
    impatient.await_deleted();

    run(&format!("scancel {batch}"));
    assert_eq!(patient.await_start(), "0");
}

#[test]
fn three_replicas_get_three_jobs_and_three_gpus() {
    let lab = Lab::one_node();
    lab.apply(&pod("web").gpus(1).on(lab.node).deployment(3));
    let gpus: BTreeSet<_> = lab.await_pods(3).iter().map(Pod::await_start).collect();
    assert_eq!(gpus, ["0", "1", "2"].map(String::from).into());
    assert_eq!(lab.jobs().len(), 3);
    lab.kubectl("delete deployment web");
    lab.await_no_jobs();
}

#[test]
fn jobs_end_with_their_own_exit_code() {
    let lab = Lab::shared();
    lab.apply(&pod("a-good").script("true").job(json!({})));
    lab.apply(&pod("b-bad").script("exit 7").job(json!({})));
    let [good, bad] = &lab.await_pods(2)[..] else {
        unreachable!()
    };
    lab.kubectl("wait --for condition=Complete job/a-good --timeout 4m");
    bad.await_phase("Failed");
    assert_eq!(
        bad.get()["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"],
        7
    );
    lab.await_no_jobs();
    assert_eq!(
        [
            good.annotation("stopped"),
            bad.annotation("stopped"),
            bad.field("/status/reason")
        ],
        ["", "", ""]
    );
}

#[test]
fn a_request_that_slurm_will_never_take_fails_the_pod_with_slurms_words() {
    let lab = Lab::shared();
    let bare = lab.create(&pod("bare").by_kubernetes().key("account", "nobody"));
    let gated = lab.create(&pod("gated").key("qos", "none").by_slurm());
    bare.await_log("slurm-shim", "Invalid account");
    bare.await_phase("Failed");
    assert!(bare.annotation("reason").contains("Invalid account"));
    gated.await_phase("Failed");
    assert!(gated.field("/status/message").contains("Invalid qos"));
    // It comes last, since a refused replica is replaced once it is a minute old.
    lab.apply(&pod("replica").key("account", "nobody").deployment(1));
    let replica = &lab.await_pods(3)[2];
    replica.await_annotation("stopped", "Refused");
    throughout(3, "the replica is not replaced", || {
        lab.pods().len() == 3 && replica.field("/status/phase") == "Pending"
    });
    assert!(lab.jobs().is_empty() && !bare.app_runs() && !replica.app_runs());
}
