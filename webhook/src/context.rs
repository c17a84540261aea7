//! One replica: what it watches, and each crate's part of that.

use std::sync::Arc;

use admission::{GpuQuota, LimitRange, Settings};
use common::k8s::Node;
use common::ssh::Transport;
use kube::Client;
use runtime::k8s::{Events, Mirror, State};
use runtime::readiness::Readiness;
use runtime::slurm::Slurm;
use runtime::tls::Serving;

use crate::flags::Flags;
use crate::rule_watch::RuleWatch;

pub struct Context {
    pub client: Client,
    pub flags: Flags,
    pub settings: Settings,
    pub state: Arc<State>,
    pub slurm: Arc<Slurm>,
    pub nodes: Arc<Mirror<Node>>,
    pub limit_ranges: Mirror<LimitRange>,
    pub quotas: Arc<Mirror<GpuQuota>>,
    pub rules: RuleWatch,
    pub serving: Serving,
    pub events: Events,
    pub readiness: Arc<Readiness>,
    pub jobs: Arc<jobs::Context>,
    pub accounting: Arc<accounting::Context>,
    pub miniclusters: Arc<minicluster::Context>,
}

impl Context {
    /// `user` is the site's, and `installation` the mark in the names of our jobs.
    pub(crate) fn new(
        flags: Flags,
        user: String,
        installation: String,
        client: Client,
        transport: Arc<dyn Transport>,
        readiness: Arc<Readiness>,
    ) -> anyhow::Result<Self> {
        let (state, events) = (Arc::new(State::new(client.clone())), Events::new(client.clone()));
        let slurm = Arc::new(Slurm::over(transport, &flags.slurm, user, state.clone()));
        let (nodes, quotas) = (Arc::<Mirror<_>>::default(), Arc::<Mirror<_>>::default());
        let settings = flags.admission();
        Ok(Self {
            jobs: Arc::new(jobs::Context {
                client: client.clone(),
                flags: flags.jobs.clone(),
                settings: settings.clone(),
                installation,
                state: state.clone(),
                slurm: slurm.clone(),
                nodes: nodes.clone(),
                quotas: quotas.clone(),
                events: events.clone(),
            }),
            accounting: Arc::new(accounting::Context {
                client: client.clone(),
                flags: flags.accounting.clone(),
                slurm: slurm.clone(),
                events: events.clone(),
            }),
            miniclusters: Arc::new(minicluster::Context {
                client: client.clone(),
                shim_image: settings.shim_image.clone(),
                flux_operator_api: flags.flux_operator_api,
                nodes: nodes.clone(),
                events: events.clone(),
                owns_flux_crd: tokio::sync::watch::Sender::new(None),
            }),
            limit_ranges: Mirror::default(),
            rules: RuleWatch::new(&settings)?,
            serving: Serving::default(),
            client,
            flags,
            settings,
            state,
            slurm,
            nodes,
            quotas,
            events,
            readiness,
        })
    }

    /// The namespace that we run in.
    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }
}
