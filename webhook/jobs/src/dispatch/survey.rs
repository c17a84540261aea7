//! Asks Slurm what is free now, and where jobs wait. The cache is too old for that: a job may have started since.

use std::time::Duration;

use common::slurm::ClusterInfo;
use runtime::slurm::Slurm;
use tokio::time::{Instant, sleep_until, timeout};

const TIMEOUT: Duration = Duration::from_secs(5);
/// The pause after a survey is this, or a multiple of the time that it took, so a large or busy Slurm is asked seldom.
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const PAUSE_FACTOR: u32 = 2;
/// Jobs are taken to wait still for so many times as long. Listing them loads the site's whole table, and in doubt Slurm decides.
const RIVALS_FACTOR: u32 = 20;
/// After a failure, pods are left to Slurm's queue without a survey.
const AFTER_A_FAILURE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Surveyor {
    next: Option<Instant>,
    has_failed: bool,
    /// The last answer of `Script::list_rivals` if it had any, and until when it is believed.
    rivals: Option<(String, Instant)>,
}

impl Surveyor {
    /// `known` with its nodes as they are now, and the answer of `Script::list_rivals`.
    pub async fn survey(&mut self, slurm: &Slurm, known: &ClusterInfo) -> Option<(ClusterInfo, Option<String>)> {
        match self.next {
            Some(next) if self.has_failed && Instant::now() < next => return None,
            Some(next) => sleep_until(next).await,
            None => {}
        }
        let began = Instant::now();
        self.rivals.take_if(|(_, until)| *until <= began);
        let script = match self.rivals {
            Some(_) => slurm.script().show("node"),
            None => slurm.script().list_rivals().show("node"),
        };
        let answers = async {
            timeout(TIMEOUT, slurm.site_pool().ok()?.run_urgent(script))
                .await
                .ok()?
                .ok()
        }
        .await;
        let nodes = answers
            .as_ref()
            .and_then(|it| Some(ClusterInfo::parse(it.get("node").ok()?, "").nodes));
        let (took, nodes) = (began.elapsed(), nodes.filter(|nodes| !nodes.is_empty()));
        self.has_failed = nodes.is_none();
        let shortest = if self.has_failed {
            AFTER_A_FAILURE
        } else {
            SHORTEST_PAUSE
        };
        self.next = Some(Instant::now() + shortest.max(took * PAUSE_FACTOR));

        let listed = answers.as_ref().and_then(|it| it.get("rivals").ok()).map(str::to_owned);
        if let Some(rivals) = listed.clone().filter(|rivals| !rivals.is_empty()) {
            self.rivals = Some((rivals, began + took * RIVALS_FACTOR));
        }
        let info = ClusterInfo {
            nodes: nodes?,
            partitions: known.partitions.clone(),
        };
        Some((info, listed.or_else(|| self.rivals.clone().map(|(rivals, _)| rivals))))
    }
}
