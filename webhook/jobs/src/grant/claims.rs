//! Makes a pod's ResourceClaims for the GPUs that Slurm granted, and checks what Kubernetes allocated to them.
//!
//! kube-scheduler does the allocating. One that we wrote would not be checked for overlap, and would outlive its pod.

use std::collections::BTreeSet;

use common::api::request::GpuClaim;
use common::api::{Reason, ReasonCode};
use common::k8s::Pod;
use common::k8s::claims::{GROUP, VERSION, api, names_gpus};
use common::k8s::json::{list, text};
use kube::Client;
use kube::api::{DeleteParams, ListParams, PostParams};
use serde_json::{Value, json};

use super::facts::{GrantError, NamedGpus};
use crate::step::Grant;

/// A GPU in a ResourceSlice.
#[derive(Debug, Clone, PartialEq, Eq)]
struct Device {
    driver: String,
    pool: String,
    name: String,
    uuid: String,
}

/// Before the pod leaves its gate.
pub async fn make(client: &Client, grant: &Grant, gpus: &NamedGpus) -> Result<(), GrantError> {
    let (pod, devices) = (&grant.pod, find_devices(client, grant, gpus).await?);
    let claims = api(client, "ResourceClaim", Some(&pod.namespace));
    let failed = |error| failure(grant, error);
    for claim in pod.request.claims() {
        let wanted = object(pod, claim, &devices);
        if let Some(found) = claims.get_opt(&claim.name).await.map_err(failed)? {
            if selectors(&found.data) == selectors(&wanted) && found.metadata.deletion_timestamp.is_none() {
                continue;
            }
            // It is from before the job was requeued, or someone else made it.
            claims
                .delete(&claim.name, &DeleteParams::default())
                .await
                .map_err(failed)?;
        }
        let wanted = serde_json::from_value(wanted).map_err(|error| GrantError::refused(error.to_string()))?;
        claims.create(&PostParams::default(), &wanted).await.map_err(failed)?;
    }
    Ok(())
}

/// Only once the shim runs. The kubelet has prepared the claims by then, so replacing one changes nothing any more.
pub async fn check(client: &Client, grant: &Grant, gpus: &NamedGpus) -> Result<(), GrantError> {
    let (pod, devices) = (&grant.pod, find_devices(client, grant, gpus).await?);
    let claims = api(client, "ResourceClaim", Some(&pod.namespace));
    for claim in pod.request.claims() {
        let found = claims
            .get_opt(&claim.name)
            .await
            .map_err(|error| failure(grant, error))?;
        if !found.is_some_and(|found| has_exactly(&found.data, &pod.uid, claim, &devices)) {
            return Err(GrantError::refused(format!(
                "the ResourceClaim {} does not have the GPUs that Slurm granted: create the pod again, and leave its claim alone",
                claim.name
            )));
        }
    }
    Ok(())
}

fn failure(grant: &Grant, error: kube::Error) -> GrantError {
    match error {
        kube::Error::Api(status) if [400, 403, 422].contains(&status.code) => GrantError::refused(format!(
            "Kubernetes refused the pod's ResourceClaim: {}",
            status.message
        )),
        error => GrantError::Transient(Reason::new(
            ReasonCode::GrantUnreadable,
            format!("cannot claim the GPUs of job {}: {error}", grant.job.id),
        )),
    }
}

/// The pod's GPUs, in order.
async fn find_devices(client: &Client, grant: &Grant, gpus: &NamedGpus) -> Result<Vec<Device>, GrantError> {
    let node = &grant.kubernetes_node;
    let of_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
    let slices = api(client, "ResourceSlice", None).list(&of_node).await;
    let slices = slices.map_err(|error| failure(grant, error))?;
    let published = Vec::from_iter(slices.iter().flat_map(|slice| devices_in(&slice.data["spec"])));
    let own = gpus.names.iter().skip(grant.slot.first_gpu as usize);
    let find = |name: &String| {
        let found = find_device(&published, name, gpus.files.get(name));
        found.cloned().ok_or_else(|| {
            GrantError::refused(format!(
                "no DRA driver on {node} publishes GPU {name}, which Slurm granted: an administrator should compare \
                 `kubectl get resourceslices` with gres.conf"
            ))
        })
    };
    own.take(grant.pod.request.gpu_count() as usize).map(find).collect()
}

fn devices_in(slice: &Value) -> impl Iterator<Item = Device> {
    list(&slice["devices"]).iter().filter_map(|device| {
        Some(Device {
            driver: slice["driver"].as_str()?.to_owned(),
            pool: slice["pool"]["name"].as_str()?.to_owned(),
            name: device["name"].as_str()?.to_owned(),
            uuid: device["attributes"]["uuid"]["string"].as_str()?.to_owned(),
        })
    })
}

/// Where the node shows no UUID, by the device file. NVIDIA's driver calls `/dev/nvidia2` `gpu-2`.
fn find_device<'a>(published: &'a [Device], name: &str, file: Option<&String>) -> Option<&'a Device> {
    let by_file = file.and_then(|file| Some(format!("gpu-{}", file.strip_prefix("nvidia")?)));
    let is_it = |device: &&Device| {
        device.uuid == name || (device.driver == "gpu.nvidia.com" && Some(&device.name) == by_file.as_ref())
    };
    published.iter().find(is_it)
}

fn devices_for<'a>(claim: &GpuClaim, request: &str, devices: &'a [Device]) -> Option<&'a [Device]> {
    let range = claim.requests.get(request)?;
    devices.get(range.start as usize..range.end as usize)
}

