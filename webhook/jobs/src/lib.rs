//! A pod's job, from its submission to its end.

pub mod calls;
mod context;
mod dispatch;
mod flags;
mod grant;
mod inputs;
mod job_pods;
mod leader;
mod notice;
mod plan;
mod poll;
mod prolog;
mod queue;
mod quota;
mod reaper;
mod reconciler;
pub mod renewal;
mod status;
mod step;
mod stop;
mod submit;
mod tasks;
#[cfg(test)]
mod tests;
mod timeouts;
mod users;

pub use context::Context;
pub use flags::JobFlags;
pub use leader::run;
use reconciler::Reconciler;
