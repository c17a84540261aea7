//! The leader's small loops, which keep nodes and our own registration current.

pub mod node_labels;
pub mod registration;
pub mod taint;
