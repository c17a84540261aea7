//! Images and sizes.

use super::*;

fn small() -> Site {
    let limits = json!({ "images": ["class/*"], "maxCpu": 2, "maxMemory": "8Gi", "maxGpus": 1, "message": "Ask us." });
    Site::new(json!({ "small": { "match": { "users": ["alice"] }, "limits": limits, "slurm": { "inject": true } } }))
}

#[test]
fn a_refusal_names_the_rule_each_limit_each_value_and_the_message() {
    assert_eq!(
        small().refusal(&limited(
            json!({ "cpu": "2500m", "memory": "16Gi", "nvidia.com/gpu": "2" })
        )),
        "PodRule small: the pod asks for 2500m of CPU, and limits.maxCpu is 2; \
         the pod asks for 16Gi of memory, and limits.maxMemory is 8Gi; \
         the pod asks for 2 GPUs, and limits.maxGpus is 1. Ask us."
    );
}

#[test]
fn a_pod_at_the_limits_is_admitted_and_the_shim_does_not_count() {
    let made = small().create(&limited(json!({ "cpu": "2", "memory": "8Gi", "nvidia.com/gpu": "1" })));
    assert_eq!(made.request()["cpusPerTask"], 2);
}

#[test]
fn every_container_counts() {
    let sized = |name: &str| json!({ "name": name, "image": "class/a", "resources": { "requests": { "cpu": "100m" }, "limits": { "cpu": "1500m" } } });
    let sidecar = merged(sized("b"), json!({ "restartPolicy": "Always" }));
    for (spec, wrong) in [
        (json!({ "containers": [sized("a"), sized("b")] }), "3 CPUs"),
        (
            json!({ "containers": [sized("a")], "initContainers": [sidecar] }),
            "3 CPUs",
        ),
        (json!({ "resources": { "limits": { "cpu": "4" } } }), "4 CPUs"),
        (
            json!({ "initContainers": [{ "name": "i", "image": "other/class/a" }] }),
            "container i uses the image other/class/a",
        ),
        (
            json!({ "volumes": [{ "name": "v", "image": { "reference": "x" } }] }),
            "volume v uses the image x",
        ),
        (json!({ "resourceClaims": [{ "name": "gpu" }] }), "resourceClaims"),
    ] {
        let pod = pod(json!({ "spec": spec }));
        assert_holds(&small().refusal(&pod), wrong);
        assert_holds(&small().refusal(&workload("Deployment", pod)), wrong);
    }
}

#[test]
fn keys_count_too() {
    for (key, value, wrong) in [
        ("ngpus", "2", "2 GPUs, by its keys"),
        ("gres", "gpu:a100:2", "2 GPUs, by its keys"),
        ("ncpus", "3", "3 CPUs, by its keys"),
        ("ntasks", "3", "3 CPUs, by its keys"),
        ("mem", "9G", "9Gi of memory, by its keys"),
        ("exclusive", "true", "a whole node"),
    ] {
        assert_holds(&small().refusal(&keyed(&[(key, value)])), wrong);
    }
}

#[test]
fn a_higher_rule_lifts_only_the_limits_that_it_names() {
    let site = Site::new(json!({
        "all": { "limits": { "maxGpus": 0, "maxCpu": 1 } }, "staff": { "priority": 1, "limits": { "maxGpus": 2 } },
    }));
    site.create(&limited(json!({ "nvidia.com/gpu": "2" })));
    assert_holds(&site.refusal(&limited(json!({ "cpu": "2" }))), "PodRule all");
}

#[test]
fn limits_can_be_required_of_pods_but_not_of_templates() {
    let site = Site::new(json!({ "r": { "limits": { "maxMemory": "1Gi", "requireLimits": true } } }));
    for limits in [json!({ "cpu": "1" }), json!({ "memory": "0" })] {
        assert_holds(&site.refusal(&limited(limits)), "container main has no memory limit");
    }
    site.create(&limited(json!({ "memory": "1Gi" })));
    site.create(&workload("Deployment", pod(json!({}))));
}

#[test]
fn a_pod_older_than_its_rule_can_change_but_not_for_the_worse() {
    let sized = |cpu: &str| json!({ "spec": { "containers": [{ "name": "main", "image": "old", "resources": { "limits": { "cpu": cpu } } }] } });
    let (site, old) = (small(), pod(sized("4")));
    site.review(&["alice"], &pod(sized("3")), &old).unwrap();
    assert_holds(&site.review(&["alice"], &pod(sized("5")), &old).unwrap_err(), "5 CPUs");
}
