//! Looks up what the claims in a review are for.

use std::time::Duration;

use admission::{AdmissionRequest, Denial};
use common::k8s::claims::Known;
use kube::Client;

const TIMEOUT: Duration = Duration::from_secs(3);

pub async fn look_up(client: &Client, review: &AdmissionRequest) -> Result<Known, Denial> {
    let looked_up = Known::look_up(client, &review.namespace, review.new_pod());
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
