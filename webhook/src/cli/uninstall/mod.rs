//! Takes the injector out of a cluster in an order that leaves nothing waiting for it. It runs once, as a Job.

mod nodes;
mod workloads;

use std::process::ExitCode;
use std::time::Duration;

use admission::Settings;
use anyhow::Context as _;
use common::api::{CONFIGURATION, NAME};
use common::k8s::{Pod, PodState};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1 as core;
use kube::api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use runtime::k8s::{list, merge};
use serde_json::json;

use self::nodes::AT_ONCE;

const GROUP: &str = "k8s-slurm-injector.io";
/// A gated pod has no shim, so the leader must live to cancel its job. Failing that, the job ends with its lease.
const TIME_TO_REAP: Duration = Duration::from_secs(4);

/// The Job's `podFailurePolicy` knows it, and does not try again.
const REFUSED: u8 = 3;
/// An annotation on our Deployment. A value of the chart would not do: Helm upgrades no release whose uninstall failed.
const FORCE: (&str, &str) = ("k8s-slurm-injector/uninstall", "force");

pub fn run(settings: &Settings) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let client = runtime::k8s::client().await?;
        let refusal = refusal(&client, settings).await;
        if let Some(refusal) = refusal.context("cannot look for workloads that need the injector")? {
            eprintln!("{refusal}");
            return Ok(REFUSED.into());
        }
        remove(&client).await.map(|()| ExitCode::SUCCESS)
    })
}

/// Why we must stay, and the ways out. It is one line, since Helm 4 prints a line break as `\n`.
async fn refusal(client: &Client, settings: &Settings) -> kube::Result<Option<String>> {
    let deployment = Api::<Deployment>::default_namespaced(client.clone())
        .get_opt(NAME)
        .await?;
    let (key, value) = FORCE;
    let is_forced = deployment.is_some_and(|it| it.annotations().get(key).is_some_and(|found| found == value));
    let configurations = Api::<MutatingWebhookConfiguration>::all(client.clone());
    // Once an earlier try has stopped admission, staying protects nothing.
    if is_forced || configurations.get_opt(CONFIGURATION).await?.is_none() {
        return Ok(None);
    }
    let found = workloads::find(client, settings).await?;
    Ok((!found.is_empty()).then(|| {
        format!(
            "Nothing was uninstalled. The next pods of these workloads would run outside Slurm, and could take GPUs \
             that jobs hold: {}. Delete them, scale them to 0 or suspend the CronJobs, and uninstall again. To go ahead \
             regardless, first run: kubectl --namespace {} annotate deployment {NAME} {key}={value}",
            workloads::in_words(&found),
            client.default_namespace(),
        )
    }))
}

async fn remove(client: &Client) -> anyhow::Result<()> {
    Api::<MutatingWebhookConfiguration>::all(client.clone())
        .delete_opt(CONFIGURATION, &DeleteParams::default())
        .await
        .context("cannot stop admission")?;
    println!("No more pods are injected");
    if delete_waiting_pods(client)
        .await
        .context("cannot delete the waiting pods")?
    {
        tokio::time::sleep(TIME_TO_REAP).await;
    }
    stop_webhook(client).await.context("cannot stop the webhook")?;
    for kind in ["Account", "User"] {
        remove_finalizers(client, kind)
            .await
            .with_context(|| format!("cannot remove the finalizers of {kind}s"))?;
    }
    nodes::clean(client)
        .await
        .context("cannot take our taint and labels off the nodes")
}

/// Only the webhook can give a pod its grant.
fn would_wait_for_ever(pod: &Pod) -> bool {
    pod.life == PodState::Live && !pod.annotations.granted
}

/// Another installation's pods still have their webhook.
fn waiting_among(pods: impl IntoIterator<Item = core::Pod>, own_namespace: &str) -> Vec<Pod> {
    pods.into_iter()
        .filter_map(|pod| Pod::read_own(pod, own_namespace))
        .filter(would_wait_for_ever)
        .collect()
}

