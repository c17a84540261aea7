//! The lab's own claims, shards and slices.

use serde_json::{Value, json};
use slurm_injector_tests::*;

const DRA: &str = "resource.k8s.io/v1";
const LIST_FILES: &str = "echo started $(find /dev -name 'nvidia*' -type c | sort); exec sleep 600";

fn with_claim(lab: &Lab, name: &str, uuid: &str) -> PodSpec {
    let expression = format!("device.attributes['gpu.nvidia.com'].uuid == '{uuid}'");
    let exactly =
        json!({ "deviceClassName": "gpu.nvidia.com", "selectors": [{ "cel": { "expression": expression } }] });
    lab.apply(&json!({
        "apiVersion": DRA, "kind": "ResourceClaim", "metadata": { "name": name },
        "spec": { "devices": { "requests": [{ "name": "gpu", "exactly": exactly }] } },
    }));
    let claims = json!([{ "name": "gpu", "resourceClaimName": name }]);
    pod(name)
        .unlabelled()
        .script(LIST_FILES)
        .spec(json!({ "resourceClaims": claims, "terminationGracePeriodSeconds": 1 }))
        .container(json!({ "resources": { "claims": [{ "name": "gpu" }] } }))
}

#[test]
fn a_claim_gets_the_gpu_with_its_uuid_and_keeps_it_from_another_claim() {
    let lab = Lab::alone();
    if !lab.has_kubernetes(34, "the DRA driver") {
        return;
    }
    lab.configure(&["SLURM_INJECTOR_ALLOW_UNINJECTED_GPUS=true"]);
    lab.show_gpu_uuids();
    let uuid = on("node1", "grep -o 'GPU-.*' /proc/driver/nvidia/gpus/*02:00.0/*");
    // A kubelet that starts deletes its node's ResourceSlices.
    restart(&["node1-kubelet"]);
    let first = lab.create(&with_claim(&lab, "first", &uuid));
    assert_eq!(first.await_start(), "/dev/nvidia2");

    // kube-scheduler would not allocate it twice.
    restart(&["node1-dra"]);
    let second = with_claim(&lab, "second", &uuid);
    let claims = lab.path(&format!("apis/{DRA}"), "resourceclaims");
    let mut status: Value = get(&format!("{claims}/first"))["status"].take();
    status["reservedFor"].take();
    let path = format!("{claims}/second/status");
    assert!(request("PATCH", &path, &json!({ "status": status })).is_ok());
    lab.create(&second);
    let is_refused = |events: &String| events.contains("gpu-2 is prepared for another claim");
    until("the driver refuses", || lab.events(), is_refused);

    lab.kubectl("delete pods second first");
    until(
        "nothing is prepared",
        || on("node1", "ls /run/cdi"),
        |files| !files.contains("claim"),
    );
}

#[test]
fn a_batch_job_gets_shards_of_one_gpu() {
    let lab = Lab::alone();
    lab.shard_gpus();
    for (node, gres) in [("node1", "shard:2"), ("node2", "shard:a100:2")] {
        let check = r#"[ "$SLURM_SHARDS_ON_NODE" = 2 ] && [ "$(find /run/gpu -type c -readable | wc -l)" = 1 ]"#;
        lab.await_job(
            lab.submit(&format!("--nodelist {node} --gres {gres}"), check),
            "COMPLETED",
        );
    }
}

#[test]
fn a_batch_job_gets_one_slice_and_a_pod_the_other() {
    for node in ["node1", "node2"] {
        let lab = Lab::alone();
        let [first, _] = lab.slice_last_gpu(node);
        let script = "echo $CUDA_VISIBLE_DEVICES >/tmp/slice-$SLURM_JOB_ID; exec sleep 600";
        let job = lab.submit(&format!("--nodelist {node} --gres gpu:1g.5gb:1"), script);
        let told = || try_on(node, &format!("grep . /tmp/slice-{job}"));
        assert_eq!(eventually("the job runs", told), first);
        let pod = lab.create(&pod("p").key("gres", "gpu:1g.5gb:1").on(node).script(LIST_FILES));
        assert_eq!(pod.await_start(), "/dev/nvidia-caps/nvidia-cap32 /dev/nvidia3");
    }
}
