//! Generic resources: `gpu:a100:4`.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::hostlist::split_outside;
use super::is_name;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gres {
    pub name: String,
    #[serde(rename = "type", default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    pub count: u64,
}

impl Gres {
    pub const GPU: &str = "gpu";
    /// Slurm's share of a GPU.
    pub const SHARD: &str = "shard";

    pub fn is_shard(&self) -> bool {
        self.name == Self::SHARD
    }

    /// Whether it is a type of MIG device.
    pub fn is_slice(&self) -> bool {
        self.name == Self::GPU && self.kind.as_deref().is_some_and(is_profile)
    }

    /// Reads `NAME[:TYPE][:COUNT]`.
    pub fn parse(text: &str) -> Option<Self> {
        let fields: Vec<_> = text
            .split(':')
            .filter(|field| !matches!(*field, "no_consume" | "(null)"))
            .collect();
        let (name, kind, count) = match *fields.as_slice() {
            [name] => (name, None, 1),
            [name, last] => parse_count(last).map_or((name, Some(last), 1), |count| (name, None, count)),
            [name, kind, count] => (name, Some(kind), parse_count(count)?),
            _ => return None,
        };
        (is_name(name) && kind.is_none_or(is_name)).then(|| Self {
            name: name.to_owned(),
            kind: kind.map(str::to_owned),
            count,
        })
    }

    /// Reads a list that Slurm printed. Each entry comes with what its last brackets hold, such as `IDX:0-1`.
    pub fn parse_printed(list: &str) -> impl Iterator<Item = (Self, &str)> {
        split_outside(list, '(', ')').filter_map(|entry| {
            let (gres, detail) = entry
                .strip_suffix(')')
                .and_then(|e| e.rsplit_once('('))
                .unwrap_or((entry, ""));
            Some((Self::parse(gres)?, detail))
        })
    }

    /// Whether `offered` can serve this request.
    pub fn accepts(&self, offered: &Self) -> bool {
        self.name == offered.name && (self.kind.is_none() || self.kind == offered.kind)
    }

    /// How much of `offered` can serve this request.
    pub fn count_in(&self, offered: &[Self]) -> u64 {
        offered
            .iter()
            .filter(|gres| self.accepts(gres))
            .fold(0, |sum, gres| sum.saturating_add(gres.count))
    }
}

/// Between the words of a type.
const SEPARATORS: [char; 3] = ['_', '.', '-'];

/// Whether `wanted` names Slurm's type `kind`. A MIG profile names each type that ends in it, such as `a100_1g.5gb`.
pub fn is_type(kind: &str, wanted: &str) -> bool {
    let ends = kind.match_indices(SEPARATORS).map(|(at, _)| &kind[at + 1..]);
    let mut names = ends.filter(|end| is_profile(end)).chain([kind]);
    names.any(|name| name.eq_ignore_ascii_case(wanted))
}

/// Slurm takes any part of the driver's name as a type, so this may be `1g.5gb`, `nvidia_a100_3g.20gb` or `1g`.
fn is_profile(kind: &str) -> bool {
    kind.split(SEPARATORS)
        .any(|word| matches!(word.as_bytes(), [b'1'..=b'8', b'g']))
}

fn parse_count(text: &str) -> Option<u64> {
    let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let power = ["", "k", "m", "g", "t", "p"]
        .iter()
        .position(|unit| text[digits.len()..].eq_ignore_ascii_case(unit))?;
    digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
}

impl fmt::Display for Gres {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Some(kind) => write!(f, "{}:{kind}:{}", self.name, self.count),
            None => write!(f, "{}:{}", self.name, self.count),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_is_told_from_a_count() {
        for (text, full) in [
            ("gpu", "gpu:1"),
            ("gpu:2", "gpu:2"),
            ("gpu:1g.5gb", "gpu:1g.5gb:1"),
            ("disk:ssd:2K", "disk:ssd:2048"),
        ] {
            assert_eq!(Gres::parse(text).unwrap().to_string(), full);
        }
        assert_eq!(Gres::parse("gpu:a100:two"), None);
    }

    #[test]
    fn commas_inside_brackets_do_not_split() {
        let list: Vec<_> = Gres::parse_printed("gpu:a100:2(IDX:0,3),gpu:(null):0(IDX:N/A),bw:no_consume:4").collect();
        let shown: Vec<_> = list.iter().map(|(gres, detail)| format!("{gres} {detail}")).collect();
        assert_eq!(shown, ["gpu:a100:2 IDX:0,3", "gpu:0 IDX:N/A", "bw:4 "]);
    }
}
