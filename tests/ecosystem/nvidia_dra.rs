//! NVIDIA's DRA driver, and no other way to a GPU.

use serde_json::json;

use crate::nvidia::*;

#[test]
fn a_pod_outside_slurm_that_is_allowed_gpus_gets_the_one_that_its_claim_selects() {
    let lab = Site::dra_driver().with_shards().with_minors([2, 3, 0, 1]).set_up();
    let devices = published_devices();
    let uuids = devices.iter().map(|device| &device["attributes"]["uuid"]["string"]);
    let mut uuids: Vec<_> = uuids.map(|uuid| uuid.as_str().unwrap()).collect();
    uuids.sort_unstable();
    assert_eq!(uuids, [0, 1, 2, 3].map(uuid));

    lab.configure(&["SLURM_INJECTOR_ALLOW_UNINJECTED_GPUS=true"]);
    let expression = format!("device.attributes['gpu.nvidia.com'].uuid == '{}'", uuid(2));
    let exactly =
        json!({ "deviceClassName": "gpu.nvidia.com", "selectors": [{ "cel": { "expression": expression } }] });
    lab.apply(&json!({
        "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": { "name": "gpu" },
        "spec": { "spec": { "devices": { "requests": [{ "name": "gpu", "exactly": exactly }] } } },
    }));
    let claimant = lister("claimant")
        .unlabelled()
        .spec(json!({ "resourceClaims": [{ "name": "gpu", "resourceClaimTemplateName": "gpu" }] }))
        .container(json!({ "resources": { "claims": [{ "name": "gpu" }] } }));
    assert_eq!(lab.create(&claimant).await_start(), "/dev/nvidia2");
    assert_eq!(lab.create(&lister("cuda").unlabelled()).await_start(), "");
}
