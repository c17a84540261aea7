//! Publishes what Slurm granted. It is read from Slurm under the site's login, so the pod has no say in it.

use std::sync::Arc;

use common::api::agent::{self, GrantSigner, SignedGrant};
use common::api::keys::annotation;
use common::api::layout::Slot;
use common::k8s::Pod;
use common::slurm::{Allocation, Config, Job};
use common::text::count;
use serde_json::{Map, Value};

use super::grant_facts::{self, GrantError, NamedGpus};
use super::status::StatusUpdate;
use super::{Reconciler, Stop};
use admission::Settings;
use admission::podspec::variables::{self, GrantedJob};
use runtime::k8s::EventType;
use runtime::metrics::METRICS;

#[derive(Debug, Clone, PartialEq)]
pub struct Grant {
    pub pod: Arc<Pod>,
    pub job: Job,
    /// Slurm's name for the pod's node.
    pub node: String,
    pub slot: Slot,
    /// The address of rank 0, in a gang.
    pub master: String,
}

pub async fn publish(reconciler: &Reconciler, grants: Vec<Grant>) -> anyhow::Result<()> {
    let slurm = &reconciler.context.slurm;
    let found = grant_facts::gather(reconciler, &grants).await?;
    let snapshot = slurm.cache.last();
    let config = snapshot.as_ref().map(|it| it.config.clone()).unwrap_or_default();
    let (settings, signer) = (
        &reconciler.context.settings,
        runtime::tls::grant_signer(&reconciler.context.state),
    );
    let each = grants.iter().map(async |grant| {
        let node = snapshot.as_ref().and_then(|it| it.info.nodes.get(&grant.node));
        let allocation = found.allocation(grant, node);
        let annotations = allocation.and_then(|allocation| {
            let gpus = found.gpus(grant, &allocation, node)?;
            Ok(grant.annotations(&allocation, gpus, &config, settings, signer.as_ref()))
        });
        match annotations {
            Ok(annotations) => {
                let news = format!(
                    "Granted {}",
                    annotations
                        .get(annotation::GRANTED)
                        .and_then(Value::as_str)
                        .unwrap_or_default()
                );
                reconciler
                    .write(&grant.pod, annotations.into(), serde_json::json!({}))
                    .await?;
                reconciler
                    .context
                    .events
                    .publish(grant.pod.reference(), EventType::Normal, "SlurmGranted", &news);
                METRICS
                    .queue_wait
                    .observe((common::now() - grant.pod.created).max(0) as f64);
                slurm.cache.refresh_nodes();
                Ok(())
            }
            Err(GrantError::Permanent(why)) => reconciler.stop(&grant.pod, Stop::refused_for(why).of(&grant.job)).await,
            Err(GrantError::Transient(why)) => {
                let update = StatusUpdate {
                    reason: Some(why),
                    ..StatusUpdate::of(&grant.job)
                };
                if update.differs_from(&grant.pod) {
                    update.publish(reconciler, &grant.pod).await
                } else {
                    Ok(())
                }
            }
        }
    });
    futures::future::join_all(each).await.into_iter().collect()
}

impl Grant {
    fn annotations(
        &self,
        allocation: &Allocation,
        named: NamedGpus,
        config: &Config,
        settings: &Settings,
        signer: Option<&GrantSigner>,
    ) -> Map<String, Value> {
        let (mut request, job, node) = (self.pod.request.clone(), &self.job, &self.node);
        let layout = self.pod.layout();
        request.gang.iter_mut().for_each(|gang| gang.size = layout.size());
        let (request, whole) = (&request, allocation);
        let memory = layout.memory_of(self.pod.annotations.rank.unwrap_or(0) as usize, whole.memory_mib);
        let allocation = &if layout.is_plain() {
            whole.clone()
        } else {
            whole.part_for(request, Slot { memory, ..self.slot })
        };
        let mut annotations = StatusUpdate {
            reason: None,
            ..StatusUpdate::of(job)
        }
        .annotations();
        let mut words = format!("job {} on {node}: {}", job.id, count(allocation.cpus, "CPU"));
        if allocation.memory_mib > 0 {
            words += &format!(", {} MiB", allocation.memory_mib);
        }
        let mut for_agent = agent::GrantedJob {
            id: job.id,
            user_id: allocation.user_id.unwrap_or_default(),
            has_several_nodes: layout.nodes() > 1,
            memory,
            kill_wait_seconds: config.kill_wait_seconds.try_into().unwrap_or_default(),
            grace_seconds: self.pod.asked_grace_seconds().unsigned_abs(),
            capped_grace_seconds: request.grace.map(|grace| grace.cap.into()),
            restarts_always: self.pod.restarts_always,
            apps: self.pod.apps.clone(),
            init_containers: self.pod.init_containers.clone(),
            warning_signal: request.signal.map(|signal| signal.number),
            ..agent::GrantedJob::default()
        };
        if let Some(gpus) = &request.gpus {
            let slice = |first: u32, count: u64| {
                named
                    .names
                    .iter()
                    .skip(self.slot.first_gpu as usize)
                    .skip(first as usize)
                    .take(count as usize)
                    .cloned()
                    .collect::<Vec<_>>()
            };
            for (container, share) in &gpus.shares {
                let names = slice(share.first, share.count.into());
                annotations.insert(settings.plain_devices_annotation(*share), names.join(",").into());
                annotations.insert(share.annotation(), settings.device_list(&gpus.variable, &names).into());
                for_agent.gpus.insert(container.clone(), names);
            }
            (for_agent.gpu_resource, for_agent.gpu_indexes) = (gpus.resource.clone(), whole.indexes(&gpus.gres));
            for_agent.gpu_numbering = named.to_check.clone();
            words += &format!(
                ", GPU{} {}",
                if gpus.gres.count == 1 { "" } else { "s" },
                slice(0, gpus.gres.count).join(",")
            );
        }
        let rank = self.pod.annotations.rank.unwrap_or(0);
        let granted = GrantedJob {
            request,
            job,
            allocation,
            cluster: &config.cluster,
            node,
            rank,
            master: &self.master,
        };
        let variables = variables::values(&granted).into_iter();
        annotations.extend(variables.map(|(name, value)| (format!("{}{name}", annotation::ENV), value.into())));
        annotations.insert(annotation::GRANTED.into(), words.into());
        if let Some(signer) = signer {
            let grant = SignedGrant {
                pod_uid: self.pod.uid.clone(),
                job: Some(for_agent),
            };
            annotations.insert(annotation::SIGNED_GRANT.into(), signer.sign(&grant).into());
        }
        annotations
    }
}
