//! MiniCluster: its three ways to run, its scaling, and what it refuses.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use crate::clusters::*;

#[test]
fn mpi_reduces_across_both_nodes_in_one_slurm_job_that_ends_with_it() {
    let lab = Lab::shared();
    build_image(&["mpi"]);
    let cluster = Cluster::example(&lab, "mpi", "pi");
    let jobs = until("its job is in the queue", || lab.jobs(), |jobs| !jobs.is_empty());
    let status = cluster.await_phase("Succeeded");
    assert_lines(&cluster.log(0), &["sum 10 from pi-0 pi-0 pi-1 pi-1"]);

    let (id, pods) = (jobs[0].id, [cluster.pod(0), cluster.pod(1)]);
    assert_eq!(
        (jobs.len(), pods[1].job(), &status["jobid"]),
        (1, id, &json!(id.to_string()))
    );
    assert_ne!(pods[0].node(), pods[1].node());
    assert_eq!(true_conditions(&status), ["Finished"]);
    pods[1].await_phase("Succeeded");
    lab.await_no_jobs();
    // While a job completes, NumNodes counts down.
    assert_eq!(
        ["NumNodes", "NumTasks", "TimeLimit"].map(|key| lab.job_field(id, key)),
        ["2", "4", "00:10:00"]
    );
}

#[test]
fn a_plain_command_runs_in_every_pod_between_its_hooks_and_rank_0_gives_the_result() {
    let lab = Lab::shared();
    let main = busybox(json!({
        "command": "echo $ORDER rank $RANK of $WORLD_SIZE; until [ -e /shared/side ]; do sleep 0.1; done
                    until wget -qO- plain-services:8080/hostname; do sleep 0.1; done; exit $((3 - 3 * RANK))",
        "commands": {
            "init": "export ORDER=init", "pre": "ORDER=$ORDER,pre", "brokerPre": "ORDER=$ORDER,broker",
            "workerPre": "ORDER=$ORDER,worker", "post": "echo post; grep -c rank /shared/logs/plain-?.plain.log",
        },
        "logs": "/shared/logs",
        "volumes": { "shared": { "path": "/shared" } },
    }));
    let side = busybox(json!({ "command": "touch /shared/side", "volumes": { "shared": { "path": "/shared" } } }));
    let service = busybox(json!({ "command": "httpd -f -p 8080 -h /etc" }));
    let spec = json!({ "size": 2, "containers": [main, side], "services": [service] });
    let cluster = Cluster::create(&lab, "plain", spec);

    let status = cluster.await_phase("Failed");
    assert!(
        status["message"].as_str().unwrap().ends_with("exited with code 3"),
        "{status}"
    );
    assert_lines(
        &cluster.log(0),
        &["init,pre,broker rank 0 of 2", "plain-services", "post"],
    );
    cluster.pod(1).await_phase("Succeeded");
    assert_lines(
        &cluster.log(1),
        &["init,pre,worker rank 1 of 2", "plain-services", "post"],
    );
    assert!(cluster.log(1).ends_with("post\n1\n"), "the output is in `logs` too");
    lab.await_pods(2);
    lab.await_no_jobs();
}

