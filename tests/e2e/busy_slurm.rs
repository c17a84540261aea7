//! A Slurm that is slow, has limits, and has nodes and partitions that differ.

use serde_json::json;
use slurm_injector_tests::*;

use crate::support::*;

fn gang(lab: &Lab) -> [Pod; 2] {
    ["a", "b"].map(|name| lab.create(&pod(name).key("gang", "g").key("gang-size", "2")))
}

fn steps(job: u32) -> String {
    run(&format!("squeue --noheader --steps --jobs {job} --format '%i %j'"))
}

#[test]
fn pods_stop_while_no_squeue_answers_and_learn_why_later() {
    let lab = Lab::alone();
    let ([a, b], single) = (gang(&lab), lab.create(&pod("single")));
    let pods = [&a, &b, &single];
    pods.iter().for_each(|pod| drop(pod.await_start()));
    lab.afterwards(|| drop(run("rm -f /usr/local/bin/squeue")));
    let waits = "#!/bin/sh\nwhile [ -e $0 ]; do sleep 0.5; done\nexec /usr/bin/squeue \"$@\"\n";
    with_input("head", "install /dev/stdin /usr/local/bin/squeue", waits).unwrap();
    run(&format!(
        "scancel {}; scontrol update job {} EndTime=now+1",
        a.job(),
        single.job()
    ));
    for pod in pods {
        pod.await_phase("Failed");
        assert_eq!(pod.annotation("stopped"), "Ended");
    }
    run("rm /usr/local/bin/squeue");
    single.await_annotation("stopped", "TimeLimit");
    a.await_annotation("stopped", "Cancelled");
}

#[test]
fn a_steps_sigterm_a_dead_step_a_cleaned_tmp_and_a_new_name_stop_nothing_and_leak_nothing() {
    let lab = Lab::shared();
    let ([a, b], single) = (gang(&lab), lab.create(&pod("single")));
    let pods = [&a, &b, &single];
    pods.iter().for_each(|pod| drop(pod.await_start()));
    let jobs = [a.job(), single.job()];
    let all_run = |what| throughout(5, what, || pods.iter().all(|pod| pod.annotation("stopped").is_empty()));

    run(&format!("scancel --signal TERM {} {}", jobs[0], jobs[1]));
    all_run("a step's SIGTERM is not the end");
    for job in jobs {
        run(&format!("scontrol update job {job} JobName=mine"));
        for node in ["node1", "node2"] {
            // A keeper may write to its directory meanwhile.
            eventually("/tmp is cleaned", || {
                try_on(node, &format!("rm -rf /tmp/{NAME}.{job}.*"))
            });
        }
    }
    all_run("a cleaned /tmp is not the end");
    let keepers = |steps: &str| {
        steps
            .lines()
            .find_map(|step| step.strip_suffix(" slurm-keeper"))
            .map(str::to_owned)
    };
    let first = keepers(&steps(jobs[0])).unwrap();
    run(&format!("scancel {first}"));
    until(
        "the keepers are back",
        || keepers(&steps(jobs[0])),
        |step| step.as_ref().is_some_and(|step| *step != first),
    );

    assert!(single.signal(&single.node(), "/slurm-shim", "KILL"));
    until(
        "the new shim attaches",
        || single.get()["status"]["initContainerStatuses"][0].clone(),
        |shim| shim["restartCount"] == 1,
    );
    single.await_log("slurm-shim", "Granted");
    assert!(pods.iter().all(|pod| pod.app_runs()) && lab.jobs().len() == 2);
    pods.iter().for_each(|pod| pod.delete());
    lab.await_no_jobs();
}

#[test]
fn pods_over_a_submit_limit_wait_with_slurms_word_though_a_filter_gives_all_jobs_one_name() {
    let lab = Lab::shared();
    let renames =
        r#"for word; do shift; case $word in --job-name=*) word=--job-name=site ;; esac; set -- "$@" "$word"; done"#;
    let user = bring_own_user(&lab, &format!("{renames}\n{REAL_SBATCH}"));
    run(&format!("sacctmgr -i modify user {user} set MaxSubmitJobs=2"));
    let running = ["a", "b"].map(|name| lab.create(&pod(name)));
    running.iter().for_each(|pod| drop(pod.await_start()));
    let waiting = [pod("c"), pod("d").by_slurm()].map(|spec| lab.create(&spec));
    for pod in &waiting {
        assert_eq!(pod.await_annotation("reason", "Limit"), "AssocMaxSubmitJobLimit");
    }
    running.iter().for_each(Pod::delete);
    waiting.iter().for_each(|pod| drop(pod.await_start()));
    until("two jobs are left", || lab.jobs(), |jobs| jobs.len() == 2);
}

