use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};

use super::*;
use crate::db::{AccountRecord, AssociationRecord, Place, UserRecord};
use crate::entry::ADOPT;
use crate::report::next_status;
use crate::resources::{Account, Ownership, User};

struct World {
    policy: Policy,
    entries: Vec<Entry>,
    db: AccountingDb,
    outage: bool,
    terminating: HashSet<String>,
    attempts: Attempts,
}

impl World {
    fn new() -> Self {
        let policy = Policy {
            enabled: true,
            namespaces: vec!["team".into()],
            admin_levels: false,
            own_user: "boss".into(),
        };
        let db = AccountingDb {
            clusters: ["lab".into(), "other".into()].into(),
            ..AccountingDb::default()
        };
        let (terminating, attempts) = Default::default();
        let mut world = Self {
            policy,
            entries: Vec::new(),
            db,
            outage: false,
            terminating,
            attempts,
        };
        world.slurm_account("lab", "root", "");
        world
    }

    fn slurm_account(&mut self, cluster: &str, name: &str, parent: &str) {
        let record = AccountRecord {
            organization: "root".into(),
            description: name.into(),
        };
        self.db.accounts.insert(name.into(), record);
        let record = AssociationRecord {
            parent: parent.into(),
            ..Default::default()
        };
        self.db.associations.insert(Place::of_account(cluster, name), record);
    }

    /// The first association is the default.
    fn slurm_user(&mut self, name: &str, account: &str, partition: &str) {
        let first = self.db.users.insert(
            name.into(),
            UserRecord {
                name: name.into(),
                admin_level: "None".into(),
            },
        );
        let place = Place {
            user: name.into(),
            partition: partition.into(),
            ..Place::of_account("lab", account)
        };
        self.db.associations.insert(
            place,
            AssociationRecord {
                is_default: first.is_none(),
                ..Default::default()
            },
        );
    }

    fn add(&mut self, name: &str, spec: Value) -> &mut Entry {
        let version = self.entries.len().to_string();
        let object = json!({"metadata": {"name": name, "namespace": "team", "resourceVersion": version}, "spec": spec});
        self.entries.push(match spec.get("associations") {
            Some(_) => serde_json::from_value::<User>(object).unwrap().into(),
            None => serde_json::from_value::<Account>(object).unwrap().into(),
        });
        self.entries.last_mut().unwrap()
    }

    fn own(&mut self, name: &str, spec: Value) -> &mut Entry {
        let entry = self.add(name, spec);
        entry.status.ownership = Some(Ownership::Created);
        entry
    }

    fn plans(&self) -> Vec<SyncPlan> {
        let Self {
            policy,
            entries,
            db,
            outage,
            terminating,
            attempts,
        } = self;
        let db = if *outage { Err("Connection refused") } else { Ok(db) };
        plan(&SyncInputs {
            policy,
            entries,
            db,
            home_cluster: Ok("lab"),
            terminating,
            attempts,
        })
    }

    fn reasons(&self) -> Vec<Reason> {
        self.plans().iter().map(|plan| plan.state.reason).collect()
    }

    fn commands(&self) -> Vec<String> {
        self.plans()
            .iter()
            .flat_map(|plan| &plan.writes)
            .map(|write| write.command[2..].join(" "))
            .collect()
    }
}

fn now() -> Time {
    Time(jiff::Timestamp::now())
}

fn delete(entry: &mut Entry) {
    entry.metadata.deletion_timestamp = Some(now());
}

fn adopt(entry: &mut Entry) {
    entry.metadata.annotations = Some([(ADOPT.into(), "true".into())].into());
}

fn member_of(account: &str) -> Value {
    json!({"associations": [{"account": account}]})
}

#[test]
fn a_parent_is_made_first_and_the_rest_wait_quietly() {
    let mut world = World::new();
    world.add("ada", member_of("child"));
    world.add("child", json!({"parentAccount": "top"}));
    world.add("top", json!({"limits": {"maxJobs": 2}}));
    assert_eq!(
        world.commands(),
        ["add account name=top cluster=lab Parent=root Description=top Organization=root MaxJobs=2"]
    );
    assert_eq!(world.reasons(), [Reason::Syncing; 3]);
}

