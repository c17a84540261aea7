//! Reads the keys that a user wrote. Env beats annotation, and annotation beats label.

use std::collections::BTreeMap;

use common::api::keys::{ENV_PREFIX, Key, PREFIX, annotation};
use common::text::one_line;
use serde_json::Value;

use super::json::{self, containers, entries, list, text};

/// On a template: which keys we copied there, so that an update can take them back.
pub(crate) const INHERITED: &str = "k8s-slurm-injector/inherited";

/// Nobody reads more, and each costs time or memory.
pub(crate) const MOST_MESSAGES: usize = 20;

#[derive(Debug, Clone, Default)]
pub struct Keys {
    /// Trimmed, and never empty.
    values: BTreeMap<Key, String>,
    disabled: bool,
    /// The containers whose env asks for GPUs.
    pub gpu_containers: Vec<String>,
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
}

pub fn parse_switch(value: &str) -> Option<bool> {
    match value.to_ascii_lowercase().as_str() {
        "enabled" | "enable" | "true" | "yes" | "on" | "1" => Some(true),
        "disabled" | "disable" | "false" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}

/// Names the key, the value and what is allowed.
pub(crate) fn complaint(key: Key, value: &str, allowed: &str) -> String {
    format!("{} is {:?}: use {allowed}", key.qualified(), one_line(value))
}

/// Other injectors take their label on a Namespace, so people try ours there.
pub(crate) fn on_a_namespace(metadata: &Value) -> Option<String> {
    let mut names = entries(&metadata["labels"])
        .chain(entries(&metadata["annotations"]))
        .map(|(name, _)| name);
    let name = names.find(|name| name.starts_with(PREFIX) || Key::behind_wrong_prefix(name).is_some())?;
    Some(format!(
        "{} does nothing on a Namespace: put our keys on the pods, or cover the namespace by a PodRule or \
         --target-namespaces",
        one_line(name)
    ))
}

impl Keys {
    pub fn of_metadata(metadata: &Value) -> Self {
        let mut keys = Self::default();
        for (name, value) in entries(&metadata["labels"]).chain(entries(&metadata["annotations"])) {
            if let Some(meant) = Key::behind_wrong_prefix(name) {
                keys.warn_of(name, || meant.qualified());
            }
            let Some(short) = name.strip_prefix(PREFIX) else {
                continue;
            };
            match Key::from_name(short) {
                Some(key) => keys.set(key, text(value)),
                None if annotation::is_ours(name) || name == INHERITED => {}
                None => keys.warn_of(name, || nearest(short).qualified()),
            }
        }
        keys
    }

    /// Reads a pod or a pod template.
    pub fn of_pod(pod: &Value) -> Self {
        let mut keys = Self::of_metadata(&pod["metadata"]);
        let mut set_by: BTreeMap<Key, (&str, &str)> = BTreeMap::new();
        for container in containers(pod) {
            let here = text(&container["name"]);
            for (key, value) in keys.read_env(container) {
                let (there, other) = *set_by.entry(key).or_insert((here, value));
                if key != Key::Injection && !other.eq_ignore_ascii_case(value) && keys.problems.len() < MOST_MESSAGES {
                    let (name, other, value) = (key.env_name(), one_line(other), one_line(value));
                    keys.problems.push(format!(
                        "{name} is {other:?} in container {there} and {value:?} in {here}: \
                         the pod has one job, so use one value"
                    ));
                }
                if matches!(key, Key::Ngpus | Key::Gres) {
                    keys.gpu_containers.push(here.to_owned());
                }
                keys.set(key, value);
            }
        }
        keys
    }

    /// The keys that were copied to this template or pod.
    pub(crate) fn inherited_by(heir: &Value) -> Self {
        let copied = serde_json::from_str(text(&heir["metadata"]["annotations"][INHERITED])).unwrap_or_default();
        Self::of_metadata(&json::object([("annotations", copied)]))
    }

    /// The `time` that a Job's deadline gives its pods, if they have these keys and no limit of their own.
    pub(crate) fn time_from_deadline(&self, job: &Value) -> Option<String> {
        let spec = &job["spec"];
        let has_limit = self.get(Key::Time).is_some() || !spec["template"]["spec"]["activeDeadlineSeconds"].is_null();
        let seconds = spec["activeDeadlineSeconds"].as_u64().filter(|_| !has_limit)?;
        Some(seconds.div_ceil(60).min(i32::MAX as u64).to_string())
    }

    fn read_env<'a>(&mut self, container: &'a Value) -> BTreeMap<Key, &'a str> {
        let mut found = BTreeMap::new();
        for variable in list(&container["env"]) {
            let name = text(&variable["name"]);
            let Some(short) = name.strip_prefix(ENV_PREFIX) else {
                continue;
            };
            let short = short.to_ascii_lowercase().replace('_', "-");
            match Key::from_name(&short) {
                Some(_) if !variable["valueFrom"].is_null() => {
                    self.problems.push(format!(
                        "{name} uses valueFrom, which admission cannot read: give it a value"
                    ));
                }
                Some(key) => found.extend(Some((key, text(&variable["value"]).trim())).filter(|(_, v)| !v.is_empty())),
                None => self.warn_of(name, || nearest(&short).env_name()),
            }
        }
        found
    }

    fn warn_of(&mut self, unknown: &str, nearest: impl FnOnce() -> String) {
        if self.warnings.len() < MOST_MESSAGES {
            self.warnings.push(format!(
                "{unknown} is not a key of ours and does nothing: did you mean {}?",
                nearest()
            ));
        }
    }

    pub(crate) fn set(&mut self, key: Key, value: &str) {
        let value = value.trim();
        if value.is_empty() {
            return;
        }
        if key == Key::Injection {
            match parse_switch(value) {
                Some(enabled) => self.disabled |= !enabled,
                None => self.problems.push(complaint(key, value, key.allowed())),
            }
        }
        self.values.insert(key, value.to_owned());
    }

    pub(crate) fn get(&self, key: Key) -> Option<&str> {
        self.values.get(&key).map(String::as_str)
    }

    /// What the user says of injection, if anything.
    pub fn switch(&self) -> Option<bool> {
        self.get(Key::Injection).map(|_| !self.disabled)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// Takes from an enclosing object the keys that are not set here, and returns them.
    pub(crate) fn inherit(&mut self, outer: Self) -> Vec<(Key, String)> {
        let mut taken: BTreeMap<_, _> = outer
            .values
            .into_iter()
            .filter(|(key, _)| self.get(*key).is_none())
            .collect();
        if outer.disabled && !self.disabled {
            taken.insert(Key::Injection, "disabled".to_owned());
        }
        self.values.extend(taken.clone());
        self.disabled |= outer.disabled;
        self.problems.extend(outer.problems);
        self.warnings.extend(outer.warnings);
        taken.into_iter().collect()
    }
}

fn nearest(name: &str) -> Key {
    let name: String = name.chars().take(64).flat_map(char::to_lowercase).collect();
    let likeness =
        |key: &Key| strsim::normalized_damerau_levenshtein(&name, key.name()) + strsim::jaro(&name, key.name());
    Key::ALL
        .iter()
        .copied()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
        .unwrap_or(Key::Injection)
}
