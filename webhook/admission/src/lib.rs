//! From an object to a patch or a refusal. It does no I/O, and answers from what the replica has cached.
//!
//! It edits a copy of the object until that is as wanted, and the patch is the difference.

mod check;
mod decide;
mod decision;
mod diff;
mod edit;
mod gang;
mod inheritance;
mod inject;
mod inputs;
mod job_memory;
mod kueue;
mod limit_range;
mod namespace_limits;
mod operator_object;
mod other_gpus;
mod pod;
pub mod podspec;
pub mod policy;
mod quota;
mod reapply;
mod review;
pub mod rules;
mod settings;
mod success;
mod train_job;
mod workload;

pub use decide::decide;
pub use decision::{Decision, Denial};
pub use diff::Patch;
pub use gang::owner_to_read;
pub use inputs::AdmissionInputs;
pub use limit_range::LimitRange;
pub use namespace_limits::NamespaceLimits;
pub use pod::request_to_test;
pub use policy::creator::STAMP;
pub use quota::{GpuLimit, GpuQuota, Ledger, QuotaUnit};
pub use review::{AdmissionRequest, Review};
pub use settings::{GpuResource, Logins, Patterns, Settings};
