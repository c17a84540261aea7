//! What this crate takes of a replica.

use std::sync::Arc;

use common::k8s::Node;
use kube::Client;
use runtime::k8s::{Events, Mirror};
use tokio::sync::watch;

pub struct Context {
    pub client: Client,
    pub shim_image: String,
    /// `--flux-operator-api`.
    pub flux_operator_api: bool,
    pub nodes: Arc<Mirror<Node>>,
    pub events: Events,
    /// Whether the CRD of the Flux Operator's group is ours, once the leader has looked.
    pub owns_flux_crd: watch::Sender<Option<bool>>,
}
