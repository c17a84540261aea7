//! A patch grows with the sum of a pod's parts, and past a limit the pod is refused.

use serde_json::{Value, json};

use crate::site::*;

fn with_terms(pod: Value, count: usize, value: &str) -> Value {
    let term =
        |number| json!({ "matchExpressions": [{ "key": format!("k{number}"), "operator": "In", "values": [value] }] });
    let required = json!({ "nodeSelectorTerms": Vec::from_iter((0..count).map(term)) });
    let affinity = json!({ "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": required } });
    merged(pod, json!({ "spec": { "affinity": affinity } }))
}

fn terms(pod: &Value) -> usize {
    let required = &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    required["nodeSelectorTerms"].as_array().unwrap().len()
}

fn unchecked() -> Site {
    let mut site = Site::new(&[]);
    site.cluster = None;
    site
}

#[test]
fn a_partition_counts_once_however_often_it_is_named() {
    let pod = with_terms(pod(&[("partition", &["main"; 102].join(","))]), 1500, "a");
    assert_eq!(terms(&create(&pod).unwrap().object), 1500);
}

#[test]
fn too_many_combinations_are_refused_unless_slurm_picks_the_node() {
    let partitions = Vec::from_iter((0..102).map(|number| format!("p{number}"))).join(",");
    let resources = Vec::from_iter((0..100).map(|number| format!("r{number}"))).join(",");
    for (key, count, value) in [
        (("partition", &*partitions), 1500, 1),
        (("partition", &*partitions), 1, 80_000),
        (("gres", &*resources), 1500, 1),
    ] {
        let [auto, by_slurm] = ["auto", "slurm"].map(|mode| {
            unchecked().create(&with_terms(
                pod(&[key, ("node-specification-mode", mode)]),
                count,
                &"a".repeat(value),
            ))
        });
        assert!(auto.unwrap_err().contains("the limit is 1024 KiB"));
        assert_eq!(terms(&by_slurm.unwrap().object), count);
    }
    assert_eq!(
        terms(
            &unchecked()
                .create(&with_terms(pod(&[("partition", &partitions)]), 3, "a"))
                .unwrap()
                .object
        ),
        306
    );
}

#[test]
fn a_pod_may_have_200_containers() {
    let with = |count| {
        let containers = Vec::from_iter((0..count).map(|number| json!({ "name": format!("c{number}") })));
        create(&merged(pod(&[]), json!({ "spec": { "containers": containers } })))
    };
    assert!(with(200).is_ok());
    assert!(with(201).unwrap_err().contains("the limit is 200"));
}

#[test]
fn a_forged_request_is_not_copied_into_each_container() {
    let gpus = json!({
        "gres": { "name": "gpu", "count": 1 }, "resource": "x".repeat(50_000), "variable": "",
        "shares": { "main": { "first": 0, "count": 1, "asked": 1 } },
    });
    let env = json!([{ "name": "SLURM_SHIM_REQUEST", "value": json!({ "gpus": gpus }).to_string() }]);
    let forged = merged(
        pod(&[]),
        json!({ "spec": { "initContainers": [{ "name": "slurm-shim", "env": env }] } }),
    );
    assert!(create(&forged).unwrap().object.to_string().len() < 20_000);
}
