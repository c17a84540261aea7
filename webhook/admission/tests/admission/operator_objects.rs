//! JobSets, LeaderWorkerSets, and Ray's and Kubeflow's objects, as they are applied.

use serde_json::{Value, json};

use crate::site::*;

/// Each kind with these keys on its own metadata, and a pointer to each template or Job.
fn objects(keys: &[(&str, &str)], pods: u32) -> Vec<(Value, Vec<&'static str>)> {
    let template = limited(
        json!({ "spec": { "containers": [{ "name": "main" }] } }),
        json!({ "nvidia.com/gpu": 4 }),
    );
    let job = json!({ "spec": { "completionMode": "Indexed", "parallelism": pods, "completions": pods, "template": template } });
    let rest = json!({ "groupName": "gpu", "replicas": pods - 1, "template": template });
    let ray = json!({ "headGroupSpec": { "template": template }, "workerGroupSpecs": [rest] });
    let roles = json!({ "Launcher": { "template": template }, "Worker": rest });
    [
        (
            "JobSet",
            json!({ "replicatedJobs": [{ "name": "a", "template": job }] }),
            vec!["/spec/replicatedJobs/0/template"],
        ),
        (
            "LeaderWorkerSet",
            json!({ "leaderWorkerTemplate": { "size": pods, "workerTemplate": template } }),
            vec!["/spec/leaderWorkerTemplate/workerTemplate"],
        ),
        (
            "RayCluster",
            ray.clone(),
            vec!["/spec/headGroupSpec/template", "/spec/workerGroupSpecs/0/template"],
        ),
        (
            "RayJob",
            json!({ "rayClusterSpec": ray, "shutdownAfterJobFinishes": true }),
            vec!["/spec/rayClusterSpec/headGroupSpec/template"],
        ),
        (
            "MPIJob",
            json!({ "mpiReplicaSpecs": roles, "runPolicy": { "cleanPodPolicy": "Running" } }),
            vec![
                "/spec/mpiReplicaSpecs/Launcher/template",
                "/spec/mpiReplicaSpecs/Worker/template",
            ],
        ),
    ]
    .map(|(kind, spec, heirs)| {
        let labels = merged(qualified(&[("injection", "enabled")]), qualified(keys));
        (
            json!({ "kind": kind, "metadata": { "labels": labels }, "spec": spec }),
            heirs,
        )
    })
    .into()
}

fn of_kind(kind: &str, keys: &[(&str, &str)], pods: u32) -> Value {
    let mut all = objects(keys, pods).into_iter().map(|(object, _)| object);
    all.find(|object| object["kind"] == kind).unwrap()
}

fn update(object: &Value, old: &Value) -> Admitted {
    Site::new(&[]).review("team", object, old).unwrap()
}

#[test]
fn an_objects_own_keys_reach_its_pods_and_applying_it_again_changes_nothing() {
    for (object, heirs) in objects(&[("gang", "g"), ("time", "1h")], 2) {
        let stored = create(&object).unwrap();
        assert_eq!(stored.warnings, [""; 0], "{object}");
        assert_eq!(create(&stored.object).unwrap().object, stored.object);
        assert_eq!(update(&object, &stored.object).object, stored.object);
        for heir in heirs {
            let mut pod = stored.object.pointer(heir).unwrap().clone();
            if object["kind"] == "JobSet" {
                pod = create(&merged(pod, json!({ "kind": "Job" }))).unwrap().object["spec"]["template"].take();
            }
            pod["metadata"]["annotations"]["k8s-slurm-injector/gang-size"] = "2".into();
            assert_eq!(create(&pod).unwrap().request().minutes, Some(60), "{heir}");
        }
    }
}

#[test]
fn a_templates_own_key_wins_and_a_changed_key_replaces_its_copies_but_in_a_job() {
    let time = |template: &Value| template["metadata"]["annotations"]["k8s-slurm-injector/time"].clone();
    let relabelled = |object: &Value| {
        merged(
            object.clone(),
            json!({ "metadata": { "labels": qualified(&[("time", "2h")]) } }),
        )
    };
    let mut cluster = of_kind("RayCluster", &[("time", "1h")], 2);
    cluster["spec"]["headGroupSpec"]["template"]["metadata"] = json!({ "annotations": qualified(&[("time", "5m")]) });
    let stored = create(&cluster).unwrap().object;
    let spec = &update(&relabelled(&stored), &stored).object["spec"];
    assert_eq!(time(&spec["headGroupSpec"]["template"]), "5m");
    assert_eq!(time(&spec["workerGroupSpecs"][0]["template"]), "2h");

    for kind in ["JobSet", "MPIJob"] {
        let stored = create(&of_kind(kind, &[("time", "1h")], 2)).unwrap().object;
        let updated = update(&relabelled(&stored), &stored);
        assert!(updated.patch.is_empty() && updated.warnings[0].contains("keep the keys that it was made with"));
    }
}

#[test]
fn a_key_that_moves_between_an_object_and_its_template_is_not_lost_in_silence() {
    let template = "/spec/leaderWorkerTemplate/workerTemplate";
    let on_top = of_kind("LeaderWorkerSet", &[], 2);
    let mut on_both = on_top.clone();
    on_both.pointer_mut(template).unwrap()["metadata"] = on_top["metadata"].clone();
    let mut stored = update(&on_top, &create(&on_both).unwrap().object).object;
    assert_eq!(stored, create(&on_top).unwrap().object);

    let old = stored.clone();
    stored["metadata"] = json!({});
    assert!(update(&stored, &old).warnings[0].contains("lose k8s-slurm-injector/injection"));
}

