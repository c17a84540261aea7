//! GPUs that are asked for by ResourceClaimTemplates, or that a DRA driver hands over.

use std::sync::Arc;

use common::api::keys::node as label;
use common::api::request::Mode;
use serde_json::{Value, json};

use crate::site::*;

fn exactly(name: &str, fields: Value) -> Value {
    json!({ "name": name, "exactly": merged(json!({ "deviceClassName": "gpu.nvidia.com" }), fields) })
}

fn site_with(flags: &[&str], devices: Value) -> Site {
    let mut site = Site::new(flags);
    site.claims
        .templates
        .insert("gpus".into(), json!({ "spec": { "devices": devices } }));
    site
}

fn site(flags: &[&str]) -> Site {
    let nic = exactly("nic", json!({ "deviceClassName": "net" }));
    site_with(
        flags,
        json!({ "requests": [exactly("one", json!({})), nic, exactly("two", json!({ "count": 2 }))] }),
    )
}

fn claiming(keys: &[(&str, &str)]) -> Value {
    let container = |name, claims| json!({ "name": name, "resources": { "claims": claims } });
    let spec = json!({
        "resourceClaims": [{ "name": "own", "resourceClaimTemplateName": "gpus" }],
        "containers": [
            container("all", json!([{ "name": "own" }])),
            container("some", json!([{ "name": "own", "request": "two" }])),
            { "name": "none" },
        ],
    });
    merged(pod(keys), json!({ "spec": spec }))
}

fn variable<'a>(container: &'a Value, name: &str) -> &'a Value {
    container["env"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["name"] == name)
        .unwrap()
}

#[test]
fn a_template_becomes_a_request_to_slurm_and_a_claim_that_is_yet_to_be_made() {
    let admitted = site(&["--runtime-class=nvidia", "--guard-taint=shared"])
        .create(&claiming(&[]))
        .unwrap();
    let (request, spec) = (admitted.request(), &admitted.object["spec"]);
    let gpus = request.gpus.as_ref().unwrap();
    assert_eq!((request.mode, gpus.gres.to_string()), (Mode::Slurm, "gpu:3".into()));
    assert_eq!(
        gpus.claims[0].requests,
        [("one".into(), 0..1), ("two".into(), 1..3)].into()
    );
    let shares = gpus
        .shares
        .iter()
        .map(|(name, share)| (name.as_str(), share.first, share.count));
    assert_eq!(Vec::from_iter(shares), [("all", 0, 3), ("some", 1, 2)]);
    assert_eq!(
        spec["resourceClaims"],
        json!([{ "name": "own", "resourceClaimName": "slurm-1-0" }])
    );
    assert_eq!(
        variable(&spec["containers"][0], "NVIDIA_VISIBLE_DEVICES")["value"],
        "void"
    );
    assert!(spec["runtimeClassName"].is_null() && spec["schedulingGates"].is_array());
}

#[test]
fn a_class_gives_its_type_and_a_named_node_stays() {
    let site = site(&["--gpu-device-classes=gpu.nvidia.com=gpu:a100"]);
    let manual = claiming(&[("node-specification-mode", "manual"), ("node", "node1")]);
    let admitted = site.create(&manual).unwrap();
    assert_eq!(admitted.request().gpus.unwrap().gres.to_string(), "gpu:a100:3");
    assert!(admitted.object["spec"]["affinity"].to_string().contains("node1"));
    assert!(admitted.object["spec"]["schedulingGates"].is_array());
}

#[test]
fn what_slurm_cannot_honour_is_refused_by_name() {
    let requests = |fields| json!({ "requests": [exactly("gpu", fields)] });
    for (devices, name) in [
        (requests(json!({ "allocationMode": "All" })), "allocationMode: All"),
        (requests(json!({ "selectors": [{ "cel": {} }] })), "gpu-type"),
        (requests(json!({ "adminAccess": true })), "adminAccess"),
        (requests(json!({ "capacity": {} })), "capacity"),
        (requests(json!({ "count": 1_u64 << 32 })), "use 1 to 32"),
        (
            merged(requests(json!({})), json!({ "constraints": [{}] })),
            "constraints",
        ),
        (
            json!({ "requests": [{ "firstAvailable": [{ "deviceClassName": "gpu.nvidia.com" }] }] }),
            "firstAvailable",
        ),
    ] {
        let refusal = site_with(&[], devices).create(&claiming(&[])).unwrap_err();
        assert!(
            refusal.contains("the ResourceClaimTemplate gpus") && refusal.contains(name),
            "{refusal}"
        );
    }
    let shared = json!({ "spec": { "resourceClaims": [{ "name": "own", "resourceClaimName": "gpus" }] } });
    for (pod, words) in [
        (merged(claiming(&[]), shared), "pods cannot share a claim"),
        (
            merged(claiming(&[]), json!({ "spec": { "nodeName": "node1" } })),
            "use a nodeSelector",
        ),
        (claiming(&[("ngpus", "4")]), "ask for all of them by the claim"),
        (claiming(&[("gres", "shard:1")]), "shards and for whole GPUs"),
        (
            limited(claiming(&[]), json!({ "nvidia.com/gpu": "1" })),
            "ask for all of them by the claim",
        ),
    ] {
        let refusal = site(&[]).create(&pod).unwrap_err();
        assert!(refusal.contains(words), "{refusal}");
    }
}

