//! What the replicas remember of each user whom pods run as. It outlasts a leader, as the user's jobs do.

use std::collections::BTreeMap;

use anyhow::ensure;
use common::Epoch;
use common::api::history::LONGEST_SECONDS;
use serde::{Deserialize, Serialize};

use crate::k8s::{Entries, State};

const PREFIX: &str = "user.";
const DAY: Epoch = 86_400;
/// A Secret holds 1 MiB, and the certificates need their part.
const MOST_BYTES: usize = 800 << 10;
/// The seconds between two logins of a user who has not enrolled. The last is repeated.
const PAUSES: [Epoch; 8] = [15, 30, 60, 90, 300, 900, 3600, 21_600];
/// `kubectl slurm enroll` prints its line before that can be in place.
const AFTER_ENROLL: Epoch = 3;
/// Anyone can run that command, and each time may cost failed logins.
const BETWEEN_ENROLLS: Epoch = 60;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    /// Each with the start of the day on which a pod of it last needed the user.
    namespaces: BTreeMap<String, Epoch>,
    #[serde(skip_serializing_if = "Option::is_none")]
    refusal: Option<Refusal>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Refusal {
    count: usize,
    retry_at: Epoch,
    enrolled_at: Epoch,
}

/// A Secret's keys cannot hold `@`, and no login name holds `..`.
fn key(user: &str) -> String {
    format!("{PREFIX}{}", user.replace('@', ".."))
}

impl Record {
    pub(crate) fn of(entries: &Entries, user: &str) -> Option<Self> {
        serde_json::from_str(entries.get(&key(user))?).ok()
    }

    pub(crate) fn all(entries: &Entries) -> impl Iterator<Item = (String, Self)> {
        entries.iter().filter_map(|(key, text)| {
            Some((
                key.strip_prefix(PREFIX)?.replace("..", "@"),
                serde_json::from_str(text).ok()?,
            ))
        })
    }

    /// Writes only a change, and then also forgets the users whom no history reaches.
    pub(crate) async fn edit(state: &State, user: &str, edit: impl Fn(&mut Self)) -> anyhow::Result<()> {
        let edited = |entries: &Entries| {
            let before = Self::of(entries, user).unwrap_or_default();
            let mut after = before.clone();
            edit(&mut after);
            (after != before).then_some(after)
        };
        if edited(&state.now()).is_none() {
            return Ok(());
        }
        let store = |entries: &mut Entries| {
            let oldest = common::now() - LONGEST_SECONDS - DAY;
            let forgotten: Vec<_> = Self::all(entries).filter(|(_, it)| it.last_day() < oldest).collect();
            forgotten.iter().for_each(|(user, _)| drop(entries.remove(&key(user))));
            if let Some(mut record) = edited(entries) {
                record.namespaces.retain(|_, day| *day >= oldest);
                entries.insert(key(user), serde_json::to_string(&record)?);
            }
            let size: usize = entries.iter().map(|(key, text)| key.len() + text.len()).sum();
            ensure!(
                size <= MOST_BYTES,
                "the state's Secret is full: remove old {PREFIX}* entries"
            );
            Ok(())
        };
        state.update(store).await
    }

    pub(crate) fn last_day(&self) -> Epoch {
        self.namespaces.values().copied().max().unwrap_or(0)
    }

    pub(crate) fn has_served(&self, namespace: &str) -> bool {
        self.namespaces.contains_key(namespace)
    }

    pub(crate) fn serve(&mut self, namespace: &str, now: Epoch) {
        self.namespaces.insert(namespace.to_owned(), now - now % DAY);
    }

    pub(crate) fn refusals(&self) -> usize {
        self.refusal.map_or(0, |refusal| refusal.count)
    }

    pub(crate) fn may_try(&self, now: Epoch) -> bool {
        self.refusal.is_none_or(|refusal| now >= refusal.retry_at)
    }

    pub(crate) fn was_refused(&mut self, now: Epoch) {
        let refusal = self.refusal.get_or_insert_default();
        refusal.retry_at = now + PAUSES[refusal.count.min(PAUSES.len() - 1)];
        refusal.count += 1;
    }

    pub(crate) fn was_accepted(&mut self) {
        self.refusal = None;
    }

    pub(crate) fn is_enrolling(&mut self, now: Epoch) {
        if let Some(refusal) = self
            .refusal
            .as_mut()
            .filter(|it| now >= it.enrolled_at + BETWEEN_ENROLLS)
        {
            *refusal = Refusal {
                count: 0,
                retry_at: now + AFTER_ENROLL,
                enrolled_at: now,
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which logins fail, when the command runs at those of `enrolls`.
    fn failures(seconds: Epoch, enrolls: impl Fn(Epoch) -> bool) -> Vec<Epoch> {
        let mut record = Record::default();
        let fails = |second: &Epoch| {
            let now = 1000 + second;
            if enrolls(*second) {
                record.is_enrolling(now);
            }
            record.may_try(now).then(|| record.was_refused(now)).is_some()
        };
        (0..seconds).filter(fails).collect()
    }

    #[test]
    fn failed_logins_grow_rare_until_the_user_enrolls() {
        assert_eq!(
            failures(30_000, |_| false),
            [0, 15, 45, 105, 195, 495, 1395, 4995, 26_595]
        );
        assert_eq!(failures(720, |second| second == 700)[6..], [703, 718]);
    }

    #[test]
    fn running_the_command_without_end_costs_three_failures_a_minute() {
        assert_eq!(failures(601, |_| true).len(), 1 + 30);
    }

    #[test]
    fn a_name_with_a_domain_is_stored_and_found_again() {
        let entries = Entries::from([(key("bob@ad.example"), "{}".into()), ("ca.key".into(), "{}".into())]);
        assert_eq!(
            Vec::from_iter(Record::all(&entries)),
            [("bob@ad.example".into(), Record::default())]
        );
    }
}
