//! Publishes what Slurm granted. It is read from Slurm under the site's login, so the pod has no say in it.

mod annotations;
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
        let annotations = found.allocation(grant, node).and_then(|allocation| {
            let gpus = found.gpus(grant, &allocation, node)?;
            Ok(grant.annotations(&allocation, gpus, &config, &context.settings, signer.as_ref()))
        });
        match annotations {
            Ok(annotations) => {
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
