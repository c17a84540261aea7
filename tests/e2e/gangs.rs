//! Gangs: one job for several pods.

use serde_json::json;
use slurm_injector_tests::*;

use crate::support::*;

fn member(name: &str, gang: &str) -> PodSpec {
    pod(name).key("gang", gang).key("gang-size", "2")
}

#[test]
fn two_gangs_that_each_need_the_whole_cluster_run_in_turn_and_meet_at_the_master() {
    let lab = Lab::both_nodes();
    let meet = r#"echo started $NVIDIA_VISIBLE_DEVICES rank $RANK/$NODE_RANK/$SLURM_NODEID of $WORLD_SIZE/$SLURM_NNODES on $SLURM_JOB_NODELIST
        if [ $RANK = 0 ]; then sleep 600 | nc -l -p $MASTER_PORT | { read -r line; echo $line; killall sleep nc; }; true
        else until echo hello from $JOB_COMPLETION_INDEX | nc $MASTER_ADDR $MASTER_PORT; do sleep 0.2; done; fi"#;
    for gang in ["a", "b"] {
        lab.apply(
            &pod(gang)
                .key("gang", gang)
                .gpus(4)
                .script(meet)
                .job(json!({ "completionMode": "Indexed", "completions": 2 })),
        );
    }
    let pods = lab.await_pods(4);
    lab.kubectl("wait --for condition=Complete job/a job/b --timeout 4m");
    for (pod, rank) in pods.iter().zip([0, 1, 0, 1]) {
        assert_eq!(
            pod.await_start(),
            format!("0,1,2,3 rank {rank}/{rank}/{rank} of 2/2 on node[1-2]")
        );
        assert_eq!(pod.log("main").contains("hello from 1"), rank == 0);
    }
    let jobs: Vec<_> = pods.iter().map(Pod::job).collect();
    assert!(
        jobs[0] == jobs[1] && jobs[2] == jobs[3] && jobs[0] != jobs[2],
        "{jobs:?}"
    );
    lab.await_no_jobs();
    let mut spans = [jobs[0], jobs[2]].map(|job| ["StartTime", "EndTime"].map(|key| lab.job_field(job, key)));
    spans.sort();
    assert!(spans[0][1] <= spans[1][0], "{spans:?}");
}

#[test]
fn preempting_a_gang_stops_every_member_and_overlaps_on_no_node() {
    let lab = Lab::alone();
    let pods = ["a", "b"].map(|name| {
        lab.create(
            &member(name, "g")
                .app(App::Stubborn)
                .gpus(4)
                .spec(json!({ "terminationGracePeriodSeconds": 10 })),
        )
    });
    pods.iter().for_each(|pod| drop(pod.await_start()));
    pods.each_ref()
        .map(|pod| successor(&lab, pod, "--partition urgent"))
        .into_iter()
        .for_each(|job| assert_no_overlap(&lab, job));
    for pod in &pods {
        pod.await_phase("Failed");
        pod.await_annotation("stopped", "Preempted");
    }
}

/// At some sites the end of a job sends SIGTERM to each srun in it, which then kills its step.
#[test]
fn no_srun_in_a_gangs_job_can_take_a_keeper_with_it() {
    let lab = Lab::shared();
    let pods = ["a", "b"].map(|name| lab.create(&member(name, "g")));
    pods.iter().for_each(|pod| drop(pod.await_start()));
    let job = pods[0].job();
    let of_job = |command: &str| {
        format!("for pid in $(pgrep -f '{command}'); do grep -qs job_{job}/ /proc/$pid/cgroup && echo $pid; done; true")
    };
    let keepers = || ["node1", "node2"].map(|node| on(node, &of_job("^/bin/sh .*slurm-keeper step$")));
    let first = |pids: &String| pids.lines().next().map(str::to_owned);
    let sruns = || on("node1", &of_job("^srun"));
    let old_sruns = until("the batch script has an srun", sruns, |pids| !pids.is_empty());
    let before = keepers().each_ref().map(first);
    assert!(before.iter().all(Option::is_some), "{before:?}");
    on("node1", &format!("kill -TERM {}", old_sruns.replace('\n', " ")));
    until("srun is started again", sruns, |pids| {
        !pids.is_empty() && first(pids) != first(&old_sruns)
    });
    assert_eq!(keepers().each_ref().map(first), before);
    pods.iter().for_each(Pod::delete);
    lab.await_job(job, "CANCELLED");
    assert!(
        ["node1", "node2"]
            .iter()
            .all(|node| try_on(node, &format!("ls -d /tmp/{NAME}.{job}.*")).is_err())
    );
}

#[test]
fn a_replacement_takes_the_free_rank_and_the_job_lasts_for_the_last_member() {
    let lab = Lab::shared();
    let first =
        lab.create(&member("first", "g").script("echo started $RANK $MASTER_PORT; trap exit TERM; sleep 600 & wait"));
    first.await_annotation("reason", "gang g waits for 1 more pod of 2");
    let own_port = json!({ "env": [{ "name": "MASTER_PORT", "value": "1234" }] });
    let tells = |name| {
        member(name, "g")
            .script("echo started $RANK $MASTER_PORT; trap exit TERM; sleep 600 & wait")
            .container(own_port.clone())
    };
    let second = lab.create(&tells("second"));
    assert_eq!([first.await_start(), second.await_start()], ["0 29500", "1 1234"]);
    let (job, node) = (first.job(), second.node());
    let spare = lab.create(&tells("spare"));
    spare.await_annotation("reason", "one too many");

    second.delete();
    assert_eq!(
        (spare.await_start().as_str(), spare.job(), spare.node()),
        ("1 1234", job, node)
    );
    first.delete();
    first.await_deleted();
    throughout(PAST_THE_LEASE, "the job lasts for its last member", || {
        lab.job_field(job, "JobState") == "RUNNING"
    });
    spare.delete();
    lab.await_no_jobs();
}

#[test]
fn the_example_runs() {
    let lab = Lab::both_nodes();
    lab.kubectl("apply -f deploy/examples/gang.yaml");
    let pods = lab.await_pods(2);
    let log = pods[1].await_log("main", "/dev/nvidia");
    assert_eq!(
        log.trim(),
        format!(
            "rank 1 of 2, GPU 0, master {}\n/dev/nvidia0",
            pods[0].field("/status/podIP")
        )
    );
}
