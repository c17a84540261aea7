//! Makes gangs of pods. No I/O and no clock.
//!
//! A member's gang id, rank and layout go on the pod before any job is submitted, so a new leader finds the same gang.

mod absent;
mod mpi;
mod plan;
mod ranks;
mod readings;
mod reasons;
mod step;

pub use plan::{missing, plan};
pub use readings::{Reading, Readings};
pub use reasons::{incomplete, other_gates};
pub use step::Step;
