//! The check of what Accounts and Users depend on.

use common::api::inspection::{AccountingFacts, Checkup, DatabaseFacts, LoginFailure};
use common::text::count;

use super::finding::{Finding, some_of};

const LIST: &str = "`kubectl get slurmaccounts,slurmusers -A -o wide`";
const OTHER_USER: &str = "Or name an operator with --accounting-ssh-user.";

pub fn judge(checkup: &Checkup) -> Finding {
    let Some(facts) = &checkup.accounting else {
        return Finding::skip("there is no login");
    };
    let resources = count(facts.resources, "resource");
    match facts.resources {
        _ if facts.enabled => {
            let findings = [kubernetes(facts), slurm(facts), unready(facts)];
            let fine = format!("{} may change Slurm's records, for {resources}", facts.user);
            Finding::worst(findings.into_iter().flatten()).unwrap_or(Finding::pass(fine))
        }
        1.. => Finding::warn(
            format!("--accounting is off, so nothing acts on {resources}"),
            format!("Set --accounting, or remove what {LIST} shows."),
        ),
        0 => Finding::skip("--accounting is off"),
    }
}

fn kubernetes(facts: &AccountingFacts) -> Option<Finding> {
    let why = facts.kubernetes_failure.as_ref()?;
    Some(Finding::fail(
        format!("the webhook cannot keep Accounts and Users: {why}"),
        "Apply this release's CRDs, and its chart or manifests: see Upgrading in docs/install.md.",
    ))
}

fn unready(facts: &AccountingFacts) -> Option<Finding> {
    Finding::worst(facts.unready.iter().map(|group| {
        Finding::warn(
            format!("{} {}, such as {}", group.count, group.reason, group.example),
            format!("{LIST} gives the message of each."),
        )
    }))
}

fn slurm(facts: &AccountingFacts) -> Option<Finding> {
    let user = &facts.user;
    if let Some(why) = &facts.key_failure {
        let fix = "Put a private key with no passphrase in that Secret, as ssh-privatekey, or delete it to use the site's key.";
        return Some(Finding::fail(why, fix));
    }
    if let Some(failure) = &facts.login_failure {
        return Some(login(facts, failure));
    }
    if facts.lacks_sacctmgr {
        return Some(Finding::fail(
            format!("a non-interactive login as {user} finds no sacctmgr"),
            "Set --slurm-bin-dir to the directory that `command -v sacctmgr` shows in an interactive login.",
        ));
    }
    match facts.database.as_ref()? {
        Ok(database) => {
            let findings = [rights(facts, database), records(user, database), limits(database)];
            Finding::worst(findings.into_iter().flatten())
        }
        Err(why) => Some(Finding::fail(
            format!("sacctmgr fails: {why}"),
            format!(
                "Run `sacctmgr list cluster` as {user} on the login host, and start slurmdbd if it is down. \
                 If the site has no slurmdbd, turn --accounting off."
            ),
        )),
    }
}

fn login(AccountingFacts { user, public_key, .. }: &AccountingFacts, failure: &LoginFailure) -> Finding {
    match failure {
        LoginFailure::KeyRefused | LoginFailure::CertificateRefused => Finding::fail(
            format!("the login host refuses the key for user {user}"),
            format!("Check --accounting-ssh-user, and add this line to ~{user}/.ssh/authorized_keys:\n{public_key}"),
        ),
        LoginFailure::NoShell(why) => Finding::fail(
            format!("{user} cannot run commands on the login host: {why}"),
            format!("Give {user} a login shell, and its key no command= option."),
        ),
        LoginFailure::Unreachable(cause) => Finding::fail(
            format!("{user} cannot reach the login host: {cause}"),
            "Look in the log of the host's sshd for why it drops this login.",
        ),
        LoginFailure::UnknownHost(_) | LoginFailure::HostKeyChanged(_) => Finding::fail(
            format!("{user} cannot log in, since a login host's key is not the known one"),
            "Mend what the check host-key says.",
        ),
    }
}

fn rights(facts: &AccountingFacts, database: &DatabaseFacts) -> Option<Finding> {
    let user = &facts.user;
    let raise = |level| format!("Have the site run `sacctmgr modify user {user} set AdminLevel={level}`.");
    match database.admin_level.as_deref() {
        // Slurm takes these two for administrators, whatever their records say.
        _ if user == "root" || database.slurm_user.as_ref() == Some(user) => None,
        Some("Administrator") => None,
        Some("Operator") => facts.admin_levels.then(|| {
            Finding::warn(
                format!("--accounting-admin-levels is on, and {user} is an operator, who cannot set admin levels"),
                raise("Administrator"),
            )
        }),
        Some(_) if !database.coordinates.is_empty() => Some(Finding::warn(
            format!(
                "{user} is only a coordinator, and may change nothing outside {}",
                some_of(&database.coordinates)
            ),
            format!("{} {OTHER_USER}", raise("Operator")),
        )),
        Some(level) => Some(Finding::fail(
            format!("{user} may not change Slurm's records, since its AdminLevel is {level}"),
            format!("{} {OTHER_USER}", raise("Operator")),
        )),
        None => Some(Finding::fail(
            format!("{user} may not change Slurm's records, since slurmdbd does not know that user"),
            format!("Have the site run `sacctmgr add user {user} Account=ACCOUNT AdminLevel=Operator`. {OTHER_USER}"),
        )),
    }
}

