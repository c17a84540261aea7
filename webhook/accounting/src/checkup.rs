//! Gathers what `kubectl slurm doctor` needs to tell whether accounting can work. It changes nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use common::api::inspection::{AccountingFacts, DatabaseFacts, LoginFailure, UnreadyResources};
use common::slurm::reply::Answers;
use common::slurm::script::Script;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use kube::api::PostParams;
use kube::{Api, Client};
use runtime::slurm::ConnectionPool;
use tokio::time::timeout;

use super::controller::list;
use super::db::{AccountingDb, LIST, cluster_name, setting};
use super::entry::{Entry, Kind};
use super::sacctmgr;
use crate::context::Context;

/// For each of three steps, which together must end before the plugin gives up.
const TIMEOUT: Duration = Duration::from_secs(20);

pub async fn examine(context: &Context) -> AccountingFacts {
    let settings = &context.flags;
    let entries = list(&context.client).await;
    let listed = entries.as_deref().unwrap_or_default();
    let mut facts = AccountingFacts {
        enabled: settings.enabled,
        admin_levels: settings.admin_levels,
        user: context.user().to_owned(),
        resources: listed.len() as u64,
        unready: unready(listed),
        ..AccountingFacts::default()
    };
    if settings.enabled {
        facts.kubernetes_failure = match entries {
            Ok(_) => check_rights(&context.client).await.err(),
            Err(kube::Error::Api(status)) if status.code == 404 => Some("their CRDs are missing".to_owned()),
            Err(error) => Some(error.to_string()),
        };
        examine_slurm(context, &mut facts).await;
    }
    facts
}

fn unready(entries: &[Entry]) -> Vec<UnreadyResources> {
    let mut by_reason = BTreeMap::new();
    for entry in entries {
        let (reason, message) = match entry.status.conditions.first() {
            Some(ready) if ready.status == "True" => continue,
            Some(ready) => (ready.reason.as_str(), ready.message.as_str()),
            None => ("Syncing", "it has no status yet"),
        };
        let first = || UnreadyResources {
            reason: reason.to_owned(),
            count: 0,
            example: format!("{entry}: {message}"),
        };
        by_reason.entry(reason).or_insert_with(first).count += 1;
    }
    by_reason.into_values().collect()
}

/// Nothing is written to Slurm until a resource's finalizer and status are stored.
async fn check_rights(client: &Client) -> Result<(), String> {
    for resource in [Kind::Account, Kind::User].map(Kind::resource) {
        for subresource in [None, Some("status")] {
            let attributes = ResourceAttributes {
                verb: Some("patch".to_owned()),
                group: Some(resource.group.clone()),
                resource: Some(resource.plural.clone()),
                subresource: subresource.map(str::to_owned),
                ..ResourceAttributes::default()
            };
            let review = SelfSubjectAccessReview {
                spec: SelfSubjectAccessReviewSpec {
                    resource_attributes: Some(attributes),
                    non_resource_attributes: None,
                },
                ..SelfSubjectAccessReview::default()
            };
            let answer = Api::all(client.clone()).create(&PostParams::default(), &review).await;
            let status = answer.map_err(|error| error.to_string())?.status;
            if !status.is_some_and(|status| status.allowed) {
                let suffix = subresource.map(|name| format!("/{name}")).unwrap_or_default();
                return Err(format!("it may not patch {}{suffix}", resource.plural));
            }
        }
    }
    Ok(())
}

async fn examine_slurm(context: &Context, facts: &mut AccountingFacts) {
    let login = match sacctmgr::identity(context).await {
        Ok(login) => login,
        Err(error) => return facts.key_failure = Some(format!("{error:#}")),
    };
    facts.public_key = login.public_key();

    // Not the controller's pool, whose open connection would hide a key that is now refused.
    let pool = ConnectionPool::new(login, context.slurm.hosts.clone(), true);
    let script = || context.slurm.script();
    let missing = match timeout(TIMEOUT, pool.run(script().list_missing(&["sacctmgr"]))).await {
        Ok(Ok(answers)) => answers.get("missing").map(str::to_owned).map_err(LoginFailure::NoShell),
        Ok(Err(error)) => Err(error.into()),
        Err(_) => Err(LoginFailure::NoShell(no_answer())),
    };
    match missing {
        Err(failure) => facts.login_failure = Some(failure),
        Ok(missing) if !missing.trim().is_empty() => facts.lacks_sacctmgr = true,
        Ok(_) => facts.database = Some(examine_database(&pool, script, &facts.user).await),
    }
}

