//! Merges the rules that match one pod. For each label, key and limit, the first rule that has it decides.

use std::borrow::Cow;
use std::collections::BTreeMap;

use common::api::keys::Key;
use common::api::request::Request;
use common::text::one_line;
use common::units::Gres;
use common::units::quantity::Quantity;
use serde_json::Value;

use super::tolerations;
use crate::Denial;
use crate::podspec::keys::Keys;
use crate::podspec::resources::{self, gpus_of};
use crate::rules::Rule;
use crate::settings::Settings;

#[derive(Debug, Default)]
pub(crate) struct MatchedRules<'a> {
    pub namespace: &'a str,
    /// The winner first.
    pub(super) rules: Vec<&'a Rule>,
    /// Under `runAs`, the Slurm user, or why the pod can have none.
    pub(super) user: Option<Result<String, String>>,
}

impl<'a> MatchedRules<'a> {
    pub(super) fn new(namespace: &'a str, rules: Vec<&'a Rule>) -> Self {
        Self {
            namespace,
            rules,
            user: None,
        }
    }

    /// Adds what the leader must know of the rules: whose job it is, and what that owner may not change.
    pub(crate) fn record_in(&self, request: &mut Request) -> Result<(), Denial> {
        let enforced = self
            .merged(|rule| &rule.enforce)
            .into_keys()
            .filter(|key| **key != Key::Injection);
        request.enforced = enforced.map(|key| key.name().to_owned()).collect();
        request.user = self.user.clone().transpose().map_err(Denial::Forbidden)?;
        Ok(())
    }

    pub(crate) fn enforcer_of(&self, key: Key) -> Option<&'a Rule> {
        self.rules.iter().copied().find(|rule| rule.enforce.contains_key(&key))
    }

    /// Each entry of the rules' maps, with the rule that decides it.
    pub(super) fn merged<K: Ord + 'a>(
        &self,
        map: impl Fn(&'a Rule) -> &'a BTreeMap<K, String>,
    ) -> BTreeMap<&'a K, (&'a str, &'a Rule)> {
        let mut merged = BTreeMap::new();
        for rule in self.rules.iter().rev() {
            merged.extend(map(rule).iter().map(|(key, value)| (key, (value.as_str(), *rule))));
        }
        merged
    }

    /// Whether the pod is injected, given its own word on that. None if no one says.
    pub(crate) fn switch(&self, own: Option<bool>, warnings: &mut Vec<String>) -> Option<bool> {
        let Some((rule, switch)) = self.rules.iter().find_map(|rule| Some((rule, rule.switch(own)?))) else {
            return own;
        };
        if own == Some(!switch) {
            let word = |on: bool| if on { "enabled" } else { "disabled" };
            warnings.push(overruled(rule, Key::Injection, word(!switch), word(switch)));
        }
        Some(switch)
    }

    /// The pod's keys, above the rules' defaults and below what they enforce.
    pub(crate) fn keys<'k>(
        &self,
        pod: &Value,
        own: &'k Keys,
        settings: &Settings,
        warnings: &mut Vec<String>,
    ) -> Cow<'k, Keys> {
        let mut keys = Cow::Borrowed(own);
        for (key, (value, _)) in self.merged(|rule| &rule.defaults) {
            if own.get(*key).is_none() && !says_otherwise(pod, own, *key, settings) {
                keys.to_mut().set(*key, value);
            }
        }
        let enforced = self.merged(|rule| &rule.enforce);
        if let (Some((_, rule)), Some(gres)) = (enforced.get(&Key::Ngpus), own.get(Key::Gres)) {
            // It is another way to write `ngpus`. A count of 0 asks for nothing.
            let others: Vec<_> = gres
                .split(',')
                .map(|entry| if is_gpu(entry, settings) { "gpu:0" } else { entry })
                .collect();
            if others.join(",") != gres {
                warnings.push(overruled(rule, Key::Gres, gres, &others.join(",")));
                keys.to_mut().set(Key::Gres, &others.join(","));
            }
        }
        for (key, (value, rule)) in enforced.into_iter().filter(|(key, _)| **key != Key::Injection) {
            let differing = own.get(*key).filter(|own| *own != value);
            warnings.extend(differing.map(|own| overruled(rule, *key, own, value)));
            keys.to_mut().set(*key, value);
        }
        keys
    }

    pub(super) fn add_tolerations(&self, pod: &mut Value) {
        tolerations::add(pod, self.rules.iter().flat_map(|rule| &rule.tolerations));
    }
}

fn overruled(rule: &Rule, key: Key, own: &str, value: &str) -> String {
    format!(
        "{} is {:?}, but PodRule {} makes it {value:?}",
        key.qualified(),
        one_line(own),
        rule.name
    )
}

fn is_gpu(entry: &str, settings: &Settings) -> bool {
    let names = settings
        .gpu_resources
        .iter()
        .map(|resource| resource.gres.name.as_str());
    Gres::parse(entry.trim()).is_some_and(|gres| {
        names
            .chain([Gres::GPU, Gres::SHARD])
            .any(|n| n.eq_ignore_ascii_case(&gres.name))
    })
}

/// Whether the pod has its own word on this key, in another form.
fn says_otherwise(pod: &Value, own: &Keys, key: Key, settings: &Settings) -> bool {
    let requests = |resource| resources::effective(&pod["spec"], resource) > Quantity::default();
    let gres = own.get(Key::Gres).unwrap_or_default().split(',');
    let mut gpus = gres
        .filter(|entry| is_gpu(entry, settings))
        .filter_map(|entry| Gres::parse(entry.trim()));
    match key {
        Key::Time => !pod["spec"]["activeDeadlineSeconds"].is_null(),
        Key::Ncpus => requests("cpu"),
        Key::Mem => requests("memory"),
        Key::Ngpus => gpus.next().is_some() || gpus_of(pod, settings) > 0,
        Key::GpuType => gpus.any(|gres| gres.kind.is_some()),
        _ => false,
    }
}
