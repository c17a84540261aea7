//! The commands that change Slurm's records. Each names its record in full, since a missing condition matches all.

use super::db::Place;
use super::values::{Change, Values, Wanted};

/// An account that exists only while `remove_from_default.sh` runs.
pub const ASIDE: &str = "k8s-slurm-injector-aside";
const REMOVE_FROM_DEFAULT: &str = include_str!("remove_from_default.sh");
const NAME: &str = "name=";
/// The quotes are for sacctmgr. Without them the condition is dropped, and every partition matches.
const NO_PARTITION: &str = r#"partition="""#;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Write {
    pub command: Vec<String>,
    /// How Slurm differs from the resource.
    pub difference: String,
}

impl Write {
    /// The command less the name that it acts on.
    pub fn shape(&self) -> Vec<&str> {
        self.command
            .iter()
            .map(String::as_str)
            .filter(|word| !word.starts_with(NAME))
            .collect()
    }
}

/// One command for writes of one shape.
pub fn command_for(writes: &[&Write]) -> Vec<String> {
    let names: Vec<_> = writes
        .iter()
        .flat_map(|write| &write.command)
        .filter_map(|word| word.strip_prefix(NAME))
        .collect();
    let fill = |word: &String| {
        if word.starts_with(NAME) {
            format!("{NAME}{}", names.join(","))
        } else {
            word.clone()
        }
    };
    writes
        .iter()
        .take(1)
        .flat_map(|write| &write.command)
        .map(fill)
        .collect()
}

/// What a command acts on.
#[derive(Debug, Clone, Copy)]
pub enum Target<'a> {
    Account(&'a str),
    User(&'a str),
    /// All of a user's associations on one cluster.
    UserOn(&'a str, &'a str),
    Association(&'a Place),
}

impl Target<'_> {
    pub fn add(self, options: impl IntoIterator<Item = String>) -> Write {
        let (entity, mut words) = self.words();
        words.retain(|word| word != NO_PARTITION);
        words.extend(options);
        Write {
            command: sacctmgr(&["add", entity], words),
            difference: format!("{self} is missing"),
        }
    }

    fn modify(self, change: Change) -> Option<Write> {
        (!change.options.is_empty()).then(|| {
            let (entity, mut words) = self.words();
            words.push("set".to_owned());
            words.extend(change.options);
            let difference = format!("{self}: {}", change.differences.join("; "));
            Write {
                command: sacctmgr(&["modify", entity, "where"], words),
                difference,
            }
        })
    }

    /// Sets the limits that differ.
    pub fn set_limits(self, is: &Values, wanted: &Wanted) -> impl Iterator<Item = Write> {
        let changes = wanted.changes(is).into_iter();
        changes.filter_map(move |change| self.modify(change))
    }

    /// Sets one option, if it differs.
    pub fn set(self, option: &str, is: &str, wanted: &str) -> Option<Write> {
        let differences = vec![format!("{option} is `{is}`, not `{wanted}`")];
        self.modify(Change {
            options: vec![format!("{option}={wanted}")],
            differences,
        })
        .filter(|_| is != wanted)
    }

    pub fn delete(self) -> Write {
        let (entity, words) = self.words();
        Write {
            command: sacctmgr(&["delete", entity, "where"], words),
            difference: format!("{self} is still there"),
        }
    }

    fn words(self) -> (&'static str, Vec<String>) {
        let named = |name: &str| format!("{NAME}{name}");
        let on = |name: &str, cluster: &str| vec![named(name), format!("cluster={cluster}")];
        match self {
            Self::Account(name) => ("account", vec![named(name)]),
            Self::User(name) => ("user", vec![named(name)]),
            Self::UserOn(name, cluster) => ("user", on(name, cluster)),
            Self::Association(place) if place.user.is_empty() => ("account", on(&place.account, &place.cluster)),
            Self::Association(place) => {
                let mut words = on(&place.user, &place.cluster);
                words.push(format!("account={}", place.account));
                words.push(match place.partition.as_str() {
                    "" => NO_PARTITION.into(),
                    partition => format!("partition={partition}"),
                });
                ("user", words)
            }
        }
    }
}

impl std::fmt::Display for Target<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Account(name) => write!(formatter, "account {name}"),
            Self::User(name) | Self::UserOn(name, _) => write!(formatter, "user {name}"),
            Self::Association(place) => match (place.user.as_str(), &place.account, place.partition.as_str()) {
                ("", account, _) => write!(formatter, "account {account}"),
                (user, account, "") => write!(formatter, "user {user} in {account}"),
                (user, account, partition) => write!(formatter, "user {user} in {account} on partition {partition}"),
            },
        }
    }
}

/// Deletes an association in the user's default account, where those on the `kept` partitions stay.
pub fn remove_from_default(place: &Place, kept: &[&str]) -> Write {
    let words = [
        "sh",
        "-c",
        REMOVE_FROM_DEFAULT,
        "sacctmgr",
        &place.user,
        &place.cluster,
        &place.account,
        &place.partition,
        &kept.join(" "),
        ASIDE,
    ];
    Write {
        command: words.map(str::to_owned).into(),
        ..Target::Association(place).delete()
    }
}

fn sacctmgr(start: &[&str], rest: Vec<String>) -> Vec<String> {
    ["sacctmgr", "--immediate"]
        .iter()
        .chain(start)
        .map(|word| (*word).to_owned())
        .chain(rest)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_share_a_command_only_if_the_name_is_all_that_differs() {
        let set = |name, text| Target::Account(name).set("Description", "", text).unwrap();
        let (a, b, c) = (set("a", "name=x"), set("b", "name=x"), set("c", "name=y"));
        assert!(a.shape() == b.shape() && a.shape() != c.shape());
        assert_eq!(
            command_for(&[&a, &b])[2..],
            ["modify", "account", "where", "name=a,b", "set", "Description=name=x"]
        );
    }
}