/// The template, with a selector on each request for GPUs. It goes when its pod does.
fn object(pod: &Pod, claim: &GpuClaim, devices: &[Device]) -> Value {
    let (mut spec, metadata) = (claim.template["spec"].clone(), &claim.template["metadata"]);
    for request in common::k8s::json::items_mut(&mut spec, &["devices", "requests"]) {
        if let Some(own @ [first, ..]) = devices_for(claim, text(&request["name"]), devices) {
            let (driver, uuids) = (
                json!(first.driver),
                json!(Vec::from_iter(own.iter().map(|it| &it.uuid))),
            );
            let attributes = format!("device.attributes[{driver}]");
            let expression = format!("'uuid' in {attributes} && {attributes}.uuid in {uuids}");
            *common::k8s::json::make(request, &["exactly", "selectors"]) =
                json!([{ "cel": { "expression": expression } }]);
        }
    }
    let owner = json!({ "apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid, "controller": true });
    json!({
        "apiVersion": format!("{GROUP}/{VERSION}"), "kind": "ResourceClaim",
        "metadata": {
            "name": claim.name, "labels": metadata["labels"], "annotations": metadata["annotations"], "ownerReferences": [owner],
        },
        "spec": spec,
    })
}

fn selectors(claim: &Value) -> Vec<&Value> {
    let requests = list(&claim["spec"]["devices"]["requests"]).iter();
    requests.map(|request| &request["exactly"]["selectors"]).collect()
}

/// A tenant can replace the claim, so its other requests must have no GPU either.
fn has_exactly(found: &Value, pod_uid: &str, claim: &GpuClaim, devices: &[Device]) -> bool {
    let status = &found["status"];
    let is_gpu = |[request, driver, ..]: &[&str; 4]| {
        claim.requests.contains_key(*request) || names_gpus(driver) || devices.iter().any(|it| it.driver == *driver)
    };
    let results = list(&status["allocation"]["devices"]["results"]).iter();
    let allocated = results.map(|result| ["request", "driver", "pool", "device"].map(|field| text(&result[field])));
    let granted = claim.requests.keys().flat_map(|request| {
        let own = devices_for(claim, request, devices).unwrap_or_default();
        own.iter()
            .map(move |it| [request, &it.driver, &it.pool, &it.name].map(String::as_str))
    });
    list(&status["reservedFor"]).iter().any(|user| user["uid"] == pod_uid)
        && BTreeSet::from_iter(allocated.filter(is_gpu)) == BTreeSet::from_iter(granted)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DRIVER: &str = "gpu.nvidia.com";

    fn published() -> Vec<Device> {
        let device =
            |n| json!({ "name": format!("gpu-{n}"), "attributes": { "uuid": { "string": format!("GPU-{n}") } } });
        devices_in(&json!({ "driver": DRIVER, "pool": { "name": "node1" }, "devices": ([0, 1, 2].map(device)) }))
            .collect()
    }

    fn claim() -> GpuClaim {
        let request = |name, class| json!({ "name": name, "exactly": { "deviceClassName": class } });
        let devices = json!({
            "requests": [request("nic", "net"), request("gpu", DRIVER)], "config": [{ "opaque": { "driver": DRIVER } }],
        });
        GpuClaim {
            name: "ours".into(),
            template: json!({ "metadata": { "labels": { "a": "b" } }, "spec": { "devices": devices } }),
            requests: [("gpu".into(), 1..3)].into(),
            ..GpuClaim::default()
        }
    }

    #[test]
    fn the_claim_is_its_template_with_a_selector_on_the_gpus_alone() {
        let made = object(&Pod::default(), &claim(), &published());
        let selector = "'uuid' in device.attributes[\"gpu.nvidia.com\"] && \
                        device.attributes[\"gpu.nvidia.com\"].uuid in [\"GPU-1\",\"GPU-2\"]";
        assert_eq!(
            selectors(&made),
            [&Value::Null, &json!([{ "cel": { "expression": selector } }])]
        );
        assert_eq!(
            made["spec"]["devices"]["config"],
            claim().template["spec"]["devices"]["config"]
        );
        assert_eq!(made["metadata"]["labels"]["a"], "b");
    }

    #[test]
    fn an_index_is_never_taken_for_a_devices_number() {
        let published = published();
        let find =
            |name, file: Option<&str>| Some(&*find_device(&published, name, file.map(str::to_owned).as_ref())?.name);
        assert_eq!(
            [find("GPU-2", None), find("0", Some("nvidia1")), find("0", None)],
            [Some("gpu-2"), Some("gpu-1"), None]
        );
    }

    #[test]
    fn only_the_granted_gpus_pass_beside_other_devices() {
        let passes = |user: &str, results: &[[&str; 4]]| {
            let result = |[request, driver, pool, device]: &[&str; 4]| json!({ "request": request, "driver": driver, "pool": pool, "device": device });
            let devices = json!({ "results": Vec::from_iter(results.iter().map(result)) });
            let status = json!({ "reservedFor": [{ "uid": user }], "allocation": { "devices": devices } });
            has_exactly(&json!({ "status": status }), "pod", &claim(), &published())
        };
        let [other, first, second] = ["gpu-0", "gpu-1", "gpu-2"].map(|name| ["gpu", DRIVER, "node1", name]);
        assert!(passes("pod", &[["nic", "dra.net", "node1", "eth0"], second, first]));
        assert!(!passes("another", &[first, second]));
        for wrong in [
            &[first][..],
            &[first, other],
            &[first, ["gpu", DRIVER, "node2", "gpu-2"]],
            &[first, second, ["nic", DRIVER, "node1", "gpu-0"]],
        ] {
            assert!(!passes("pod", wrong), "{wrong:?}");
        }
    }
}
