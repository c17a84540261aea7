//! Checks a pod against the images and sizes that its rules allow.

use std::collections::BTreeSet;

use common::api::keys::Key;
use common::api::request::Request;
use common::k8s::bypass;
use common::text::{count, one_line};
use common::units::quantity::Quantity;
use serde_json::Value;

use super::MatchedRules;
use crate::Denial;
use crate::podspec::json::{containers, list, text};
use crate::podspec::keys::Keys;
use crate::podspec::resources::{self, gpus_of};
use crate::rules::Rule;
use crate::rules::rule::{Cap, Limits};
use crate::settings::Settings;

struct Size {
    resource: &'static str,
    field: &'static str,
    cap: fn(&Limits) -> Option<&Cap>,
    show: fn(Quantity) -> String,
}

const CPU: Size = Size {
    resource: "cpu",
    field: "maxCpu",
    cap: |limits| limits.cpu.as_ref(),
    show: cpus,
};
const MEMORY: Size = Size {
    resource: "memory",
    field: "maxMemory",
    cap: |limits| limits.memory.as_ref(),
    show: bytes,
};

fn cpus(amount: Quantity) -> String {
    match amount.thousandths() {
        thousandths if thousandths % 1000 == 0 => count(amount.whole(), "CPU"),
        thousandths => format!("{thousandths}m of CPU"),
    }
}

fn bytes(amount: Quantity) -> String {
    match amount.mebibytes() {
        mib if mib % 1024 == 0 => format!("{}Gi of memory", mib / 1024),
        mib => format!("{mib}Mi of memory"),
    }
}

/// What is wrong, and by which rule.
type Violation<'a> = (&'a Rule, String);

impl<'a> MatchedRules<'a> {
    fn limit<T>(&self, pick: impl Fn(&'a Limits) -> Option<T>) -> Option<(&'a Rule, T)> {
        self.rules
            .iter()
            .find_map(|rule| Some((*rule, pick(rule.limits.as_ref()?)?)))
    }

    /// Checks a pod's spec. What `old` had already is let be, so that a pod older than its rule can still change.
    pub(crate) fn check_spec(&self, pod: &Value, old: &Value, settings: &Settings) -> Result<(), Denial> {
        let mut violations = self.foreign_images(pod, old, settings);
        for size in [CPU, MEMORY] {
            let Some((rule, cap)) = self.limit(size.cap) else {
                continue;
            };
            let [asked, before] = [pod, old].map(|pod| resources::ceiling(&pod["spec"], size.resource));
            if asked > cap.amount.max(before) {
                violations.push((rule, excess(size.field, &cap.text, &(size.show)(asked))));
            }
        }
        if let Some((rule, most)) = self.limit(|limits| limits.gpus).filter(|_| old.is_null()) {
            let asked = gpus_of(pod, settings);
            if asked > most {
                violations.push((rule, excess("maxGpus", &most, &count(asked, "GPU"))));
            } else if let Some(claim) = bypass::claim(pod) {
                violations.push((
                    rule,
                    excess("maxGpus", &most, &format!("{claim}, whose GPUs cannot be counted")),
                ));
            }
        }
        refuse(violations)
    }

    fn foreign_images(&self, pod: &Value, old: &Value, settings: &Settings) -> Vec<Violation<'a>> {
        let Some((rule, allowed)) = self.limit(|limits| Some(&limits.images).filter(|all| !all.is_empty())) else {
            return Vec::new();
        };
        let before: BTreeSet<_> = images(old).collect();
        // A MiniCluster's pods bring the shim's image with them.
        let is_allowed = |image| image == settings.shim_image || allowed.iter().any(|pattern| pattern.matches(image));
        let foreign = images(pod).filter(|used| !before.contains(used) && !is_allowed(used.2));
        let violation = |(kind, name, image)| {
            let allowed = allowed.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
            (
                rule,
                format!(
                    "{kind} {name} uses the image {}, and limits.images allows only {allowed}",
                    one_line(image)
                ),
            )
        };
        foreign.take(5).map(violation).collect()
    }

