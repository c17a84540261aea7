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
fn a_pods_terms_are_not_multiplied_by_its_partitions() {
    let partitions = Vec::from_iter((0..102).map(|number| format!("p{number}"))).join(",");
    assert_eq!(
        terms(
            &unchecked()
                .create(&with_terms(pod(&[("partition", &partitions)]), 3, "a"))
                .unwrap()
                .object
        ),
        3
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
