//! Whether a pod's user is one that a rule means.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Write;
use std::sync::Arc;

use super::Creator;
use super::selector::View;

/// The users of an OpenShift Group.
pub type Members = Vec<String>;

/// A name as a notebook's label holds it: `mary-jo@example.edu` is `mary-2djo-40example-2eedu`.
pub fn encode(name: &str) -> String {
    name.bytes().fold(String::new(), |mut label, byte| {
        match byte.is_ascii_alphanumeric() {
            true => label.push(byte.to_ascii_lowercase().into()),
            false => _ = write!(label, "-{byte:02x}"),
        }
        label
    })
}

#[derive(Debug, Clone, Copy)]
pub enum User<'a> {
    Authenticated(&'a Creator),
    /// By the value of a label, which is the name encoded or plain.
    Labelled(&'a str),
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Names {
    pub plain: BTreeSet<String>,
    pub encoded: BTreeSet<String>,
}

impl FromIterator<String> for Names {
    fn from_iter<I: IntoIterator<Item = String>>(names: I) -> Self {
        let plain = BTreeSet::from_iter(names);
        Self { encoded: plain.iter().map(|name| encode(name)).collect(), plain }
    }
}

impl Names {
    fn contain(&self, user: User<'_>) -> bool {
        match user {
            User::Authenticated(creator) => self.plain.contains(&creator.username),
            User::Labelled(label) => self.encoded.contains(label) || self.plain.contains(label),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Who {
    /// Service accounts too.
    pub users: Names,
    pub groups: BTreeSet<String>,
    pub members: Names,
    pub label: Option<String>,
    /// Those from whom the label is believed.
    pub creators: BTreeSet<String>,
}

impl Who {
    pub fn holds(&self, creator: &Creator, labels: &View<'_>, directory: &Directory) -> bool {
        let label = self.label.as_deref().filter(|_| self.creators.contains(&creator.username));
        let user = label.and_then(|key| labels.get(key)).map_or(User::Authenticated(creator), |l| User::Labelled(l));
        let is_member =
            || self.members.contain(user) || directory.groups_of(user).any(|group| self.groups.contains(group));
        (self.users.plain.is_empty() || self.users.contain(user))
            && (self.groups.is_empty() && self.members.plain.is_empty() || is_member())
    }
}

/// OpenShift's Groups, by member.
#[derive(Debug, Default)]
pub struct Directory {
    pub members: BTreeMap<Arc<str>, Arc<Members>>,
    by_name: HashMap<String, Vec<Arc<str>>>,
    by_encoded_name: HashMap<String, Vec<Arc<str>>>,
}

impl Directory {
    pub fn new(members: BTreeMap<Arc<str>, Arc<Members>>) -> Self {
        let mut directory = Self::default();
        for (group, name) in members.iter().flat_map(|(group, names)| names.iter().map(move |name| (group, name))) {
            directory.by_name.entry(name.clone()).or_default().push(group.clone());
            directory.by_encoded_name.entry(encode(name)).or_default().push(group.clone());
        }
        Self { members, ..directory }
    }

    pub fn groups_of<'a>(&'a self, user: User<'a>) -> impl Iterator<Item = &'a str> {
        let (name, encoded, of_request) = match user {
            User::Authenticated(creator) => (creator.username.as_str(), None, creator.groups.as_slice()),
            User::Labelled(label) => (label, self.by_encoded_name.get(label), &[][..]),
        };
        let listed = self.by_name.get(name).into_iter().chain(encoded).flatten();
        listed.map(|group| &**group).chain(of_request.iter().map(String::as_str))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_lower_cased_and_each_special_byte_is_a_dash_and_its_code() {
        assert_eq!(encode("mary-jo@example.edu"), "mary-2djo-40example-2eedu");
        assert_eq!(encode("IAM#Zoë_1"), "iam-23zo-c3-ab-5f1");
    }
}
