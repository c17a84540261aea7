//! Talks to the API server: watched copies of objects, the lease, Events, and the replicas' shared Secret.

mod events;
pub mod leader;
mod limit_range;
mod mirror;
mod node_map;
mod quota;
mod state;

pub use events::{EventType, Events};
pub(crate) use limit_range::Bounds;
pub use limit_range::LimitRange;
pub(crate) use mirror::WatchBackoff;
pub use mirror::{Items, Mirror};
pub use node_map::NodeMap;
pub use quota::GpuQuota;
pub(crate) use quota::{GpuLimit, Ledger};
pub use state::{Entries, State, entries};
