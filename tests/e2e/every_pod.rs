//! The pods that users really bring. What needs no cluster is in `webhook/tests`.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use crate::support::*;

fn shims(pod: &Value) -> usize {
    pod["spec"]["initContainers"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|init| init["name"] == "slurm-shim")
        .count()
}

#[test]
fn a_guaranteed_pod_runs_under_pod_security_a_quota_and_an_assigned_uid() {
    let lab = Lab::shared();
    run(&format!(
        "kubectl label namespace {} pod-security.kubernetes.io/enforce=restricted",
        lab.namespace
    ));
    lab.kubectl("create quota all --hard requests.cpu=2,limits.cpu=2,requests.memory=1Gi,limits.memory=1Gi");
    let strict = pod("strict")
        .spec(json!({ "automountServiceAccountToken": false, "securityContext": { "runAsUser": 1_000_640_000 } }))
        .container(json!({
            "resources": { "limits": { "cpu": "500m", "memory": "100Ki" } },
            "securityContext": {
                "runAsNonRoot": true, "allowPrivilegeEscalation": false,
                "capabilities": { "drop": ["ALL"] }, "seccompProfile": { "type": "RuntimeDefault" },
            },
        }));
    let admitted = eventually("the quota is counted", || {
        Some(lab.dry_run(&strict)).filter(Reply::is_ok).ok_or(())
    });
    assert!(
        admitted.text.contains(r#"\"memoryMib\":1"#) && admitted.warnings.is_empty(),
        "{admitted:?}"
    );
    let pod = lab.create(&strict.container(json!({ "resources": { "limits": { "memory": "64Mi" } } })));
    assert_eq!(pod.await_start(), "void");
    assert_eq!(pod.field("/status/qosClass"), "Guaranteed");
}

#[test]
fn each_container_sees_its_own_gpus_and_no_other() {
    let lab = Lab::one_node();
    let container = |name: &str, gpus: &str, rest: &str| {
        json!({
            "name": name, "image": "lab.local/cuda:1", "resources": { "limits": { "nvidia.com/gpu": gpus } },
            "command": ["sh", "-c", format!("echo sees $NVIDIA_VISIBLE_DEVICES.; {rest}")],
        })
    };
    let stay = "trap exit TERM; sleep 600 & wait";
    let (mut sidecar, mut greedy) = (container("sidecar", "1", stay), container("greedy", "0", stay));
    sidecar["restartPolicy"] = "Always".into();
    greedy["env"] = json!([{ "name": "NVIDIA_VISIBLE_DEVICES", "value": "all" }]);
    let spec = pod("many").on(lab.node).spec(json!({
        "initContainers": [container("first", "3", ""), sidecar],
        "containers": [container("main", "2", stay), greedy],
    }));
    assert!(
        lab.dry_run(&spec)
            .warnings
            .contains("NVIDIA_VISIBLE_DEVICES of container greedy is ignored")
    );
    assert!(lab.jobs().is_empty(), "a dry run made a job");
    let pod = lab.create(&spec);
    pod.await_log("greedy", "sees");
    lab.kubectl("debug many --image lab.local/cuda:1 -c debugger -- sh -c 'echo sees $NVIDIA_VISIBLE_DEVICES.'");
    for (name, gpus) in [
        ("first", "0,1,2"),
        ("sidecar", "0"),
        ("main", "1,2"),
        ("greedy", "void"),
        ("debugger", "void"),
    ] {
        assert_eq!(pod.await_log(name, ".").trim(), format!("sees {gpus}."), "{name}");
    }
}

#[test]
fn our_own_output_created_again_gets_a_job_of_its_own() {
    let lab = Lab::one_node();
    let first = lab.create(&pod("first").gpus(1).on(lab.node));
    assert_eq!(first.await_start(), "0");
    let restored = PodSpec { json: first.get() };
    lab.create(&restored.merge(json!({ "metadata": { "name": "restored", "uid": null, "resourceVersion": null } })));
    lab.kubectl("debug first --copy-to copied --set-image main=lab.local/cuda:1");
    let pods = lab.await_pods(3);
    let mut gpus: Vec<_> = pods.iter().map(Pod::await_start).collect();
    gpus.sort();
    assert_eq!(gpus, ["0", "1", "2"]);
    assert!(
        pods.iter()
            .all(|pod| shims(&pod.get()) == 1 && jobs_that_ran(pod) == [pod.job()])
    );
    pods[0].delete();
    pods[2].delete();
    let left = until("the copies' jobs are gone", || lab.jobs(), |jobs| jobs.len() == 1);
    assert_eq!((left[0].id, first.app_runs()), (first.job(), true));
}

/// The kubelet does that by chance and seldom, so here the webhook's account takes the job's id away for a while.
#[test]
fn a_container_is_not_created_from_a_copy_of_the_pod_that_has_no_grant() {
    let lab = Lab::shared();
    let init = |name: &str, script: &str| {
        let mounts = json!([{ "name": "own", "mountPath": "/own" }]);
        json!({ "name": name, "image": "lab.local/busybox:1", "command": ["sh", "-c", script], "volumeMounts": mounts })
    };
    let field = json!({ "fieldPath": "metadata.annotations['k8s-slurm-injector/env.SLURM_JOB_ID']" });
    let spec = json!({
        "volumes": [{ "name": "own", "downwardAPI": { "items": [{ "path": "job", "fieldRef": field }] } }],
        "initContainers": [init("first", "echo started; while [ -s /own/job ]; do sleep 0.2; done"), init("second", "true")],
    });
    let pod = lab.create(&pod("stale").by_slurm().spec(spec).on("node2"));
    pod.await_log("first", "started");
    let annotate = |value: &str| {
        lab.kubectl(&format!(
            "--as system:serviceaccount:{NAME}:{NAME} annotate --overwrite pod stale k8s-slurm-injector/env.SLURM_JOB_ID={value}"
        ))
    };
    annotate("");
    until(
        "the kubelet refuses",
        || lab.events(),
        |events| events.contains("missing value for SLURM_JOB_ID"),
    );
    assert!(!pod.app_runs());
    annotate(&pod.job().to_string());
    pod.await_start();
    let seen = lab.kubectl("exec stale -c main -- sh -c 'echo $SLURM_JOB_ID; ls -A /slurm-injector/granted'");
    assert_eq!(seen, pod.job().to_string());
}

#[test]
fn the_originals_keys_reach_slurm_from_a_cron_jobs_own_metadata() {
    let lab = Lab::shared();
    let env = json!([{ "name": "K8S_SLURM_INJECTOR_NCPUS", "value": " 3 " }]);
    let job = pod("nightly")
        .unlabelled()
        .container(json!({ "env": env }))
        .job(json!({}));
    let mut cron_job = json!({
        "apiVersion": "batch/v1", "kind": "CronJob",
        "metadata": { "name": "nightly" },
        "spec": { "schedule": "0 0 1 1 *", "jobTemplate": { "spec": job["spec"] } },
    });
    let keys = [
        ("injection", "True"),
        ("node-specification-mode", "Manual"),
        ("node", "NODE2"),
        ("partition", "Main"),
        ("ntasks", "2"),
        ("ncpus", "1"),
        ("time", "90"),
        ("name", "report"),
        ("mem", "1G"),
        ("nice", "5"),
        ("account", "lab"),
        ("qos", "normal"),
    ];
    for (key, value) in keys {
        cron_job["metadata"]["labels"][format!("{NAME}/{key}")] = value.into();
    }
    lab.apply(&cron_job);
    lab.kubectl("create job --from cronjob/nightly now");
    let pod = &lab.await_pods(1)[0];
    pod.await_start();
    assert_eq!((shims(&pod.get()), pod.node().as_str()), (1, "node2"));
    let fields = [
        "NumTasks",
        "CPUs/Task",
        "TimeLimit",
        "MinMemoryNode",
        "Partition",
        "Nice",
        "ReqNodeList",
    ];
    assert_eq!(
        fields.map(|key| lab.job_field(pod.job(), key)),
        ["2", "3", "01:30:00", "1G", "main", "5", "node2"]
    );
    assert!(lab.jobs()[0].name.starts_with("report."));

    cron_job["metadata"]["labels"][format!("{NAME}/ngpus")] = "two".into();
    assert!(
        lab.try_apply(&cron_job)
            .unwrap_err()
            .contains(r#"k8s-slurm-injector/ngpus is "two": use a whole number"#)
    );
    lab.kubectl("delete job now");
}

#[test]
fn a_reservation_a_constraint_licences_and_a_whole_node_reach_slurm() {
    let lab = Lab::alone();
    run("scontrol create reservation ReservationName=booked Users=k8s Nodes=node2 StartTime=now Duration=10");
    lab.afterwards(|| {
        drop(eventually("the reservation is deleted", || {
            try_run("scontrol delete reservation booked")
        }))
    });
    let keys = [
        ("reservation", "booked"),
        ("constraint", "fast"),
        ("licenses", "solver:2"),
        ("wckey", "thesis"),
        ("exclusive", "true"),
        ("gres", "gpu:a100:2"),
    ];
    let pod = lab.create(
        &keys
            .iter()
            .fold(pod("booked").by_slurm(), |spec, (key, value)| spec.key(key, value)),
    );
    assert_eq!([pod.await_start(), pod.node()], ["0,1", "node2"]);
    let fields = ["Reservation", "Features", "Licenses", "NumCPUs"];
    assert_eq!(
        fields.map(|key| lab.job_field(pod.job(), key)),
        ["booked", "fast", "solver:2", "64"]
    );
    assert_eq!(
        run(&format!("squeue --noheader --jobs {} --format %w", pod.job())),
        "thesis"
    );
    pod.delete();
}

#[test]
fn wrong_values_are_refused_at_apply_by_what_slurm_has() {
    let lab = Lab::shared();
    let refusal = |spec: PodSpec| lab.dry_run(&spec).refusal();
    assert!(refusal(pod("a").key("partition", "mian")).contains(r#"is "mian": use one of main, urgent"#));
    assert!(refusal(pod("a").gpus(1).key("gpu-type", "h100")).contains(r#"is "h100": use one of a100"#));
    assert!(refusal(pod("a").gpus(5)).contains("use at most 4"));
    let manual = pod("a").key("node-specification-mode", "manual");
    assert!(refusal(manual.key("node", "node9")).contains("use one of node1, node2"));
    for workload in [
        pod("a").key("ngpus", "two").job(json!({})),
        pod("a").key("ngpus", "two").deployment(1),
    ] {
        assert!(lab.try_apply(&workload).unwrap_err().contains("use a whole number"));
    }
    assert!(
        lab.dry_run(&pod("a").key("ngpu", "1"))
            .warnings
            .contains("did you mean k8s-slurm-injector/ngpus?")
    );
}

#[test]
fn a_target_namespace_and_env_alone_opt_in_and_disabled_wins() {
    let injected = |lab: &Lab, spec: PodSpec| shims(&lab.dry_run(&spec).json()) == 1;
    let by_env = |value| json!({ "env": [{ "name": "K8S_SLURM_INJECTOR_INJECTION", "value": value }] });
    let plain = || pod("a").unlabelled();
    {
        let lab = Lab::shared();
        assert!(!injected(&lab, plain()));
        assert!(injected(&lab, plain().container(by_env("enabled"))));
        assert!(!injected(
            &lab,
            plain().container(by_env("enabled")).key("injection", "Disabled")
        ));
    }
    let lab = Lab::shared_as("swept");
    assert!(injected(&lab, plain()));
    assert!(!injected(&lab, plain().container(by_env("disabled"))));
    assert!(!injected(
        &lab,
        plain().merge(json!({ "metadata": { "labels": { "experiment": "a", "suggestion": "a" } } }))
    ));
}

#[test]
fn a_pod_without_cluster_dns_runs() {
    let lab = Lab::shared();
    lab.create(&pod("host").spec(json!({ "hostNetwork": true, "dnsPolicy": "Default" })))
        .await_start();
}

#[test]
fn node_labels_follow_slurm_and_steer_a_pod_to_the_free_node() {
    let lab = Lab::both_nodes();
    let batch = lab.occupy("node1", 3);
    let free = || ["node1", "node2"].map(|node| node_label(node, "slurm-num-gpus-free"));
    until("the labels show the batch job", free, |free| free == &["1", "4"]);
    assert!(
        ["slurm-num-cpus-free", "slurm-mem-free"]
            .iter()
            .all(|label| node_label("node1", label).parse::<u32>().is_ok())
    );
    let steered = lab.create(&pod("steered").gpus(4));
    assert_eq!(
        (steered.await_start().as_str(), steered.node().as_str()),
        ("0,1,2,3", "node2")
    );

    let queued = lab.create(&pod("queued").by_kubernetes().gpus(2));
    queued.await_log("slurm-shim", "Waiting: Resources.");
    assert_eq!(lab.job_field(batch, "JobState"), "RUNNING");
}

#[test]
fn on_a_node_that_slurm_does_not_know_only_a_pod_without_gpus_runs() {
    let lab = Lab::alone();
    let name = |value: Value| json!({ "metadata": { "annotations": { "k8s-slurm-injector/slurm-node-name": value } } });
    lab.afterwards(|| {
        _ = until(
            "node2 has its labels",
            || node_label("node2", "slurm-num-gpus"),
            |gpus| gpus == "4",
        )
    });
    patch_node(&lab, "node2", name("elsewhere".into()), name(Value::Null));
    until(
        "node2 has lost its labels",
        || node_label("node2", "slurm-num-gpus"),
        String::is_empty,
    );
    let light = lab.create(&pod("light").on("node2"));
    let forced = lab.create(&pod("forced").gpus(1).spec(json!({ "nodeName": "node2" })));
    light.await_start();
    assert!(light.log("slurm-shim").contains("runs without a job"));
    forced.await_phase("Failed");
    assert!(lab.jobs().is_empty() && forced.log("main").is_empty());
}

#[test]
fn a_shim_shows_whichever_token_the_kubelet_last_gave_it() {
    let lab = Lab::shared();
    // A broken Secret keeps the shim asking.
    lab.kubectl(&format!("create secret generic {NAME}-ssh --from-literal user=alice"));
    let pod = lab.create(&pod("rotated"));
    pod.await_log("slurm-shim", "it holds no private key");
    let token = format!(
        "/var/lib/kubelet/pods/{}/volumes/kubernetes.io~projected/slurm-shim-pod/token",
        pod.uid
    );
    let spoil = || (on(&pod.node(), &format!("echo stale >{token}")), pod.log("slurm-shim")).1;
    until("the changed token is shown", spoil, |log| {
        log.contains("needs a live pod's token")
    });
    lab.kubectl(&format!("delete secret {NAME}-ssh"));
    lab.kubectl("annotate pod rotated example.com/sync=now");
    pod.await_start();
}
