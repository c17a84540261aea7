//! The shim's two volumes: what the kubelet shows it of the pod, and what it keeps across its own restarts.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use async_trait::async_trait;
use common::Epoch;
use common::api::agent::{GRANT_FILE, SOCKET_FILE, SignedGrant};
use common::api::keys::{PREFIX, annotation};
use common::api::protocol::{POD_DIR, STATE_DIR, STATE_LIMIT_BYTES};
use common::api::{Outcome, stop_note};
use common::gpus::driver;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

use crate::agent::AgentStream;
use crate::gate::{self, OpenGate};

/// All that the sidecar does with the volumes. A simulation replaces it.
#[async_trait]
pub trait Volumes: Send {
    fn annotations(&mut self) -> Annotations;

    fn load(&self) -> Record;

    fn save(&mut self, record: Record) -> anyhow::Result<()>;

    fn set_gate(&mut self, open: bool) -> anyhow::Result<()>;

    /// The pod's job, if the node's driver belies its grant.
    fn job_with_wrong_gpus(&self) -> Option<u32> {
        None
    }

    /// Nothing if the node has no agent just now.
    async fn connect_to_agent(&mut self) -> Option<Box<dyn AgentStream>> {
        None
    }

    /// Leaves a [`stop_note`], so that the pod does not count as done.
    fn note_stop(&mut self, at: Epoch) -> anyhow::Result<()>;

    /// Overruns the emptyDir's size limit, so that the kubelet evicts the pod with no help from the API server.
    fn evict(&mut self) -> anyhow::Result<()>;
}

/// The volumes where the kubelet mounts them.
#[derive(Debug, Default)]
pub struct Mounted {
    watch: AnnotationsWatch,
    gate: Option<OpenGate>,
}

#[async_trait]
impl Volumes for Mounted {
    fn annotations(&mut self) -> Annotations {
        self.watch.look_in(current_dir())
    }

    fn load(&self) -> Record {
        let saved = fs::read(Path::new(STATE_DIR).join("record")).unwrap_or_default();
        serde_json::from_slice(&saved).unwrap_or_default()
    }

    fn save(&mut self, record: Record) -> anyhow::Result<()> {
        let draft = Path::new(STATE_DIR).join("record.new");
        fs::write(&draft, serde_json::to_vec(&record)?)
            .and_then(|()| fs::rename(&draft, Path::new(STATE_DIR).join("record")))
            .context("cannot write to the shim's emptyDir")
    }

    fn set_gate(&mut self, open: bool) -> anyhow::Result<()> {
        self.gate = open.then(|| gate::open(Path::new(STATE_DIR))).transpose()?;
        Ok(())
    }

    fn job_with_wrong_gpus(&self) -> Option<u32> {
        let text = fs::read_to_string(Path::new(POD_DIR).join(GRANT_FILE)).ok()?;
        let job = SignedGrant::read_unverified(&text)?.job?;
        let numbering = job.gpu_numbering.as_ref()?;
        let driver = driver::list("/".as_ref(), numbering.vendor);
        (!numbering.agrees_with(job.gpus.values().flatten(), &job.gpu_indexes, &driver)).then_some(job.id)
    }

    async fn connect_to_agent(&mut self) -> Option<Box<dyn AgentStream>> {
        let stream = UnixStream::connect(Path::new(STATE_DIR).join(SOCKET_FILE)).await;
        Some(Box::new(stream.ok()?))
    }

    fn note_stop(&mut self, at: Epoch) -> anyhow::Result<()> {
        stop_note::append(stop_note::PATH.as_ref(), at).context("cannot write the shim's termination message")
    }

    fn evict(&mut self) -> anyhow::Result<()> {
        // Random bytes, since a file system may compress.
        let filler: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..))
            .take(STATE_LIMIT_BYTES * 5 / 4)
            .collect();
        fs::write(Path::new(STATE_DIR).join("ballast"), filler).context("cannot fill the shim's emptyDir")
    }
}

/// Our annotations, as far as the kubelet has seen them. The containers' env comes from the same view.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Annotations {
    pub job: Option<u32>,
    pub state: String,
    pub reason: String,
    pub start: String,
    pub end: Option<Epoch>,
    pub granted: Option<String>,
    pub warning: String,
    /// Whether the webhook takes the node's agent to hold the pod.
    pub agent: Option<bool>,
    pub stopped: bool,
    /// Present if the pod was stopped while its job still ran. Its time is not known.
    pub early_stop: Option<Outcome>,
}

