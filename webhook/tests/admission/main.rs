//! Admission, from an object to what the API server would store.

mod golden;
mod pods;
mod properties;
mod refusals;
mod site;
mod workloads;
