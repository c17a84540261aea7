//! Which objects the rules could match, in CEL. It may let too many through, and never too few.
//!
//! An expression reads the map `labels`, the list `names` and the object `pod`, which the condition around it binds.

use std::collections::{BTreeMap, BTreeSet};

use admission::rules::selector::Selector;
use admission::rules::spec::{Operator, Requirement};
use admission::rules::who::Who;
use serde_json::json;

/// The API server's time to compile an expression grows faster than the number of its terms.
const MOST_TERMS: usize = 48;
/// CEL takes 100,000 characters, and a condition holds up to two expressions.
pub const LONGEST: usize = 40_000;

/// All of its parts must hold, and one that is empty always does.
#[derive(Debug, Clone, Default)]
pub struct Clause<'a> {
    pub namespaces: BTreeSet<&'a str>,
    pub labels: Selector,
    pub who: Option<&'a Who>,
}

/// An expression that is true if any clause holds.
pub fn any(clauses: &[Clause<'_>]) -> String {
    let fits =
        |terms: &Vec<String>| terms.len() <= MOST_TERMS && terms.iter().map(String::len).sum::<usize>() <= LONGEST;
    match exact(clauses).filter(fits).or_else(|| coarse(clauses).filter(fits)) {
        Some(terms) if terms.is_empty() => "false".into(),
        Some(terms) => terms.join(" || "),
        None => "true".into(),
    }
}

/// One term for all the clauses that differ only in their namespaces.
fn exact(clauses: &[Clause<'_>]) -> Option<Vec<String>> {
    let mut places: BTreeMap<Vec<String>, Option<BTreeSet<&str>>> = BTreeMap::new();
    for clause in clauses {
        let parts = clause
            .labels
            .0
            .iter()
            .map(requirement)
            .chain(clause.who.map(|who| user(&[who])));
        let namespaces = places.entry(parts.collect()).or_insert(Some(BTreeSet::new()));
        match namespaces {
            Some(listed) if !clause.namespaces.is_empty() => listed.extend(&clause.namespaces),
            _ => *namespaces = None,
        }
        if places.len() > MOST_TERMS {
            return None;
        }
    }
    let term = |(parts, namespaces): (Vec<String>, Option<BTreeSet<&str>>)| {
        let parts = Vec::from_iter(namespaces.iter().map(in_namespaces).chain(parts));
        if parts.is_empty() {
            "true".into()
        } else {
            parts.join(" && ")
        }
    };
    Some(places.into_iter().map(term).collect())
}

/// Keeps one part of each clause, and pools those of a kind.
fn coarse(clauses: &[Clause<'_>]) -> Option<Vec<String>> {
    let (mut namespaces, mut labels, mut people) = (BTreeSet::new(), Vec::new(), Vec::new());
    for clause in clauses {
        match clause.labels.positive().next() {
            _ if !clause.namespaces.is_empty() => namespaces.extend(&clause.namespaces),
            Some(label) => labels.push(label),
            None => people.push(clause.who?),
        }
    }
    let mut terms: Vec<_> = pool(labels).values().map(requirement).collect();
    terms.extend((!namespaces.is_empty()).then(|| in_namespaces(&namespaces)));
    terms.extend((!people.is_empty()).then(|| user(&people)));
    Some(terms)
}

/// For each key, a requirement that holds if any of these positive ones does.
pub fn pool<'a>(requirements: impl IntoIterator<Item = &'a Requirement>) -> BTreeMap<&'a str, Requirement> {
    let mut values: BTreeMap<&str, Option<BTreeSet<&String>>> = BTreeMap::new();
    for requirement in requirements {
        match values.entry(&requirement.key).or_insert(Some(BTreeSet::new())) {
            Some(listed) if requirement.operator == Operator::In => listed.extend(&requirement.values),
            any => *any = None,
        }
    }
    let pooled = |key: &str, values: Option<BTreeSet<&String>>| match values {
        Some(values) => Requirement::one_of(key.to_owned(), values.into_iter().cloned()),
        None => Requirement::exists(key.to_owned()),
    };
    values
        .into_iter()
        .map(|(key, values)| (key, pooled(key, values)))
        .collect()
}

fn in_namespaces(names: &BTreeSet<&str>) -> String {
    format!("request.namespace in {}", json!(names))
}

fn requirement(requirement: &Requirement) -> String {
    let (key, values) = (json!(requirement.key), json!(requirement.values));
    match requirement.operator {
        Operator::In => format!("({key} in labels && labels[{key}] in {values})"),
        Operator::NotIn => format!("!({key} in labels && labels[{key}] in {values})"),
        Operator::Exists => format!("{key} in labels"),
        Operator::DoesNotExist => format!("!({key} in labels)"),
    }
}

fn user(people: &[&Who]) -> String {
    // A map, since a search in a list counts against CEL's budget by the list's length.
    let mut names = BTreeMap::new();
    for who in people {
        let of_groups = who.group_members.iter().flat_map(|names| &names.plain);
        let listed = who.users.plain.iter().chain(&who.groups).chain(&who.members.plain);
        for name in listed.chain(of_groups) {
            // A stamp is JSON, and the condition reads it by cutting at its quotes.
            names.extend(
                json!(name)
                    .to_string()
                    .split('"')
                    .nth(1)
                    .map(|stamped| (stamped.to_owned(), 1)),
            );
            names.insert(name.clone(), 1);
        }
    }
    let keys: BTreeSet<_> = people.iter().flat_map(|who| &who.label).collect();
    let labelled: String = keys
        .into_iter()
        .map(|key| {
            format!(
                " || {0} in labels || pod.?metadata.?annotations[?{0}].hasValue()",
                json!(key)
            )
        })
        .collect();
    format!("(names.exists(name, name in {}){labelled})", json!(names))
}