/// Reads the annotations again only when they have changed.
#[derive(Debug, Default)]
struct AnnotationsWatch {
    last: Option<(PathBuf, Annotations)>,
}

impl AnnotationsWatch {
    fn look_in(&mut self, dir: PathBuf) -> Annotations {
        if let Some((_, annotations)) = self.last.as_ref().filter(|(known, _)| *known == dir) {
            return annotations.clone();
        }
        let (annotations, is_whole) = Annotations::read_in(&dir);
        // Without the link, nothing tells of a change.
        self.last = (is_whole && dir != Path::new(POD_DIR)).then(|| (dir, annotations.clone()));
        annotations
    }
}

/// The kubelet swaps this link for each change, so the files behind it belong together.
fn current_dir() -> PathBuf {
    let dir = Path::new(POD_DIR);
    fs::read_link(dir.join("..data")).map_or_else(|_| dir.into(), |link| dir.join(link))
}

impl Annotations {
    pub fn read() -> Self {
        Self::read_in(&current_dir()).0
    }

    /// Also tells whether every file could be read.
    fn read_in(dir: &Path) -> (Self, bool) {
        let mut is_whole = true;
        let annotations = Self::parse(|annotation| {
            let name = annotation.trim_start_matches(PREFIX);
            let text = fs::read_to_string(dir.join(name)).inspect_err(|_| is_whole = false);
            text.or_else(|_| fs::read_to_string(Path::new(POD_DIR).join(name)))
                .unwrap_or_default()
        });
        (annotations, is_whole)
    }

    /// `read` gives an annotation's value, which is empty if the pod has none.
    pub fn parse(mut read: impl FnMut(&str) -> String) -> Self {
        Self {
            job: read(annotation::JOB_ID).parse().ok(),
            state: read(annotation::STATE),
            reason: read(annotation::REASON),
            start: read(annotation::START),
            end: read(annotation::END).parse().ok().map(jiff::Timestamp::as_second),
            granted: Some(read(annotation::GRANTED)).filter(|granted| !granted.is_empty()),
            warning: read(annotation::WARNING),
            agent: read(annotation::AGENT).parse().ok(),
            stopped: !read(annotation::STOPPED).is_empty(),
            early_stop: Outcome::of_early_stop(&read(annotation::STOPPED), 0)
                .filter(|_| read(annotation::STATE) == "RUNNING"),
        }
    }
}

/// Read for each request, since the kubelet rotates it.
pub fn token() -> anyhow::Result<String> {
    fs::read_to_string(Path::new(POD_DIR).join("token")).context("cannot read the pod's token")
}

/// What the shim keeps across its own restarts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub job: Option<u32>,
    /// The pod's containers may have started.
    pub started: bool,
    /// SIGTERM also comes when the sandbox dies and the same pod starts again, old annotations and all.
    pub released: bool,
    /// When the job was first known to be over. Each run of the shim has a termination message of its own.
    pub stopped_at: Option<Epoch>,
    /// For how long Slurm lets the job run past its time limit, which matters when nobody can be asked.
    pub over_time_seconds: Epoch,
    /// By the agent's last word. Only an agent can thaw the pod.
    pub frozen: bool,
}

#[cfg(test)]
mod tests {
    use common::api::protocol::SHIM_ANNOTATIONS;

    use super::*;

    #[test]
    fn annotations_are_kept_only_once_they_have_been_read_whole() {
        let (dir, mut watch) = (tempfile::tempdir().unwrap(), AnnotationsWatch::default());
        let write = |text: &str| {
            let files = SHIM_ANNOTATIONS
                .iter()
                .map(|name| dir.path().join(name.trim_start_matches(PREFIX)));
            files.for_each(|file| fs::write(file, text).unwrap());
        };
        assert_eq!(watch.look_in(dir.path().into()).job, None);
        write("7");
        assert_eq!(watch.look_in(dir.path().into()).job, Some(7));
        write("8");
        assert_eq!(watch.look_in(dir.path().into()).job, Some(7));
    }
}
