//! Other people's manifests and policies. What a cluster admits without the label, it admits with it.

use serde_json::{Value, json};
use slurm_injector_tests::*;

#[track_caller]
fn assert_admitted_either_way(lab: &Lab, spec: &PodSpec) -> Reply {
    let without = lab.dry_run(&spec.clone().unlabelled());
    assert!(without.is_ok(), "{without:?}");
    // A replica may be a moment behind a new policy.
    let with = until("it is admitted with the label too", || lab.dry_run(spec), Reply::is_ok);
    assert!(with.text.contains("slurm-shim"), "{with:?}");
    with
}

#[test]
fn the_shim_fits_every_limit_range_that_the_app_fits() {
    let size = json!({ "cpu": "500m", "memory": "128Mi" });
    let sized = pod("sized").container(json!({ "resources": { "limits": size } }));
    let unsized_pod = pod("unsized");
    let budgeted = pod("budgeted").spec(json!({ "resources": { "limits": { "cpu": "1", "memory": "512Mi" } } }));
    let gpus = sized.clone().gpus(1);
    let small = json!({ "cpu": "100m", "memory": "90Mi" });
    for (limit, pods) in [
        (
            json!({ "type": "Container", "min": small }),
            vec![&sized, &unsized_pod, &budgeted],
        ),
        (
            json!({ "type": "Container", "max": { "cpu": "50m", "memory": "24Mi", "ephemeral-storage": "1Gi" } }),
            vec![&unsized_pod],
        ),
        (
            json!({ "type": "Container", "default": size, "maxLimitRequestRatio": { "cpu": "1.1" } }),
            vec![&unsized_pod],
        ),
        (json!({ "type": "Pod", "max": size }), vec![&sized]),
        (
            json!({ "type": "Container", "max": { "nvidia.com/gpu": "2" } }),
            vec![&gpus],
        ),
    ] {
        let lab = Lab::shared();
        let range = json!({ "metadata": { "name": "sizes" }, "spec": { "limits": [limit] } });
        assert!(request("POST", &lab.path("api/v1", "limitranges"), &range).is_ok());
        let too_large = pod("large").unlabelled().gpus(3).container(json!({ "resources": {
            "requests": { "cpu": "1m" }, "limits": { "cpu": "9" },
        } }));
        until(
            "the API server knows the range",
            || lab.dry_run(&too_large),
            |reply| !reply.is_ok(),
        );
        for spec in pods {
            if spec.json == budgeted.json && !lab.has_kubernetes(34, "a pod's own resources") {
                continue;
            }
            let admitted = assert_admitted_either_way(&lab, spec);
            assert_eq!(
                admitted.text.contains(r#"\"count\":1"#),
                spec.json == gpus.json,
                "{admitted:?}"
            );
        }
        if limit["min"] == small {
            lab.create(&unsized_pod).await_start();
        }
    }
}

#[test]
fn a_pod_is_admitted_where_the_api_server_always_pulls_images() {
    let lab = Lab::alone();
    lab.afterwards(|| {
        run("rm /lab/apiserver.flags");
        restart(&["apiserver"]);
        webhook::replace();
    });
    run("echo --enable-admission-plugins=AlwaysPullImages >/lab/apiserver.flags");
    restart(&["apiserver"]);
    let admitted = assert_admitted_either_way(&lab, &pod("pulled")).json();
    assert_eq!(
        [0, 1].map(|ours| admitted["spec"]["initContainers"][ours]["imagePullPolicy"].clone()),
        ["Always"; 2]
    );
}

#[test]
fn a_model_servers_manifest_can_be_applied_again_and_again() {
    let lab = Lab::one_node();
    let term =
        json!({ "matchExpressions": [{ "key": "kubernetes.io/hostname", "operator": "In", "values": [lab.node] }] });
    let env = json!([{ "name": "NVIDIA_VISIBLE_DEVICES", "value": "all" }, { "name": "MODEL", "value": "small" }]);
    let server = |name: &str| {
        let container = json!({ "env": env, "lifecycle": { "preStop": { "sleep": { "seconds": 30 } } } });
        pod(name).gpus(1).container(container).spec(json!({
            "terminationGracePeriodSeconds": 130,
            "initContainers": [{ "name": "fetch", "image": "lab.local/busybox:1", "command": ["true"] }],
            "volumes": [{ "name": "cache", "emptyDir": {} }],
            "tolerations": [{ "key": "nvidia.com/gpu", "operator": "Exists" }],
            "affinity": { "nodeAffinity": {
                "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": [term] },
                "preferredDuringSchedulingIgnoredDuringExecution": [{ "weight": 1, "preference": term }],
            } },
        }))
    };
    let apply = |flags: &str, spec: &PodSpec| {
        with_input(
            "head",
            &format!("kubectl -n {} apply {flags} -f - 2>&1", lab.namespace),
            &spec.json.to_string(),
        )
    };
    let ways = [
        ("", server("client")),
        ("", server("gated").by_slurm()),
        ("--server-side", server("server")),
    ];
    for (flags, spec) in &ways {
        assert!(
            apply(flags, spec)
                .unwrap()
                .contains("the preStop sleep of container main is cut from 30 to 10 s")
        );
    }
    for (pod, (flags, spec)) in lab.await_pods(3).iter().zip(&ways) {
        pod.await_start();
        let before = pod.get()["spec"].take();
        apply(flags, spec).unwrap();
        assert_eq!(pod.get()["spec"], before);
        assert!(
            apply(flags, &spec.clone().gpus(2))
                .unwrap_err()
                .contains("may not change fields")
        );
    }
}

