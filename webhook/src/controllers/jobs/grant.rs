//! Publishes what Slurm granted. It is read from Slurm under the site's login, so the pod has no say in it.

use std::collections::BTreeMap;
use std::sync::Arc;

use common::api::agent::{self, GrantSigner, SignedGrant};
use common::api::keys::annotation;
use common::k8s::Pod;
use common::slurm::reply::Answers;
use common::slurm::{Allocation, Config, Job, device_names, probe_missed_some};
use common::text::count;
use common::units::hostlist;
use serde_json::{Map, Value};

use super::status::StatusUpdate;
use super::{Reconciler, Stop};
use crate::config::Settings;
use crate::k8s::EventType;
use crate::metrics::METRICS;
use crate::podspec::variables::{self, GrantedJob};

const CANNOT_READ: &str = "cannot read what job";

#[derive(Debug, Clone, PartialEq)]
pub struct Grant {
    pub pod: Arc<Pod>,
    pub job: Job,
    /// Slurm's name for the pod's node.
    pub node: String,
    /// The address of rank 0, in a gang.
    pub master: String,
}

#[derive(Debug, PartialEq)]
enum GrantError {
    Transient(String),
    Permanent(String),
}

pub async fn publish(reconciler: &Reconciler, grants: Vec<Grant>) -> anyhow::Result<()> {
    let slurm = &reconciler.context.slurm;
    // Only a job's owner can run a step in it.
    let is_probed = |grant: &Grant| grant.pod.request.gpus.is_some() && grant.job.user == slurm.logins.site_user();
    let mut by_job: BTreeMap<u32, Vec<&Grant>> = BTreeMap::new();
    grants
        .iter()
        .for_each(|grant| by_job.entry(grant.job.id).or_default().push(grant));
    let script = by_job.iter().fold(slurm.script(), |script, (id, members)| {
        let show = [
            "scontrol",
            "--local",
            "--all",
            "--details",
            "show",
            "job",
            &id.to_string(),
        ];
        let script = script.ask(&format!("job {id}"), show);
        let mut nodes: Vec<_> = members
            .iter()
            .filter(|grant| is_probed(grant))
            .map(|grant| &grant.node)
            .collect();
        nodes.sort_by_key(|node| (node.len(), *node));
        if nodes.is_empty() {
            script
        } else {
            script.probe(*id, &hostlist::compress(&nodes))
        }
    });
    let answers = {
        // Nodes that keep timing out must leave a turn to the others.
        let has_failed = grants
            .iter()
            .any(|grant| grant.pod.marks.reason.iter().any(|why| why.starts_with(CANNOT_READ)));
        let _retry_turn = if has_failed {
            Some(reconciler.grant_retry_turn.acquire().await)
        } else {
            None
        };
        let _turn = reconciler.grant_turns.acquire().await;
        slurm.site_pool()?.run(script).await?
    };
    let config = slurm.cache.last().map(|it| it.config.clone()).unwrap_or_default();
    let (settings, signer) = (&reconciler.context.settings, reconciler.context.grant_signer());
    let each = grants.iter().map(async |grant| {
        match grant.annotations(&answers, is_probed(grant), &config, settings, signer.as_ref()) {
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
                if probe_missed_some(grant.pod.request.gpu_count() as usize, &grant.probe(&answers).unwrap_or_default()) {
                    let warning = "A step in the job saw only some of its GPUs, so they go by index. That is right only if \
                                   gres.conf lists them in the driver's order";
                    reconciler.context.events.publish(grant.pod.reference(), EventType::Warning, "SlurmGpusByIndex", warning);
                }
                METRICS
                    .queue_wait
                    .observe((common::now() - grant.pod.created).max(0) as f64);
                slurm.cache.refresh_nodes();
                Ok(())
            }
            Err(GrantError::Permanent(why)) => reconciler.stop(&grant.pod, &Stop::refused(why).of(&grant.job)).await,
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
    /// What the probe printed on the pod's node.
    fn probe(&self, answers: &Answers) -> Result<String, String> {
        let lines = answers.get(&format!("probe {}", self.job.id))?.lines();
        let own: Vec<_> = lines
            .filter_map(|line| line.strip_prefix(&self.node)?.strip_prefix(' '))
            .collect();
        Ok(own.join("\n"))
    }

    fn annotations(
        &self,
        answers: &Answers,
        probed: bool,
        config: &Config,
        settings: &Settings,
        signer: Option<&GrantSigner>,
    ) -> Result<Map<String, Value>, GrantError> {
        let (request, job, node) = (&self.pod.request, &self.job, &self.node);
        let transient = |why| GrantError::Transient(format!("{CANNOT_READ} {} holds: {why}", job.id));
        let allocation =
            Allocation::parse(answers.get(&format!("job {}", job.id)).map_err(transient)?, node).map_err(transient)?;
        if !allocation.running {
            return Err(transient("it is no longer running".into()));
        }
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
            has_several_nodes: request.nodes() > 1,
            kill_wait_seconds: config.kill_wait_seconds.try_into().unwrap_or_default(),
            grace_seconds: self.pod.grace_seconds,
            apps: self.pod.apps.clone(),
            init_containers: self.pod.init_containers.clone(),
            warning_signal: request.signal.map(|signal| signal.number),
            ..agent::GrantedJob::default()
        };
        if let Some(gpus) = &request.gpus {
            let indexes = allocation.indexes(&gpus.gres);
            if (indexes.len() as u64) < gpus.gres.count {
                return Err(GrantError::Permanent(format!(
                    "Slurm does not say which GPUs of {node} it granted, and we do not guess. \
                     The administrator must name their device files in gres.conf"
                )));
            }
            let probe = if probed {
                self.probe(answers).map_err(transient)?
            } else {
                String::new()
            };
            let devices = device_names(&indexes, &probe);
            let slice = |first: u32, count: u64| {
                devices
                    .iter()
                    .skip(first as usize)
                    .take(count as usize)
                    .cloned()
                    .collect::<Vec<_>>()
            };
            for (container, share) in &gpus.shares {
                let names = slice(share.first, share.count.into());
                annotations.insert(share.annotation(), settings.device_list(&gpus.variable, &names).into());
                for_agent.gpus.insert(container.clone(), names);
            }
            (for_agent.gpu_resource, for_agent.gpu_indexes) = (gpus.resource.clone(), indexes);
            words += &format!(
                ", GPU{} {}",
                if gpus.gres.count == 1 { "" } else { "s" },
                slice(0, gpus.gres.count).join(",")
            );
        }
        let rank = self.pod.marks.rank.unwrap_or(0);
        let granted = GrantedJob {
            request,
            job,
            allocation: &allocation,
            cluster: &config.cluster,
            node,
            rank,
            master: &self.master,
        };
        let variables = variables::values(&granted).into_iter();
        annotations.extend(variables.map(|(name, value)| (format!("{}{name}", annotation::ENV), value.into())));
        annotations.insert(annotation::GRANTED.into(), words.into());
        if let Some(signer) = signer.filter(|_| allocation.user_id.is_some()) {
            let grant = SignedGrant {
                pod_uid: self.pod.uid.clone(),
                job: Some(for_agent),
            };
            annotations.insert(annotation::SIGNED_GRANT.into(), signer.sign(&grant).into());
        }
        Ok(annotations)
    }
}
