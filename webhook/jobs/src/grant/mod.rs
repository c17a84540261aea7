//! Publishes what Slurm granted. It is read from Slurm under the site's login, so the pod has no say in it.

mod annotations;
mod claims;
mod facts;
mod plan;
pub mod prolog;

use common::api::keys::annotation;
use runtime::k8s::EventType;
use runtime::metrics::METRICS;
use serde_json::Value;

use self::facts::GrantError;
use crate::Reconciler;
use crate::status::StatusUpdate;
use crate::step::Grant;
use crate::stop::Stop;

pub async fn publish(reconciler: &Reconciler, grants: Vec<Grant>) -> anyhow::Result<()> {
    let (context, found) = (&reconciler.context, facts::gather(reconciler, &grants).await?);
    let snapshot = context.slurm.cache.last();
    let config = snapshot.as_ref().map(|it| it.config.clone()).unwrap_or_default();
    let signer = runtime::tls::grant_signer(&context.state);
    let each = grants.iter().map(async |grant| {
        let Grant { pod, job, .. } = grant;
        let node = snapshot.as_ref().and_then(|it| it.info.nodes.get(&grant.node));
        let annotations = async {
            let allocation = found.allocation(grant, node)?;
            let gpus = found.gpus(grant, &allocation, node)?;
            if pod.node.is_none() {
                return claims::make(&context.client, grant, &gpus).await.map(|()| None);
            }
            if !pod.request.claims().is_empty() {
                claims::check(&context.client, grant, &gpus).await?;
            }
            Ok(Some(grant.annotations(
                &allocation,
                gpus,
                &config,
                &context.settings,
                signer.as_ref(),
            )))
        };
        match annotations.await {
            Ok(None) => {
                reconciler
                    .pin(pod, &StatusUpdate::of(job), &grant.kubernetes_node)
                    .await
            }
            Ok(Some(annotations)) => {
                let words = annotations.get(annotation::GRANTED).and_then(Value::as_str);
                let news = format!("Granted {}", words.unwrap_or_default());
                reconciler.annotate(pod, annotations.into()).await?;
                context.announce(pod, EventType::Normal, "SlurmGranted", &news);
                METRICS.queue_wait.observe((common::now() - pod.created).max(0) as f64);
                context.slurm.cache.refresh_nodes();
                Ok(())
            }
            Err(GrantError::Permanent(why)) => reconciler.stop(pod, Stop::refused_for(why).of(job)).await,
            Err(GrantError::Transient(why)) => {
                let mut update = StatusUpdate::of(job);
                update.reason = Some(why);
                reconciler.publish_if_new(pod, &update).await
            }
        }
    });
    futures::future::join_all(each).await.into_iter().collect()
}
