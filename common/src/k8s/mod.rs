//! Pods and nodes, as the webhook and the plugin read them.

pub mod bypass;
pub mod claims;
pub mod early_stop;
pub mod fit;
pub mod json;
mod node;
mod origin;
mod outcome;
mod pod;
mod progress;
mod size;
pub mod submission;

pub use node::Node;
pub use origin::Origin;
pub use pod::{Annotations, Constraints, Pod, PodState};
pub use progress::Progress;
pub use size::Size;
