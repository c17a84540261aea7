//! Pods and nodes, as the webhook and the plugin read them.

mod annotations;
pub mod bypass;
pub mod claims;
mod constraints;
pub mod fit;
mod footprint;
pub mod json;
mod node;
mod origin;
mod outcome;
mod pod;
mod probes;
mod progress;
mod quota_scopes;
mod restart;
mod size;
pub mod submission;

pub use annotations::Annotations;
pub use constraints::Constraints;
pub use footprint::{AntiAffinity, Footprint};
pub use node::Node;
pub use origin::Origin;
pub use pod::{Pod, PodState};
pub use progress::Progress;
pub use quota_scopes::QuotaScopes;
pub use restart::is_sidecar;
pub use size::Size;

/// Objects of one kind, by `NAME` or `NAMESPACE/NAME`.
pub type Items<V> = std::collections::BTreeMap<std::sync::Arc<str>, std::sync::Arc<V>>;
