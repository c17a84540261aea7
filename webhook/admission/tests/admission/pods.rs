//! Which pods are injected, and what they then ask of Slurm.

use common::api::request::Mode;
use serde_json::{Value, json};

use crate::site::*;

#[test]
fn env_beats_annotation_beats_label() {
    let mut pod = pod(&[("ncpus", "2"), ("ntasks", "2")]);
    pod["metadata"]["labels"] = qualified(&[("injection", "enabled"), ("ncpus", "1"), ("ntasks", "1"), ("time", "1")]);
    pod["spec"]["containers"][0]["env"] = json!([{ "name": "K8S_SLURM_INJECTOR_NCPUS", "value": "3" }]);
    let request = create(&pod).unwrap().request();
    assert_eq!((request.cpus_per_task, request.tasks, request.minutes), (3, 2, Some(1)));
}

#[test]
fn a_key_raises_the_request_and_never_lowers_it() {
    let asked = |keys: &[(&str, &str)]| {
        let request = create(&limited(
            pod(keys),
            json!({ "cpu": "3", "memory": "2Gi", "nvidia.com/gpu": "2" }),
        ))
        .unwrap()
        .request();
        (request.cpus(), request.memory_mib.unwrap(), request.gpu_count())
    };
    assert_eq!(asked(&[("ncpus", "1"), ("mem", "1G"), ("ngpus", "1")]), (3, 2048, 2));
    assert_eq!(
        asked(&[("ncpus", "4"), ("mem", "3Gi"), ("gres", "gpu:A100:3")]),
        (4, 3072, 3)
    );
    assert_eq!(asked(&[("ntasks", "2")]), (4, 2048, 2));
}

#[test]
fn time_comes_in_many_forms_and_else_from_the_deadline() {
    for (time, minutes) in [
        ("90", 90),
        ("1h30m", 90),
        ("01:30:00", 90),
        ("2d", 2880),
        ("1-0", 1440),
        ("61s", 2),
        ("", 10),
    ] {
        let mut pod = pod(&[("time", time)]);
        pod["spec"]["activeDeadlineSeconds"] = 541.into();
        assert_eq!(create(&pod).unwrap().request().minutes, Some(minutes), "{time}");
    }
}

#[test]
fn settings_give_a_default_memory_or_leave_memory_out() {
    let memory = |flag, pod: &Value| Site::new(&[flag]).create(pod).unwrap().request().memory_mib;
    assert_eq!(memory("--cap-grace-period=true", &pod(&[])), None);
    assert_eq!(memory("--default-memory=1Gi", &pod(&[("mem", "0")])), Some(1024));
    assert_eq!(
        memory("--omit-memory", &limited(pod(&[]), json!({ "memory": "1Gi" }))),
        None
    );
}

#[test]
fn other_gpus_are_mapped_to_their_gres_and_variable() {
    let site = Site::with_slices(&[
        "--gpu-resources=nvidia.com/mig-1g.5gb=gpu:1g.5gb,amd.com/gpu=gpu",
        "--runtime-class=nvidia",
    ]);
    let mig = site
        .create(&limited(pod(&[]), json!({ "nvidia.com/mig-1g.5gb": "7" })))
        .unwrap();
    assert_eq!(mig.request().gpus.unwrap().gres.to_string(), "gpu:1g.5gb:7");
    assert_eq!(mig.object["spec"]["runtimeClassName"], "nvidia");
    let env = mig.object["spec"]["containers"][0]["env"].as_array().unwrap();
    assert!(env.contains(&json!({ "name": "AMD_VISIBLE_DEVICES", "value": "none" })));
    let amd = site.create(&limited(pod(&[]), json!({ "amd.com/gpu": "1" }))).unwrap();
    assert_eq!(amd.request().gpus.unwrap().variable, "AMD_VISIBLE_DEVICES");
    assert!(site.create(&pod(&[])).unwrap().object["spec"]["runtimeClassName"].is_null());
}

