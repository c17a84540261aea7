//! The PodRule type, and which rules match a pod. Admission applies them.

pub mod rule;
pub mod run_as;
pub mod selector;
mod set;
pub mod spec;
pub mod who;

pub use rule::Rule;
pub use selector::Labels;
pub(crate) use set::NamespaceRules;
pub use set::{RuleSet, Rules, Secret};
pub(crate) use who::Creator;
pub use who::Members;
