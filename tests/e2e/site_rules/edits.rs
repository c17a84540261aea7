//! Edits of a pod that waits, as far as the site lets a job's owner make them.

use serde_json::json;

use super::*;

fn edit(lab: &Lab, pod: &Pod, setting: &str) -> Result<String, String> {
    lab.try_kubectl(&format!("annotate --overwrite pod {} {NAME}/{setting}", pod.name))
}

#[test]
fn an_edit_reaches_the_same_job_or_the_pod_says_why_not() {
    let lab = Lab::alone();
    let partitions = "PartitionName=short Nodes=ALL MaxTime=60\nPartitionName=other Nodes=node2";
    configure_slurm(&lab, partitions);
    let blockers = ["node1", "node2"].map(|node| lab.occupy(node, 4));
    let pods = both_ways(&lab, |name| pod(name).gpus(1).key("time", "2h"));
    for pod in &pods {
        let job = pod.job();
        let fields = |keys: [&str; 2]| keys.map(|key| lab.job_field(job, key));
        let place = [(); 2].map(|()| lab.job_field(job, "SubmitTime"));
        assert!(edit(&lab, pod, "partition=nowhere").unwrap_err().contains("one of"));
        edit(&lab, pod, "time=3h").unwrap();
        pod.await_annotation("time-limit", "3h");

        edit(&lab, pod, &format!("time=30 {NAME}/partition=short")).unwrap();
        pod.await_annotation("edit-sent", "2");
        assert_eq!(fields(["TimeLimit", "Partition"]), ["00:30:00", "short"]);
        // Slurm works out the second anew when it next looks at the job.
        until(
            "it has its place",
            || fields(["SubmitTime", "AccrueTime"]),
            |now| *now == place,
        );

        edit(&lab, pod, "time=2h").unwrap();
        pod.await_annotation("warning", "did not take the edit to time 2h");
        pod.await_annotation("time-limit", "30m");
        let told = why(&lab, pod);
        assert!(
            told.contains("time limit is 30m") && told.contains("did not take"),
            "{told}"
        );

        // The last edit has been sent, so neither it nor the next undoes this.
        run(&format!("scontrol update JobId={job} TimeLimit=45"));
        pod.await_annotation("time-limit", "45m");
        edit(&lab, pod, "partition=main").unwrap();
        pod.await_annotation("edit-sent", "4");
        assert_eq!(fields(["TimeLimit", "Partition"]), ["00:45:00", "main"]);
    }
    assert!(edit(&lab, &pods[0], "partition=other").unwrap_err().contains("node1"));
    let by_status = json!({ "metadata": { "annotations": { format!("{NAME}/time"): "1" } } });
    let reply = request("PATCH", &format!("{}/status", pods[0].path), &by_status);
    assert!(reply.refusal().contains("cannot change"));
    assert!(lab.try_kubectl(&format!("label pod by-shim {NAME}/time=1")).is_err());

    lab.stop_webhook();
    assert!(
        edit(&lab, &pods[0], "time=5")
            .unwrap_err()
            .contains("failed calling webhook")
    );
    webhook::scale(2);
    run(&format!("scancel {} {}", blockers[0], blockers[1]));
    for pod in &pods {
        pod.await_start();
        assert_eq!(jobs_that_ran(pod), [pod.job()]);
        assert_eq!(lab.job_field(pod.job(), "TimeLimit"), "00:45:00");
        assert!(edit(&lab, pod, "time=5").unwrap_err().contains("no longer waits"));
    }
}

#[test]
fn a_longer_time_takes_a_gang_to_a_partition_that_allows_it() {
    let lab = Lab::alone();
    let partitions = "PartitionName=short Nodes=ALL MaxTime=60 Default=YES";
    configure_slurm(&lab, partitions);
    lab.occupy("node1", 4);
    let member = |name| {
        pod(name)
            .gpus(1)
            .key("time", "30")
            .key("gang", "g")
            .key("gang-size", "2")
    };
    let gang = ["a", "b"].map(|name| lab.create(&member(name)));
    let job = gang[0].job();
    assert_eq!(lab.job_field(job, "Partition"), "short");
    edit(&lab, &gang[1], "time=2h").unwrap();
    gang[0].await_annotation("time-limit", "2h");
    assert_eq!(lab.job_field(job, "Partition"), "main");

    gang[0].delete();
    gang[0].await_deleted();
    assert_eq!(lab.create(&member("c")).job(), job);
}
