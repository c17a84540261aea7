//! Sends each new pod in `auto` or `kubernetes` mode to kube-scheduler or to Slurm's queue.
//!
//! Admission cannot, since it has two replicas and counts nothing. This is a loop of its own, so that no pod's start
//! waits for the leader's next look at its queue.

mod apply;
mod decide;
#[cfg(test)]
mod tests;
mod vacancy;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use admission::GpuQuota;
use common::api::{Reason, ReasonCode};
use common::k8s::{Items, Node, Pod, fit};
use futures::StreamExt;
use runtime::slurm::{RECENT, Snapshot};
use tokio::time::{Instant, sleep, timeout};

use self::decide::{Cluster, Decision, Offer, Undecided};
use crate::{Reconciler, submit};

/// For how long a pod that was offered nodes counts on them. kube-scheduler takes milliseconds, unless it finds none.
const SCHEDULING: Duration = Duration::from_secs(3);
/// How soon a pod that waits at its gate is looked at again, if nothing that we watch has changed.
const RETRY: Duration = Duration::from_secs(3);
/// For how long other jobs are taken to wait still. Asking loads the site's whole table, and in doubt Slurm decides.
const RIVALS_LAST: Duration = Duration::from_secs(30);
const SLURM_TIMEOUT: Duration = Duration::from_secs(5);
const WRITES_AT_ONCE: usize = 8;
/// Then the pods are read again, so that no decision is old when it is written.
const WRITES_IN_A_ROW: usize = 100;

#[derive(Default)]
struct Memory {
    /// By UID, until the pod has a node.
    offers: HashMap<String, (Offer, Instant)>,
    /// The pods on a node that had no grant at the last look, and those that have got it since this moment.
    starting: HashMap<String, (Arc<Pod>, Option<Instant>)>,
    /// The answer of `Script::list_rivals`.
    rivals: Option<(String, Instant)>,
    /// When the pods that wait at their gate were last looked at.
    retried: Option<Instant>,
}

/// Never returns.
pub async fn run(reconciler: &Reconciler) {
    let context = &*reconciler.context;
    let (mut pods, mut nodes) = (reconciler.pods.changes(), context.nodes.changes());
    let mut memory = Memory::default();
    tokio::join!(
        reconciler.others.filled(),
        context.nodes.filled(),
        context.quotas.filled()
    );
    loop {
        pods.mark_unchanged();
        let all = Vec::from_iter(reconciler.pods.filled().await.values().cloned());
        memory.follow(&all, Instant::now());
        let has_more = dispatch(reconciler, &mut memory, all).await;
        tokio::select! {
            _ = pods.changed() => {}
            _ = nodes.changed() => {}
            () = sleep(RETRY), if has_more => {}
        }
    }
}

fn is_undecided(pod: &Pod) -> bool {
    pod.is_active() && pod.gated.is_some() && !pod.is_placed_by_slurm()
}

/// Tells whether any pod may be left.
async fn dispatch(reconciler: &Reconciler, memory: &mut Memory, all: Vec<Arc<Pod>>) -> bool {
    let (context, mut gated) = (
        &*reconciler.context,
        Vec::from_iter(all.iter().filter(|pod| is_undecided(pod))),
    );
    let has_any = !gated.is_empty();
    match memory.retried.is_some_and(|at| at.elapsed() < RETRY) {
        true => gated.retain(|pod| !is_parked(pod)),
        false => memory.retried = Some(Instant::now()),
    }
    gated.sort_by_key(|pod| (pod.created, &pod.name));
    let undecided: Vec<_> = futures::stream::iter(gated.into_iter().cloned())
        .map(|pod| look_up(reconciler, pod))
        .buffered(WRITES_AT_ONCE)
        .collect()
        .await;
    let Some(snapshot) = context.slurm.cache.last().filter(|_| !undecided.is_empty()) else {
        await_slurm(reconciler, &undecided).await;
        return has_any;
    };
    // Slurm is asked only if its answer could matter, so the pods that go on waiting cost it nothing.
    let mut decisions = memory.decide(reconciler, &snapshot, Some(""), &all, &undecided);
    let depends_on_slurm = |(it, decision): (&Undecided, &Decision)| match decision {
        Decision::Offer(offer) => offer.is_inverse || !has_one_node(reconciler, &it.pod),
        other => apply::is_news(&it.pod, other),
    };
    if undecided.iter().zip(&decisions).any(depends_on_slurm) {
        let (recent, rivals) = tokio::join!(context.slurm.cache.recent(), memory.rivals(reconciler));
        let rivals = rivals.filter(|_| recent.is_ok());
        decisions = memory.decide(
            reconciler,
            &recent.unwrap_or(snapshot),
            rivals.as_deref(),
            &all,
            &undecided,
        );
    }

    let nodes = context.nodes.filled().await;
    let news = undecided.into_iter().map(|it| it.pod).zip(decisions);
    let news = Vec::from_iter(
        news.filter(|(pod, decision)| apply::is_news(pod, decision))
            .take(WRITES_IN_A_ROW),
    );
    for (pod, decision) in &news {
        if let Decision::Offer(offer) = decision {
            memory.offers.insert(pod.uid.clone(), (offer.clone(), Instant::now()));
        }
    }
    write(reconciler, news, &nodes).await;
    has_any
}