async fn examine_database(
    pool: &ConnectionPool,
    script: impl Fn() -> Script,
    user: &str,
) -> Result<DatabaseFacts, String> {
    let run = async |script| -> Result<Answers, String> {
        let answers = timeout(TIMEOUT, pool.run(script)).await.map_err(|_| no_answer())?;
        answers.map_err(|error| error.to_string())
    };
    let name = format!("Name={user}");
    let what = ["users", &name, "WithCoord", "format=User,AdminLevel,Coordinators"];
    let own_record = run(script().ask("sacctmgr", LIST.iter().chain(&what))).await?;
    let own_record = own_record.get("sacctmgr")?;
    let (records, config) = tokio::join!(
        timeout(TIMEOUT, pool.run(AccountingDb::ask(script()))),
        run(script().ask("config", ["scontrol", "show", "config"])),
    );
    let db = records
        .ok()
        .map(|answers| AccountingDb::parse(&answers.map_err(|error| error.to_string())?));
    let config = config.as_ref().ok().and_then(|answers| answers.get("config").ok());
    Ok(database_facts(user, own_record, db, config.unwrap_or_default()))
}

/// There is no `db` if it took too long to read.
fn database_facts(
    user: &str,
    own_record: &str,
    db: Option<Result<AccountingDb, String>>,
    config: &str,
) -> DatabaseFacts {
    let rights = own_record.lines().find_map(|line| {
        let (name, rest) = line.split_once('|')?;
        rest.split_once('|').filter(|_| name.eq_ignore_ascii_case(user))
    });
    let coordinates = rights.iter().flat_map(|(_, accounts)| accounts.split_terminator(','));
    // As in `slurm(64030)`.
    let slurm_user = setting(config, "SlurmUser").and_then(|user| user.split('(').next());
    DatabaseFacts {
        admin_level: rights.map(|(level, _)| level.to_owned()),
        coordinates: coordinates.map(str::to_owned).collect(),
        read_failure: db.as_ref().and_then(|db| db.as_ref().err().cloned()),
        is_slow: db.is_none(),
        clusters: db.into_iter().flatten().flat_map(|db| db.clusters).collect(),
        home_cluster: cluster_name(config),
        slurm_user: slurm_user.map(str::to_owned),
        enforces_limits: setting(config, "AccountingStorageEnforce")
            .map(|all| all.split(',').any(|one| one == "limits")),
    }
}

fn no_answer() -> String {
    format!("no answer in {} s", TIMEOUT.as_secs())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_rights_and_the_sites_settings_are_read_past_other_output() {
        let config =
            "AccountingStorageEnforce = associations,limits,qos\nClusterName   = Lab\nSlurmUser   = slurm(64030)\n";
        let record = "sacctmgr: warning: old\nclerk|None|physics,optics\n";
        let expected = DatabaseFacts {
            admin_level: Some("None".into()),
            coordinates: vec!["physics".into(), "optics".into()],
            read_failure: Some("hidden".into()),
            is_slow: false,
            clusters: Vec::new(),
            home_cluster: Some("lab".into()),
            slurm_user: Some("slurm".into()),
            enforces_limits: Some(true),
        };
        assert_eq!(
            database_facts("Clerk", record, Some(Err("hidden".into())), config),
            expected
        );
        let unknown = database_facts("other", record, Some(Ok(AccountingDb::default())), "");
        assert_eq!(unknown, DatabaseFacts::default());
        assert!(database_facts("clerk", record, None, config).is_slow);
    }
}
