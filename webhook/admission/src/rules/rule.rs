//! From a PodRule as it is written to one that is ready for use. Every wrong field is named in one refusal.

use std::collections::{BTreeMap, BTreeSet};

use common::api::keys::{Key, PREFIX};
use common::text::one_line;
use common::units::quantity::Quantity;
use common::units::{is_label_key, is_label_value, is_namespace};
use serde::Deserialize;
use serde_json::Value;
use wildmatch::WildMatch;

use super::run_as::{self, RunAs};
use super::selector::{Labels, Selector, View};
use super::spec::{self, LabelSelector, Match, Operator, PodRuleSpec, Scalar, Toleration};
use super::who::Who;
use crate::podspec::keys::parse_switch;
use crate::podspec::request;
use crate::settings::Settings;

const LABEL_KEY: &str = "a label's key, such as class or example.org/class";
const LABEL_VALUE: &str = "up to 63 letters and digits, with - _ or . between them";
const PLAIN_NAME: &str = "a name with no space around it";
const SERVICE_ACCOUNT: &str = "system:serviceaccount:";

#[derive(Debug, Clone, PartialEq)]
pub struct Rule {
    pub name: String,
    pub priority: i64,
    /// Empty for every namespace.
    pub namespaces: BTreeSet<String>,
    pub namespace_selector: Selector,
    pub pod_selector: Selector,
    /// Whether a Deployment's own labels can stand in for its template's.
    pub reads_deployment_labels: bool,
    pub who: Option<Who>,
    pub labels: Labels,
    pub tolerations: Vec<Toleration>,
    pub inject: Option<bool>,
    pub defaults: BTreeMap<Key, String>,
    pub enforce: BTreeMap<Key, String>,
    pub run_as: Option<RunAs>,
    pub limits: Option<Limits>,
}

impl Rule {
    pub fn asks_who(&self) -> bool {
        self.who.is_some() || self.run_as.is_some()
    }

    pub fn covers(&self, namespace: &str, labels: &View<'_>) -> bool {
        (self.namespaces.is_empty() || self.namespaces.contains(namespace)) && self.namespace_selector.matches(labels)
    }

    /// Whether a pod that matches is injected, given its own word on that. None if the rule does not say.
    pub fn switch(&self, own: Option<bool>) -> Option<bool> {
        let enforced = self.enforce.get(&Key::Injection).and_then(|value| parse_switch(value));
        enforced.or(self.inject.map(|inject| inject && own != Some(false)))
    }

    pub(super) fn named_run_as(&self) -> Option<(&str, &RunAs)> {
        Some((&self.name, self.run_as.as_ref()?))
    }

    /// The rule that `MATCH_LABEL_KEY` and its five companions define.
    pub fn of_environment(settings: &Settings) -> anyhow::Result<Option<Self>> {
        let Some(spec) = settings.rules.rule_spec() else {
            return Ok(None);
        };
        // No PodRule can have this name.
        let rule = Self::read("(environment)", &spec, settings)
            .map_err(|problems| anyhow::anyhow!("MATCH_LABEL_* and TOLERATION_* make a bad rule: {problems}"))?;
        Ok(Some(Self {
            reads_deployment_labels: true,
            ..rule
        }))
    }

    pub fn read(name: &str, spec: &Value, settings: &Settings) -> Result<Self, String> {
        let spec = PodRuleSpec::deserialize(spec).map_err(|cause| format!("spec: {cause}"))?;
        let (mut matching, slurm) = (spec.r#match.unwrap_or_default(), spec.slurm.unwrap_or_default());
        let mut reader = Reader {
            settings,
            problems: Vec::new(),
        };
        let namespace = |name: &str| is_namespace(name).then(|| name.to_owned());
        let rule = Self {
            name: name.to_owned(),
            priority: spec.priority,
            namespaces: reader.list(
                "match.namespaces",
                matching.namespaces.take(),
                "a namespace's name",
                namespace,
            ),
            namespace_selector: reader.selector("match.namespaceSelector", matching.namespace_selector.take()),
            pod_selector: reader.selector("match.podSelector", matching.pod_selector.take()),
            reads_deployment_labels: false,
            who: reader.who(matching),
            labels: reader.labels("labels", spec.labels),
            tolerations: reader.tolerations(spec.tolerations.unwrap_or_default()),
            inject: slurm.inject,
            defaults: reader.keys("slurm.defaults", slurm.defaults),
            enforce: reader.keys("slurm.enforce", slurm.enforce),
            run_as: slurm.run_as.map(|run_as| reader.run_as(run_as)),
            limits: spec.limits.map(|limits| reader.limits(limits)),
        };
        reader.check_whole(&rule);
        if reader.problems.is_empty() {
            Ok(rule)
        } else {
            Err(reader.problems.join("; "))
        }
    }
}

struct Reader<'a> {
    settings: &'a Settings,
    problems: Vec<String>,
}

