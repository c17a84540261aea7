//! The cached picture of Slurm's nodes, partitions and configuration.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, anyhow};
use common::slurm::{Config, Picture};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use super::Slurm;

const REFRESH: Duration = Duration::from_secs(120);
const STALE: Duration = Duration::from_secs(300);
/// However often someone asks for a new look.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug, Clone)]
pub struct Seen {
    pub picture: Picture,
    pub config: Config,
    /// When the look began.
    pub at: Instant,
    /// When partitions and configuration were read too.
    whole_at: Instant,
}

#[derive(Debug, Default)]
pub struct Sight {
    seen: watch::Sender<Option<Arc<Seen>>>,
    trouble: parking_lot::Mutex<Option<String>>,
    wanted: Notify,
    all_wanted: AtomicBool,
}

impl Sight {
    /// The last picture, however old.
    pub fn last(&self) -> Option<Arc<Seen>> {
        self.seen.borrow().clone()
    }

    /// The picture, if it is recent enough to refuse a pod by.
    pub fn current(&self) -> Option<Arc<Seen>> {
        self.last().filter(|seen| seen.at.elapsed() < STALE && self.trouble.lock().is_none())
    }

    pub fn changes(&self) -> watch::Receiver<Option<Arc<Seen>>> {
        self.seen.subscribe()
    }

    pub fn look_at_nodes(&self) {
        self.wanted.notify_one();
    }

    pub fn look_at_all(&self) {
        self.all_wanted.store(true, Ordering::Relaxed);
        self.wanted.notify_one();
    }

    /// A picture taken after this call.
    pub async fn anew(&self) -> anyhow::Result<Arc<Seen>> {
        let (asked, mut changes) = (Instant::now(), self.changes());
        self.look_at_all();
        let taken = changes.wait_for(|seen| seen.as_ref().is_some_and(|seen| seen.at >= asked));
        let seen = timeout(Duration::from_secs(5), taken).await.ok().and_then(|seen| seen.ok()?.clone());
        seen.ok_or_else(|| anyhow!(self.trouble.lock().clone().unwrap_or_else(|| "Slurm is slow to answer".into())))
    }
}

pub async fn run(slurm: &Slurm) {
    let sight = &slurm.sight;
    slurm.accounts.filled().await;
    loop {
        let all_wanted = sight.all_wanted.swap(false, Ordering::Relaxed);
        let before = sight.last().filter(|seen| !all_wanted && seen.whole_at.elapsed() < REFRESH);
        let result = look(slurm, before.as_deref()).await;
        let trouble = result.as_ref().err().map(|error| format!("{error:#}"));
        match (std::mem::replace(&mut *sight.trouble.lock(), trouble.clone()), &trouble) {
            (before, Some(why)) if before.as_ref() != Some(why) => tracing::warn!("Cannot see Slurm's nodes: {why}"),
            (Some(_), None) => tracing::info!("Slurm answers again"),
            _ => {}
        }
        if let Ok(seen) = result {
            sight.seen.send_replace(Some(Arc::new(seen)));
        }
        sleep(SHORTEST_PAUSE).await;
        timeout(if trouble.is_some() { 2 * SHORTEST_PAUSE } else { REFRESH }, sight.wanted.notified()).await.ok();
    }
}

/// Reads the nodes, and the rest too unless `before` has it.
async fn look(slurm: &Slurm, before: Option<&Seen>) -> anyhow::Result<Seen> {
    let at = Instant::now();
    let show = |what| ["scontrol", "--all", "--oneliner", "--details", "show", what];
    let mut script = slurm.script().ask("nodes", show("node"));
    if before.is_none() {
        script = script.ask("partitions", show("partition")).ask("config", ["scontrol", "show", "config"]);
    }
    let answers = slurm.site_shell()?.run(script).await?;
    let get = |tag| answers.get(tag).map_err(anyhow::Error::msg);
    let seen = match before {
        Some(before) => {
            let partitions = before.picture.partitions.clone();
            let picture = Picture { partitions, ..Picture::parse(get("nodes")?, "") };
            Seen { picture, config: before.config.clone(), at, whole_at: before.whole_at }
        }
        None => {
            let picture = Picture::parse(get("nodes")?, get("partitions")?);
            let config = Config::parse(get("config")?).context("cannot read the output of `scontrol show config`")?;
            Seen { picture, config, at, whole_at: at }
        }
    };
    // Read as "Slurm knows no node", this would let pods run without jobs.
    anyhow::ensure!(!seen.picture.nodes.is_empty(), "scontrol shows no node: is PrivateData=nodes set?");
    Ok(seen)
}