#[test]
fn an_interactive_cluster_takes_exec_grows_shrinks_and_leaves_nothing() {
    let lab = Lab::shared();
    let cluster = Cluster::example(&lab, "interactive", "desk");
    let status = cluster.await_phase("Running");
    assert_eq!(
        (true_conditions(&status), &status["maximumSize"]),
        (vec!["Running"], &json!(2))
    );
    let everyone = "for host in $(cat $MINICLUSTER_HOSTFILE); do $MINICLUSTER_RSH $host hostname; done";
    assert_eq!(cluster.exec(everyone), "desk-0");
    assert!(cluster.scale(3).unwrap_err().contains("size must be at most maxSize"));
    let edit = request("PATCH", &cluster.path(), &json!({ "spec": { "tasks": 2 } }));
    assert!(edit.refusal().contains("tasks cannot change"));

    cluster.scale(2).unwrap();
    cluster.await_status("has two pods up", |status| status["size"] == 2);
    let (first, added) = (cluster.pod(0), cluster.pod(1));
    assert_eq!(cluster.exec(everyone), "desk-0\ndesk-1");
    assert_ne!(first.node(), added.node());
    assert_eq!(lab.jobs().len(), 2);
    let selected = lab.kubectl(&format!("get pods -o name -l {}", status["selector"].as_str().unwrap()));
    assert_eq!(selected.lines().count(), 2);

    cluster.scale(1).unwrap();
    added.await_deleted();
    until(
        "only the first job is left",
        || lab.jobs(),
        |jobs| jobs.len() == 1 && jobs[0].id == first.job(),
    );
    assert_eq!(cluster.exec(everyone), "desk-0");

    lab.kubectl("delete smc desk");
    let kinds = [
        ("api/v1", "pods"),
        ("api/v1", "services"),
        ("api/v1", "secrets"),
        ("apis/batch/v1", "jobs"),
    ];
    let left = || {
        kinds
            .iter()
            .flat_map(|(group, kind)| items(&lab.path(group, kind)))
            .collect::<Vec<_>>()
    };
    until("nothing is left", left, Vec::is_empty);
    lab.await_no_jobs();
}

