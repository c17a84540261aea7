//! What only the leader does. The controllers do not import each other.

pub mod accounting;
pub mod jobs;
pub mod minicluster;
pub mod node_labels;
pub mod registration;
pub mod renewal;
pub mod taint;