#[test]
fn nobody_joins_an_account_that_is_missing_faulty_a_strangers_or_in_a_loop() {
    let mut world = World::new();
    for name in ["faulty", "theirs"] {
        world.slurm_account("lab", name, "root");
    }
    world.own("faulty", json!({"limits": {"grpTRES": {"gres/tpu": 1}}}));
    world.add("theirs", json!({}));
    world.add("hen", json!({"parentAccount": "egg"}));
    world.add("egg", json!({"parentAccount": "hen"}));
    for account in ["missing", "faulty", "theirs", "hen"] {
        world.add(&format!("in-{account}"), member_of(account));
    }
    assert_eq!(world.reasons()[..2], [Reason::SyncFailed, Reason::AlreadyExists]);
    assert_eq!(world.reasons()[2..], [Reason::AccountNotReady; 6]);
    assert!(world.commands().is_empty());
}

#[test]
fn a_rewritten_description_is_not_ready_is_not_written_again_and_holds_nobody_up() {
    let mut world = World::new();
    world.slurm_account("lab", "a", "root");
    world.db.accounts.get_mut("a").unwrap().description = "ada`s lab".into();
    world.own("a", json!({"description": "Ada's Lab"}));
    world.add("ada", member_of("a"));
    assert_eq!(world.reasons(), [Reason::Rewritten, Reason::Syncing]);
    assert_eq!(world.commands(), ["add user name=ada cluster=lab account=a"]);
}

#[test]
fn a_strangers_record_is_neither_changed_nor_deleted_until_it_is_adopted() {
    let mut world = World::new();
    world.slurm_account("lab", "a", "root");
    world.slurm_user("ada", "old", "");
    world.add("ada", member_of("a"));
    assert!(
        world.plans()[0]
            .state
            .message
            .ends_with("does not list: user ada in old")
    );
    assert!(world.commands().is_empty());

    adopt(&mut world.entries[0]);
    assert_eq!(world.plans()[0].ownership, Some(Ownership::Adopted));
    delete(&mut world.entries[0]);
    assert_eq!((world.reasons(), world.commands()), (vec![Reason::Orphaned], vec![]));
}

#[test]
fn a_claim_is_stored_before_a_create_and_dropped_if_slurm_refuses() {
    let mut world = World::new();
    world.add("a", json!({}));
    let plan = world.plans().remove(0);
    world.entries[0].status = next_status(&world.entries[0], &plan, true, now());
    assert_eq!(world.plans()[0].ownership, Some(Ownership::Creating));

    world.attempts.record(&plan.writes[0], Some("Access denied".into()));
    let plan = world.plans().remove(0);
    assert_eq!((plan.ownership, plan.state.reason), (None, Reason::SyncFailed));
    assert!(plan.state.message.ends_with("Access denied"));
}

#[test]
fn the_later_of_two_claims_is_a_conflict_whose_deletion_touches_nothing() {
    let mut world = World::new();
    world.add("z-first", json!({"accountName": "a"}));
    adopt(world.add("a", json!({})));
    assert_eq!(world.reasons(), [Reason::Syncing, Reason::Conflict]);

    world.slurm_account("lab", "a", "root");
    world
        .entries
        .iter_mut()
        .for_each(|entry| entry.status.ownership = Some(Ownership::Created));
    delete(&mut world.entries[1]);
    assert_eq!(
        (world.reasons(), world.commands()),
        (vec![Reason::Synced, Reason::Orphaned], vec![])
    );
}

