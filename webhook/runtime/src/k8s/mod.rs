//! Talks to the API server: watched copies of objects, the lease, Events, and the replicas' shared Secret.

mod client;
mod events;
pub mod leader;
mod mirror;
mod node_map;
mod owner;
mod state;

pub use client::{client, is_outdated, list, merge};
pub use events::{EventType, Events};
pub use mirror::{Mirror, WatchBackoff};
pub use node_map::NodeMap;
pub use owner::read_owner;
pub use state::{Entries, State, entries};
