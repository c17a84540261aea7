//! A line in the shim's termination message, which tells when the node learnt that the pod's job was over.
//!
//! The kubelet reports it together with the pod's phase, so it arrives whatever else is down.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use crate::Epoch;
use crate::clock::timestamp;

/// Where a container has its termination message.
pub const PATH: &str = "/dev/termination-log";
/// The webhook configuration in the chart matches by this too.
pub const START: &str = "Slurm stopped the pod at ";

pub fn line(at: Epoch) -> String {
    format!("{START}{}\n", timestamp(at).unwrap_or_default())
}

/// The shim and the agent may each add one.
pub fn append(file: &Path, at: Epoch) -> io::Result<()> {
    File::options().append(true).open(file)?.write_all(line(at).as_bytes())
}

pub fn times(message: &str) -> impl Iterator<Item = Epoch> {
    let time = |line: &str| line.strip_prefix(START)?.parse().ok().map(jiff::Timestamp::as_second);
    message.lines().filter_map(time)
}
