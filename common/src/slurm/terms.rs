//! A job's options that its owner could have changed, and whether they are still those that a rule enforces.

use std::collections::BTreeSet;

use crate::api::keys::Key;
use crate::api::request::{Request, SlurmOption};
use crate::text::one_line;
use crate::units::duration;

/// The values of [`Terms::FIELDS`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Terms(Vec<String>);

impl Terms {
    /// By the names of `squeue --Format`, each with the key that it is checked against.
    pub const FIELDS: [(&str, Key); 9] = [
        ("Account", Key::Account),
        ("QOS", Key::Qos),
        ("Partition", Key::Partition),
        ("Reservation", Key::Reservation),
        ("WCKey", Key::Wckey),
        ("Licenses", Key::Licenses),
        ("Feature", Key::Constraint),
        ("Nice", Key::Nice),
        ("TimeLimit", Key::Time),
    ];

    pub fn matter_to(request: &Request) -> bool {
        Self::FIELDS.iter().any(|(_, key)| request.is_enforced(*key))
    }

    /// Reads the answer of `list_terms`.
    pub fn parse(answer: &str) -> Option<Self> {
        let (nonce, row) = answer.split_once('\n')?;
        let delimiter = format!("{nonce}|");
        let fields: Vec<_> = row.split(&delimiter).map(|field| field.trim().to_owned()).collect();
        match fields.as_slice() {
            [_id, values @ .., _end] if values.len() == Self::FIELDS.len() => Some(Self(values.to_vec())),
            _ => None,
        }
    }

    /// The first enforced key that the job does not keep to, in words.
    pub fn breach(&self, request: &Request) -> Option<String> {
        Self::FIELDS.into_iter().zip(&self.0).find_map(|((_, key), actual)| {
            let wanted = wanted(request, key).filter(|it| request.is_enforced(key) && !keeps_to(key, it, actual))?;
            let (name, actual) = (key.name(), one_line(actual));
            Some(format!("its {name} is {actual}, and a PodRule enforces {wanted}"))
        })
    }
}

fn wanted(request: &Request, key: Key) -> Option<String> {
    let is_keys = |(option, _): &(&SlurmOption, _)| option.name() == key.name();
    match key {
        Key::Partition => request.partition.clone(),
        Key::Time => request.minutes.map(|minutes| format!("{minutes}m")),
        _ => request.options.iter().find(is_keys).map(|(_, value)| value.clone()),
    }
}

/// A shorter time and a lower priority gain the owner nothing.
fn keeps_to(key: Key, wanted: &str, actual: &str) -> bool {
    let licences = |list: &str| -> BTreeSet<_> {
        let each = list.split(',').map(|entry| entry.strip_suffix(":1").unwrap_or(entry));
        each.map(str::to_ascii_lowercase).collect()
    };
    match key {
        Key::Partition => wanted.split(',').any(|name| name.eq_ignore_ascii_case(actual)),
        Key::Time => duration::parse(actual).is_some_and(|time| Some(time) <= duration::parse(wanted)),
        Key::Nice => actual.parse::<i64>().ok() >= wanted.parse().ok(),
        Key::Licenses => licences(actual).is_superset(&licences(wanted)),
        // Slurm marks a user's default key with a star.
        _ => wanted.eq_ignore_ascii_case(actual.trim_start_matches('*')),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn breach(enforced: &[&str], values: [&str; 9]) -> String {
        let options = [
            (SlurmOption::Account, "Lab"),
            (SlurmOption::Licenses, "solver"),
            (SlurmOption::Nice, "5"),
            (SlurmOption::Reservation, "class"),
        ];
        let request = Request {
            partition: Some("main,short".into()),
            minutes: Some(90),
            options: options.map(|(option, value)| (option, value.to_owned())).into(),
            enforced: enforced.iter().map(|&key| key.to_owned()).collect(),
            ..Request::default()
        };
        let answer = format!("x1\nsqueue: warning\nx1\n7x1|{}x1|\n", values.join("x1|"));
        Terms::parse(&answer).unwrap().breach(&request).unwrap_or_default()
    }

    #[test]
    fn only_an_enforced_key_counts_and_only_a_change_that_gains_something() {
        let all = Terms::FIELDS.map(|(_, key)| key.name());
        let kept = [
            "lab", "high", "short", "class", "a|b\nc", "solver:1", "(null)", "9", "1:00:00",
        ];
        assert_eq!(breach(&all, kept), "");
        for (place, value, expected) in [
            (0, "other", "its account is other, and a PodRule enforces Lab"),
            (
                2,
                "urgent",
                "its partition is urgent, and a PodRule enforces main,short",
            ),
            (3, "(null)", "its reservation is (null), and a PodRule enforces class"),
            (5, "(null)", "its licenses is (null), and a PodRule enforces solver"),
            (7, "0", "its nice is 0, and a PodRule enforces 5"),
            (8, "1:31:00", "its time is 1:31:00, and a PodRule enforces 90m"),
            (8, "UNLIMITED", "its time is UNLIMITED, and a PodRule enforces 90m"),
        ] {
            let mut changed = kept;
            changed[place] = value;
            assert_eq!([breach(&all, changed), breach(&["qos"], changed)], [expected, ""]);
        }
    }
}