    /// For pods alone, since a template has not yet got a LimitRange's defaults.
    pub(super) fn check_bounded(&self, pod: &Value) -> Result<(), Denial> {
        let Some((rule, true)) = self.limit(|limits| limits.require_limits) else {
            return Ok(());
        };
        let unbounded = |size: Size| {
            let (_, cap) = self.limit(size.cap)?;
            // To the kubelet, a limit of 0 is none.
            let lacks = |holder: &Value| {
                resources::quantity(&holder["resources"]["limits"][size.resource]).unwrap_or_default()
                    == Quantity::default()
            };
            let name = text(&containers(pod).find(|container| lacks(container) && lacks(&pod["spec"]))?["name"]);
            let Size { resource, field, .. } = size;
            Some((
                rule,
                format!(
                    "container {name} has no {resource} limit, and limits.{field} is {}",
                    cap.text
                ),
            ))
        };
        refuse([CPU, MEMORY].into_iter().filter_map(unbounded).collect())
    }

    /// Checks what the keys ask of Slurm, which can be more than the spec does.
    pub(crate) fn check_request(&self, request: &Request, keys: &Keys) -> Result<(), Denial> {
        let by_keys = |is_over: bool, asked: String| match (request.exclusive, is_over) {
            (true, _) => Some(format!("a whole node, by {}", Key::Exclusive.qualified())),
            (false, true) if !request.claims().is_empty() => Some(format!("{asked}, by its claims or keys")),
            (false, true) => Some(format!("{asked}, by its keys")),
            (false, false) => None,
        };
        // Slurm gives whole CPUs, so a cap of 500m allows one.
        let cpu = self.limit(CPU.cap).and_then(|(rule, cap)| {
            let asked = by_keys(request.cpus() > cap.amount.whole().max(1), count(request.cpus(), "CPU"))?;
            Some((rule, excess(CPU.field, &cap.text, &asked)))
        });
        let memory = self.limit(MEMORY.cap).and_then(|(rule, cap)| {
            let asked = keys.get(Key::Mem).and_then(Quantity::parse_memory).unwrap_or_default();
            Some((
                rule,
                excess(MEMORY.field, &cap.text, &by_keys(asked > cap.amount, bytes(asked))?),
            ))
        });
        let gpus = self.limit(|limits| limits.gpus).and_then(|(rule, most)| {
            // Each shard can be on another GPU, where the site allows that.
            let asked = request.gpus.as_ref().map_or(0, |gpus| gpus.gres.count);
            Some((
                rule,
                excess("maxGpus", &most, &by_keys(asked > most, count(asked, "GPU"))?),
            ))
        });
        refuse([cpu, memory, gpus].into_iter().flatten().collect())
    }
}

fn excess(field: &str, most: &dyn std::fmt::Display, asked: &str) -> String {
    format!("the pod asks for {asked}, and limits.{field} is {most}")
}

/// One sentence for each rule, followed by the rule's own message.
fn refuse(mut violations: Vec<Violation<'_>>) -> Result<(), Denial> {
    violations.sort_by(|a, b| a.0.name.cmp(&b.0.name));
    let message = |violations: &[Violation<'_>]| {
        let (rule, _) = violations.first()?;
        let wrong = violations
            .iter()
            .map(|(_, wrong)| wrong.as_str())
            .collect::<Vec<_>>()
            .join("; ");
        Some(
            format!("PodRule {}: {wrong}. {}", rule.name, rule.limits.as_ref()?.message)
                .trim_end()
                .to_owned(),
        )
    };
    let messages: Vec<_> = violations
        .chunk_by(|a, b| a.0.name == b.0.name)
        .filter_map(message)
        .collect();
    if messages.is_empty() {
        Ok(())
    } else {
        Err(Denial::Forbidden(messages.join(" ")))
    }
}

/// The kind and the name of each user of an image, and the image.
fn images(pod: &Value) -> impl Iterator<Item = (&str, &str, &str)> {
    let all = containers(pod).chain(list(&pod["spec"]["ephemeralContainers"]));
    let volumes = list(&pod["spec"]["volumes"]).iter();
    all.map(|container| ("container", text(&container["name"]), text(&container["image"])))
        .chain(volumes.filter_map(|v| Some(("volume", text(&v["name"]), v["image"]["reference"].as_str()?))))
}
