//! Keeps the user's containers from starting. The gate is a file lock, so it shuts by itself if the shim dies.

use std::fs::File;
use std::path::Path;

use anyhow::Context;
use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};

/// Open for as long as this lives.
pub type OpenGate = Flock<File>;

fn file(dir: &Path) -> anyhow::Result<File> {
    File::options()
        .create(true)
        .append(true)
        .open(dir.join("gate"))
        .context("cannot open the gate's file")
}

pub fn open(dir: &Path) -> anyhow::Result<OpenGate> {
    let lock = Flock::lock(file(dir)?, FlockArg::LockExclusive).map_err(|(_, cause)| cause);
    lock.context("cannot lock the gate's file")
}

pub fn is_open(dir: &Path) -> anyhow::Result<bool> {
    match Flock::lock(file(dir)?, FlockArg::LockSharedNonblock) {
        Ok(_) => Ok(false),
        Err((_, Errno::EWOULDBLOCK)) => Ok(true),
        Err((_, cause)) => Err(cause).context("cannot test the gate's lock"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gate_is_open_only_while_it_is_held() {
        let dir = tempfile::tempdir().unwrap();
        assert!(!is_open(dir.path()).unwrap());
        let gate = open(dir.path()).unwrap();
        assert!(is_open(dir.path()).unwrap());
        drop(gate);
        assert!(!is_open(dir.path()).unwrap());
    }
}
