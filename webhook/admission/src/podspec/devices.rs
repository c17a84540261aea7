//! Works out a pod's GPUs or shards, and its other generic resources, from its resources, claims and keys.

use common::api::keys::Key;
use common::api::request::Gpus;
use common::units::{Gres, is_type};
use serde_json::Value;

use super::claims::Claimed;
use super::json::{containers, entries};
use super::request::{Reader, comma_list, name, number};
use super::resources;
use crate::settings::GpuResource;

impl Reader<'_> {
    /// The GPUs, and the other generic resources.
    pub(super) fn devices(
        &mut self,
        pod: &Value,
        claimed: Option<Claimed<'_>>,
        known: &[GpuResource],
    ) -> (Option<Gpus>, Vec<Gres>) {
        let mut others = self.gres();
        let (mut count, mut kind) = (
            self.read(Key::Ngpus, number).unwrap_or(0),
            self.read(Key::GpuType, name),
        );
        let (asked, has_shards) = (self.gpu_resource(pod, known), others.iter().any(Gres::is_shard));
        let resource = match (asked, &claimed) {
            (Some(asked), _) => Some(asked.clone()),
            (None, Some(Claimed { class, .. })) => stand_in(known, &class.gres, Some(class.variable())),
            (None, None) if has_shards => Gres::parse(Gres::SHARD).and_then(|shard| stand_in(known, &shard, None)),
            (None, None) => known.first().cloned(),
        };
        let Some(resource) = resource else {
            return (None, others);
        };
        // Without a resource that stands for shards, `ngpus` counts whole GPUs.
        let mut is_mixed = has_shards && asked.is_none() && count > 0;
        let is_gpu = |gres: &mut Gres| {
            let names = [&resource.gres.name, Gres::GPU, Gres::SHARD];
            names.iter().any(|name| name.eq_ignore_ascii_case(&gres.name))
        };
        for gres in others.extract_if(.., is_gpu) {
            is_mixed |= gres.is_shard() != resource.gres.is_shard();
            count = count.max(u32::try_from(gres.count).unwrap_or(u32::MAX));
            kind = self.one_type(kind, gres.kind);
        }
        if is_mixed {
            let problem =
                "the pod asks for shards and for whole GPUs, and Slurm gives a job only one of these: take one out";
            self.problems.push(problem.into());
        }
        let (total, shares) = match &claimed {
            Some(claimed) => (claimed.count, claimed.shares(pod)),
            None => resources::share_gpus(&pod["spec"], &resource.resource, count, &self.keys.gpu_containers),
        };
        if claimed.is_some() && (asked.is_some() || count > total) {
            let problem = "the pod asks for GPUs by a claim, and for more by a resource or a key: ask for all of them by the claim";
            self.problems.push(problem.into());
        }
        if total == 0 && kind.is_some() {
            let key = Key::GpuType.qualified();
            self.warnings
                .push(format!("{key} does nothing, since the pod asks for no GPU"));
        }
        let gpus = (total > 0).then(|| Gpus {
            gres: Gres {
                name: resource.gres.name,
                kind: self.one_type(resource.gres.kind, kind),
                count: total.into(),
            },
            resource: resource.resource,
            variable: resource.variable,
            shares,
            claims: claimed.map(|claimed| claimed.claims).unwrap_or_default(),
        });
        (gpus, others)
    }

    fn gres(&mut self) -> Vec<Gres> {
        let parse = |list: &str| {
            let list = comma_list(list, |_| true)?;
            list.split(',').map(Gres::parse).collect::<Option<Vec<_>>>()
        };
        let mut all = self.read(Key::Gres, parse).unwrap_or_default();
        all.retain(|gres| gres.count > 0);
        for gres in &mut all {
            if gres.name.eq_ignore_ascii_case(Gres::SHARD) {
                gres.name = Gres::SHARD.into();
            } else if gres.name.eq_ignore_ascii_case("mps") {
                self.problems.push(format!(
                    "{} asks for {}, which needs the node's MPS daemon, and no container can reach that: ask for \
                     shards, whole GPUs or MIG devices",
                    Key::Gres.qualified(),
                    gres.name
                ));
            }
        }
        all
    }

    /// Of a MIG profile and a type of that profile, the type.
    fn one_type(&mut self, first: Option<String>, second: Option<String>) -> Option<String> {
        match (&first, &second) {
            (Some(one), Some(other)) if is_type(one, other) => first,
            (Some(one), Some(other)) if is_type(other, one) => second,
            (Some(one), Some(other)) => {
                let problem = format!("the pod asks for GPUs of type {one} and of type {other}: use one type");
                self.problems.push(problem);
                first
            }
            _ => first.or(second),
        }
    }

    /// The one that the containers ask for.
    fn gpu_resource<'k>(&mut self, pod: &Value, known: &'k [GpuResource]) -> Option<&'k GpuResource> {
        let is_asked =
            |name: &str| containers(pod).any(|c| resources::requested(c, name).is_some_and(|q| q.whole() > 0));
        let mut named = containers(pod).flat_map(|container| entries(&container["resources"]["limits"]));
        let looks_like_gpu = |name: &str| {
            ["nvidia.com/gpu", "nvidia.com/mig-", "amd.com/gpu"]
                .iter()
                .any(|s| name.starts_with(s))
        };
        let is_known = |name: &str| known.iter().any(|resource| resource.resource == name);
        if let Some((name, _)) = named.find(|(name, _)| looks_like_gpu(name) && !is_known(name) && is_asked(name)) {
            let allowed = known
                .iter()
                .map(|resource| resource.resource.as_str())
                .collect::<Vec<_>>()
                .join(" or ");
            self.problems.push(format!(
                "{name} would bypass Slurm: use {allowed}, or have it added to --gpu-resources"
            ));
        }
        let mut asked = known.iter().filter(|resource| is_asked(&resource.resource));
        let (first, second) = (asked.next(), asked.next());
        if let (Some(first), Some(second)) = (first, second) {
            self.problems.push(format!(
                "the pod asks for {} and {}: use one kind of GPU",
                first.resource, second.resource
            ));
        }
        first
    }
}

/// The resource whose quotas and limits hold for GPUs that are asked for in another way, with their own GRES.
fn stand_in(known: &[GpuResource], gres: &Gres, variable: Option<&str>) -> Option<GpuResource> {
    let likeness = |it: &&GpuResource| {
        (
            variable == Some(&it.variable),
            it.gres.name == gres.name,
            it.gres == *gres,
        )
    };
    let closest = known.iter().rev().max_by_key(likeness)?;
    Some(GpuResource {
        resource: closest.resource.clone(),
        gres: gres.clone(),
        variable: variable.unwrap_or(&closest.variable).to_owned(),
    })
}
