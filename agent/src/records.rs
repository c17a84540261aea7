//! How old each of a keeper's records is, and which signals are still to be passed on. No I/O and no clock.
//!
//! A file's time is by the clock that can be set, so it serves to tell one record from the next. An age counts from when
//! we first saw the record. Only one that was there before our first look has nothing but its file's time to go by.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

/// Two records of a signal this close count as one, whether or not we happen to look between them.
const SAME_SIGNAL: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    Ending,
    Signal(&'static str),
}

#[derive(Debug, Clone, Copy)]
struct Record {
    written: SystemTime,
    seen: Instant,
    /// Its age then.
    head_start: Duration,
    is_passed: bool,
}

#[derive(Debug, Default)]
pub struct Records {
    known: BTreeMap<Mark, Record>,
    has_looked: bool,
}

impl Records {
    /// `passed` gives the record of a signal that an earlier agent has passed on.
    pub fn update(
        &mut self,
        marks: &BTreeMap<Mark, SystemTime>,
        passed: impl Fn(&str) -> Option<SystemTime>,
        (now, wall_clock): (Instant, SystemTime),
    ) {
        for (&mark, &written) in marks {
            let is_same = |other: SystemTime| {
                other
                    .max(written)
                    .duration_since(other.min(written))
                    .is_ok_and(|gap| gap <= SAME_SIGNAL)
            };
            if self
                .known
                .get(&mark)
                .is_some_and(|known| mark == Mark::Ending || is_same(known.written))
            {
                continue;
            }
            let head_start = wall_clock.duration_since(written).ok().filter(|_| !self.has_looked);
            let record = Record {
                written,
                seen: now,
                head_start: head_start.unwrap_or_default(),
                is_passed: matches!(mark, Mark::Signal(name) if passed(name).is_some_and(is_same)),
            };
            self.known.insert(mark, record);
        }
        self.has_looked = true;
    }

    pub fn age(&self, mark: Mark, now: Instant) -> Option<Duration> {
        self.known.get(&mark).map(|record| record.age(now))
    }

    /// Each with its age.
    pub fn new_signals(&self, now: Instant) -> Vec<(&'static str, Duration)> {
        let new = |(mark, record): (&Mark, &Record)| match mark {
            Mark::Signal(name) if !record.is_passed => Some((*name, record.age(now))),
            _ => None,
        };
        self.known.iter().filter_map(new).collect()
    }

    /// It is new no more. Gives the time of its file.
    pub fn take(&mut self, signal: &'static str) -> Option<SystemTime> {
        let record = self.known.get_mut(&Mark::Signal(signal))?;
        record.is_passed = true;
        Some(record.written)
    }
}

impl Record {
    fn age(&self, now: Instant) -> Duration {
        self.head_start.saturating_add(now - self.seen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const USR1: Mark = Mark::Signal("USR1");

    fn at(milliseconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(milliseconds)
    }

    #[test]
    fn setting_the_clock_ages_neither_a_signal_nor_the_end() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        for set_to in [at(0), at(9_000_000)] {
            let (mut records, marks) = (
                Records::default(),
                [USR1, Mark::Ending].map(|mark| (mark, at(5000))).into(),
            );
            records.update(&BTreeMap::new(), |_| None, (start, at(5000)));
            records.update(&marks, |_| None, (start, set_to));
            records.update(&marks, |_| None, (start + second, set_to));
            assert_eq!(records.new_signals(start + second), [("USR1", second)]);
            assert_eq!(records.age(Mark::Ending, start + second), Some(second));
        }
    }

    #[test]
    fn a_new_agent_goes_by_the_files_and_repeats_no_signal() {
        let (mut records, now) = (Records::default(), Instant::now());
        let marks = [USR1, Mark::Signal("HUP"), Mark::Ending].map(|mark| (mark, at(1000)));
        records.update(&marks.into(), |name| (name == "HUP").then(|| at(1000)), (now, at(8000)));
        assert_eq!(records.new_signals(now), [("USR1", Duration::from_secs(7))]);
        assert_eq!(records.age(Mark::Ending, now), Some(Duration::from_secs(7)));
    }

    #[test]
    fn a_signal_that_is_recorded_twice_at_once_is_passed_on_once() {
        let (mut records, now) = (Records::default(), Instant::now());
        for (milliseconds, is_new) in [(1000, true), (1060, false), (1200, true), (900, true)] {
            records.update(&[(USR1, at(milliseconds))].into(), |_| None, (now, at(milliseconds)));
            assert_eq!(records.new_signals(now).len(), usize::from(is_new));
            records.take("USR1");
        }
    }
}
