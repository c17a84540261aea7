//! The name of an operator's object, such as a JobSet.

use std::fmt;

use serde::{Deserialize, Serialize};

/// An object in the pod's namespace.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Owner {
    pub api_version: String,
    pub plural: String,
    pub name: String,
}

impl Owner {
    /// Nothing for a name that could change the meaning of a URL.
    pub fn new(api_version: &str, plural: &str, name: &str) -> Option<Self> {
        (crate::units::is_name(name) && !name.starts_with('.')).then(|| Self {
            api_version: api_version.to_owned(),
            plural: plural.to_owned(),
            name: name.to_owned(),
        })
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.plural, self.name)
    }
}