#[test]
fn writing_a_status_does_not_make_a_claim_the_later_one() {
    let mut world = World::new();
    let first = world.add("z-first", json!({"accountName": "a"}));
    first.metadata.resource_version = Some("9".into());
    let condition = json!({"type": "Ready", "status": "False", "reason": "NoClient", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    first.status.conditions.push(serde_json::from_value(condition).unwrap());
    let created = first.metadata.creation_timestamp.clone();
    let second = &mut world.add("a", json!({})).metadata;
    (second.resource_version, second.creation_timestamp) = (Some("8".into()), created);
    assert_eq!(world.reasons(), [Reason::Syncing, Reason::Conflict]);
}

#[test]
fn the_settings_bind_resources_that_admission_never_saw() {
    let mut world = World::new();
    world.slurm_account("lab", "a", "root");
    world.slurm_user("admin", "a", "");
    world.db.users.get_mut("admin").unwrap().admin_level = "Administrator".into();
    adopt(world.add("admin", member_of("a")));
    world.own("elsewhere", json!({})).metadata.namespace = Some("tenant".into());
    world.add(
        "climber",
        json!({"adminLevel": "Operator", "associations": [{"account": "a"}]}),
    );
    adopt(world.add("boss", member_of("a")));
    adopt(world.add("sly", json!({"userName": "ROOT", "associations": [{"account": "a"}]})));
    assert_eq!(
        (world.reasons(), world.commands()),
        (vec![Reason::NotAllowed; 5], vec![])
    );
}

#[test]
fn a_user_changes_its_default_before_it_leaves_the_old_one() {
    let mut world = World::new();
    world.slurm_account("lab", "new", "root");
    world.slurm_user("ada", "old", "");
    world.slurm_user("ada", "extra", "");
    world.own("ada", member_of("new"));
    let leave_extra = r#"delete user where name=ada cluster=lab account=extra partition="""#;
    assert_eq!(
        world.commands(),
        ["add user name=ada cluster=lab account=new", leave_extra]
    );
    world.slurm_user("ada", "new", "");
    assert_eq!(
        world.commands(),
        [
            "modify user where name=ada cluster=lab set DefaultAccount=new",
            leave_extra
        ]
    );
}

#[test]
fn an_account_is_not_moved_under_its_own_descendant() {
    let mut world = World::new();
    world.slurm_account("lab", "top", "root");
    world.slurm_account("lab", "below", "top");
    world.own("top", json!({"parentAccount": "below"}));
    assert_eq!(
        (world.reasons(), world.commands()),
        (vec![Reason::AccountNotReady], vec![])
    );
}

#[test]
fn a_used_account_waits_unless_that_would_hold_its_namespace_for_ever() {
    let mut world = World::new();
    world.slurm_account("lab", "a", "root");
    world.slurm_user("ada", "a", "");
    delete(world.own("a", json!({})));
    world.own("ada", member_of("a"));
    world.terminating.insert("team".into());
    assert_eq!(world.reasons(), [Reason::DeleteFailed, Reason::Synced]);
    world.entries.pop();
    assert_eq!(world.reasons(), [Reason::Orphaned]);
    world.terminating.clear();
    assert_eq!(
        (world.reasons(), world.commands()),
        (vec![Reason::DeleteFailed], vec![])
    );
}

#[test]
fn another_clusters_part_of_an_account_outlives_the_resource() {
    let mut world = World::new();
    world.slurm_account("lab", "a", "root");
    world.slurm_account("other", "a", "root");
    delete(world.own("a", json!({})));
    assert_eq!(world.commands(), ["delete account where name=a cluster=lab"]);
    world.db.associations.remove(&Place::of_account("lab", "a"));
    assert_eq!((world.reasons(), world.commands()), (vec![Reason::Deleted], vec![]));
    world.db.associations.remove(&Place::of_account("other", "a"));
    assert_eq!(world.commands(), ["delete account where name=a"]);
}

#[test]
fn an_outage_keeps_claims_and_finalizers_but_lets_an_orphan_go() {
    let mut world = World::new();
    world.outage = true;
    world.own("kept", json!({}));
    delete(world.own("deleted", json!({})));
    delete(world.own("orphan", json!({"deletionPolicy": "Orphan"})));
    assert_eq!(world.reasons(), [Reason::NoClient, Reason::NoClient, Reason::Orphaned]);
    assert_eq!(world.plans()[0].ownership, Some(Ownership::Created));
}

#[test]
fn drift_is_mended_ahead_of_a_long_import() {
    let mut world = World::new();
    world.add("new", json!({}));
    world.slurm_account("lab", "drifted", "root");
    world.own("drifted", json!({"limits": {"maxJobs": 1}}));
    let plans = world.plans();
    assert_eq!(world.attempts.choose(&plans, true, 1), [(1, &plans[1].writes[0])]);
}

#[test]
fn the_controller_named_slurm_is_the_home_cluster_unless_a_cluster_has_that_name() {
    let mut world = World::new();
    let spec = json!({"controllerRef": {"name": "slurm", "namespace": "slurm"}});
    world.add("new", spec.clone());
    world.own("placed", spec).status.cluster = Some("lab".into());
    let clusters = |world: &World| Vec::from_iter(world.plans().into_iter().filter_map(|plan| plan.cluster));
    assert_eq!(clusters(&world), ["lab", "lab"]);

    // A record stays where it was made.
    world.db.clusters.insert("slurm".into());
    assert_eq!(clusters(&world), ["slurm", "lab"]);
}
