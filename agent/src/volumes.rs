//! The shim's two volumes, where the kubelet keeps them.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::Context;
use common::Epoch;
use common::api::agent::{GRANT_FILE, SOCKET_FILE};
use common::api::keys::{PREFIX, annotation};
use common::api::protocol::{POD_VOLUME, SHIM_CONTAINER, STATE_VOLUME};
use common::api::stop_note;
use rustix::fs::{Mode, OFlags};
use tokio::net::UnixListener;

/// All of a pod's annotations together may have this size.
const LARGEST: u64 = 256 << 10;

/// What the kubelet shows of a pod's grant.
#[derive(Debug, PartialEq, Eq)]
pub enum GrantFile {
    /// The pod is not injected, or a release that knew no agent injected or granted it.
    Absent,
    Empty,
    Written(String),
}

pub struct PodDirectory(PathBuf);

impl PodDirectory {
    pub fn new(kubelet: &Path, uid: &str) -> Self {
        Self(kubelet.join("pods").join(uid))
    }

    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    /// Only the kubelet can write in a projected volume, so its links are safe to follow.
    pub fn grant(&self) -> GrantFile {
        let volume = self.0.join("volumes/kubernetes.io~projected").join(POD_VOLUME);
        let read = |name: &str| std::io::read_to_string(File::open(volume.join(name)).ok()?.take(LARGEST)).ok();
        // First, since the kubelet may bring both between the two reads.
        let granted = read(annotation::GRANTED.trim_start_matches(PREFIX)).unwrap_or_default();
        match read(GRANT_FILE) {
            Some(text) if !text.is_empty() => GrantFile::Written(text),
            Some(_) if granted.is_empty() => GrantFile::Empty,
            _ => GrantFile::Absent,
        }
    }

    /// In the termination message of each run of the shim that has none yet. The kubelet makes those files, and a
    /// container can write to its own but not replace it.
    pub fn note_stop(&self, at: Epoch) {
        let runs = fs::read_dir(self.0.join("containers").join(SHIM_CONTAINER));
        for run in runs.into_iter().flatten().flatten() {
            if run.metadata().is_ok_and(|file| file.is_file() && file.len() == 0)
                && let Err(error) = stop_note::append(&run.path(), at)
            {
                tracing::debug!("Cannot write to {}: {error}", run.path().display());
            }
        }
    }

    /// In the shim's emptyDir, so that the socket tells which pod calls, and needs no mount. The pod can write there,
    /// but neither `unlink` nor `bind` follows a link, and the mode comes from the umask.
    pub fn listen(&self) -> anyhow::Result<UnixListener> {
        let volume = self.0.join("volumes/kubernetes.io~empty-dir").join(STATE_VOLUME);
        let failed = || format!("cannot listen in {}", volume.display());
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let directory = rustix::fs::open(&volume, flags, Mode::empty()).with_context(failed)?;
        // The whole path is too long for a socket's address.
        let socket = format!("/proc/self/fd/{}/{SOCKET_FILE}", directory.as_raw_fd());
        // If something stays in the way, `bind` says so.
        fs::remove_file(&socket).ok();
        UnixListener::bind(socket).with_context(failed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_that_an_earlier_release_granted_is_not_taken_for_one_that_waits() {
        let kubelet = tempfile::tempdir().unwrap();
        let volume = kubelet
            .path()
            .join("pods/uid/volumes/kubernetes.io~projected")
            .join(POD_VOLUME);
        fs::create_dir_all(&volume).unwrap();
        let after = |file, text| {
            fs::write(volume.join(file), text).unwrap();
            PodDirectory::new(kubelet.path(), "uid").grant()
        };
        assert_eq!(after("granted", ""), GrantFile::Absent);
        assert_eq!(after(GRANT_FILE, ""), GrantFile::Empty);
        assert_eq!(after("granted", "job 1"), GrantFile::Absent);
        assert_eq!(after(GRANT_FILE, "text"), GrantFile::Written("text".into()));
    }

    #[tokio::test]
    async fn a_link_in_the_sockets_place_is_replaced_and_not_followed() {
        let kubelet = tempfile::tempdir().unwrap();
        let volume = kubelet
            .path()
            .join("pods/uid/volumes/kubernetes.io~empty-dir")
            .join(STATE_VOLUME);
        fs::create_dir_all(&volume).unwrap();
        let target = kubelet.path().join("target");
        fs::write(&target, "text").unwrap();
        std::os::unix::fs::symlink(&target, volume.join(SOCKET_FILE)).unwrap();
        PodDirectory::new(kubelet.path(), "uid").listen().unwrap();
        assert!(!volume.join(SOCKET_FILE).is_symlink() && fs::read_to_string(target).unwrap() == "text");
    }
}
