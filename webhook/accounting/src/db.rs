//! Slurm's accounting records, read whole with a fixed number of calls.

use std::collections::{BTreeMap, BTreeSet};

use common::slurm::reply::Answers;
use common::slurm::script::Script;

use super::resources::ROOT;
use super::values::{Known, LIMITS, Values};

/// The start of each command that reads records.
pub const LIST: [&str; 5] = ["sacctmgr", "--readonly", "--noheader", "--parsable2", "list"];

/// Where an association is. An account's own has no user. Slurm compares names in any case, so these are lower.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub user: String,
    pub cluster: String,
    pub account: String,
    pub partition: String,
}

#[derive(Debug, Default)]
pub struct AssociationRecord {
    /// Empty for a user's association.
    pub parent: String,
    /// Its own, without those that it inherits.
    pub limits: Values,
    pub is_default: bool,
}

#[derive(Debug)]
pub struct AccountRecord {
    pub organization: String,
    pub description: String,
}

#[derive(Debug)]
pub struct UserRecord {
    /// In the case in which Slurm keeps it.
    pub name: String,
    pub admin_level: String,
}

#[derive(Debug, Default)]
pub struct AccountingDb {
    pub accounts: BTreeMap<String, AccountRecord>,
    pub users: BTreeMap<String, UserRecord>,
    pub associations: BTreeMap<Place, AssociationRecord>,
    pub clusters: BTreeSet<String>,
    pub known: Known,
}

impl Place {
    pub fn of_account(cluster: &str, account: &str) -> Self {
        Self {
            cluster: cluster.to_owned(),
            account: account.to_owned(),
            ..Self::default()
        }
    }

    /// Takes the first four columns. An empty name would match every record in a later command.
    fn parse<'a, 'b>(row: &'a [&'b str]) -> Option<(Self, &'a [&'b str])> {
        let (place, rest) = row.split_first_chunk()?;
        let [user, cluster, account, partition] = place.map(str::to_ascii_lowercase);
        let place = Self {
            user,
            cluster,
            account,
            partition,
        };
        (!place.cluster.is_empty() && !place.account.is_empty()).then_some((place, rest))
    }
}

impl AccountingDb {
    pub fn ask(script: Script) -> Script {
        let place = "format=User,Cluster,Account,Partition";
        let own = format!("{place},ParentName,{}", LIMITS.map(|limit| limit.in_slurm).join(","));
        let lists: [(&str, &[&str]); 7] = [
            ("list associations", &["associations", "WOPLimits", &own]),
            ("list qos in force", &["associations", &format!("{place},QOS")]),
            ("list defaults", &["associations", "OnlyDefaults", place]),
            (
                "list accounts",
                &["accounts", "format=Account,Organization,Description"],
            ),
            ("list users", &["users", "format=User,AdminLevel"]),
            ("list tres", &["tres", "format=Type,Name"]),
            ("list qos", &["qos", "format=Name"]),
        ];
        lists
            .into_iter()
            .fold(script, |script, (tag, what)| script.ask(tag, LIST.iter().chain(what)))
    }

    pub fn parse(answers: &Answers) -> Result<Self, String> {
        let mut db = Self::default();
        db.read_associations(answers)?;
        // The description comes last because it may hold the separator.
        for [name, organization, description] in rows(answers, "list accounts")? {
            let record = AccountRecord {
                organization: organization.into(),
                description: description.into(),
            };
            db.accounts.insert(name.to_ascii_lowercase(), record);
        }
        for [name, level] in rows(answers, "list users")? {
            let record = UserRecord {
                name: name.into(),
                admin_level: level.into(),
            };
            db.users.insert(name.to_ascii_lowercase(), record);
        }
        let name = |row: &[&str]| row.join("/").trim_end_matches('/').to_ascii_lowercase();
        db.known.tres = rows::<2>(answers, "list tres")?.map(|row| name(&row)).collect();
        db.known.qos = rows::<1>(answers, "list qos")?.map(|row| name(&row)).collect();

        // Under PrivateData, sacctmgr hides records from a plain user and still succeeds.
        if db.clusters.is_empty() || !db.accounts.contains_key(ROOT) || !db.users.contains_key(ROOT) {
            return Err("sacctmgr hides records from this user: give it AdminLevel=Operator or higher".into());
        }
        Ok(db)
    }

    pub fn account(&self, cluster: &str, account: &str) -> Option<&AssociationRecord> {
        self.associations.get(&Place::of_account(cluster, account))
    }

