//! The shim's two volumes: what the kubelet shows it of the pod, and what it keeps across its own restarts.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use common::Epoch;
use common::keys::{PREFIX, mark};
use common::protocol::{POD_DIR, STATE_DIR, STATE_LIMIT_BYTES};
use serde::{Deserialize, Serialize};

/// Our annotations, as far as the kubelet has seen them. The containers' env comes from the same view.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Marks {
    pub job: Option<u32>,
    pub state: String,
    pub reason: String,
    pub start: String,
    pub end: Option<Epoch>,
    pub granted: Option<String>,
    pub stopped: bool,
}

/// Reads the marks again only when they have changed.
#[derive(Debug, Default)]
pub struct MarksWatch {
    last: Option<(PathBuf, Marks)>,
}

impl MarksWatch {
    pub fn look(&mut self) -> Marks {
        self.look_in(current_dir())
    }

    fn look_in(&mut self, dir: PathBuf) -> Marks {
        if let Some((_, marks)) = self.last.as_ref().filter(|(known, _)| *known == dir) {
            return marks.clone();
        }
        let (marks, is_whole) = Marks::read_in(&dir);
        // Without the link, nothing tells of a change.
        self.last = (is_whole && dir != Path::new(POD_DIR)).then(|| (dir, marks.clone()));
        marks
    }
}

/// The kubelet swaps this link for each change, so the files behind it belong together.
fn current_dir() -> PathBuf {
    let dir = Path::new(POD_DIR);
    fs::read_link(dir.join("..data")).map_or_else(|_| dir.into(), |link| dir.join(link))
}

impl Marks {
    pub fn read() -> Self {
        Self::read_in(&current_dir()).0
    }

    /// Also tells whether every file could be read.
    fn read_in(dir: &Path) -> (Self, bool) {
        let mut is_whole = true;
        let mut read = |mark: &str| {
            let name = mark.trim_start_matches(PREFIX);
            let text = fs::read_to_string(dir.join(name)).inspect_err(|_| is_whole = false);
            text.or_else(|_| fs::read_to_string(Path::new(POD_DIR).join(name))).unwrap_or_default()
        };
        let marks = Self {
            job: read(mark::JOB_ID).parse().ok(),
            state: read(mark::STATE),
            reason: read(mark::REASON),
            start: read(mark::START),
            end: read(mark::END).parse().ok().map(jiff::Timestamp::as_second),
            granted: Some(read(mark::GRANTED)).filter(|granted| !granted.is_empty()),
            stopped: !read(mark::STOPPED).is_empty(),
        };
        (marks, is_whole)
    }
}

/// Read for each request, since the kubelet rotates it.
pub fn token() -> anyhow::Result<String> {
    fs::read_to_string(Path::new(POD_DIR).join("token")).context("cannot read the pod's token")
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub job: Option<u32>,
    /// The pod's containers may have started.
    pub started: bool,
    /// SIGTERM also comes when the sandbox dies and the same pod starts again, old annotations and all.
    pub released: bool,
}

impl Record {
    pub fn load() -> Self {
        let saved = fs::read(Path::new(STATE_DIR).join("record")).unwrap_or_default();
        serde_json::from_slice(&saved).unwrap_or_default()
    }

    pub fn save(self) -> anyhow::Result<()> {
        let draft = Path::new(STATE_DIR).join("record.new");
        fs::write(&draft, serde_json::to_vec(&self)?)
            .and_then(|()| fs::rename(&draft, Path::new(STATE_DIR).join("record")))
            .context("cannot write to the shim's emptyDir")
    }
}

/// Overruns the emptyDir's size limit, so that the kubelet evicts the pod with no help from the API server.
pub fn evict() -> anyhow::Result<()> {
    // Noise, since a file system may compress.
    let ballast: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..)).take(STATE_LIMIT_BYTES * 5 / 4).collect();
    fs::write(Path::new(STATE_DIR).join("ballast"), ballast).context("cannot fill the shim's emptyDir")
}

#[cfg(test)]
mod tests {
    use common::protocol::MARKS_FOR_THE_SHIM;

    use super::*;

    #[test]
    fn marks_are_kept_only_once_they_have_been_read_whole() {
        let (dir, mut watch) = (tempfile::tempdir().unwrap(), MarksWatch::default());
        let write = |text: &str| {
            let files = MARKS_FOR_THE_SHIM.iter().map(|mark| dir.path().join(mark.trim_start_matches(PREFIX)));
            files.for_each(|file| fs::write(file, text).unwrap());
        };
        assert_eq!(watch.look_in(dir.path().into()).job, None);
        write("7");
        assert_eq!(watch.look_in(dir.path().into()).job, Some(7));
        write("8");
        assert_eq!(watch.look_in(dir.path().into()).job, Some(7));
    }
}