fn records(user: &str, database: &DatabaseFacts) -> Option<Finding> {
    let clusters = some_of(&database.clusters);
    match (&database.read_failure, &database.home_cluster) {
        (Some(why), _) => Some(Finding::fail(
            format!("cannot read Slurm's records: {why}"),
            format!("`sacctmgr list associations` as {user} on the login host must show them all, root's too."),
        )),
        (None, _) if database.is_slow => Some(Finding::warn(
            "Slurm's records take too long to read for this check",
            "The webhook waits longer for them. `kubectl get slurmaccounts,slurmusers -A` shows whether it gets them.",
        )),
        (None, Some(home)) if !database.clusters.contains(home) => Some(Finding::fail(
            format!("the login host's cluster is {home}, and slurmdbd has only {clusters}"),
            format!("Have the site run `sacctmgr add cluster {home}`."),
        )),
        (None, None) if database.clusters.len() > 1 => Some(Finding::fail(
            format!("slurmctld does not say which of {clusters} is the login host's cluster"),
            format!("Run `scontrol show config` as {user} on the login host, and start slurmctld if it is down."),
        )),
        (None, _) => None,
    }
}

fn limits(database: &DatabaseFacts) -> Option<Finding> {
    (database.enforces_limits == Some(false)).then(|| {
        Finding::warn(
            "Slurm stores the limits of Accounts and Users, and does not enforce them",
            "Have the site add `limits` to AccountingStorageEnforce in slurm.conf.",
        )
    })
}

#[cfg(test)]
mod tests {
    use common::api::inspection::UnreadyResources;

    use super::super::finding::Verdict::{self, *};
    use super::*;

    type Change = fn(&mut AccountingFacts, &mut DatabaseFacts);

    #[track_caller]
    fn check(outcome: Verdict, words: &str, change: Change) {
        let mut facts = AccountingFacts {
            enabled: true,
            user: "clerk".into(),
            ..AccountingFacts::default()
        };
        let mut database = DatabaseFacts {
            admin_level: Some("Operator".into()),
            clusters: vec!["lab".into()],
            home_cluster: Some("lab".into()),
            ..DatabaseFacts::default()
        };
        change(&mut facts, &mut database);
        facts.database.get_or_insert(Ok(database));
        let finding = judge(&Checkup {
            accounting: Some(facts),
            ..Checkup::default()
        });
        assert!(
            finding.outcome == outcome && format!("{finding:?}").contains(words),
            "{finding:?}"
        );
    }

    #[test]
    fn whatever_stops_all_accounting_fails() {
        check(Fail, "CRDs", |facts, _| {
            facts.kubernetes_failure = Some("missing".into())
        });
        check(Fail, "passphrase", |facts, _| {
            facts.key_failure = Some("encrypted".into())
        });
        check(Fail, "~clerk/", |facts, _| {
            facts.login_failure = Some(LoginFailure::KeyRefused)
        });
        check(Fail, "--slurm-bin-dir", |facts, _| facts.lacks_sacctmgr = true);
        check(Fail, "start slurmdbd", |facts, _| {
            facts.database = Some(Err("refused".into()))
        });
        check(Fail, "modify user clerk", |_, db| db.admin_level = Some("None".into()));
        check(Fail, "add user clerk", |_, db| db.admin_level = None);
        check(Fail, "hidden", |_, db| db.read_failure = Some("hidden".into()));
        check(Fail, "add cluster east", |_, db| db.home_cluster = Some("east".into()));
        check(Fail, "which of lab, east", |_, db| {
            db.home_cluster = None;
            db.clusters.push("east".into());
        });
    }

    #[test]
    fn what_stops_only_a_part_of_it_warns() {
        check(Warn, "AdminLevel=Administrator", |facts, _| facts.admin_levels = true);
        check(Warn, "AccountingStorageEnforce", |_, db| {
            db.enforces_limits = Some(false)
        });
        check(Warn, "too long", |_, db| (db.is_slow, db.clusters) = (true, Vec::new()));
        check(Warn, "outside physics", |_, db| {
            (db.admin_level, db.coordinates) = (Some("None".into()), vec!["physics".into()]);
        });
        check(Warn, "2 Conflict, such as Account a/b", |facts, _| {
            facts.unready.push(UnreadyResources {
                reason: "Conflict".into(),
                count: 2,
                example: "Account a/b".into(),
            });
        });
        check(Warn, "is off", |facts, _| (facts.enabled, facts.resources) = (false, 1));
    }

    #[test]
    fn an_operator_or_slurms_own_user_passes_and_accounting_that_is_off_is_skipped() {
        check(Pass, "clerk may change", |_, _| ());
        check(Pass, "clerk may change", |_, db| db.home_cluster = None);
        check(Pass, "clerk may change", |_, db| {
            (db.admin_level, db.slurm_user) = (None, Some("clerk".into()))
        });
        check(Skip, "is off", |facts, db| {
            (facts.enabled, db.admin_level) = (false, None)
        });
    }
}