/// Tells whether any of them was gated. It looks again, since a review may have been under way.
async fn delete_waiting_pods(client: &Client) -> kube::Result<bool> {
    let mut any_gated = false;
    loop {
        let listed = Api::<core::Pod>::all(client.clone())
            .list(&ListParams::default().labels(Pod::SELECTOR))
            .await?;
        let waiting = waiting_among(listed, client.default_namespace());
        if waiting.is_empty() {
            return Ok(any_gated);
        }
        any_gated |= waiting.iter().any(|pod| pod.gated.is_some());
        let delete = async |pod: Pod| {
            println!("Deleting pod {}/{}, which has no grant yet", pod.namespace, pod.name);
            let only_this_one = DeleteParams::default().preconditions(Preconditions {
                uid: Some(pod.uid.clone()),
                resource_version: None,
            });
            match pod.api(client).delete_opt(&pod.name, &only_this_one).await {
                // Another pod has taken the name.
                Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
                result => result.map(drop),
            }
        };
        stream::iter(waiting)
            .map(Ok)
            .try_for_each_concurrent(AT_ONCE, delete)
            .await?;
    }
}

/// Returns when no replica is left to put a finalizer back, or to act on a deletion.
async fn stop_webhook(client: &Client) -> kube::Result<()> {
    let deployments = Api::<Deployment>::default_namespaced(client.clone());
    deployments.delete_opt(NAME, &DeleteParams::foreground()).await?;
    while deployments.get_opt(NAME).await?.is_some() {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    println!("The webhook has stopped");
    Ok(())
}

fn is_ours(finalizer: &str) -> bool {
    finalizer.split_once('/').is_some_and(|(group, _)| group == GROUP)
}

/// Removes our finalizers from every object of a kind, so that deleting one no longer involves Slurm.
async fn remove_finalizers(client: &Client, kind: &str) -> kube::Result<()> {
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, "v1alpha1", kind));
    let held = |object: DynamicObject| object.finalizers().iter().any(|name| is_ours(name)).then_some(object);
    let objects = list(&Api::all_with(client.clone(), &resource), ListParams::default(), held).await?;
    let release = async |object: DynamicObject| {
        let (namespace, name) = (object.namespace().unwrap_or_default(), object.name_any());
        let others: Vec<_> = object.finalizers().iter().filter(|name| !is_ours(name)).collect();
        let patch = json!({ "metadata": { "resourceVersion": object.resource_version(), "finalizers": others } });
        let api = Api::<DynamicObject>::namespaced_with(client.clone(), &namespace, &resource);
        merge(&api, &name, &patch).await?;
        println!("{kind} {namespace}/{name} stays as it is in Slurm");
        Ok(())
    };
    stream::iter(objects)
        .map(Ok)
        .try_for_each_concurrent(AT_ONCE, release)
        .await
}

#[cfg(test)]
mod tests {
    use common::api::keys::annotation;
    use common::api::protocol::{SHIM_CONTAINER, env};
    use common::api::request::Request;
    use common::k8s::Annotations;

    use super::*;

    #[test]
    fn only_a_live_pod_with_no_grant_is_deleted() {
        assert!(would_wait_for_ever(&Pod::default()));
        assert!(!would_wait_for_ever(&Pod {
            annotations: Annotations {
                granted: true,
                ..Annotations::default()
            },
            ..Pod::default()
        }));
        assert!(!would_wait_for_ever(&Pod {
            life: PodState::Finished,
            ..Pod::default()
        }));
    }

    #[test]
    fn the_waiting_pods_of_another_installation_stay() {
        let injected_by = |installation: &str| {
            let env = json!([
                { "name": env::REQUEST, "value": serde_json::to_string(&Request::default()).unwrap() },
                { "name": env::WEBHOOK, "value": format!("{NAME}.{installation}.svc:8444") },
            ]);
            let labels = json!({ annotation::STATUS: annotation::INJECTED });
            serde_json::from_value(json!({
                "metadata": { "namespace": "team", "name": installation, "uid": installation, "labels": labels },
                "spec": { "containers": [], "initContainers": [{ "name": SHIM_CONTAINER, "env": env }] },
            }))
            .unwrap()
        };
        let waiting = waiting_among(["ours", "theirs"].map(injected_by), "ours");
        assert_eq!(waiting.iter().map(|pod| &pod.name).collect::<Vec<_>>(), ["ours"]);
    }

    #[test]
    fn the_finalizers_of_others_stay() {
        assert!(is_ours("k8s-slurm-injector.io/accounting"));
        assert!(!is_ours("foregroundDeletion") && !is_ours("k8s-slurm-injector.io.example/hold"));
    }
}
