//! What every part of a replica shares.

use std::sync::Arc;

use common::api::agent::GrantSigner;
use common::k8s::Node;
use kube::Client;
use tokio::sync::watch;

use crate::config::Settings;
use crate::k8s::{Events, GpuQuota, LimitRange, Mirror, State};
use crate::readiness::Readiness;
use crate::rules;
use crate::slurm::Slurm;
use crate::tls::Serving;
use crate::tls::issue::AUTHORITY_KEY;

pub struct Context {
    pub client: Client,
    pub settings: Settings,
    /// The mark in the names of this installation's jobs.
    pub installation: String,
    pub state: Arc<State>,
    pub slurm: Slurm,
    pub nodes: Mirror<Node>,
    pub limit_ranges: Mirror<LimitRange>,
    pub quotas: Mirror<GpuQuota>,
    pub rules: rules::Watch,
    pub serving: Serving,
    pub events: Events,
    pub readiness: Arc<Readiness>,
    /// Whether the CRD of the Flux Operator's group is ours, once the leader has looked.
    pub owns_flux_crd: watch::Sender<Option<bool>>,
}

impl Context {
    /// The namespace that we run in.
    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// Its key follows from the authority's, and so lasts as long as the pods that trust that.
    pub(crate) fn grant_signer(&self) -> Option<GrantSigner> {
        GrantSigner::derive(self.state.now().get(AUTHORITY_KEY)?)
    }
}
