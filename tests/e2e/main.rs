//! The product, in the lab. `make lab` boots it and installs the product.

mod accounting;
mod agent;
mod busy_slurm;
mod certificates;
mod chart;
mod crashes;
mod every_pod;
mod fake_slurm;
mod gangs;
mod last_word;
mod main_job;
mod manifests;
mod minicluster;
mod monitoring;
mod operations;
mod outages;
mod placement;
mod plugin;
mod rules;
mod runtimes;
mod sites;
mod soak;
mod support;
mod tenants;
