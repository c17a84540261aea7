//! Finds the few rules that could match among many, so that admission's time does not grow with their number.

use std::collections::HashMap;

use super::selector::{Selector, View};
use super::spec::Requirement;

/// Rules, as one bit for each place in the rulebook.
#[derive(Debug, Clone, Default)]
pub struct Set(Vec<u64>);

impl Set {
    pub fn insert(&mut self, place: usize) {
        self.0.resize(self.0.len().max(place / 64 + 1), 0);
        self.0[place / 64] |= 1 << (place % 64);
    }

    fn add(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(ours, theirs)| *ours |= theirs);
    }

    pub fn and(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(ours, theirs)| ours & theirs).collect())
    }

    pub fn first_from(&self, start: usize) -> Option<usize> {
        self.0.iter().enumerate().skip(start / 64).find_map(|(word, bits)| {
            let bits = if word == start / 64 { bits & (u64::MAX << (start % 64)) } else { *bits };
            (bits != 0).then(|| word * 64 + bits.trailing_zeros() as usize)
        })
    }

    pub fn places(&self) -> impl Iterator<Item = usize> {
        std::iter::successors(self.first_from(0), |last| self.first_from(last + 1))
    }
}

/// Rules by the names that they ask for.
#[derive(Debug, Default)]
pub struct ByName {
    /// The rules that ask for none.
    open: Set,
    named: HashMap<String, Set>,
}

impl ByName {
    pub fn file<'a>(&mut self, place: usize, names: impl IntoIterator<Item = &'a String>) {
        let mut names = names.into_iter().peekable();
        if names.peek().is_none() {
            self.open.insert(place);
        }
        names.for_each(|name| self.named.entry(name.clone()).or_default().insert(place));
    }

    pub fn find<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Set {
        let mut found = self.open.clone();
        names.into_iter().filter_map(|name| self.named.get(name)).for_each(|set| found.add(set));
        found
    }
}

/// Rules by one label that their selector asks for: the one that the fewest others ask for too.
#[derive(Debug, Default)]
pub struct ByLabel {
    open: Set,
    keys: HashMap<String, ByName>,
}

impl ByLabel {
    pub fn new<'a>(selectors: impl Iterator<Item = &'a Selector> + Clone) -> Self {
        let mut askers: HashMap<(&str, &[String]), usize> = HashMap::new();
        let what = |requirement: &'a Requirement| (requirement.key.as_str(), requirement.values.as_slice());
        selectors.clone().flat_map(Selector::positive).for_each(|asked| *askers.entry(what(asked)).or_default() += 1);
        let mut index = Self::default();
        for (place, selector) in selectors.enumerate() {
            match selector.positive().min_by_key(|asked| askers.get(&what(asked))) {
                Some(rarest) => index.keys.entry(rarest.key.clone()).or_default().file(place, &rarest.values),
                None => index.open.insert(place),
            }
        }
        index
    }

    pub fn find(&self, labels: &View<'_>) -> Set {
        let mut found = self.open.clone();
        let sets = labels.iter().filter_map(|(key, value)| Some(self.keys.get(*key)?.find([*value])));
        sets.for_each(|set| found.add(&set));
        found
    }

    pub fn knows(&self, key: &str) -> bool {
        self.keys.contains_key(key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_gives_its_places_in_order_across_words() {
        let mut set = Set::default();
        [200, 0, 64, 63].into_iter().for_each(|place| set.insert(place));
        assert_eq!(set.places().collect::<Vec<_>>(), [0, 63, 64, 200]);
    }
}
