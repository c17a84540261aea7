//! Admission, from an object to what the API server would store.
#![cfg(test)]

mod claims;
mod gangs;
mod golden;
mod gpu_amounts;
mod job_memory;
mod memory;
mod operator_objects;
mod parts_of_gpus;
mod pods;
mod policies;
mod properties;
mod reapply;
mod recipes;
mod refusals;
mod site;
mod size;
mod variables;
mod workloads;
