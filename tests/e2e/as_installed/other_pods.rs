//! Pods that ask for a GPU in another way than through Slurm.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use crate::support::*;

const LABEL: &str = "k8s-slurm-injector/injection: enabled";
const DRA: &str = "resource.k8s.io/v1";

/// As a device plugin would.
fn advertise_gpus(lab: &Lab, node: &str) {
    let amounts = |gpus: Value| json!({ "status": { "capacity": { "nvidia.com/gpu": gpus }, "allocatable": { "nvidia.com/gpu": gpus } } });
    patch_node(
        lab,
        &format!("{node}/status"),
        amounts("4".into()),
        amounts(Value::Null),
    );
}

/// The template `NAME`, of a class whose name tells nothing. Returns the part of a pod's spec that uses it.
fn claim(lab: &Lab, name: &str, driver: &str) -> Value {
    let class = format!("{}-{name}", lab.namespace);
    let selectors = json!([{ "cel": { "expression": format!("device.driver == '{driver}'") } }]);
    let requests = json!([{ "name": "one", "exactly": { "deviceClassName": class } }]);
    lab.apply(&json!({ "apiVersion": "v1", "kind": "List", "items": [
        { "apiVersion": DRA, "kind": "DeviceClass", "metadata": { "name": class }, "spec": { "selectors": selectors } },
        { "apiVersion": DRA, "kind": "ResourceClaimTemplate", "metadata": { "name": name }, "spec": { "spec": { "devices": { "requests": requests } } } },
    ] }));
    lab.afterwards(move || {
        drop(request(
            "DELETE",
            &format!("/apis/{DRA}/deviceclasses/{class}"),
            &Value::Null,
        ))
    });
    json!({ "resourceClaims": [{ "name": "device", "resourceClaimTemplateName": name }] })
}

fn plain(name: &str) -> PodSpec {
    pod(name).unlabelled()
}

pub fn stay_off_slurms_gpus_by_every_road(lab: &Lab) {
    advertise_gpus(lab, "node1");
    let batch = lab.occupy("node1", 4);
    let cdi = json!({ "metadata": { "annotations": { "cdi.k8s.io/x": "nvidia.com/gpu=0" } } });
    let variable = json!({ "env": [{ "name": "NVIDIA_VISIBLE_DEVICES", "value": "0" }] });
    let own_file = json!({ "volumes": [{ "name": "v", "hostPath": { "path": "/dev/nvidia0" } }] });
    let mount = json!({ "volumeMounts": [{ "name": "v", "mountPath": "/run/nvidia-container-devices/0" }] });
    let limit = |name: &str| plain("p").container(json!({ "resources": { "limits": { name: "1" } } }));
    let has_claims = lab.has_kubernetes(34, "an unlabelled pod's resource claim");
    let by_claim = has_claims.then(|| plain("p").spec(claim(lab, "fast", "gpu.nvidia.com")));
    for spec in by_claim.into_iter().chain([
        plain("p").gpus(1),
        plain("p").gpus(1).key("injection", "disabled"),
        limit("nvidia.com/mig-1g.5gb"),
        limit("amd.com/gpu"),
        limit("deviceclass.resource.kubernetes.io/mig.nvidia.com"),
        plain("p").merge(cdi.clone()),
        plain("p").container(variable.clone()),
        plain("p").spec(own_file.clone()),
        plain("p")
            .spec(json!({ "volumes": [{ "name": "v" }] }))
            .container(mount),
    ]) {
        let made = lab.dry_run(&spec);
        assert!(
            made.warnings.contains(LABEL) && made.text.contains("slurm-shared"),
            "{spec:?}: {made:?}"
        );
        let refusal = lab.dry_run(&spec.spec(json!({ "nodeName": "node1" }))).refusal();
        assert!(
            refusal.contains("cannot run on node1") && refusal.contains(LABEL),
            "{refusal}"
        );
    }
    let exporter = plain("p").spec(own_file).container(variable.clone());
    let by_claim = has_claims.then(|| plain("p").spec(claim(lab, "nic", "dra.net")));
    for spec in by_claim.into_iter().chain([
        plain("p"),
        exporter
            .clone()
            .container(json!({ "securityContext": { "privileged": true } })),
        exporter.container(json!({ "securityContext": { "capabilities": { "add": ["SYS_ADMIN"] } } })),
    ]) {
        let made = lab.dry_run(&spec.on("node1"));
        assert!(
            made.is_ok() && made.warnings.is_empty() && !made.text.contains("affinity"),
            "{made:?}"
        );
    }
    let exempt = request(
        "POST",
        "/api/v1/namespaces/kube-public/pods?dryRun=All",
        &plain("p").gpus(1).on("node1").json,
    );
    assert!(exempt.is_ok() && !exempt.text.contains("affinity"), "{exempt:?}");

    let told = lab.apply(&plain("train").gpus(1).job(json!({})));
    assert!(told.contains(LABEL), "{told}");
    let waiting = lab.await_pods(1).remove(0);
    let scheduler_says = || waiting.field("/status/conditions/0/message");
    until("no node suits it", scheduler_says, |why| {
        why.contains("didn't match Pod's node affinity")
    });
    assert!(waiting.annotation("reason").contains(LABEL));

    let bystander = lab.create(&plain("bystander").on("node1"));
    assert!(request("PATCH", &bystander.path, &cdi).refusal().contains(LABEL));
    let mut debugger = json!({ "name": "debug", "image": "lab.local/busybox:1" });
    debugger["env"] = variable["env"].clone();
    let added = json!({ "spec": { "ephemeralContainers": [debugger] } });
    assert!(
        request("PATCH", &format!("{}/ephemeralcontainers", bystander.path), &added)
            .refusal()
            .contains(LABEL)
    );
    run(&format!("scancel {batch}"));
}