#[test]
fn a_workload_whose_pods_would_all_be_refused_is_refused() {
    let bound = merged(claiming(&[]), json!({ "spec": { "nodeName": "node1" } }));
    let deployment = json!({ "kind": "Deployment", "spec": { "template": bound } });
    assert!(
        site(&[])
            .create(&deployment)
            .unwrap_err()
            .contains("use a nodeSelector")
    );
    let sliced = Site {
        claims: site(&[]).claims,
        ..Site::with_slices(&[])
    };
    let refusal = sliced.create(&claiming(&[("gpu-type", "1g.5gb")])).unwrap_err();
    assert!(refusal.contains("has no MIG devices"), "{refusal}");
}

#[test]
fn a_pod_outside_slurm_gains_nothing_by_such_a_template() {
    let admitted = site(&[]).create(&merged(claiming(&[]), json!({ "metadata": { "labels": null } })));
    assert!(admitted.unwrap().warnings[0].contains("only on a node that Slurm does not know"));
}

#[test]
fn a_copy_asks_again_and_a_manifest_can_be_applied_again() {
    let site = site(&[]);
    let stored = site.create(&claiming(&[])).unwrap().object;
    assert_eq!(site.create(&stored).unwrap().object, stored);
    let mut again = stored.clone();
    again["spec"]["resourceClaims"] = claiming(&[])["spec"]["resourceClaims"].take();
    assert_eq!(Site::new(&[]).review("team", &again, &stored).unwrap().object, stored);
}

/// So many of its three nodes have the driver.
fn with_drivers(flags: &[&str], count: usize) -> Site {
    let mut site = Site::new(flags);
    for (place, node) in site.nodes.values_mut().enumerate() {
        let labels = &mut Arc::make_mut(node).labels;
        labels.extend([label::GPUS, label::CPUS].map(|name| (name.into(), "4".into())));
        labels.extend((place < count).then(|| (label::DRA_DRIVER.into(), "true".into())));
    }
    site
}

#[test]
fn a_resource_goes_by_claims_where_most_nodes_have_the_driver() {
    let gpus = |name, count| json!({ "name": name, "resources": { "limits": { "nvidia.com/gpu": count }, "requests": { "nvidia.com/gpu": count } } });
    let spec = json!({ "initContainers": [gpus("early", "2")], "containers": [gpus("a", "1"), gpus("b", "2")] });
    let plain = merged(pod(&[]), json!({ "spec": spec }));
    let site = with_drivers(&[], 2);
    let stored = site.create(&plain).unwrap().object;
    let named = |pointer| {
        Vec::from_iter(
            stored.pointer(pointer).unwrap()["resources"]["claims"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| &it["name"]),
        )
    };
    assert_eq!(named("/spec/initContainers/2"), ["slurm-gpus-0", "slurm-gpus-1"]);
    assert_eq!(named("/spec/containers/0"), ["slurm-gpus-0"]);
    assert_eq!(named("/spec/containers/1"), ["slurm-gpus-1", "slurm-gpus-2"]);
    assert_eq!(site.create(&stored).unwrap().object, stored);
    let elsewhere = merged(pod(&[("ngpus", "1")]), json!({ "spec": { "nodeName": "third" } }));
    assert!(site.create(&elsewhere).unwrap().request().claims().is_empty());
    for site in [
        with_drivers(&[], 1),
        with_drivers(&["--runtime-class=nvidia"], 3),
        with_drivers(&["--gpu-device-classes="], 3),
    ] {
        assert!(site.create(&plain).unwrap().request().claims().is_empty());
    }
}
