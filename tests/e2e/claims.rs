//! GPUs that come through a DRA driver. Only node1 has one.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use crate::support::*;

const DRA: &str = "resource.k8s.io/v1";

/// It has no runtime of NVIDIA's.
fn without_runtime(lab: &Lab, name: &str) -> PodSpec {
    lab.apply(&json!({ "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": { "name": "plain" }, "handler": "plain" }));
    pod(name).app(App::Listing).spec(json!({ "runtimeClassName": "plain" }))
}

fn claims(lab: &Lab) -> Vec<Value> {
    items(&lab.path(&format!("apis/{DRA}"), "resourceclaims"))
}

#[test]
fn a_claim_has_the_granted_gpu_within_its_quota_and_goes_with_its_job() {
    let lab = Lab::alone();
    if !lab.offer_gpu_template() {
        return;
    }
    lab.kubectl("create quota one --hard gpu.nvidia.com.deviceclass.resource.k8s.io/devices=1");
    let batch = lab.occupy("node1", 2);
    lab.apply(&without_runtime(&lab, "first").claiming().json);
    let first = lab.await_pods(1).remove(0);
    assert_eq!(first.await_start(), "/dev/nvidia2");
    assert!(
        claims(&lab)[0]["spec"]["devices"]["config"]
            .to_string()
            .contains("GpuConfig")
    );
    lab.apply(&without_runtime(&lab, "first").claiming().json);

    let second = lab.create(&without_runtime(&lab, "second").claiming());
    second.await_annotation("reason", "allows 1 of gpu.nvidia.com");
    let overlaps = format!("! {}", first.app_check());
    let next = lab.submit("--nodelist node1 --gres gpu:2", &overlaps);
    run(&format!("scancel {}", first.job()));
    assert_no_overlap(&lab, next);
    first.await_phase("Failed");
    assert!(["/dev/nvidia2", "/dev/nvidia3"].contains(&&*second.await_start()));
    assert_eq!((claims(&lab).len(), &*lab.job_field(batch, "JobState")), (1, "RUNNING"));
    second.delete();
    until("no claim is left", || claims(&lab), Vec::is_empty);
}

#[test]
fn a_gang_has_its_gpus_by_uuid_though_a_tenant_made_a_claim_of_our_name() {
    let lab = Lab::alone();
    if !lab.offer_gpu_template() {
        return;
    }
    lab.show_gpu_uuids();
    lab.remove_agent();
    lab.occupy("node1", 2);
    let member = |name| {
        let keys = [("gang", "g"), ("gang-size", "2"), ("gang-pods-per-node", "2")];
        keys.iter()
            .fold(without_runtime(&lab, name).claiming(), |spec, (key, value)| {
                spec.key(key, value)
            })
    };
    let first = lab.create(&member("a"));
    let requests = json!([{ "name": "gpu", "exactly": { "deviceClassName": "gpu.nvidia.com" } }]);
    lab.apply(&json!({
        "apiVersion": DRA, "kind": "ResourceClaim", "spec": { "devices": { "requests": requests } },
        "metadata": { "name": first.field("/spec/resourceClaims/0/resourceClaimName") },
    }));
    let second = lab.create(&member("b"));
    assert_eq!(
        [first.await_start(), second.await_start()],
        ["/dev/nvidia2", "/dev/nvidia3"]
    );
    second.delete();
    second.await_deleted();
    assert_eq!(lab.create(&member("c")).await_start(), "/dev/nvidia3");
}

#[test]
fn a_plain_gpu_comes_by_a_claim_where_the_shared_nodes_have_the_driver() {
    let lab = Lab::alone();
    if !lab.offer_gpu_template() {
        return;
    }
    lab.share_only_node1();
    lab.remove_agent();
    lab.occupy("node1", 2);
    let plain = without_runtime(&lab, "plain").gpus(1);
    lab.apply(&plain.json);
    assert_eq!(lab.await_pods(1)[0].await_start(), "/dev/nvidia2");
    lab.apply(&plain.json);
    assert!(
        doctor_says(&lab, "--no-trial", "gpu-setup")
            .contains("node1: a DRA driver. A GPU that is asked for as a resource goes by a claim")
    );
}

#[test]
fn of_two_pods_that_start_together_the_one_without_room_in_kubernetes_waits() {
    let lab = Lab::alone();
    if !lab.offer_gpu_template() {
        return;
    }
    let cpus = |spec: PodSpec, count: u32| spec.container(json!({ "resources": { "requests": { "cpu": count } } }));
    let batch = lab.occupy("node1", 4);
    lab.create(&cpus(pod("outside").unlabelled().on("node1"), 50))
        .await_start();
    let pods = ["a", "b"].map(|name| lab.create(&cpus(without_runtime(&lab, name).claiming(), 8)));
    pods.iter().for_each(|pod| _ = pod.job());
    run(&format!("scancel {batch}"));
    let granted = || pods.iter().position(|pod| !pod.annotation("granted").is_empty());
    let first = until("one has its grant", granted, Option::is_some).unwrap();
    assert_eq!(pods[1 - first].annotation("pinned"), "");
    pods[first].delete();
    pods[1 - first].await_start();
}
