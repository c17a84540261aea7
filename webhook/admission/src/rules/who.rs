//! Whether a pod's user is one that a rule means.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::selector::View;

/// Who made a pod, as the API server authenticated them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Creator {
    pub username: String,
    pub groups: Vec<String>,
}

/// The users of an OpenShift Group.
pub type Members = Vec<String>;

/// A name as a notebook's label holds it: `mary-jo@example.edu` is `mary-2djo-40example-2eedu`.
pub(crate) fn encode(name: &str) -> String {
    name.bytes().fold(String::new(), |mut label, byte| {
        match byte.is_ascii_alphanumeric() {
            true => label.push(byte.to_ascii_lowercase().into()),
            false => _ = write!(label, "-{byte:02x}"),
        }
        label
    })
}

/// Nothing unless [`encode`] could have made the label.
pub(crate) fn decode(label: &str) -> Option<String> {
    let mut parts = label.split('-');
    let mut bytes = Vec::from(parts.next()?);
    for part in parts {
        let (code, rest) = part.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(code, 16).ok()?);
        bytes.extend(rest.bytes());
    }
    String::from_utf8(bytes).ok().filter(|name| encode(name) == label)
}

/// KubeSpawner puts it before the hash of a name that a label cannot hold.
const HASH_MARK: &str = "---";

#[derive(Debug, Clone, Copy)]
pub enum User<'a> {
    Authenticated(&'a Creator),
    /// By the value of a label, which is the name encoded or plain.
    Labelled(&'a str),
    Annotated(&'a str),
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Names {
    pub plain: BTreeSet<String>,
    pub encoded: BTreeSet<String>,
}

impl FromIterator<String> for Names {
    fn from_iter<I: IntoIterator<Item = String>>(names: I) -> Self {
        let plain = BTreeSet::from_iter(names);
        Self {
            encoded: plain.iter().map(|name| encode(name)).collect(),
            plain,
        }
    }
}

impl Names {
    fn contain(&self, user: User<'_>) -> bool {
        match user {
            User::Authenticated(creator) => self.plain.contains(&creator.username),
            User::Annotated(name) => self.plain.contains(name),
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
    /// The users of those of `groups` that are OpenShift Groups.
    pub group_members: Vec<Arc<Names>>,
    pub label: Option<String>,
    /// Those from whom the label is believed.
    pub creators: BTreeSet<String>,
}

impl Who {
    /// It is there only to say who a pod's user is.
    pub fn is_anyone(&self) -> bool {
        self.users.plain.is_empty() && self.groups.is_empty() && self.members.plain.is_empty()
    }

    pub(crate) fn user<'a>(&self, creator: &'a Creator, labels: &View<'a>, annotations: &'a Value) -> User<'a> {
        let Some(key) = self
            .label
            .as_deref()
            .filter(|_| self.creators.contains(&creator.username))
        else {
            return User::Authenticated(creator);
        };
        match (labels.get(key), annotations[key].as_str()) {
            // A label that is the plain name must not be decoded into someone else's.
            (label, Some(name)) if label.is_none_or(|label| *label == name || label.contains(HASH_MARK)) => {
                User::Annotated(name)
            }
            (Some(label), _) => User::Labelled(label),
            (None, _) => User::Authenticated(creator),
        }
    }

    pub(crate) fn matches(&self, creator: &Creator, labels: &View<'_>, annotations: &Value) -> bool {
        let user = self.user(creator, labels, annotations);
        let by_request =
            || matches!(user, User::Authenticated(_)) && creator.groups.iter().any(|group| self.groups.contains(group));
        let is_member =
            || self.members.contain(user) || self.group_members.iter().any(|names| names.contain(user)) || by_request();
        (self.users.plain.is_empty() || self.users.contain(user))
            && (self.groups.is_empty() && self.members.plain.is_empty() || is_member())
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

    #[test]
    fn only_an_encoded_name_is_decoded() {
        assert_eq!(decode("mary-2djo-40example-2eedu").unwrap(), "mary-jo@example.edu");
        assert_eq!(["mary-jo", "a-62", "a-", "a-é"].map(decode), [None, None, None, None]);
    }
}
