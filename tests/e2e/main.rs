//! The product, in the lab. `make lab` boots it and installs the product.

mod accounting;
mod chart;
mod main_job;
mod minicluster;
mod monitoring;
mod plugin;
mod rules;
