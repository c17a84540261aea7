//! The webhook's binary: its flags, its routes, and the wiring of the crates beside it.

pub mod api;
pub mod app;
pub mod cli;
pub mod context;
mod controllers;
pub mod flags;
mod rule_watch;