impl Reader<'_> {
    fn require(&mut self, holds: bool, field: &str, value: &str, allowed: &str) {
        self.problems
            .extend((!holds).then(|| format!("spec.{field} is {:?}: use {allowed}", one_line(value))));
    }

    fn list(
        &mut self,
        field: &str,
        written: Option<Vec<String>>,
        allowed: &str,
        read: impl Fn(&str) -> Option<String>,
    ) -> BTreeSet<String> {
        // It could mean no one or everyone.
        if written.as_ref().is_some_and(Vec::is_empty) {
            self.problems.push(format!("spec.{field} is empty: give it an entry"));
        }
        let entry = |(place, entry): (usize, String)| {
            let read = read(&entry);
            self.require(read.is_some(), &format!("{field}[{place}]"), &entry, allowed);
            read
        };
        written.into_iter().flatten().enumerate().filter_map(entry).collect()
    }

    fn names(&mut self, field: &str, written: Option<Vec<String>>) -> BTreeSet<String> {
        let name = |name: &str| (!name.is_empty() && name == name.trim()).then(|| name.to_owned());
        self.list(field, written, PLAIN_NAME, name)
    }

    fn labels(&mut self, field: &str, labels: Option<Labels>) -> Labels {
        for (key, value) in labels.iter().flatten() {
            self.require(is_label_key(key), &format!("{field} has a key that"), key, LABEL_KEY);
            self.require(is_label_value(value), &format!("{field}.{key}"), value, LABEL_VALUE);
        }
        labels.unwrap_or_default()
    }

    fn selector(&mut self, field: &str, written: Option<LabelSelector>) -> Selector {
        let written = written.unwrap_or_default();
        self.labels(&format!("{field}.matchLabels"), written.match_labels.clone());
        for (place, requirement) in written.match_expressions.iter().flatten().enumerate() {
            let (field, values) = (format!("{field}.matchExpressions[{place}]"), &requirement.values);
            self.require(
                is_label_key(&requirement.key),
                &format!("{field}.key"),
                &requirement.key,
                LABEL_KEY,
            );
            let (field, takes_values) = (
                format!("{field}.values"),
                matches!(requirement.operator, Operator::In | Operator::NotIn),
            );
            let allowed = "values with In and NotIn, and none with Exists and DoesNotExist";
            self.require(takes_values != values.is_empty(), &field, &values.join(","), allowed);
            values
                .iter()
                .for_each(|value| self.require(is_label_value(value), &field, value, LABEL_VALUE));
        }
        written.into()
    }

    fn who(&mut self, written: Match) -> Option<Who> {
        let accounts = self.list(
            "match.serviceAccounts",
            written.service_accounts,
            "NAMESPACE/NAME",
            service_account,
        );
        let mut who = Who {
            users: self
                .names("match.users", written.users)
                .into_iter()
                .chain(accounts)
                .collect(),
            groups: self.names("match.groups", written.groups),
            members: self.names("match.members", written.members).into_iter().collect(),
            ..Who::default()
        };
        if let Some(label) = written.user_label {
            self.require(is_label_key(&label.key), "match.userLabel.key", &label.key, LABEL_KEY);
            who.creators = self.names("match.userLabel.creators", Some(label.creators));
            who.label = Some(label.key);
        }
        (who != Who::default()).then_some(who)
    }

    fn run_as(&mut self, written: spec::RunAs) -> RunAs {
        let (suffix, names) = (written.strip_suffix, written.names.unwrap_or_default());
        if suffix.is_none() && names.is_empty() {
            self.problems
                .push("spec.slurm.runAs maps no one: add stripSuffix or names".into());
        }
        let text = suffix.as_deref().unwrap_or_default();
        self.require(
            text == text.trim(),
            "slurm.runAs.stripSuffix",
            text,
            "text with no space around it",
        );
        for (user, login) in &names {
            let is_plain = !user.is_empty() && user == user.trim();
            self.require(is_plain, "slurm.runAs.names has a key that", user, PLAIN_NAME);
            if let Some(why) = run_as::objection(login, self.settings) {
                let (user, login) = (one_line(user), String::from_iter(login.chars().take(64)));
                self.problems.push(format!(
                    "spec.slurm.runAs.names.{user} is {login:?}, which {why}: name an ordinary user"
                ));
            }
        }
        RunAs { suffix, names }
    }

    fn tolerations(&mut self, tolerations: Vec<Toleration>) -> Vec<Toleration> {
        for (place, toleration) in tolerations.iter().enumerate() {
            let mut require = |holds, name: &str, value: &str, allowed: &str| {
                self.require(holds, &format!("tolerations[{place}].{name}"), value, allowed);
            };
            let Toleration {
                key,
                operator,
                value,
                effect,
                ..
            } = toleration;
            let exists = operator == "Exists";
            let effects = ["", "NoSchedule", "PreferNoSchedule", "NoExecute"];
            require(
                is_label_key(key) || exists && key.is_empty(),
                "key",
                key,
                "a taint's key",
            );
            let is_known = exists || ["", "Equal"].contains(&&**operator);
            require(is_known, "operator", operator, "Equal or Exists");
            require(is_label_value(value), "value", value, LABEL_VALUE);
            require(!exists || value.is_empty(), "value", value, "no value with Exists");
            require(
                effects.contains(&&**effect),
                "effect",
                effect,
                &effects[1..].join(" or "),
            );
            let fits = toleration.toleration_seconds.is_none() || effect == "NoExecute";
            require(fits, "effect", effect, "NoExecute with tolerationSeconds");
        }
        tolerations
    }

    fn keys(&mut self, field: &str, written: Option<BTreeMap<String, Scalar>>) -> BTreeMap<Key, String> {
        let mut keys = BTreeMap::new();
        for (name, value) in written.into_iter().flatten() {
            let Some(key) = Key::from_name(name.trim_start_matches(PREFIX)) else {
                let known = Key::ALL.iter().map(|key| key.name()).collect::<Vec<_>>().join(", ");
                self.problems.push(format!(
                    "spec.{field}.{} is not a key: use one of {known}",
                    one_line(&name)
                ));
                continue;
            };
            let text = value.text().filter(|text| request::accepts(key, text, self.settings));
            self.require(
                text.is_some(),
                &format!("{field}.{name}"),
                &value.to_string(),
                key.allowed(),
            );
            keys.extend(text.map(|text| (key, text)));
        }
        keys
    }

    fn limits(&mut self, written: spec::Limits) -> Limits {
        let pattern = |image: &str| (!image.is_empty() && !image.contains(' ')).then(|| image.to_owned());
        let images = self.list(
            "limits.images",
            written.images,
            "an image, with * for any text",
            pattern,
        );
        let gpus = written.max_gpus.unwrap_or(0);
        self.require(gpus >= 0, "limits.maxGpus", &gpus.to_string(), "0 or more");
        let mut cap = |field: &str, written: Option<Scalar>, allowed: &str| {
            let text = written?.to_string();
            let amount = Quantity::parse(&text);
            self.require(amount.is_some(), field, &text, allowed);
            Some(Cap { amount: amount?, text })
        };
        Limits {
            images: images.iter().map(|pattern| WildMatch::new(pattern)).collect(),
            cpu: cap("limits.maxCpu", written.max_cpu, "a quantity such as 2 or 500m"),
            memory: cap(
                "limits.maxMemory",
                written.max_memory,
                "a quantity such as 512Mi or 8Gi",
            ),
            gpus: written.max_gpus.map(i64::unsigned_abs),
            require_limits: written.require_limits,
            message: written.message.unwrap_or_default().trim().to_owned(),
        }
    }

    fn check_whole(&mut self, rule: &Rule) {
        let selects_by = |key: &String| rule.pod_selector.positive().any(|requirement| requirement.key == *key);
        let user_label = rule.who.as_ref().and_then(|who| who.label.as_ref());
        for key in rule.labels.keys() {
            if key.starts_with(PREFIX) {
                self.problems
                    .push(format!("spec.labels.{key} is the injector's: use spec.slurm"));
            } else if selects_by(key) || user_label == Some(key) {
                self.problems.push(format!(
                    "spec.labels.{key} is what spec.match asks the pod to bring: use another"
                ));
            }
        }
        if user_label.is_some() && rule.who.as_ref().is_some_and(Who::is_anyone) && rule.run_as.is_none() {
            self.problems
                .push("spec.match.userLabel has no one to compare with: add users, groups or members".into());
        }
        if rule.defaults.contains_key(&Key::Injection) {
            self.problems
                .push("spec.slurm.defaults.injection is not allowed: use spec.slurm.inject".into());
        }
    }
}

/// The user that a service account authenticates as.
fn service_account(written: &str) -> Option<String> {
    let (namespace, name) = written.trim_start_matches(SERVICE_ACCOUNT).split_once(['/', ':'])?;
    (is_namespace(namespace) && name.split('.').all(is_namespace))
        .then(|| format!("{SERVICE_ACCOUNT}{namespace}:{name}"))
}

#[derive(Debug, Clone, PartialEq)]
pub struct Limits {
    pub images: Vec<WildMatch>,
    pub cpu: Option<Cap>,
    pub memory: Option<Cap>,
    pub gpus: Option<u64>,
    pub require_limits: Option<bool>,
    pub message: String,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Cap {
    pub amount: Quantity,
    /// As the rule has it.
    pub text: String,
}
