//! The guard of the shared nodes.

use super::*;

fn guarded(specs: Value) -> Site {
    let mut site = Site::with_flags(specs, &["--guard-taint=shared=yes:NoSchedule"]);
    for (name, taint) in [("gpu1", "shared"), ("cpu1", "other")] {
        let taints = serde_json::from_value(json!([{ "key": taint, "effect": "NoSchedule" }])).unwrap();
        site.nodes.insert(name.into(), Arc::new(Node { name: name.into(), taints, ..Node::default() }));
    }
    site
}

#[test]
fn only_a_node_with_the_taint_is_guarded_and_not_from_a_system_namespace() {
    let (mut site, on) = (guarded(json!({})), |node: &str| pod(json!({ "spec": { "nodeName": node } })));
    site.create(&on("cpu1"));
    assert_holds(&site.refusal(&on("gpu1")), "names the node gpu1");
    site.namespace = "gpu-operator";
    site.create(&on("gpu1"));
}

#[test]
fn neither_our_mark_nor_a_rules_toleration_gets_a_pod_past() {
    let mut marked = limited(json!({ "amd.com/gpu": "1" }));
    marked["metadata"]["labels"] = json!({ "k8s-slurm-injector/status": "injected" });
    assert_holds(&guarded(json!({})).refusal(&marked), "asks for 1 GPU");
    let site = guarded(json!({ "r": { "tolerations": [{ "key": "shared", "operator": "Exists" }] } }));
    assert_holds(&site.refusal(&pod(json!({}))), "tolerates the taint shared");
}

#[test]
fn an_injected_pod_is_let_in_with_no_other_way_to_a_gpu() {
    let (site, injected) = (guarded(json!({})), keyed(&[("injection", "enabled")]));
    let made = site.create(&injected).object;
    assert_eq!(made["spec"]["tolerations"], json!([{ "key": "shared", "operator": "Exists" }]));
    let mount = json!({ "name": "v", "mountPath": "/var/run/nvidia-container-devices/all" });
    for fields in [
        json!({ "spec": { "resourceClaims": [{ "name": "gpu" }] } }),
        json!({ "metadata": { "annotations": { "cdi.k8s.io/x": "nvidia.com/gpu=all" } } }),
        json!({ "spec": { "containers": [{ "name": "main", "volumeMounts": [mount] }] } }),
    ] {
        assert_holds(&site.refusal(&merged(injected.clone(), fields.clone())), "a GPU that Slurm did not grant");
        assert_holds(&site.review(&["alice"], &merged(made.clone(), fields), &made).unwrap_err(), "did not grant");
    }
}
