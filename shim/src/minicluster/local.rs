//! What a MiniCluster gives this pod: its rank, its files and its log.

use std::path::{Path, PathBuf};

use anyhow::Context;
use common::api::minicluster::{FILES_DIR, MiniClusterConfig, RANK_VARIABLE, RUN_DIR, SSH_KEY_FILE};
use common::ssh::{PrivateKey, parse_private_key};

pub fn rank() -> Option<u32> {
    std::env::var(RANK_VARIABLE).ok()?.parse().ok()
}

pub fn run_file(name: &str) -> PathBuf {
    Path::new(RUN_DIR).join(name)
}

/// One key for the whole cluster, as both the host's and the user's.
pub fn ssh_key() -> anyhow::Result<PrivateKey> {
    Ok(parse_private_key(&read(&Path::new(FILES_DIR).join(SSH_KEY_FILE))?)?)
}

pub fn read(path: &Path) -> anyhow::Result<String> {
    std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

/// A reader sees the old text or the new, never a part.
pub fn replace(path: &Path, text: &str) -> anyhow::Result<()> {
    let draft = path.with_added_extension("new");
    let written = std::fs::write(&draft, text).and_then(|()| std::fs::rename(&draft, path));
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// To stderr, so that stdout is the command's alone.
pub fn say(config: &MiniClusterConfig, news: impl std::fmt::Display) {
    if !config.quiet {
        eprintln!("minicluster: {news}");
    }
}
