//! Whether the webhook's memory levels off.

use std::collections::BTreeMap;

use super::NODES;
use crate::{NAME, on};

/// Each replica's anonymous memory in KiB, by its node and process id.
pub type Sample = BTreeMap<String, u64>;

pub fn sample() -> Sample {
    let script = format!(
        "for pid in $(pgrep -f '^/{NAME}'); do sed -n \"s/^RssAnon:/$HOSTNAME:$pid/p\" /proc/$pid/status; done; true"
    );
    let lines = NODES.map(|node| on(node, &script)).join("\n");
    let replica = |line: &str| {
        let mut words = line.split_whitespace();
        Some((words.next()?.to_owned(), words.next()?.parse().ok()?))
    };
    lines.lines().filter_map(replica).collect()
}

/// The larger replica's peak in each of so many equal parts of the run. Either can lead, and the leader needs more.
pub fn peaks(samples: &[Sample], parts: usize) -> Vec<u64> {
    let part = |n| &samples[samples.len() * n / parts..samples.len() * (n + 1) / parts];
    (0..parts)
        .map(|n| part(n).iter().flat_map(Sample::values).copied().max().unwrap_or(0))
        .collect()
}

/// A new process starts small, which would hide growth.
pub fn check_restarts(samples: &[Sample]) -> Result<(), String> {
    let first = samples
        .first()
        .filter(|first| !first.is_empty())
        .ok_or("no replica of the webhook was found")?;
    match samples.iter().find(|sample| !sample.keys().eq(first.keys())) {
        Some(other) => Err(format!(
            "a replica of the webhook was restarted: {first:?}, then {other:?}"
        )),
        None => Ok(()),
    }
}

/// By half time the allocator has seen the soak's peaks.
pub fn check_growth(samples: &[Sample]) -> Result<(), String> {
    match peaks(samples, 2)[..] {
        [early, late] if late > early + early / 5 => Err(format!(
            "the webhook's memory grew from {early} to {late} KiB in the second half"
        )),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples(sizes: &[(&str, u64)]) -> Vec<Sample> {
        let sample = |&(process, size): &(&str, u64)| [("standby".to_owned(), 50), (process.to_owned(), size)].into();
        sizes.iter().map(sample).collect()
    }

    #[test]
    fn memory_may_grow_early_and_not_late() {
        let level = samples(&[("a", 60), ("a", 100), ("a", 110), ("a", 105)]);
        assert_eq!((check_growth(&level), check_restarts(&level)), (Ok(()), Ok(())));
        assert!(check_growth(&samples(&[("a", 80), ("a", 100), ("a", 115), ("a", 130)])).is_err());
    }

    #[test]
    fn a_restart_or_a_replica_that_is_not_found_hides_nothing() {
        assert!(check_restarts(&samples(&[("a", 60), ("a", 100), ("b", 60), ("b", 100)])).is_err());
        assert!(check_restarts(&[Sample::new()]).is_err());
    }
}
