//! Turns what a job holds into its pod's annotations: the grant in words, the variables, and the agent's signed copy.

use admission::Settings;
use admission::podspec::variables::{self, VariableInputs};
use common::api::agent::{GrantSigner, GrantedJob, SignedGrant};
use common::api::keys::annotation;
use common::slurm::{Allocation, Config};
use common::text::count;
use serde_json::{Map, Value};

use super::facts::NamedGpus;
use crate::status::StatusUpdate;
use crate::step::Grant;

impl Grant {
    pub(super) fn annotations(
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
        let rank = self.pod.annotations.rank.unwrap_or(0);
        let memory = layout.memory_of(rank as usize, whole.memory_mib);
        let allocation = &if layout.is_plain() {
            whole.clone()
        } else {
            whole.part_for(request, self.slot, memory)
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
        let mut for_agent = GrantedJob {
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
            freezes: self.freezes,
            longest_freeze_seconds: self.pod.longest_freeze_seconds,
            ..GrantedJob::default()
        };
        if let Some(gpus) = &request.gpus {
            let own = named.names.iter().skip(self.slot.first_gpu as usize).cloned();
            let own = own.take(gpus.gres.count as usize);
            let part = |first: u32, count: usize| {
                let mut names = Vec::from_iter(own.clone().skip(first as usize).take(count));
                names.dedup();
                names
            };
            for (container, share) in &gpus.shares {
                let names = part(share.first, share.count as usize);
                annotations.insert(settings.plain_devices_annotation(*share), names.join(",").into());
                annotations.insert(share.annotation(), settings.device_list(&gpus.variable, &names).into());
                for_agent.gpus.insert(container.clone(), names);
            }
            (for_agent.gpu_resource, for_agent.gpu_indexes) = (gpus.resource.clone(), whole.indexes(&gpus.gres));
            for_agent.has_claims = !gpus.claims.is_empty();
            for_agent.gpu_numbering = named.to_check.clone();
            words += ", ";
            if gpus.gres.is_shard() {
                words += &format!("{} of ", count(gpus.gres.count, gpus.noun()));
                own.clone()
                    .for_each(|name| *for_agent.shards.entry(name).or_default() += 1);
            }
            let all = part(0, usize::MAX);
            words += &format!("{} {}", if all.len() == 1 { "GPU" } else { "GPUs" }, all.join(","));
        }
        let granted = VariableInputs {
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
        annotations.insert(annotation::RESTARTS.into(), job.restarts.to_string().into());
        annotations.insert(annotation::AGENT.into(), self.expects_agent.to_string().into());
        if let Some(signer) = signer {
            let grant = SignedGrant {
                pod_uid: self.pod.uid.clone(),
                namespace: self.pod.namespace.clone(),
                name: self.pod.name.clone(),
                job: Some(for_agent),
            };
            annotations.insert(annotation::SIGNED_GRANT.into(), signer.sign(&grant).into());
        }
        annotations
    }
}
