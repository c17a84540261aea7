//! The agent as a plugin of the container runtime.

pub mod dispatcher;
mod messages;
mod redial;
mod wire;

pub use self::messages::{Container, ListedContainer, PodMetadata, Sandbox};
