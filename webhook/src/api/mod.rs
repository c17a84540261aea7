//! What we answer: admission reviews, the shims' calls, the plugin's questions, and health checks.

pub mod admission;
mod claims;
pub(crate) mod health;
pub(crate) mod inspection;
pub mod shims;
mod test_submission;
mod weight;