pub fn outlive_their_nodes_return_to_slurm_and_doctor_names_them(lab: &Lab) {
    let is_shared = || node_label("node2", "slurm-shared");
    let slurm_name =
        |name: Value| json!({ "metadata": { "annotations": { format!("{NAME}/slurm-node-name"): name } } });
    advertise_gpus(lab, "node2");
    patch_node(lab, "node2", slurm_name("unknown".into()), slurm_name(Value::Null));
    until("node2 is outside Slurm", is_shared, String::is_empty);
    let in_zone =
        json!({ "nodeSelectorTerms": [{ "matchExpressions": [{ "key": "zone", "operator": "DoesNotExist" }] }] });
    let affinity =
        json!({ "affinity": { "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": in_zone } } });
    let manifest = plain("early").gpus(4).spec(affinity).json;
    lab.apply(&manifest);
    let early = lab.await_pods(1).remove(0);
    early.await_start();
    lab.apply(&manifest);
    let mut spec = plain("daemon").json["spec"].take();
    let env = spec["containers"][0]["env"].as_array_mut().unwrap();
    env.push(json!({ "name": "NVIDIA_VISIBLE_DEVICES", "value": "0" }));
    (spec["restartPolicy"], spec["nodeSelector"]) = ("Always".into(), json!({ "kubernetes.io/hostname": "node2" }));
    let labels = json!({ "app": "daemon" });
    let told = lab.apply(&json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": { "name": "daemon" },
        "spec": { "selector": { "matchLabels": labels }, "template": { "metadata": { "labels": labels }, "spec": spec } },
    }));
    assert!(told.contains(LABEL), "{told}");
    let daemon = lab.await_pods(2).into_iter().find(|pod| pod.uid != early.uid).unwrap();
    daemon.await_start();
    let late = lab.create(&plain("late").gpus(4));

    assert!(request("PATCH", "/api/v1/nodes/node2", &slurm_name(Value::Null)).is_ok());
    until("node2 is shared", is_shared, |label| label == "true");
    restart_kubelet(lab, "node2");
    for pod in [&early, &daemon] {
        assert!(pod.field("/status/phase") == "Running" && pod.app_runs());
    }
    lab.kubectl("delete daemonset daemon");
    daemon.await_deleted();
    let told = doctor_says(lab, "--no-trial", "other-pods");
    assert!(
        told.starts_with("fail") && told.contains("/early has one on node2") && !told.contains("late"),
        "{told}"
    );
    early.delete();
    early.await_deleted();
    throughout(3, "the pod that waited stays off the node", || late.node().is_empty());
    assert!(doctor_says(lab, "--no-trial", "other-pods").starts_with("pass"));
}

pub fn a_labelled_pod_may_claim_any_device_but_a_gpu(lab: &Lab) {
    if !lab.has_kubernetes(34, "a labelled pod's resource claims") {
        return;
    }
    let for_a_gpu = pod("p").spec(claim(lab, "fast", "gpu.nvidia.com"));
    let refusal = lab.dry_run(&for_a_gpu).refusal();
    assert!(
        refusal.contains("ResourceClaimTemplate fast could give the pod a GPU"),
        "{refusal}"
    );
    assert!(
        lab.try_apply(&for_a_gpu.job(json!({})))
            .unwrap_err()
            .contains("could give the pod a GPU")
    );
    assert!(lab.dry_run(&pod("p").spec(claim(lab, "nic", "dra.net"))).is_ok());
    let unknown = json!({ "resourceClaims": [{ "name": "device", "resourceClaimName": "later" }] });
    assert!(
        lab.dry_run(&pod("p").spec(unknown))
            .refusal()
            .contains("does not exist yet")
    );
}
