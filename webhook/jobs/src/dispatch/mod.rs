//! Sends each new pod in `auto` or `kubernetes` mode to kube-scheduler or to Slurm's queue.
//!
//! Admission cannot, since it has two replicas and counts nothing. This is a loop of its own, so that no pod's start
//! waits for the leader's next look at its queue.

mod apply;
mod decide;
mod survey;
#[cfg(test)]
mod tests;
mod vacancy;

use std::cell::LazyCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use admission::GpuQuota;
use common::api::{Reason, ReasonCode};
use common::k8s::{Items, Node, Pod, fit};
use common::slurm::ClusterInfo;
use futures::StreamExt;
use tokio::time::{Instant, sleep};

use self::decide::{Cluster, Decision, Offer, Undecided};
use self::survey::Surveyor;
use crate::{Reconciler, submit};

/// For how long a pod that was offered nodes counts on them. kube-scheduler takes milliseconds, unless it finds none.
const SCHEDULING: Duration = Duration::from_secs(3);
/// For how long one that has its node counts there without a job. Its shim may never start.
const SUBMITTING: Duration = Duration::from_secs(30);
/// How soon a pod that waits at its gate is looked at again, if nothing that we watch has changed.
const RETRY: Duration = Duration::from_secs(3);
const CALLS_AT_ONCE: usize = 8;
/// Then the pods are read again, so that no decision is old when it is written.
const WRITES_IN_A_ROW: usize = 100;

struct Dispatcher<'a> {
    reconciler: &'a Reconciler,
    surveyor: Surveyor,
    /// By UID, and with when each was made.
    offers: HashMap<String, (Offer, Instant)>,
    /// When the pods that wait at their gate were last looked at.
    retried: Option<Instant>,
}

/// Never returns.
pub async fn run(reconciler: &Reconciler) {
    let context = &*reconciler.context;
    let (mut pods, mut nodes) = (reconciler.pods.changes(), context.nodes.changes());
    tokio::join!(
        reconciler.others.filled(),
        context.nodes.filled(),
        context.quotas.filled()
    );
    let mut dispatcher = Dispatcher {
        reconciler,
        surveyor: Surveyor::default(),
        offers: HashMap::new(),
        retried: None,
    };
    loop {
        pods.mark_unchanged();
        let all = reconciler.pods.filled().await;
        let has_any = all.values().any(|pod| is_undecided(pod));
        if has_any {
            dispatcher.dispatch(Vec::from_iter(all.values().cloned())).await;
        }
        drop(all);
        tokio::select! {
            _ = pods.changed() => {}
            _ = nodes.changed(), if has_any => {}
            () = sleep(RETRY), if has_any => {}
        }
    }
}

fn is_undecided(pod: &Pod) -> bool {
    pod.is_active() && pod.gated.is_some() && !pod.is_placed_by_slurm()
}

/// It waits at its gate for something that takes a call or a search to check.
fn is_parked(pod: &Pod) -> bool {
    let code = pod.annotations.reason.as_ref().map(|reason| reason.code);
    code == Some(ReasonCode::NoPlacement)
}

fn has_one_node(pod: &Pod, nodes: &Items<Node>) -> bool {
    let is_allowed = |node: &&Arc<Node>| pod.gated.as_ref().is_some_and(|it| fit::allows(it, node));
    nodes.values().filter(is_allowed).count() == 1
}

