//! The guard of the shared nodes.

use super::*;

fn guarded(specs: Value) -> Site {
    let mut site = Site::with_flags(specs, &["--guard-taint=shared=yes:NoSchedule"]);
    for (name, taint) in [("gpu1", "shared"), ("cpu1", "other")] {
        let taints = serde_json::from_value(json!([{ "key": taint, "effect": "NoSchedule" }])).unwrap();
        site.nodes.insert(
            name.into(),
            Arc::new(Node {
                name: name.into(),
                taints,
                ..Node::default()
            }),
        );
    }
    site
}

#[test]
fn only_a_node_with_the_taint_is_guarded_and_not_from_a_system_namespace() {
    let (mut site, on) = (guarded(json!({})), |node: &str| {
        pod(json!({ "spec": { "nodeName": node } }))
    });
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
    assert_eq!(
        made["spec"]["tolerations"],
        json!([{ "key": "shared", "operator": "Exists" }])
    );
    let mount = json!({ "name": "v", "mountPath": "/var/run/nvidia-container-devices/all" });
    for fields in [
        json!({ "spec": { "resourceClaims": [{ "name": "gpu" }] } }),
        annotated("cdi.k8s.io/x"),
        annotated("nvidia.cdi.k8s.io/container.main"),
        annotated("nvidia.cdi.k8s.io"),
        annotated("devices.nri.io/pod"),
        annotated("cdi-devices.noderesource.dev/pod"),
        annotated("io.kubernetes.cri-o.Devices"),
        main(json!({ "volumeMounts": [mount] })),
        main(json!({ "resources": { "limits": { "deviceclass.resource.kubernetes.io/fast.example.com": "1" } } })),
        main(json!({ "resources": { "limits": { "gpu.intel.com/i915": "1" } } })),
        main(json!({ "resources": { "limits": { "volcano.sh/vgpu-number": "1" } } })),
        main(json!({ "env": [{ "name": "DOCKER_RESOURCE_GPU", "value": "all" }] })),
        main(json!({ "securityContext": { "privileged": true } })),
        host_path("/dev"),
        host_path("//dev/./nvidia0"),
    ] {
        assert_holds(
            &site.refusal(&merged(injected.clone(), fields.clone())),
            "a GPU that Slurm did not grant",
        );
        assert_holds(
            &site
                .review(&["alice"], &merged(made.clone(), fields), &made)
                .unwrap_err(),
            "did not grant",
        );
    }
    for harmless in [
        annotated("cdi.k8s.io.example.com/x"),
        limited(json!({ "nvidia.com/gpu": "1", "rdma/hca": "1" })),
        host_path("/dev/shm"),
    ] {
        site.create(&merged(injected.clone(), harmless));
    }
}

#[test]
fn a_pod_older_than_the_guard_keeps_its_way_and_gains_no_other() {
    let site = guarded(json!({}));
    let old = merged(
        site.create(&keyed(&[("injection", "enabled")])).object,
        host_path("/dev"),
    );
    assert!(
        site.review(&["alice"], &merged(old.clone(), annotated("note")), &old)
            .is_ok()
    );
    assert!(
        site.review(&["alice"], &merged(old.clone(), annotated("cdi.k8s.io/x")), &old)
            .is_err()
    );
}

#[test]
fn the_swarm_variable_of_an_image_is_overridden_by_the_grant() {
    let with_gpu = limited(json!({ "nvidia.com/gpu": "1" }))["spec"]["containers"][0].take();
    let containers = json!([with_gpu, { "name": "other" }]);
    let pod = merged(
        keyed(&[("injection", "enabled")]),
        json!({ "spec": { "containers": containers } }),
    );
    for container in guarded(json!({})).create(&pod).object["spec"]["containers"]
        .as_array()
        .unwrap()
    {
        let variable = |name: &str| {
            container["env"]
                .as_array()
                .unwrap()
                .iter()
                .find(|it| it["name"] == name)
                .unwrap()
        };
        let source = |name| merged(variable(name).clone(), json!({ "name": null }));
        assert_eq!(source("DOCKER_RESOURCE_GPU"), source("NVIDIA_VISIBLE_DEVICES"));
    }
}

