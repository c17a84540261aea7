//! Stops a pod that can no longer have a job. [`decide`] says how and when, and any replica can [`apply`] that.

mod apply;
mod decide;
#[cfg(test)]
mod tests;
mod why;

pub use self::apply::{announce, apply, apply_unannounced, delete, explain, set_status};
pub use self::decide::{Action, Decision, Evidence, Method, Row, decide};
pub use self::why::{Stop, ending};
