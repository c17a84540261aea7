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
pub use self::pin::{narrow, pin, scheduler_message, wait_in_words};
pub use self::room::{Occupants, OtherPod, Taken};
pub use self::send::submit;
pub use self::volumes::{Topology, topology};
