//! All the rules, in the order in which they win, and which of them match a pod.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use common::api::keys::Key;
use common::k8s::Items;
use serde_json::Value;

use super::selector::{View, labels_of};
use super::who::{Names, User};
use super::{Creator, Labels, Members, Rule};
use crate::settings::Settings;

/// All that admission needs to apply the rules. The default is no rules.
#[derive(Debug, Clone, Default)]
pub struct Rules {
    pub set: Arc<RuleSet>,
    pub namespaces: Arc<Items<Labels>>,
    /// Known to the replicas alone. It seals the record of who made a workload.
    pub secret: Secret,
}

#[derive(Clone, Default)]
pub struct Secret(pub String);

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("..")
    }
}

#[derive(Debug, Default)]
pub struct RuleSet {
    /// The winner first, each with the members of the OpenShift Groups that it names.
    pub rules: Vec<Rule>,
    /// The keys of the labels that any rule sets.
    owned_labels: BTreeSet<String>,
}

impl RuleSet {
    pub fn new(rules: impl IntoIterator<Item = Arc<Rule>>, groups: &Items<Members>) -> Self {
        let mut rules: Vec<_> = rules.into_iter().map(Arc::unwrap_or_clone).collect();
        rules.sort_by(|a, b| (Reverse(a.priority), &a.name).cmp(&(Reverse(b.priority), &b.name)));
        // Shared, since many rules may name one large group.
        let mut read: HashMap<&str, Arc<Names>> = HashMap::new();
        for who in rules.iter_mut().flat_map(|rule| &mut rule.who) {
            for (group, members) in who
                .groups
                .iter()
                .filter_map(|group| groups.get_key_value(group.as_str()))
            {
                let names = read
                    .entry(group)
                    .or_insert_with(|| Arc::new(members.iter().cloned().collect()));
                who.group_members.push(names.clone());
            }
        }
        Self {
            owned_labels: rules.iter().flat_map(|rule| rule.labels.keys()).cloned().collect(),
            rules,
        }
    }

    pub fn reads_namespace_labels(&self) -> bool {
        self.rules.iter().any(|rule| !rule.namespace_selector.0.is_empty())
    }
}

/// The rules that cover one namespace.
pub(crate) struct NamespaceRules<'a> {
    all: &'a RuleSet,
    covering: Vec<&'a Rule>,
}

impl Rules {
    pub(crate) fn of_namespace(&self, name: &str) -> NamespaceRules<'_> {
        let labels = self.namespaces.get(name).into_iter().flat_map(|labels| labels.iter());
        let labels: View<'_> = labels.map(|(key, value)| (key.as_str(), value.as_str())).collect();
        let covers = |rule: &&Rule| rule.covers(name, &labels);
        NamespaceRules {
            all: &self.set,
            covering: self.set.rules.iter().filter(covers).collect(),
        }
    }
}

impl<'a> NamespaceRules<'a> {
    /// A rule that sets this label here, for whichever pods.
    pub(crate) fn owner_of(&self, key: &str) -> Option<&'a Rule> {
        let key = self.all.owned_labels.get(key)?;
        self.covering.iter().copied().find(|rule| rule.labels.contains_key(key))
    }

    /// A rule that enforces this key here, for whichever pods.
    pub(crate) fn enforcer_of(&self, key: Key) -> Option<&'a Rule> {
        self.covering
            .iter()
            .copied()
            .find(|rule| rule.enforce.contains_key(&key))
    }

    pub(crate) fn asks_who(&self) -> bool {
        self.covering.iter().any(|rule| rule.asks_who())
    }

    /// The rules that match, the winner first.
    ///
    /// Of the labels that rules own, a rule sees those that the rules before it gave, and never the pod's own.
    pub(crate) fn matching<'l>(&self, mut labels: View<'l>, annotations: &Value, creator: &Creator) -> Vec<&'a Rule>
    where
        'a: 'l,
    {
        labels.retain(|key, _| self.owner_of(key).is_none());
        let mut found = Vec::new();
        for rule in self.covering.iter().copied() {
            if rule.who.iter().all(|who| who.matches(creator, &labels, annotations))
                && rule.pod_selector.matches(&labels)
            {
                found.push(rule);
                for (key, value) in &rule.labels {
                    labels.entry(key).or_insert(value);
                }
            }
        }
        found
    }

    /// The pod's Slurm user by the first of its rules that has `runAs`, or why it has none.
    pub(crate) fn slurm_user(
        &self,
        rules: &[&Rule],
        pod: &Value,
        creator: &Creator,
        settings: &Settings,
    ) -> Option<Result<String, String>> {
        let (rule, run_as) = rules.iter().find_map(|rule| Some((rule, rule.run_as.as_ref()?)))?;
        let (labels, annotations) = (labels_of(pod), &pod["metadata"]["annotations"]);
        let user = rule.who.as_ref().map_or(User::Authenticated(creator), |who| {
            who.user(creator, &labels, annotations)
        });
        let all = self.all.rules.iter().filter_map(Rule::named_run_as);
        let here = self.covering.iter().filter_map(|rule| rule.named_run_as());
        let mapped = run_as.map(user, all, here, settings);
        Some(mapped.map_err(|why| format!("PodRule {}: {why}", rule.name)))
    }

    /// Those of these rules that still exist, the winner first.
    pub(crate) fn by_names<'n>(&self, names: impl Iterator<Item = &'n str>) -> Vec<&'a Rule> {
        let names: BTreeSet<_> = names.collect();
        self.all
            .rules
            .iter()
            .filter(|rule| names.contains(rule.name.as_str()))
            .collect()
    }
}
