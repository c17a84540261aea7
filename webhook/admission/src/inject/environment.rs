//! The variables that we give the user's containers. Their values come later, by annotation.

use std::collections::BTreeMap;

use common::api::NVIDIA_VARIABLE;
use common::api::keys::annotation;
use common::api::request::Request;
use common::k8s::bypass::{SWARM_VARIABLE, is_privileged};
use serde_json::{Value, json};

use super::containers::field_ref;
use crate::podspec::json::{self, text};
use crate::podspec::variables;
use crate::settings::{GpuResource, Settings};

/// CUDA numbers only the GPUs that it names, as in a batch job where devices are not constrained.
pub(crate) const CUDA_VARIABLE: &str = "CUDA_VISIBLE_DEVICES";

fn from_annotation(name: &str, annotation: &str) -> Value {
    json::object([
        ("name", name.into()),
        ("valueFrom", json::object([("fieldRef", field_ref(annotation))])),
    ])
}

/// Each variable from which a container runtime reads devices, and the resource that it is for.
pub(crate) fn device_variables(settings: &Settings) -> impl Iterator<Item = (&str, &GpuResource)> {
    let usual = settings
        .gpu_resources
        .iter()
        .map(|resource| (resource.variable.as_str(), resource));
    // An image or `envFrom` can set this one unseen, so refusing it is not enough.
    let nvidia = settings
        .gpu_resources
        .iter()
        .find(|resource| resource.variable == NVIDIA_VARIABLE);
    usual.chain(
        nvidia
            .filter(|_| settings.rules.guard_taint.is_some())
            .map(|resource| (SWARM_VARIABLE, resource)),
    )
}

pub(crate) struct Environment<'a> {
    /// Without one, the container gets no GPU and no job variables.
    pub request: Option<&'a Request>,
    /// Whether the pod or a rule gave the `ntasks` key.
    pub sets_ntasks: bool,
    pub settings: &'a Settings,

    pub warnings: &'a mut Vec<String>,
}

impl<'a> Environment<'a> {
    /// Ours come first, so that the user's can refer to them. A job variable that the user sets is left to the user.
    pub(crate) fn give_to(&mut self, container: &mut Value) {
        let gpus = self.gpu_variables(container);
        let wanted = self
            .request
            .map(|request| variables::for_container(request, self.sets_ntasks, container));
        let of_the_job = wanted
            .into_iter()
            .flatten()
            .map(|name| from_annotation(name, &[annotation::ENV, name].concat()));
        let ours: Vec<_> = gpus.into_values().chain(of_the_job).collect();
        json::make_list(container, &["env"]).splice(..0, ours);
    }

    /// The container's share of the GPUs, or none: a CUDA image left to itself sees them all.
    fn gpu_variables(&mut self, container: &mut Value) -> BTreeMap<&'a str, Value> {
        let name = text(&container["name"]).to_owned();
        let gpus = self.request.and_then(|request| request.gpus.as_ref());
        let mut ours = BTreeMap::new();
        for (variable, resource) in device_variables(self.settings) {
            let mut is_overruled = false;
            json::retain_items(container, &["env"], |theirs| {
                let clashes = theirs["name"] == variable;
                is_overruled |= clashes && theirs["value"] != GpuResource::hidden(variable);
                !clashes
            });
            if is_overruled {
                self.warnings.push(format!(
                    "{variable} of container {name} is ignored: Slurm's grant sets it"
                ));
            }
            let granted = gpus.filter(|gpus| gpus.variable == resource.variable && gpus.claims.is_empty());
            let entry = match granted.and_then(|gpus| gpus.shares.get(&name)) {
                Some(share) => from_annotation(variable, &share.annotation()),
                None => json!({ "name": variable, "value": GpuResource::hidden(variable) }),
            };
            ours.insert(variable, entry);
        }
        if is_privileged(container) && ours.contains_key(NVIDIA_VARIABLE) {
            let granted = gpus.filter(|gpus| gpus.variable == NVIDIA_VARIABLE);
            let source = match granted.and_then(|gpus| gpus.shares.get(&name)) {
                Some(share) => self.settings.plain_devices_annotation(*share),
                // No grant writes it, so the variable is empty.
                None => [annotation::GPUS, "none"].concat(),
            };
            json::retain_items(container, &["env"], |theirs| theirs["name"] != CUDA_VARIABLE);
            ours.insert(CUDA_VARIABLE, from_annotation(CUDA_VARIABLE, &source));
            self.warnings.push(format!(
                "container {name} is privileged and can open every GPU, so {CUDA_VARIABLE} names the granted ones: leave it as it is"
            ));
        }
        ours
    }
}
