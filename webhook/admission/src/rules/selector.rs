//! Label selectors.

use std::collections::BTreeMap;

use serde_json::Value;

use super::spec::{LabelSelector, Operator, Requirement};
use crate::podspec::json::{entries, text};

pub type Labels = BTreeMap<String, String>;
/// Labels that are borrowed.
pub type View<'a> = BTreeMap<&'a str, &'a str>;

pub fn labels_of(object: &Value) -> View<'_> {
    entries(&object["metadata"]["labels"])
        .map(|(key, value)| (key.as_str(), text(value)))
        .collect()
}

/// Every requirement must hold.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Selector(pub Vec<Requirement>);

impl From<LabelSelector> for Selector {
    fn from(written: LabelSelector) -> Self {
        let equal = written
            .match_labels
            .into_iter()
            .flatten()
            .map(|(key, value)| Requirement::one_of(key, [value]));
        Self(equal.chain(written.match_expressions.into_iter().flatten()).collect())
    }
}

impl Selector {
    pub fn matches(&self, labels: &View<'_>) -> bool {
        self.0
            .iter()
            .all(|requirement| requirement.matches(labels.get(requirement.key.as_str()).copied()))
    }

    /// The requirements that only an object with the label can meet.
    pub fn positive(&self) -> impl Iterator<Item = &Requirement> {
        self.0
            .iter()
            .filter(|requirement| matches!(requirement.operator, Operator::In | Operator::Exists))
    }
}

impl Requirement {
    pub fn one_of(key: String, values: impl IntoIterator<Item = String>) -> Self {
        Self {
            key,
            operator: Operator::In,
            values: values.into_iter().collect(),
        }
    }

    pub fn exists(key: String) -> Self {
        Self {
            key,
            operator: Operator::Exists,
            values: Vec::new(),
        }
    }

    fn matches(&self, value: Option<&str>) -> bool {
        let is_listed = || self.values.iter().any(|listed| Some(listed.as_str()) == value);
        match self.operator {
            Operator::In => is_listed(),
            Operator::NotIn => !is_listed(),
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
        }
    }
}