/// One restart of the webhook serves them all.
#[test]
fn pods_go_where_slurm_would_run_them_and_give_back_jobs_that_they_cannot_use() {
    let lab = Lab::alone();
    lab.afterwards(|| {
        on("node1", "chmod 1777 /tmp");
        run(
            "scontrol update NodeName=node2 AvailableFeatures=fast ActiveFeatures=fast
            scontrol update NodeName=node2 State=RESUME; scontrol update PartitionName=main MaxTime=UNLIMITED",
        );
        eventually("the partition is deleted", || {
            try_run("scontrol delete PartitionName=long")
        });
    });
    run(
        "scontrol update NodeName=node2 AvailableFeatures=fast,nvlink ActiveFeatures=fast,nvlink
        scontrol update PartitionName=main MaxTime=30; scontrol create PartitionName=long Nodes=node1",
    );
    // It holds for the sound pods too, of which six start at once.
    lab.configure(&["SLURM_INJECTOR_START_TIMEOUT=45s"]);

    let create = |spec: &PodSpec| {
        ["1", "2", "3"].map(|n| {
            let name = format!("{}-{n}", spec.json["metadata"]["name"].as_str().unwrap());
            lab.create(&spec.clone().merge(json!({ "metadata": { "name": name } })))
        })
    };
    let stuck = lab.create(&pod("stuck").container(json!({ "image": "lab.local/missing:1" })));
    let (linked, long) = (
        create(&pod("linked").key("constraint", "nvlink")),
        create(&pod("long").key("time", "4h")),
    );
    for (pods, node, partition) in [(linked, "node2", "main"), (long, "node1", "long")] {
        for pod in pods {
            pod.await_start();
            assert_eq!([pod.node(), lab.job_field(pod.job(), "Partition")], [node, partition]);
            pod.delete();
        }
    }

    let batch = lab.occupy("node1", 4);
    run("scontrol update NodeName=node2 State=DRAIN Reason=test");
    until(
        "the drain shows",
        || node_label("node2", "slurm-unavailable"),
        |name| name == "node2",
    );
    let patient = create(&pod("patient").gpus(1));
    run(&format!("scancel {batch}"));
    patient.iter().for_each(|pod| drop(pod.await_start()));
    stuck.await_annotation("stopped", "StartTimeout");
    assert!(stuck.annotation("reason").contains("container main is in"));

    on("node1", "chmod 755 /tmp");
    lab.create(&pod("no-tmp").gpus(1))
        .await_annotation("reason", "a writable /tmp on node1");
    patient.iter().for_each(Pod::delete);
    lab.await_no_jobs();
}

#[test]
fn a_preempted_pod_and_gang_run_through_their_grace_time_and_overlap_nothing() {
    let lab = Lab::alone();
    lab.afterwards(|| drop(run("scontrol update PartitionName=main GraceTime=0")));
    run("scontrol update PartitionName=main GraceTime=15");
    let member = |name| pod(name).key("gang", "g").key("gang-size", "2");
    let pods = [member("a"), member("b"), pod("single").on("node1")].map(|spec| lab.create(&spec.gpus(2)));
    pods.iter().for_each(|pod| drop(pod.await_start()));
    let gone = pods.each_ref().map(|pod| format!("! {}", pod.app_check()));
    let next = lab.submit("--partition urgent --nodelist node1 --gres gpu:4", &gone.join(" && "));
    until(
        "Slurm has chosen its victims",
        || [&pods[0], &pods[2]].map(|pod| lab.job_field(pod.job(), "PreemptTime")),
        |times| times.iter().all(|time| time != "None"),
    );
    throughout(5, "the pods run", || {
        pods.iter().all(|pod| pod.annotation("stopped").is_empty())
    });
    assert_no_overlap(&lab, next);
    pods.iter()
        .for_each(|pod| drop(pod.await_annotation("stopped", "Preempted")));
}

#[test]
fn at_the_login_hosts_limit_of_tasks_a_pod_waits_and_the_webhook_still_has_its_say() {
    let lab = Lab::alone();
    let limit = |tasks: &str| {
        run(&format!(
            "cd /sys/fs/cgroup; cd pids/sshd || cd sshd; tasks=$(<pids.current); echo {tasks} >pids.max"
        ))
    };
    lab.afterwards(move || drop(limit("max")));
    let first = lab.create(&pod("first").on("node2"));
    first.await_start();
    limit("$((tasks + 16))");
    let second = lab.create(&pod("second").on("node2"));
    second.await_log("slurm-shim", "near its limit of tasks");
    run(&format!("scancel {}", second.job()));
    second.await_annotation("stopped", "");
    assert!(first.app_runs() && second.log("main").is_empty());

    // A pod that runs needs no tasks to spare.
    let tether = || {
        run(&format!(
            "squeue -hs -j {} -o '%i %j' | sed -n 's/ slurm-tether//p'",
            first.job()
        ))
    };
    let before = tether();
    limit("$((tasks + 8))");
    run(&format!("scancel --signal KILL {before}"));
    until("it has another tether", tether, |now| !now.is_empty() && *now != before);

    limit("$((tasks + 16))");
    let third = lab.create(&pod("third").on("node2"));
    third.await_log("slurm-shim", "near its limit of tasks");
    limit("max");
    third.await_start();
}
