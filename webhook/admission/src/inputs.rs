//! All that admission knows beyond the object.

use common::api::request::Request;
use common::budget::Budget;
use common::k8s::{Items, Node};
use common::slurm::{ClusterInfo, Partition};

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
    /// Present if Slurm holds jobs to their memory. It may be stale, since a job that is sized without it is too small.
    pub constraining_cluster: Option<&'a ClusterInfo>,
    pub budget: Budget,
    pub nodes: &'a Items<Node>,
    pub rules: &'a Rules,
}

impl AdmissionInputs<'_> {
    /// Those that the request may use, as far as we know.
    pub(crate) fn partitions_for(&self, request: &Request) -> impl Iterator<Item = &Partition> {
        let all = self.cluster.iter().flat_map(|info| &info.partitions);
        all.filter(|it| request.may_use_partition(&it.name))
    }
}