#[test]
fn a_key_in_the_wrong_place_gets_a_warning_and_why_says_what_was_meant() {
    let lab = Lab::shared();
    let labelled = run(&format!(
        "kubectl label namespace {} {NAME}/injection=enabled 2>&1",
        lab.namespace
    ));
    assert!(labelled.contains("does nothing on a Namespace"), "{labelled}");
    let misspelt = pod("misspelt").unlabelled();
    let misspelt =
        misspelt.merge(json!({ "metadata": { "labels": { "k8s-slurm-injector.io/injection": "enabled" } } }));
    for manifest in [
        misspelt.json.clone(),
        misspelt.deployment(0),
        misspelt.job(json!({ "suspend": true })),
    ] {
        let told = lab.apply(&manifest);
        assert!(told.contains("did you mean k8s-slurm-injector/injection?"), "{told}");
    }
    assert!(
        lab.apply(
            &pod("bridged")
                .spec(json!({ "schedulerName": "slurm-bridge-scheduler" }))
                .json
        )
        .contains("Warning")
    );
    let why = |name| run(&format!("kubectl slurm -n {} why {name}", lab.namespace));
    let told = why("misspelt");
    assert!(
        told.contains("on a Namespace") && told.contains("the key is k8s-slurm-injector/injection"),
        "{told}"
    );
    assert!(why("bridged").contains("belongs to slurm-bridge"));
}

#[test]
fn a_pod_that_is_too_large_is_refused_and_costs_no_replica() {
    let lab = Lab::shared();
    let with_terms = |count: usize| {
        let term = |n| json!({ "matchExpressions": [{ "key": format!("k{n}"), "operator": "Exists" }] });
        let required = json!({ "nodeSelectorTerms": Vec::from_iter((0..count).map(term)) });
        pod("wide").spec(
            json!({ "affinity": { "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": required } } }),
        )
    };
    let restarts = || -> Vec<Value> {
        webhook::pods()
            .iter()
            .map(|pod| pod["status"]["containerStatuses"][0]["restartCount"].clone())
            .collect()
    };
    let before = restarts();
    let repeated = lab.dry_run(&with_terms(1500).key("partition", &["main"; 102].join(",")));
    assert!(repeated.is_ok(), "{}", repeated.refusal());
    assert!(
        lab.dry_run(&with_terms(16_000))
            .refusal()
            .contains("JSON objects, and the limit is 30000")
    );
    assert_eq!(restarts(), before);
}

#[test]
fn a_drain_needs_the_flag_for_empty_dirs_and_releases_the_job() {
    let lab = Lab::alone();
    let pod = lab.create(&pod("drained").on("node2"));
    pod.await_start();
    lab.afterwards(|| drop(run("kubectl uncordon node2")));
    let drain = |flags| {
        try_run(&format!(
            "kubectl drain node2 --force --pod-selector {NAME}/status {flags}"
        ))
    };
    assert!(drain("").unwrap_err().contains("--delete-emptydir-data"));
    drain("--delete-emptydir-data").unwrap();
    lab.await_no_jobs();
}

#[test]
fn the_plugin_passes_over_a_kubeconfig_that_is_missing() {
    let _turn = Lab::shared();
    let queue = |files| try_run(&format!("KUBECONFIG={files} kubectl-slurm queue"));
    queue("/missing::/lab/admin.kubeconfig:/missing/too").unwrap();
    assert!(
        queue("/missing")
            .unwrap_err()
            .contains("no file that KUBECONFIG lists exists: /missing")
    );
}