/// It waits at its gate for something that takes a call or a search to check.
fn is_parked(pod: &Pod) -> bool {
    let code = pod.annotations.reason.as_ref().map(|reason| reason.code);
    matches!(code, Some(ReasonCode::NoPlacement | ReasonCode::NoRoom))
}

fn has_one_node(reconciler: &Reconciler, pod: &Pod) -> bool {
    let nodes = reconciler.context.nodes.now().unwrap_or_default();
    let is_allowed = |node: &&Arc<_>| pod.gated.as_ref().is_some_and(|it| fit::allows(it, node));
    nodes.values().filter(is_allowed).count() == 1
}

async fn look_up(reconciler: &Reconciler, pod: Arc<Pod>) -> Undecided {
    let context = &*reconciler.context;
    let quotas = GpuQuota::of_namespace(&*context.quotas.filled().await, &pod.namespace);
    let is_limited = |gpus| {
        quotas
            .iter()
            .any(|quota| quota.limits_on(&pod.quota_scopes, gpus).next().is_some())
    };
    Undecided {
        has_quota: pod.request.gpus.as_ref().is_some_and(is_limited),
        volumes: submit::topology(&context.client, &[&pod])
            .await
            .map_err(|why| format!("{why:#}")),
        pod,
    }
}

/// Until Slurm has answered once, nothing tells which nodes are its.
async fn await_slurm(reconciler: &Reconciler, undecided: &[Undecided]) {
    if undecided.is_empty() {
        return;
    }
    let Err(error) = reconciler.context.slurm.cache.recent().await else {
        return;
    };
    let why = Reason::new(ReasonCode::QueueUnreadable, format!("cannot ask Slurm: {error:#}"));
    let news = undecided.iter().map(|it| (it.pod.clone(), Decision::Wait(why.clone())));
    let news = news.filter(|(pod, decision)| apply::is_news(pod, decision)).collect();
    write(reconciler, news, &Default::default()).await;
}

async fn write(reconciler: &Reconciler, news: Vec<(Arc<Pod>, Decision)>, nodes: &Items<Node>) {
    let writes = news
        .into_iter()
        .map(|(pod, decision)| async move { apply::apply(reconciler, &pod, &decision, nodes).await });
    let results: Vec<_> = futures::stream::iter(Vec::from_iter(writes))
        .buffer_unordered(WRITES_AT_ONCE)
        .collect()
        .await;
    if let Some(error) = results.into_iter().find_map(Result::err) {
        tracing::warn!("{error:#}. Trying again");
        sleep(Duration::from_secs(1)).await;
    }
}

impl Memory {
    fn follow(&mut self, pods: &[Arc<Pod>], now: Instant) {
        self.offers.retain(|_, (_, at)| now - *at < SCHEDULING);
        for (_, left) in self.starting.values_mut() {
            left.get_or_insert(now);
        }
        let is_starting = |pod: &&Arc<Pod>| pod.is_active() && !pod.annotations.granted && !is_undecided(pod);
        let starting = pods
            .iter()
            .filter(is_starting)
            .map(|pod| (pod.uid.clone(), (pod.clone(), None)));
        self.starting.extend(starting);
        self.starting
            .retain(|_, (_, left)| left.is_none_or(|at| now - at < 2 * RECENT));
    }

    fn decide(
        &self,
        reconciler: &Reconciler,
        snapshot: &Snapshot,
        rivals: Option<&str>,
        all: &[Arc<Pod>],
        undecided: &[Undecided],
    ) -> Vec<Decision> {
        let nodes = reconciler.context.nodes.now().unwrap_or_default();
        let used = submit::used_on_each_node(all, &reconciler.others.now().unwrap_or_default());
        let mut cluster = Cluster::new(&snapshot.info, &nodes, rivals, used);
        for (pod, left) in self.starting.values() {
            match self
                .offers
                .get(&pod.uid)
                .filter(|_| pod.node.is_none() && left.is_none())
            {
                Some((offer, _)) => cluster.count_offer(pod, offer),
                None if left.is_none_or(|at| at >= snapshot.at && pod.node.is_some()) => cluster.count(pod),
                None => {}
            }
        }
        undecided.iter().map(|it| cluster.decide(it)).collect()
    }

    async fn rivals(&mut self, reconciler: &Reconciler) -> Option<String> {
        let lasts = |rivals: &str| if rivals.is_empty() { RECENT } else { RIVALS_LAST };
        if self
            .rivals
            .as_ref()
            .is_none_or(|(rivals, at)| at.elapsed() >= lasts(rivals))
        {
            let slurm = &reconciler.context.slurm;
            let answers = timeout(SLURM_TIMEOUT, slurm.site_pool().ok()?.run(slurm.script().list_rivals())).await;
            self.rivals = Some((answers.ok()?.ok()?.get("rivals").ok()?.to_owned(), Instant::now()));
        }
        self.rivals.as_ref().map(|(rivals, _)| rivals.clone())
    }
}
