//! A token bucket for each caller.

use std::collections::HashMap;
use std::hash::Hash;

use parking_lot::Mutex;
use tokio::time::Instant;

pub struct RateLimiter<K> {
    per_second: f64,
    burst: f64,
    buckets: Mutex<HashMap<K, (f64, Instant)>>,
}

impl<K: Hash + Eq> RateLimiter<K> {
    pub fn new(per_second: f64, burst: f64) -> Self {
        Self {
            per_second,
            burst,
            buckets: Mutex::default(),
        }
    }

    pub fn allows(&self, caller: K, now: Instant) -> bool {
        let level =
            |(tokens, at): &(f64, Instant)| (tokens + (now - *at).as_secs_f64() * self.per_second).min(self.burst);
        let mut buckets = self.buckets.lock();
        // Drop full buckets before the table would grow, since they equal new ones.
        if buckets.len() == buckets.capacity() {
            buckets.retain(|_, bucket| level(bucket) < self.burst);
        }
        let bucket = buckets.entry(caller).or_insert((self.burst, now));
        let tokens = level(bucket);
        *bucket = (if tokens >= 1.0 { tokens - 1.0 } else { tokens }, now);
        tokens >= 1.0
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_flood_is_cut_to_the_rate_and_others_are_not() {
        let (limit, start) = (RateLimiter::new(2.0, 5.0), Instant::now());
        let allowed = |at| {
            (0..100)
                .filter(|_| limit.allows("flood", start + Duration::from_secs(at)))
                .count()
        };
        assert_eq!([allowed(0), allowed(1), allowed(60)], [5, 2, 5]);
        assert!(limit.allows("other", start + Duration::from_secs(60)));
    }

    #[test]
    fn callers_of_long_ago_are_forgotten() {
        let (limit, start) = (RateLimiter::new(1.0, 5.0), Instant::now());
        (0..10_000).for_each(|second| assert!(limit.allows(second, start + Duration::from_secs(second))));
        assert!(limit.buckets.lock().len() < 100);
    }
}