#[test]
fn a_manual_pod_may_use_either_name_of_its_node() {
    for (typed, pinned) in [
        ("node2", "node2.lab.example"),
        ("node1.lab.example", "node1"),
        ("n3", "third"),
        ("third", "third"),
    ] {
        let mut site = Site::new(&[]);
        for _ in ["fresh", "stale"] {
            let admitted = site
                .create(&pod(&[("node-specification-mode", "manual"), ("node", typed)]))
                .unwrap();
            let required =
                &admitted.object["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
            assert_eq!(
                required["nodeSelectorTerms"][0]["matchFields"][0]["values"],
                json!([pinned])
            );
            site.cluster = None;
        }
    }
}

#[test]
fn a_pod_that_has_a_node_is_not_gated() {
    let mut pod = pod(&[]);
    pod["spec"]["nodeName"] = "node1".into();
    let admitted = Site::new(&["--default-mode=slurm"]).create(&pod).unwrap();
    assert_eq!(admitted.request().mode, Mode::Auto);
    assert!(admitted.object["spec"]["schedulingGates"].is_null());
}

#[test]
fn no_pattern_sweeps_in_our_own_namespace_or_the_systems() {
    let (site, plain) = (
        Site::new(&["--target-namespaces=.*"]),
        json!({ "spec": { "containers": [{ "name": "a" }] } }),
    );
    let patched = |namespace| !site.review(namespace, &plain, &Value::Null).unwrap().patch.is_empty();
    assert_eq!(
        ["team", "kube-system", "k8s-slurm-injector"].map(patched),
        [true, false, false]
    );
}

#[test]
fn a_copy_that_opts_out_is_the_users_pod_again() {
    let original = limited(pod(&[]), json!({ "nvidia.com/gpu": "1" }));
    let mut copy = create(&original).unwrap().object;
    copy["metadata"]["annotations"] = qualified(&[("injection", "disabled"), ("granted", "x"), ("gpus.0-0", "3")]);
    let copy = Site::new(&["--allow-uninjected-gpus"]).create(&copy).unwrap().object;
    assert_eq!(copy["metadata"]["annotations"], qualified(&[("injection", "disabled")]));
    assert_eq!(copy["metadata"]["labels"], original["metadata"]["labels"]);
    assert_eq!(
        copy["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"],
        "1"
    );
    assert!(!copy["spec"].to_string().contains("slurm"), "{copy}");
}

#[test]
fn the_grace_period_is_capped_quietly_unless_the_user_asked_for_more() {
    let capped = |flag, asked: u32| {
        let mut pod = pod(&[]);
        pod["spec"]["terminationGracePeriodSeconds"] = asked.into();
        let admitted = Site::new(&[flag]).create(&pod).unwrap();
        (
            admitted.object["spec"]["terminationGracePeriodSeconds"]
                .as_u64()
                .unwrap(),
            admitted.warnings.len(),
        )
    };
    assert_eq!(
        [
            capped("--cap-grace-period=true", 5),
            capped("--cap-grace-period=true", 30),
            capped("--cap-grace-period=true", 31)
        ],
        [(5, 0), (20, 0), (20, 1)]
    );
    assert_eq!(capped("--cap-grace-period=false", 300), (300, 0));
}

#[test]
fn a_capped_pod_keeps_what_it_asked_for_and_so_does_its_copy() {
    let first = create(&merged(
        pod(&[]),
        json!({ "spec": { "terminationGracePeriodSeconds": 50 } }),
    ))
    .unwrap();
    assert!(
        first.warnings[0].contains("It gets 20 s also on preemption"),
        "{:?}",
        first.warnings
    );
    let asked = |pod: &Value| create(pod).unwrap().request().grace.map(|grace| grace.asked);
    let shortened = merged(
        first.object.clone(),
        json!({ "spec": { "terminationGracePeriodSeconds": 5 } }),
    );
    assert_eq!(
        [asked(&first.object), asked(&shortened), asked(&pod(&[]))],
        [Some(50), None, None]
    );
}

#[test]
fn a_copy_loses_the_affinity_that_we_added_now_or_in_an_earlier_release_and_keeps_its_own() {
    let with = |required: Value, preferred: Value| {
        json!({ "nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": [{ "matchExpressions": required }] },
            "preferredDuringSchedulingIgnoredDuringExecution": preferred,
        } })
    };
    let is = |key: &str, operator: &str, value: &str| json!({ "key": key, "operator": operator, "values": [value] });
    let prefers = |requirement: &Value| json!({ "weight": 100, "preference": { "matchExpressions": [requirement] } });
    let (own, ours) = (is("kubernetes.io/hostname", "NotIn", "a"), |name| {
        format!("k8s-slurm-injector/slurm-{name}")
    });
    let original = with(json!([own]), json!([prefers(&own)]));
    let earlier = with(
        json!([
            own,
            is(&ours("num-cpus"), "Gt", "0"),
            is(&ours("unavailable"), "NotIn", "b")
        ]),
        json!([prefers(&own), prefers(&is(&ours("num-cpus-free"), "Gt", "0"))]),
    );
    let offered = with(
        json!([own, is("kubernetes.io/hostname", "In", "b")]),
        json!([prefers(&own), prefers(&is(&ours("name"), "In", "b"))]),
    );
    for (affinity, placed_by) in [(earlier, Value::Null), (offered, "kubernetes".into())] {
        let annotations = json!({ "k8s-slurm-injector/placed-by": placed_by });
        let stored = json!({ "metadata": { "annotations": annotations }, "spec": { "affinity": affinity } });
        let copy = merged(create(&pod(&[])).unwrap().object, stored);
        assert_eq!(create(&copy).unwrap().object["spec"]["affinity"], original);
    }
}

#[test]
fn a_containers_restart_rules_are_recorded_for_the_leader() {
    let codes = json!({ "operator": "In", "values": [42] });
    let rules = json!([{ "action": "Restart", "exitCodes": codes }]);
    let containers = json!([{ "name": "main", "restartPolicy": "Never", "restartPolicyRules": rules }]);
    let admitted = create(&merged(pod(&[]), json!({ "spec": { "containers": containers } }))).unwrap();
    assert_eq!(json!(admitted.request().restart_rules), json!({ "main": [codes] }));
}
