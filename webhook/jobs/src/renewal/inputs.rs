//! All that renewal decides from.

use std::sync::Arc;

use common::Epoch;
use common::k8s::{Items, Node};
use common::slurm::{ClusterInfo, Config};

use super::history::History;
use super::objects::{Budget, Replica};

pub struct RenewalInputs<'a> {
    pub now: Epoch,
    pub replicas: &'a [Arc<Replica>],
    pub budgets: &'a [Arc<Budget>],
    pub history: &'a History,
    pub nodes: &'a Items<Node>,
    pub info: &'a ClusterInfo,
    pub config: &'a Config,
}
