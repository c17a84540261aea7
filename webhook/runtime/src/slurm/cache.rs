//! Caches Slurm's nodes, partitions and configuration.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Context;
use common::slurm::{ClusterInfo, Config};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use super::pools::Pools;

const REFRESH: Duration = Duration::from_secs(120);
const STALE: Duration = Duration::from_secs(300);
/// However often someone asks for a new look.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug, Clone)]
pub struct Snapshot {
    pub info: ClusterInfo,
    pub config: Config,
    /// When the look began.
    pub at: Instant,
    /// When partitions and configuration were read too.
    whole_at: Instant,
}

#[derive(Debug, Default)]
pub struct ClusterCache {
    snapshot: watch::Sender<Option<Arc<Snapshot>>>,
    error: parking_lot::Mutex<Option<String>>,
    wanted: Notify,
    all_wanted: AtomicBool,
}

impl ClusterCache {
    /// The last snapshot, however old.
    pub fn last(&self) -> Option<Arc<Snapshot>> {
        self.snapshot.borrow().clone()
    }

    /// The snapshot, if it is recent enough to refuse a pod by.
    pub fn current(&self) -> Option<Arc<Snapshot>> {
        self.last()
            .filter(|snapshot| snapshot.at.elapsed() < STALE && self.error.lock().is_none())
    }

    pub fn changes(&self) -> watch::Receiver<Option<Arc<Snapshot>>> {
        self.snapshot.subscribe()
    }

    pub fn refresh_nodes(&self) {
        self.wanted.notify_one();
    }

    pub fn refresh_all(&self) {
        self.all_wanted.store(true, Ordering::Relaxed);
        self.wanted.notify_one();
    }

    /// A snapshot taken after this call.
    pub async fn fresh(&self) -> anyhow::Result<Arc<Snapshot>> {
        let (asked, mut changes) = (Instant::now(), self.changes());
        self.refresh_all();
        let taken = changes.wait_for(|snapshot| snapshot.as_ref().is_some_and(|snapshot| snapshot.at >= asked));
        let snapshot = timeout(Duration::from_secs(5), taken)
            .await
            .ok()
            .and_then(|snapshot| snapshot.ok()?.clone());
        let error = || self.error.lock().clone().unwrap_or("Slurm is slow to answer".into());
        snapshot.with_context(error)
    }
}

pub(crate) async fn run(cache: &ClusterCache, pools: &Pools) {
    pools.logins.filled().await;
    loop {
        let all_wanted = cache.all_wanted.swap(false, Ordering::Relaxed);
        let before = cache
            .last()
            .filter(|snapshot| !all_wanted && snapshot.whole_at.elapsed() < REFRESH);
        let result = read(pools, before.as_deref()).await;
        let error = result.as_ref().err().map(|error| format!("{error:#}"));
        match (std::mem::replace(&mut *cache.error.lock(), error.clone()), &error) {
            (before, Some(why)) if before.as_ref() != Some(why) => tracing::warn!("Cannot see Slurm's nodes: {why}"),
            (Some(_), None) => tracing::info!("Slurm answers again"),
            _ => {}
        }
        if let Ok(snapshot) = result {
            cache.snapshot.send_replace(Some(Arc::new(snapshot)));
        }
        sleep(SHORTEST_PAUSE).await;
        timeout(
            if error.is_some() { 2 * SHORTEST_PAUSE } else { REFRESH },
            cache.wanted.notified(),
        )
        .await
        .ok();
    }
}

/// Reads the nodes, and the rest too unless `before` has it.
async fn read(pools: &Pools, before: Option<&Snapshot>) -> anyhow::Result<Snapshot> {
    let at = Instant::now();
    let mut script = pools.script().show("node");
    if before.is_none() {
        script = script.show("partition").ask("config", ["scontrol", "show", "config"]);
    }
    let answers = pools.of_the_site()?.run(script).await?;
    let get = |tag| answers.get(tag).map_err(anyhow::Error::msg);
    let (info, config) = match before {
        Some(before) => {
            let mut info = ClusterInfo::parse(get("node")?, "");
            info.partitions.clone_from(&before.info.partitions);
            (info, before.config.clone())
        }
        None => {
            let mut info = ClusterInfo::parse(get("node")?, get("partition")?);
            let config = Config::parse(get("config")?).context("cannot read the output of `scontrol show config`")?;
            for partition in &mut info.partitions {
                partition.is_preemptible &= config.preempts_by_partition;
                partition.default_memory = partition.default_memory.or(config.default_memory);
                partition.most_memory = partition.most_memory.or(config.most_memory);
            }
            (info, config)
        }
    };
    // Read as "Slurm knows no node", this would let pods run without jobs.
    anyhow::ensure!(
        !info.nodes.is_empty(),
        "scontrol shows no node: is PrivateData=nodes set?"
    );
    Ok(Snapshot {
        info,
        config,
        at,
        whole_at: before.map_or(at, |before| before.whole_at),
    })
}