#[test]
fn a_cluster_waits_whole_for_its_gpus_replaces_a_lost_worker_and_fails_with_its_job() {
    let lab = Lab::both_nodes();
    let batch = lab.occupy("node2", 4);
    let main = busybox(json!({ "launcher": true, "resources": { "limits": { "nvidia.com/gpu": 4 } } }));
    let cluster = Cluster::create(
        &lab,
        "whole",
        json!({ "size": 2, "interactive": true, "containers": [main] }),
    );
    let status = cluster.await_status("has a job", |status| {
        status["jobid"].as_str().is_some_and(|id| !id.is_empty())
    });
    assert_eq!(
        (true_conditions(&status), cluster.pod(0).node()),
        (vec!["Queued"], String::new())
    );
    assert!(cluster.scale(1).unwrap_err().contains("with a lower minSize"));
    assert!(cluster.scale(3).unwrap_err().contains("with a higher maxSize"));

    run(&format!("scancel {batch}"));
    cluster.await_status("has two pods up", |status| status["size"] == 2);
    let (id, lost) = (cluster.pod(0).job(), cluster.pod(1));
    lost.delete();
    lost.await_deleted();
    cluster.pod(1).await_log("whole", "minicluster: started");
    let seen = cluster.exec(r#"$MINICLUSTER_RSH whole-1 "echo \$SLURM_JOB_ID \$RANK \$NVIDIA_VISIBLE_DEVICES""#);
    assert_eq!(seen, format!("{id} 1 0,1,2,3"));

    run(&format!("scancel {id}"));
    assert_eq!(
        cluster.await_phase("Failed")["conditions"][2]["reason"],
        "StoppedBySlurm"
    );
    lab.await_no_jobs();
}

#[test]
fn a_cluster_that_cannot_run_says_why_and_holds_nothing() {
    let lab = Lab::shared();
    let idle = busybox(json!({ "command": "sleep 600" }));
    lab.kubectl("create service clusterip theirs --tcp 80");
    let taken = Cluster::create(
        &lab,
        "taken",
        json!({ "network": { "headlessName": "theirs" }, "containers": [idle] }),
    );
    let keys = json!({ "annotations": { "k8s-slurm-injector/ngpus": "many" } });
    let refused = Cluster::create(&lab, "refused", json!({ "pod": keys, "containers": [idle] }));
    let invalid = Cluster::create(
        &lab,
        "invalid",
        json!({ "pod": { "resources": { "cpu": "-1" } }, "containers": [idle] }),
    );
    let hook = busybox(json!({ "command": "true", "commands": { "workerPre": "false" } }));
    let spec = json!({ "size": 2, "cleanup": true, "logging": { "strict": true }, "containers": [hook] });
    let stranded = Cluster::create(&lab, "stranded", spec);

    assert_eq!(
        taken.await_message("another Service is named theirs")["phase"],
        "Pending"
    );
    refused.await_message("ngpus");
    assert_eq!(invalid.await_message("cpu")["phase"], "Failed");
    assert!(
        stranded.await_phase("Failed")["message"]
            .as_str()
            .unwrap()
            .starts_with("stranded-1-")
    );
    lab.await_pods(0);
    lab.await_no_jobs();
}

#[test]
fn a_field_that_would_be_ignored_is_refused_by_name() {
    let lab = Lab::shared();
    let flux = |options: Value| json!({ "flux": options, "containers": [busybox(json!({ "runFlux": true }))] });
    let one = |fields: Value| json!({ "containers": [busybox(fields)] });
    let with = |field: &str, value: Value| json!({ field: value, "containers": [busybox(json!({}))] });
    let launcher = busybox(json!({ "launcher": true, "command": "true" }));
    let refusals = [
        (
            flux(json!({ "bursting": { "hostlist": "a" } })),
            "does not list all of this MiniCluster's pods",
        ),
        (flux(json!({ "arch": "riscv" })), "flux.arch must be arm or amd64"),
        (with("flux", json!({ "container": {} })), "flux.container is for Flux"),
        (
            with("flux", json!({ "minimalService": true })),
            "flux.minimalService is for Flux",
        ),
        (with("flux", json!({ "logLevel": 7 })), "flux.logLevel is for Flux"),
        (with("archive", json!({ "path": "/a" })), "archive.path is for Flux"),
        (
            flux(json!({ "optionFlags": "-vv" })),
            "flux.optionFlags is for the commands that we submit",
        ),
        (with("network", json!({ "disableAffinity": true })), "set minSize"),
        (
            with("logging", json!({ "timed": true })),
            "logging is for the entry script",
        ),
        (with("minSize", json!(2)), "size must be at least minSize"),
        (with("size", json!(0)), "spec.size"),
        (
            with("pod", json!({ "labels": { "k8s-slurm-injector/gang": "g" } })),
            "remove k8s-slurm-injector/gang",
        ),
        (with("services", json!([launcher])), "not for a service"),
        (json!({ "containers": [launcher, launcher] }), "only one container"),
        (
            one(json!({ "environment": { "K8S_SLURM_INJECTOR_INJECTION": "disabled" } })),
            "always runs under Slurm",
        ),
        (one(json!({ "launcher": true })), "a launcher needs a command"),
        (one(json!({ "batch": true, "command": "true" })), "set runFlux"),
        (
            one(json!({ "commands": { "pre": "true" } })),
            "give the container a command",
        ),
        (
            one(json!({ "command": "true", "commands": { "script": "true" } })),
            "not both",
        ),
        (
            one(json!({ "command": "true", "noWrapEntrypoint": true, "logs": "/l" })),
            "remove noWrapEntrypoint",
        ),
        (
            one(json!({ "volumes": { "v": { "path": "/v", "claimName": "c", "hostPath": "/" } } })),
            "several sources",
        ),
    ];
    for (spec, part) in refusals {
        let refusal = post(&lab, "bad", spec, "?dryRun=All").refusal();
        assert!(refusal.contains(part), "{part:?} is not in: {refusal}");
    }

    let hooks_only = json!({ "interactive": true, "containers": [busybox(json!({ "commands": { "pre": "true" } }))] });
    assert!(post(&lab, "good", hooks_only, "?dryRun=All").is_ok());
    let spec = post(
        &lab,
        "good",
        flux(json!({ "container": { "disable": true } })),
        "?dryRun=All",
    )
    .json()["spec"]
        .take();
    let defaults = [
        &spec["size"],
        &spec["tasks"],
        &spec["deadlineSeconds"],
        &spec["network"]["headlessName"],
    ];
    assert_eq!(json!(defaults), json!([1, 1, 31_500_000, "flux-service"]));
}

#[test]
#[cfg_attr(not(has_flux), ignore = "set FLUX_PREFIX to where flux-core is installed")]
fn flux_runs_a_job_across_the_pods_and_follows_their_number() {
    let lab = Lab::shared();
    build_image(&["flux", &std::env::var("FLUX_PREFIX").unwrap()]);
    let flux = |fields: Value| {
        let mut container = fields;
        (container["image"], container["runFlux"]) = (json!("lab.local/flux:1"), json!(true));
        json!([container])
    };
    let job = Cluster::example(&lab, "flux", "flux");
    let desk = Cluster::create(&lab, "desk", json!({ "maxSize": 2, "containers": flux(json!({})) }));
    let lines = json!({ "batch": true, "command": "echo first\nsh -c 'exit 4'" });
    let batch = Cluster::create(&lab, "batch", json!({ "containers": flux(lines) }));

    job.await_phase("Succeeded");
    for line in ["task 0 is on flux-0", "task 1 is on flux-1"] {
        assert_lines(&job.log(0), &[line]);
    }
    job.pod(1).await_phase("Succeeded");
    assert!(
        batch.await_phase("Failed")["message"]
            .as_str()
            .unwrap()
            .ends_with("exited with code 4")
    );
    assert_lines(&batch.log(0), &["first"]);

    desk.await_phase("Running");
    desk.scale(2).unwrap();
    assert_eq!(desk.exec("flux run -t 1m -N2 hostname | sort"), "desk-0\ndesk-1");
    desk.exec("flux shutdown --background");
    desk.await_phase("Succeeded");
    lab.await_no_jobs();
}

#[test]
fn a_cluster_of_more_pods_than_nodes_shares_them() {
    let lab = Lab::both_nodes();
    let container = json!({
        "name": "main", "image": "lab.local/cuda:1", "command": "echo started $NVIDIA_VISIBLE_DEVICES",
        "resources": { "limits": { "nvidia.com/gpu": 2 } },
    });
    let keys = json!({ "labels": { "k8s-slurm-injector/gang-pods-per-node": "2" } });
    Cluster::create(
        &lab,
        "dense",
        json!({ "size": 4, "pod": keys, "containers": [container] }),
    );
    let pods = lab.await_pods(4);
    assert_eq!(
        Vec::from_iter(pods.iter().map(Pod::await_start)),
        ["0,1", "2,3", "0,1", "2,3"]
    );
    assert!(pods.iter().all(|pod| pod.job() == pods[0].job()));
}

#[test]
fn a_cluster_runs_under_restricted_with_shared_memory_and_tries_its_command_again() {
    let lab = Lab::shared();
    run(&format!(
        "kubectl label namespace {} pod-security.kubernetes.io/enforce=restricted",
        lab.namespace
    ));
    let container = busybox(json!({
        "command": "[ -e /dev/shm/tried ] || { touch /dev/shm/tried; exit 3; }; echo $(id -u) $(df -k /dev/shm | grep -c 8192)",
        "volumes": { "shm": { "emptyDir": true, "emptyDirMedium": "memory", "emptyDirSizeLimit": "8Mi" } },
        "securityContext": { "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } },
    }));
    let user = json!({ "runAsNonRoot": true, "runAsUser": 1234, "seccompProfile": { "type": "RuntimeDefault" } });
    let pod = json!({ "securityContext": user, "runtimeClassName": "plain", "nodeAffinity": { "kubernetes.io/hostname": ["node2"] } });
    lab.apply(&json!({ "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": { "name": "plain" }, "handler": "plain" }));
    let spec = json!({ "backoffLimit": 1, "pod": pod, "containers": [container] });
    assert!(
        post(&lab, "safe", spec.clone(), "?dryRun=All")
            .warnings
            .contains("once in every pod")
    );
    let cluster = Cluster::create(&lab, "safe", spec);
    cluster.await_phase("Succeeded");
    assert_lines(
        &cluster.log(0),
        &[
            "minicluster: the command exited with 3, and runs again in 5 s",
            "1234 1",
        ],
    );
    assert_eq!(cluster.pod(0).node(), "node2");
}