#[test]
fn a_gpu_by_its_device_class_is_a_gpu() {
    let by_class = |class: &str| limited(json!({ format!("deviceclass.resource.kubernetes.io/{class}"): "1" }));
    assert_holds(
        &guarded(json!({})).refusal(&by_class("gpu.nvidia.com")),
        "asks for 1 GPU",
    );
    let capped = Site::new(json!({ "r": { "limits": { "maxGpus": 1 } } }));
    assert_holds(&capped.refusal(&by_class("fast.example.com")), "cannot be counted");
}

#[test]
fn with_no_taint_an_injected_pod_is_refused_only_what_serves_nothing_but_a_gpu() {
    let (site, injected) = (Site::new(json!({})), keyed(&[("injection", "enabled")]));
    for fields in [
        json!({ "spec": { "resourceClaims": [{ "name": "gpu", "resourceClaimName": "any" }] } }),
        annotated("cdi.k8s.io/x"),
        limited(json!({ "gpu.intel.com/i915": "1" })),
        host_path("//dev/./nvidia0"),
    ] {
        assert_holds(
            &site.refusal(&merged(injected.clone(), fields)),
            "a GPU that Slurm did not grant",
        );
    }
    let fuse = json!({ "metadata": { "annotations": { "io.kubernetes.cri-o.Devices": "/dev/fuse" } } });
    for harmless in [fuse, host_path("/dev"), host_path("/dev/drizzle")] {
        site.create(&merged(injected.clone(), harmless));
    }
}

#[test]
fn cuda_in_a_privileged_container_is_held_to_the_grant() {
    let privileged = main(json!({
        "securityContext": { "privileged": true }, "env": [{ "name": "CUDA_VISIBLE_DEVICES", "value": "0" }],
    }));
    for (gpus, source) in [("2", "gpus.0-1.plain']"), ("0", "gpus.none']")] {
        let pod = merged(keyed(&[("injection", "enabled"), ("ngpus", gpus)]), privileged.clone());
        let made = Site::with_flags(json!({}), &["--gpu-device-prefix=a/b="]).create(&pod);
        let env = made.object["spec"]["containers"][0]["env"].as_array().unwrap();
        let cuda = Vec::from_iter(env.iter().filter(|it| it["name"] == "CUDA_VISIBLE_DEVICES"));
        assert_holds(&json!(cuda).to_string(), source);
        assert!(cuda.len() == 1 && made.warnings.contains("can open every GPU"));
    }
}

#[test]
fn a_pod_that_was_kept_off_loses_that_with_the_label_and_the_flag_keeps_none_off() {
    let asking = limited(json!({ "nvidia.com/gpu": "1" }));
    let site = Site::new(json!({}));
    let kept_off = site.create(&asking).object;
    assert_holds(&kept_off["spec"]["affinity"].to_string(), "slurm-shared");
    for kind in ["Deployment", "StatefulSet", "DaemonSet", "Job"] {
        assert_holds(&site.create(&workload(kind, asking.clone())).warnings, "injection");
    }
    let labelled = json!({ "metadata": { "labels": { "k8s-slurm-injector/injection": "enabled" } } });
    let copy = site.create(&merged(kept_off, labelled)).object.to_string();
    assert!(!copy.contains("slurm-shared") && !copy.contains("slurm-spared") && !copy.contains("outside Slurm"));
    let lenient = Site::with_flags(json!({}), &["--allow-uninjected-gpus"]);
    assert_eq!(lenient.create(&asking).object, asking);
}

fn annotated(name: &str) -> Value {
    json!({ "metadata": { "annotations": { name: "nvidia.com/gpu=all" } } })
}

fn main(fields: Value) -> Value {
    json!({ "spec": { "containers": [merged(json!({ "name": "main" }), fields)] } })
}

fn host_path(path: &str) -> Value {
    json!({ "spec": { "volumes": [{ "name": "v", "hostPath": { "path": path } }] } })
}