    /// A user's associations on every cluster.
    pub fn of_user<'a>(&'a self, user: &'a str) -> impl Iterator<Item = (&'a Place, &'a AssociationRecord)> {
        let first = Place {
            user: user.to_owned(),
            ..Place::default()
        };
        self.associations
            .range(first..)
            .take_while(move |(place, _)| place.user == user)
    }

    fn read_associations(&mut self, answers: &Answers) -> Result<(), String> {
        for row in rows::<{ 5 + LIMITS.len() }>(answers, "list associations")? {
            if let Some((place, [parent, limits @ ..])) = Place::parse(&row) {
                if place.account == ROOT && place.user.is_empty() {
                    self.clusters.insert(place.cluster.clone());
                }
                let record = self.associations.entry(place).or_default();
                (record.parent, record.limits) = (parent.to_ascii_lowercase(), Values::parse(limits));
            }
        }
        for row in rows::<4>(answers, "list defaults")? {
            if let Some(record) = Place::parse(&row).and_then(|(place, _)| self.associations.get_mut(&place)) {
                record.is_default = true;
            }
        }
        let in_force = Vec::from_iter(rows::<5>(answers, "list qos in force")?);
        let in_force: BTreeMap<_, _> = in_force.iter().filter_map(|row| Place::parse(row)).collect();
        for (place, record) in &mut self.associations {
            let above = if place.user.is_empty() {
                &record.parent
            } else {
                &place.account
            };
            let above = Place::of_account(&place.cluster, above);
            if let (Some([qos]), Some([inherited])) = (in_force.get(place), in_force.get(&above)) {
                record.limits.mind_relative_qos(qos, inherited);
            }
        }
        Ok(())
    }
}

/// The lines that have this many columns. Any other is a warning, or the rest of a description with a line break.
fn rows<'a, const N: usize>(answers: &'a Answers, tag: &str) -> Result<impl Iterator<Item = [&'a str; N]>, String> {
    let lines = answers.get(tag)?.lines();
    Ok(lines.filter_map(|line| Vec::from_iter(line.splitn(N, '|')).try_into().ok()))
}

/// The login host's own cluster, from `scontrol show config`.
pub fn cluster_name(config: &str) -> Option<String> {
    setting(config, "ClusterName").map(str::to_ascii_lowercase)
}

/// One value of `scontrol show config`.
pub fn setting<'a>(config: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = config.lines().filter_map(|line| line.split_once('='));
    pairs.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}

#[cfg(test)]
mod tests {
    use common::slurm::reply::Answer;

    use super::*;
    use crate::values::Wanted;

    fn answers(changes: &[(&str, i32, &str)]) -> Answers {
        let associations = "|lab|root|||||||||||1||normal|\n|lab|a||root|||||||||1|||\nAda|lab|a|main||||||||||1|||";
        let usual = [
            ("list associations", 0, associations),
            (
                "list qos in force",
                0,
                "|lab|root||normal\n|lab|a||normal\nAda|lab|a|main|normal",
            ),
            ("list defaults", 0, "Ada|lab|a|main"),
            (
                "list accounts",
                0,
                "sacctmgr: a warning\na|org|one|two\nsecond line\nroot|root|default root account",
            ),
            ("list users", 0, "Ada|None\nroot|Administrator"),
            ("list tres", 0, "cpu|\ngres|gpu:A100"),
            ("list qos", 0, "normal"),
        ];
        let answer = |&(tag, code, text): &(&str, i32, &str)| Answer {
            tag: tag.into(),
            code,
            text: text.into(),
        };
        Answers(changes.iter().chain(&usual).map(answer).collect())
    }

    #[test]
    fn records_are_read_past_warnings_and_odd_descriptions() {
        let db = AccountingDb::parse(&answers(&[])).unwrap();
        assert_eq!(db.accounts["a"].description, "one|two");
        assert_eq!((db.accounts.len(), db.users["ada"].name.as_str()), (2, "Ada"));
        assert_eq!(db.account("lab", "a").unwrap().parent, "root");
        assert_eq!(
            db.of_user("ada")
                .map(|(_, record)| record.is_default)
                .collect::<Vec<_>>(),
            [true]
        );
        assert_eq!(Vec::from_iter(db.known.tres), ["cpu", "gres/gpu:a100"]);
    }

    #[test]
    fn an_empty_or_failed_list_is_not_proof_that_a_record_is_missing() {
        for tag in ["list associations", "list accounts", "list users"] {
            assert!(
                AccountingDb::parse(&answers(&[(tag, 0, "")]))
                    .unwrap_err()
                    .contains("AdminLevel=Operator")
            );
        }
        assert_eq!(
            AccountingDb::parse(&answers(&[("list defaults", 1, "refused")])).unwrap_err(),
            "refused"
        );
    }

    #[test]
    fn a_qos_taken_away_with_minus_is_a_difference() {
        let db = AccountingDb::parse(&answers(&[("list qos in force", 0, "|lab|root||normal\n|lab|a||")])).unwrap();
        let [_, qos] = Wanted::default().changes(&db.account("lab", "a").unwrap().limits);
        assert_eq!(qos.options, ["QOS="]);
    }

    #[test]
    fn the_cluster_is_found_in_the_configuration() {
        assert_eq!(
            cluster_name("BatchStartTimeout = 10 sec\nClusterName    = Lab\n").unwrap(),
            "lab"
        );
    }
}
