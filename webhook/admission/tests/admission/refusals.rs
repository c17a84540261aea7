//! What users get wrong, and what they are told.

use serde_json::json;

use crate::site::*;

#[test]
fn a_refusal_names_the_key_the_value_and_what_is_allowed() {
    let cases: &[(&[(&str, &str)], &str)] = &[
        (
            &[("ngpus", "two")],
            r#"k8s-slurm-injector/ngpus is "two": use a whole number"#,
        ),
        (&[("ngpus", "-1")], "use a whole number"),
        (&[("injection", "maybe")], "use `enabled` or `disabled`"),
        (&[("time", "soon")], r#"time is "soon": use minutes"#),
        (&[("mem", "lots")], r#"mem is "lots": use a size"#),
        (&[("account", "--uid=0")], "use an account's name"),
        (
            &[("partition", "gpu")],
            r#"partition is "gpu": use one of main, urgent"#,
        ),
        (&[("ngpus", "1"), ("gpu-type", "h100")], "use one of a100"),
        (
            &[("ngpus", "5"), ("gpu-type", "a100")],
            "5 GPUs, by its resources or k8s-slurm-injector/ngpus",
        ),
        (&[("ncpus", "129")], "use at most 128"),
        (
            &[("ncpus", "128"), ("ngpus", "1")],
            "cannot give all of that on any node",
        ),
        (
            &[("gres", "fpga:1"), ("partition", "urgent")],
            "cannot give all of that",
        ),
        (
            &[("node-specification-mode", "manual")],
            "name the node with k8s-slurm-injector/node",
        ),
        (
            &[("node-specification-mode", "manual"), ("node", "n3"), ("ngpus", "1")],
            "more than node n3 has",
        ),
        (&[("gres", "gpu:1,MPS:50")], "ask for shards, whole GPUs or MIG devices"),
        (&[("gang", "g")], "needs k8s-slurm-injector/gang-size"),
        (&[("gang", "g"), ("gang-size", "0")], "use a whole number from 1"),
        (&[("gang-pods-per-node", "2")], "needs k8s-slurm-injector/gang,"),
        (
            &[("gang", "g"), ("gang-size", "2"), ("gang-pods-per-node", "0")],
            "from 1 to 256",
        ),
    ];
    for (keys, words) in cases {
        let refusal = create(&pod(keys)).unwrap_err();
        assert!(refusal.contains(words), "{keys:?}: {refusal}");
    }
}

#[test]
fn every_wrong_value_is_named_at_once() {
    let refusal = create(&pod(&[("ngpus", "two"), ("time", "soon")])).unwrap_err();
    assert!(refusal.contains("ngpus") && refusal.contains("time"), "{refusal}");
}

#[test]
fn containers_must_agree() {
    let container =
        |name, gpus| json!({ "name": name, "env": [{ "name": "K8S_SLURM_INJECTOR_NGPUS", "value": gpus }] });
    let mut pod = pod(&[]);
    pod["spec"]["containers"] = json!([container("a", "1"), container("b", "2")]);
    assert!(
        create(&pod)
            .unwrap_err()
            .contains(r#"is "1" in container a and "2" in b"#)
    );
}

#[test]
fn a_gpu_that_slurm_would_not_hear_of_is_refused() {
    let refusal = create(&limited(pod(&[]), json!({ "nvidia.com/gpu.shared": "1" }))).unwrap_err();
    assert!(refusal.contains("would bypass Slurm"), "{refusal}");
}

#[test]
fn a_container_cannot_mount_the_shims_volumes() {
    let mut pod = pod(&[]);
    pod["spec"]["containers"][0]["volumeMounts"] = json!([{ "name": "slurm-shim-state", "mountPath": "/x" }]);
    assert!(create(&pod).unwrap_err().contains("which is the shim's"));
}

#[test]
fn with_a_stale_view_of_the_cluster_slurm_is_left_to_judge() {
    let mut site = Site::new(&[]);
    site.cluster = None;
    assert_eq!(
        site.create(&pod(&[("partition", "new"), ("ngpus", "99")]))
            .unwrap()
            .request()
            .gpu_count(),
        99
    );
    assert!(site.create(&pod(&[("ngpus", "two")])).is_err());
}

#[test]
fn an_unknown_key_gets_the_nearest_known_one() {
    for (typed, nearest) in [
        ("gpus", "ngpus"),
        ("memory", "mem"),
        ("Partition", "partition"),
        ("licences", "licenses"),
    ] {
        let warnings = create(&pod(&[(typed, "1")])).unwrap().warnings;
        assert!(
            warnings[0].ends_with(&format!("did you mean k8s-slurm-injector/{nearest}?")),
            "{warnings:?}"
        );
    }
}

#[test]
fn any_name_that_slurm_takes_is_passed_on() {
    for name in ["chem@uni", "proj:2026/a", "wet lab", "química", "a$(b)"] {
        let request = create(&pod(&["account", "qos", "reservation", "wckey"].map(|key| (key, name))))
            .unwrap()
            .request();
        assert_eq!(request.options.values().collect::<Vec<_>>(), [name; 4]);
    }
    for forgery in ["a JobState=RUNNING", "a\nNodes"] {
        assert!(
            create(&pod(&[("account", forgery)]))
                .unwrap_err()
                .contains("use an account's name")
        );
    }
}

#[test]
fn a_rule_that_would_restart_the_shim_is_refused() {
    let with = |action| {
        let containers = json!([{ "name": "main", "restartPolicyRules": [{ "action": action }] }]);
        create(&merged(pod(&[]), json!({ "spec": { "containers": containers } })))
    };
    assert!(
        with("RestartAllContainers")
            .unwrap_err()
            .contains("end the pod's Slurm job: use the action Restart")
    );
    assert!(with("Restart").is_ok());
}

#[test]
fn another_projects_scheduler_gets_a_warning_with_the_way_out() {
    let bridged = merged(
        pod(&[]),
        json!({ "spec": { "schedulerName": "slurm-bridge-scheduler" } }),
    );
    let warnings = create(&bridged).unwrap().warnings;
    assert!(
        warnings.len() == 1 && warnings[0].contains("take it out"),
        "{warnings:?}"
    );
}

#[test]
fn a_key_with_a_wrong_prefix_or_on_a_namespace_is_told_what_was_meant() {
    let warnings = |kind: &str, name: &str| {
        let admitted = create(&json!({ "kind": kind, "metadata": { "labels": { name: "enabled" } } })).unwrap();
        assert!(admitted.patch.is_empty());
        admitted.warnings.concat()
    };
    assert!(warnings("Pod", "k8s-slurm-injector.io/injection").ends_with("did you mean k8s-slurm-injector/injection?"));
    assert_eq!(
        warnings("Pod", "k8s-slurm-injector.io/minicluster") + &warnings("Pod", "example.com/injection"),
        ""
    );
    for name in ["k8s-slurm-injector/injection", "k8s-slurm-injector.io/injection"] {
        assert!(warnings("Namespace", name).contains("by a PodRule or --target-namespaces"));
    }
}

#[test]
fn a_time_that_no_usable_partition_allows_gets_a_warning() {
    let warnings = |keys: &[(&str, &str)]| create(&pod(keys)).unwrap().warnings;
    assert!(warnings(&[("time", "9h"), ("partition", "urgent")])[0].contains("more than 480"));
    assert_eq!(warnings(&[("time", "8h"), ("partition", "urgent")]), [""; 0]);
    assert_eq!(warnings(&[("time", "9h")]), [""; 0]);
}
