//! All that admission knows beyond the object.

use common::budget::Budget;
use common::k8s::{Items, Node};
use common::slurm::ClusterInfo;

use crate::rules::Rules;
use crate::settings::Settings;

#[derive(Debug, Clone, Copy)]
pub struct AdmissionInputs<'a> {
    pub settings: &'a Settings,
    pub own_namespace: &'a str,
    /// The certificate by which shims know us.
    pub authority: &'a str,
    /// Absent when it is stale. Requests are then admitted unchecked, and Slurm judges them.
    pub cluster: Option<&'a ClusterInfo>,
    pub budget: Budget,
    pub nodes: &'a Items<Node>,
    pub rules: &'a Rules,
}
