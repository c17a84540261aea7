//! What the webhook and the shim share: the vocabulary, free of I/O, and one SSH client.

pub mod backoff;
pub mod duration;
pub mod hostlist;
pub mod keys;
pub mod minicluster;
pub mod protocol;
pub mod quantity;
pub mod request;
pub mod slurm;
pub mod ssh;
pub mod text;

/// Seconds since the Unix epoch.
pub type Epoch = i64;

/// The wall clock.
pub fn now() -> Epoch {
    let elapsed = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    Epoch::try_from(elapsed.as_secs()).unwrap_or(Epoch::MAX)
}
