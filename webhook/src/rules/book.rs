//! All the rules, in the order in which they win, and which of them match a pod.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::index::{ByLabel, ByName, Set};
use super::selector::View;
use super::who::{Directory, Members, User};
use super::{Creator, Rule, Rules};
use crate::cluster::Items;

#[derive(Debug, Default)]
pub struct Rulebook {
    pub(super) rules: Vec<Arc<Rule>>,
    pub(super) directory: Directory,
    places: HashMap<String, usize>,
    by_namespace: ByName,
    by_namespace_label: ByLabel,
    by_pod_label: ByLabel,
    /// By the names of users and of groups alike.
    by_person: ByName,
    user_labels: BTreeSet<String>,
    /// The rules that set each label.
    owners: HashMap<String, Set>,
    /// The rules that ask who the user is.
    personal: Set,
    reads_namespace_labels: bool,
}

impl Rulebook {
    pub fn new(rules: impl IntoIterator<Item = Arc<Rule>>, groups: &Items<Members>) -> Self {
        let mut rules: Vec<_> = rules.into_iter().collect();
        rules.sort_by(|a, b| (Reverse(a.priority), &a.name).cmp(&(Reverse(b.priority), &b.name)));
        let named = rules.iter().flat_map(|rule| &rule.who).flat_map(|who| &who.groups);
        let named = named.filter_map(|group| groups.get_key_value(group.as_str()));
        let mut book = Self {
            directory: Directory::new(named.map(|(group, members)| (group.clone(), members.clone())).collect()),
            by_namespace_label: ByLabel::new(rules.iter().map(|rule| &rule.namespace_selector)),
            by_pod_label: ByLabel::new(rules.iter().map(|rule| &rule.pod_selector)),
            reads_namespace_labels: rules.iter().any(|rule| !rule.namespace_selector.0.is_empty()),
            ..Self::default()
        };
        rules.iter().enumerate().for_each(|(place, rule)| book.file(place, rule));
        Self { rules, ..book }
    }

    fn file(&mut self, place: usize, rule: &Rule) {
        self.places.insert(rule.name.clone(), place);
        self.by_namespace.file(place, &rule.namespaces);
        rule.labels.keys().for_each(|key| self.owners.entry(key.clone()).or_default().insert(place));
        let Some(who) = &rule.who else { return self.by_person.file(place, []) };
        self.personal.insert(place);
        self.user_labels.extend(who.label.clone());
        let (names, groups) =
            if who.users.plain.is_empty() { (&who.members, Some(&who.groups)) } else { (&who.users, None) };
        let encoded = names.encoded.iter().filter(|_| who.label.is_some());
        self.by_person.file(place, names.plain.iter().chain(encoded).chain(groups.into_iter().flatten()));
    }

    pub fn reads_namespace_labels(&self) -> bool {
        self.reads_namespace_labels
    }
}

/// The rules as one namespace sees them.
pub struct Chapter<'a> {
    book: &'a Rulebook,
    labels: View<'a>,
    candidates: Set,
}

impl Rules {
    pub(super) fn of_namespace(&self, name: &str) -> Chapter<'_> {
        let labels = self.namespaces.get(name).into_iter().flat_map(|labels| labels.iter());
        let labels: View<'_> = labels.map(|(key, value)| (key.as_str(), value.as_str())).collect();
        let candidates = self.book.by_namespace.find([name]).and(&self.book.by_namespace_label.find(&labels));
        Chapter { book: &self.book, labels, candidates }
    }
}

impl<'a> Chapter<'a> {
    fn rule(&self, place: usize) -> Option<&'a Rule> {
        self.book.rules.get(place).map(Arc::as_ref).filter(|rule| rule.namespace_selector.holds(&self.labels))
    }

    fn first_of(&self, rules: &Set) -> Option<&'a Rule> {
        rules.and(&self.candidates).places().find_map(|place| self.rule(place))
    }

    /// A rule that sets this label here, for whichever pods.
    pub fn owner_of(&self, key: &str) -> Option<&'a Rule> {
        self.first_of(self.book.owners.get(key)?)
    }

    pub fn asks_who(&self) -> bool {
        self.first_of(&self.book.personal).is_some()
    }

    /// The rules that match, the winner first.
    ///
    /// Of the labels that rules own, a rule sees those that the rules before it gave, and never the pod's own.
    pub fn matching<'l>(&self, mut labels: View<'l>, creator: &Creator) -> Vec<&'a Rule>
    where
        'a: 'l,
    {
        labels.retain(|key, _| self.owner_of(key).is_none());
        let (mut found, mut next, mut candidates) = (Vec::new(), 0, self.candidates_for(&labels, creator));
        while let Some(place) = candidates.first_from(next) {
            next = place + 1;
            let is_user = |rule: &Rule| rule.who.iter().all(|who| who.holds(creator, &labels, &self.book.directory));
            let Some(rule) = self.rule(place).filter(|rule| rule.pod_selector.holds(&labels) && is_user(rule)) else {
                continue;
            };
            found.push(rule);
            for (key, value) in &rule.labels {
                labels.entry(key).or_insert(value);
            }
            if rule.labels.keys().any(|key| self.book.by_pod_label.knows(key) || self.book.user_labels.contains(key)) {
                candidates = self.candidates_for(&labels, creator);
            }
        }
        found
    }

    fn candidates_for(&self, labels: &View<'_>, creator: &Creator) -> Set {
        let Rulebook { by_person, by_pod_label, directory, user_labels, .. } = self.book;
        let labelled = labels.iter().filter(|(key, _)| user_labels.contains(**key)).map(|(_, name)| *name);
        let users = labelled.clone().map(User::Labelled).chain([User::Authenticated(creator)]);
        let names = labelled.chain([creator.username.as_str()]).chain(users.flat_map(|user| directory.groups_of(user)));
        self.candidates.and(&by_pod_label.find(labels)).and(&by_person.find(names))
    }

    /// Those of these rules that still exist, the winner first.
    pub fn by_names<'n>(&self, names: impl Iterator<Item = &'n str>) -> Vec<&'a Rule> {
        let places: BTreeSet<_> = names.filter_map(|name| self.book.places.get(name)).collect();
        places.into_iter().filter_map(|place| self.book.rules.get(*place)).map(Arc::as_ref).collect()
    }
}