#[test]
fn a_train_jobs_own_keys_become_a_patch_that_outlasts_applying_it_again() {
    let job = |time| {
        let labels = qualified(&[("injection", "enabled"), ("time", time)]);
        json!({ "kind": "TrainJob", "metadata": { "labels": labels }, "spec": { "runtimePatches": [{ "manager": "a/b" }] } })
    };
    let stored = create(&job("1h")).unwrap().object;
    let patches = &stored["spec"]["runtimePatches"];
    assert_eq!(patches[1]["manager"], "a/b");
    let mut set = of_kind("JobSet", &[], 1);
    set["metadata"] = patches[0]["trainingRuntimeSpec"]["template"]["metadata"].clone();
    let set = create(&set).unwrap();
    let copies = &set.object["spec"]["replicatedJobs"][0]["template"]["metadata"]["annotations"];
    assert_eq!(
        (&copies["k8s-slurm-injector/time"], set.warnings.len()),
        (&json!("1h"), 0)
    );

    assert_eq!(create(&stored).unwrap().object, stored);
    assert_eq!(update(&job("1h"), &stored).object, stored);
    let changed = update(&job("2h"), &stored);
    assert!(changed.object["spec"] == stored["spec"] && changed.warnings[0].contains("keep the keys"));
    assert!(create(&job("soon")).unwrap_err().contains("time is \"soon\""));
}

#[test]
fn memory_limits_that_admission_would_cap_do_not_make_a_gang_too_large() {
    let mut site = Site::new(&[]);
    site.constraining_cluster = site.cluster.clone();
    let mut cluster = of_kind("RayCluster", &[("gang", "g")], 3);
    let containers = |gpus| {
        let limits = json!({ "memory": "1Ti", "nvidia.com/gpu": gpus });
        json!([{ "name": "main", "resources": { "requests": { "memory": "1Gi" }, "limits": limits } }])
    };
    cluster["spec"]["headGroupSpec"]["template"]["spec"]["containers"] = containers(0);
    cluster["spec"]["workerGroupSpecs"][0]["template"]["spec"]["containers"] = containers(4);
    assert_eq!(site.create(&cluster).err(), None);
}

#[test]
fn an_object_that_an_earlier_release_stored_can_be_suspended_and_gets_no_copies() {
    for (old, _) in objects(&[], 2) {
        let suspended = merged(old.clone(), json!({ "spec": { "suspend": true } }));
        assert_eq!(update(&suspended, &old).object, suspended);
    }
}

#[test]
fn a_wrong_value_or_too_many_pods_are_refused_when_the_object_is_applied() {
    for (object, _) in objects(&[("time", "soon")], 2) {
        assert!(create(&object).unwrap_err().contains("time is \"soon\""), "{object}");
    }
    for pods in [3, 2_000_000_000] {
        for (object, _) in objects(&[("gang", "g")], pods) {
            let refusal = create(&object).unwrap_err();
            assert!(refusal.contains(&format!("needs {pods} nodes")), "{refusal}");
        }
    }
}

#[test]
fn a_head_without_gpus_needs_no_node_and_scaling_is_only_warned_of() {
    let mut cluster = of_kind("RayCluster", &[("gang", "g")], 3);
    cluster["spec"]["headGroupSpec"]["template"]["spec"]["containers"] = json!([{ "name": "head" }]);
    let stored = create(&cluster).unwrap().object;
    let mut scaled = stored.clone();
    scaled["spec"]["workerGroupSpecs"][0]["replicas"] = 3.into();
    assert!(update(&scaled, &stored).warnings[0].contains("needs 3 nodes"));
}

#[test]
fn what_would_hang_or_do_nothing_is_told_with_the_way_out() {
    let gang = |kind| of_kind(kind, &[("gang", "g")], 2);
    let keyed = |keys| json!({ "metadata": { "labels": qualified(keys) }, "spec": { "containers": [] } });
    let leader = json!({ "leaderWorkerTemplate": { "leaderTemplate": keyed(&[("injection", "disabled")]) } });
    let head = json!({ "headGroupSpec": { "template": keyed(&[("time", "5m")]) } });
    let topology = json!({ "metadata": { "annotations": { "kueue.x-k8s.io/podset-required-topology": "rack" } } });
    for (object, spec, words) in [
        (gang("LeaderWorkerSet"), leader, "set k8s-slurm-injector/gang-size to 1"),
        (gang("RayCluster"), head, "gang g will never start"),
        (
            gang("MPIJob"),
            json!({ "runPolicy": null }),
            "set runPolicy.cleanPodPolicy to Running",
        ),
        (
            gang("RayJob"),
            json!({ "shutdownAfterJobFinishes": false }),
            "set shutdownAfterJobFinishes",
        ),
        (
            gang("LeaderWorkerSet"),
            json!({ "leaderWorkerTemplate": { "workerTemplate": topology } }),
            "remove the annotation kueue.x-k8s.io/podset-required-topology",
        ),
    ] {
        let told = create(&merged(object, json!({ "spec": spec }))).unwrap().warnings;
        assert!(told.iter().any(|warning| warning.contains(words)), "{words}: {told:?}");
    }
}

#[test]
fn a_pod_or_a_deployment_is_told_that_kueue_counts_none_of_its_gpus_and_a_job_is_not() {
    let queued = json!({ "metadata": { "labels": { "kueue.x-k8s.io/queue-name": "q" } } });
    let template = pod(&[("ngpus", "1")]);
    let workload = |kind| json!({ "kind": kind, "spec": { "template": template } });
    let is_told = |object| {
        let warnings = create(&merged(object, queued.clone())).unwrap().warnings;
        warnings.concat().contains("Kueue's quota does not count")
    };
    assert_eq!(
        [template.clone(), workload("Deployment"), workload("Job"), pod(&[])].map(is_told),
        [true, true, false, false]
    );
}
