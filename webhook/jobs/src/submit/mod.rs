//! The jobs that the leader submits: those of gated pods and gangs, and those that a shim could not or may not submit.

pub mod amend;
mod due;
mod exclusions;
mod fallback;
mod fit;
pub mod gang;
mod hidden;
mod hold;
mod memory;
mod pin;
mod room;
mod search;
mod send;
mod tried;
mod volumes;
mod waiting;

pub use self::due::{Candidate, Checks, due};
pub use self::exclusions::update_exclusions;
pub use self::pin::{pin, scheduler_message};
pub use self::send::submit;
