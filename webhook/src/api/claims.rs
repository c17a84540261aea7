//! Looks up what the claims in a review are for.

use std::time::Duration;

use admission::{AdmissionRequest, Denial, Settings};
use common::k8s::claims::Known;
use kube::Client;

const TIMEOUT: Duration = Duration::from_secs(3);

pub async fn look_up(client: &Client, review: &AdmissionRequest, settings: &Settings) -> Result<Known, Denial> {
    let (pod, mapped) = (review.new_pod_as_written(), settings.gpu_device_classes.names());
    let looked_up = Known::look_up(client, &review.namespace, &pod, &mapped);
    let mut known = async { anyhow::Ok(tokio::time::timeout(TIMEOUT, looked_up).await??) }
        .await
        .map_err(|error| {
            Denial::Unservable(format!(
                "cannot read the pod's resource claims, to tell whether they are for GPUs: {error:#}. Try again"
            ))
        })?;
    // Helm makes a claim's template after the workload, whose pods are checked in their turn.
    if review.kind.kind != "Pod" {
        known.other_devices.append(&mut known.missing);
    }
    Ok(known)
}
