//! Remembers the writes that did not take effect, so that they are not repeated without end.

use std::collections::{HashMap, HashSet};

use super::resources::Ownership;
use super::state::SyncPlan;
use super::writes::Write;

const RETRIES_PER_CHECK: usize = 20;
/// A second try tells a value that Slurm will not keep from one that somebody changed back at once.
const TRIES_IF_ACCEPTED: u32 = 2;

#[derive(Debug, Default)]
pub struct Attempts {
    made: HashMap<Write, Attempt>,
    count: u64,
}

#[derive(Debug, Default)]
struct Attempt {
    /// Slurm's words, if it refused.
    refusal: Option<String>,
    accepted: u32,
    order: u64,
}

impl Attempts {
    pub fn record(&mut self, write: &Write, refusal: Option<String>) {
        self.count += 1;
        let attempt = self.made.entry(write.clone()).or_default();
        attempt.accepted = attempt.accepted.saturating_add(refusal.is_none().into());
        (attempt.refusal, attempt.order) = (refusal, self.count);
    }

    /// Forgets the writes that have had their effect, so that the same drift is undone again.
    pub fn keep_only<'a>(&mut self, called_for: impl Iterator<Item = &'a Write>) {
        let called_for: HashSet<_> = called_for.collect();
        self.made.retain(|write, _| called_for.contains(write));
    }

    /// Why this write has not helped, if it was made.
    pub fn failure(&self, write: &Write) -> Option<String> {
        Some(match &self.made.get(write)?.refusal {
            Some(words) => format!("{}. Slurm says: {words}", write.difference),
            None => format!("Slurm accepted the change and did not keep it: {}", write.difference),
        })
    }

    pub fn is_new(&self, write: &Write) -> bool {
        !self.made.contains_key(write)
    }

    /// The writes to make now, each with its plan's index: new ones, mending ahead of creating, then a few retries.
    pub fn choose<'a>(&self, plans: &'a [SyncPlan], retry: bool, most: usize) -> Vec<(usize, &'a Write)> {
        let writes = plans
            .iter()
            .enumerate()
            .flat_map(|(index, plan)| plan.writes.iter().map(move |write| (index, write)));
        let (mut new, mut old): (Vec<_>, Vec<_>) = writes.partition(|(_, write)| self.is_new(write));
        let is_made = |index: usize| matches!(plans[index].ownership, Some(Ownership::Created | Ownership::Adopted));
        new.sort_by_cached_key(|(index, write)| (!is_made(*index), write.shape()));
        old.retain(|(_, write)| retry && self.retry_order(write).is_some());
        old.sort_by_key(|(_, write)| self.retry_order(write));
        new.into_iter()
            .take(most)
            .chain(old.into_iter().take(RETRIES_PER_CHECK))
            .collect()
    }

    /// If the write was made and is worth another try, its place in line.
    fn retry_order(&self, write: &Write) -> Option<u64> {
        let attempt = self.made.get(write)?;
        (attempt.refusal.is_some() || attempt.accepted < TRIES_IF_ACCEPTED).then_some(attempt.order)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::writes::Target;

    #[test]
    fn a_refused_write_is_retried_and_one_that_is_not_kept_is_given_up() {
        let (write, mut attempts) = (Target::User("ada").delete(), Attempts::default());
        for _ in 0..5 {
            attempts.record(&write, Some("Job(s) active".into()));
            assert!(attempts.retry_order(&write).is_some());
        }
        assert_eq!(
            attempts.failure(&write).unwrap(),
            "user ada is still there. Slurm says: Job(s) active"
        );
        attempts.record(&write, None);
        assert!(attempts.retry_order(&write).is_some());
        attempts.record(&write, None);
        assert!(attempts.retry_order(&write).is_none() && !attempts.is_new(&write));
    }

    #[test]
    fn a_write_that_took_effect_is_new_when_the_drift_returns() {
        let (write, mut attempts) = (Target::User("ada").delete(), Attempts::default());
        attempts.record(&write, None);
        attempts.keep_only([].iter());
        assert!(attempts.is_new(&write));
    }
}