impl Dispatcher<'_> {
    async fn dispatch(&mut self, all: Vec<Arc<Pod>>) {
        let (context, undecided) = (&*self.reconciler.context, self.undecided(&all).await);
        let nodes = context.nodes.filled().await;
        self.offers.retain(|_, (_, at)| at.elapsed() < SUBMITTING);
        let decisions = match context.slurm.cache.last() {
            _ if undecided.is_empty() => return,
            Some(snapshot) => self.decide_afresh(&snapshot.info, &nodes, &all, &undecided).await,
            // Until Slurm has answered once, nothing tells which nodes are its.
            None if let Err(error) = context.slurm.cache.fresh().await => {
                let why = Reason::new(ReasonCode::QueueUnreadable, format!("cannot ask Slurm: {error:#}"));
                vec![Decision::Wait(why); undecided.len()]
            }
            None => return,
        };
        let news = undecided.into_iter().map(|it| it.pod).zip(decisions);
        let news = news.filter(|(pod, decision)| apply::is_news(pod, decision));
        let news = Vec::from_iter(news.take(WRITES_IN_A_ROW));
        self.note_short_nodes(&news, &all, &nodes);
        self.write(news, &nodes).await;
    }

    /// So that no job is sent to start where its pod has no room. Most such nodes are known to the leader as it is.
    fn note_short_nodes(&self, news: &[(Arc<Pod>, Decision)], all: &[Arc<Pod>], nodes: &Items<Node>) {
        let checks = &self.reconciler.checks;
        let known = LazyCell::new(|| {
            self.reconciler
                .occupants(all)
                .taken_for_good(&checks.lock().short_nodes)
        });
        for (pod, decision) in news {
            let Decision::Queue { crowded } = decision else {
                continue;
            };
            for node in crowded.iter().filter_map(|name| nodes.get(name.as_str())) {
                let taken = known.from(pod);
                if taken.leaves_room(node, &taken.need_of(pod)) {
                    checks.lock().short_nodes.insert(node.name.clone(), common::now());
                }
            }
        }
    }

    /// Oldest first.
    async fn undecided(&mut self, all: &[Arc<Pod>]) -> Vec<Undecided> {
        let mut gated = Vec::from_iter(all.iter().filter(|pod| is_undecided(pod)).cloned());
        match self.retried.is_some_and(|at| at.elapsed() < RETRY) {
            true => gated.retain(|pod| !is_parked(pod)),
            false => self.retried = Some(Instant::now()),
        }
        gated.sort_by(|a, b| (a.created, &a.name).cmp(&(b.created, &b.name)));
        let context = &*self.reconciler.context;
        let look_up = async |pod: Arc<Pod>| {
            let quotas = GpuQuota::of_namespace(&*context.quotas.filled().await, &pod.namespace);
            let is_limited = |gpus| {
                quotas
                    .iter()
                    .any(|it| it.limits_on(&pod.quota_scopes, gpus).next().is_some())
            };
            Undecided {
                has_quota: pod.request.gpus.as_ref().is_some_and(is_limited),
                volumes: submit::topology(&context.client, &[&pod])
                    .await
                    .map_err(|why| format!("{why:#}")),
                pod,
            }
        };
        let looks = Vec::from_iter(gated.into_iter().map(look_up));
        futures::stream::iter(looks).buffered(CALLS_AT_ONCE).collect().await
    }

    /// Slurm is asked only if its answer could matter, so the pods that go on waiting cost it nothing.
    async fn decide_afresh(
        &mut self,
        known: &ClusterInfo,
        nodes: &Items<Node>,
        all: &[Arc<Pod>],
        undecided: &[Undecided],
    ) -> Vec<Decision> {
        let so_far = self.decide(known, Some(""), nodes, all, undecided);
        let could_change = |(it, decision): (&Undecided, &Decision)| match decision {
            Decision::Offer(offer) => offer.is_inverse || !has_one_node(&it.pod, nodes),
            Decision::Wait(why) => why.code != ReasonCode::OtherGates && apply::is_news(&it.pod, decision),
            Decision::Queue { .. } | Decision::Later => true,
        };
        if !undecided.iter().zip(&so_far).any(could_change) {
            return so_far;
        }
        match self.surveyor.survey(&self.reconciler.context.slurm, known).await {
            Some((info, rivals)) => self.decide(&info, rivals.as_deref(), nodes, all, undecided),
            None => self.decide(known, None, nodes, all, undecided),
        }
    }

    fn decide(
        &self,
        info: &ClusterInfo,
        rivals: Option<&str>,
        nodes: &Items<Node>,
        all: &[Arc<Pod>],
        undecided: &[Undecided],
    ) -> Vec<Decision> {
        let mut cluster = Cluster::new(info, nodes, rivals, self.reconciler.occupants(all).taken_now());
        for pod in all.iter().filter(|pod| pod.annotations.granted) {
            cluster.count_started(pod);
        }
        for pod in all
            .iter()
            .filter(|pod| pod.is_active() && !pod.annotations.granted && !is_undecided(pod))
        {
            match (self.offers.get(&pod.uid), &pod.node) {
                (Some((offer, at)), None) if at.elapsed() < SCHEDULING => cluster.count_offer(pod, offer),
                (Some((offer, _)), Some(node)) => cluster.count_on(pod, offer, node),
                _ => {}
            }
            cluster.count_waiting(pod);
        }
        undecided.iter().map(|it| cluster.decide(it)).collect()
    }

    async fn write(&mut self, news: Vec<(Arc<Pod>, Decision)>, nodes: &Items<Node>) {
        for (pod, decision) in &news {
            if let Decision::Offer(offer) = decision {
                self.offers.insert(pod.uid.clone(), (offer.clone(), Instant::now()));
            }
        }
        let writes = Vec::from_iter(
            news.iter()
                .map(|(pod, it)| apply::apply(self.reconciler, pod, it, nodes)),
        );
        let results: Vec<_> = futures::stream::iter(writes)
            .buffer_unordered(CALLS_AT_ONCE)
            .collect()
            .await;
        if let Some(error) = results.into_iter().find_map(Result::err) {
            tracing::warn!("{error:#}. Trying again");
            sleep(Duration::from_secs(1)).await;
        }
    }
}
