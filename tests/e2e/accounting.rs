//! Accounts and Users, against the lab's slurmdbd.

use serde_json::{Value, json};
use slurm_injector_tests::*;

const VERSION: &str = "k8s-slurm-injector.io/v1alpha1";
const LIMITS: &str = "MaxJobs,MaxSubmitJobs,MaxWall,MaxTRESPerJob,GrpJobs,GrpSubmitJobs,GrpWall,GrpTRES,\
                      Fairshare,Priority,QOS,DefaultQOS";
const NO_LIMITS: &str = "||||||||1|||";

/// An Account, or a User if the spec has associations.
struct Resource {
    name: String,
    path: String,
}

impl Resource {
    fn try_create(namespace: &str, name: &str, spec: Value) -> (Self, Reply) {
        let (kind, plural) = if spec.get("associations").is_some() {
            ("User", "users")
        } else {
            ("Account", "accounts")
        };
        let object = json!({ "apiVersion": VERSION, "kind": kind, "metadata": { "name": name }, "spec": spec });
        let all = format!("/apis/{VERSION}/namespaces/{namespace}/{plural}");
        (
            Self {
                name: name.to_owned(),
                path: format!("{all}/{name}"),
            },
            request("POST", &all, &object),
        )
    }

    #[track_caller]
    fn create(namespace: &str, name: &str, spec: Value) -> Self {
        let (resource, reply) = Self::try_create(namespace, name, spec);
        assert!(reply.is_ok(), "{reply:?}");
        resource
    }

    #[track_caller]
    fn patch(&self, patch: Value) -> &Self {
        let reply = request("PATCH", &self.path, &patch);
        assert!(reply.is_ok(), "{reply:?}");
        self
    }

    #[track_caller]
    fn change(&self, spec: Value) -> &Self {
        self.patch(json!({ "spec": spec }))
    }

    fn adopt(&self) -> &Self {
        self.patch(json!({ "metadata": { "annotations": { "k8s-slurm-injector/adopt": "true" } } }))
    }

    /// Waits for this verdict on the present spec, with these words in its message.
    #[track_caller]
    fn becomes(&self, reason: &str, words: &str) {
        until(
            &format!("{} is {reason}: {words}", self.name),
            || get(&self.path),
            |object| {
                let ready = &object["status"]["conditions"][0];
                ready["observedGeneration"] == object["metadata"]["generation"]
                    && ready["reason"] == reason
                    && ready["status"] == if reason == "Synced" { "True" } else { "False" }
                    && ready["message"].as_str().is_some_and(|message| message.contains(words))
            },
        );
    }

    #[track_caller]
    fn synced(&self) {
        self.becomes("Synced", "");
    }

    fn delete(&self) -> &Self {
        assert!(request("DELETE", &self.path, &Value::Null).is_ok());
        self
    }

    #[track_caller]
    fn gone(&self) {
        await_gone(&self.path);
    }
}

#[track_caller]
fn await_gone(path: &str) {
    until(
        &format!("{path} is gone"),
        || request("GET", path, &Value::Null),
        |reply| reply.status == 404,
    );
}

/// Names in Slurm that no other test has.
fn names<const N: usize>(lab: &Lab, stems: [&str; N]) -> [String; N] {
    stems.map(|stem| format!("{stem}{}", lab.namespace.trim_start_matches("accounting")))
}

#[track_caller]
fn sacctmgr(arguments: &str) -> String {
    run(&format!("sacctmgr -inP {arguments}"))
}

/// The associations' own values, sorted.
fn associations(filter: &str, format: &str) -> Vec<String> {
    let listed = sacctmgr(&format!("list associations WOPLimits {filter} format={format}"));
    let mut rows: Vec<_> = listed.lines().map(str::to_owned).collect();
    rows.sort();
    rows
}

fn member_of(account: &str) -> Value {
    json!({ "associations": [{ "account": account }] })
}

#[test]
fn every_limit_is_set_changed_restored_and_cleared() {
    let lab = Lab::shared_as("accounting");
    let [team, ada, qos] = names(&lab, ["team", "ada", "quick"]);
    sacctmgr(&format!("add qos {qos}"));
    let remove_qos = format!("delete qos {qos}");
    lab.afterwards(move || _ = sacctmgr(&remove_qos));
    let account = Resource::create(&lab.namespace, &team, json!({}));
    let user = Resource::create(&lab.namespace, &ada, member_of(&team));
    let in_slurm = || associations(&format!("account={team}"), LIMITS);
    let set = |limits: Value, expected: &str| {
        account.change(json!({ "limits": limits }));
        user.change(json!({ "associations": [{ "account": team, "limits": limits }] }))
            .synced();
        account.synced();
        assert_eq!(in_slurm(), [expected; 2]);
    };
    user.synced();

    let first = json!({
        "maxJobs": 0, "maxSubmitJobs": 2, "maxWallPerJob": "1-01:00:00", "maxTRESPerJob": { "cpu": "3", "mem": "1536" },
        "grpJobs": 4, "grpSubmitJobs": 5, "grpWall": 360, "grpTRES": { "gres/gpu": 7, "mem": "8Gi" },
        "fairshare": "parent", "priority": 0, "qos": [qos, "normal"], "defaultQos": qos,
    });
    set(
        first,
        &format!("0|2|1-01:00:00|cpu=3,mem=1.50G|4|5|06:00:00|gres/gpu=7,mem=8G|parent|0|normal,{qos}|{qos}"),
    );
    let second = json!({
        "maxJobs": 11, "maxSubmitJobs": 12, "maxWallPerJob": "1h30m", "maxTRESPerJob": { "cpu": 13 },
        "grpJobs": 14, "grpSubmitJobs": 15, "grpWall": "2d", "grpTRES": { "node": 1 },
        "fairshare": 16, "priority": 17, "qos": ["normal"], "defaultQos": "normal",
    });
    let expected = "11|12|01:30:00|cpu=13|14|15|2-00:00:00|node=1|16|17|normal|normal";
    account.change(json!({ "limits": { "maxTRESPerJob": null, "grpTRES": null } }));
    set(second, expected);

    run(&format!(
        "sacctmgr -i modify account {team} set MaxJobs=99 GrpTRES=cpu=1 Description=edited
         sacctmgr -i modify account {team} set Parent=lab
         sacctmgr -i delete user {ada}"
    ));
    until("the drift is undone", in_slurm, |rows| *rows == [expected; 2]);
    let record = || {
        sacctmgr(&format!(
            "list account {team} WithAssoc format=Description,Organization,ParentName"
        ))
    };
    until("the account is as it was", record, |record| {
        record.lines().any(|row| row == format!("{team}|root|root"))
    });

    set(Value::Null, NO_LIMITS);
    run(&format!(
        "sacctmgr -i modify user {ada} set AdminLevel=Operator
         sacctmgr -i add user {ada} account=lab
         sacctmgr -i modify account {team} set QOS+={qos}"
    ));
    let rights = || sacctmgr(&format!("list user {ada} WithAssoc format=AdminLevel,Account,QOS"));
    until("the user's new rights are gone", rights, |rights| {
        *rights == format!("None|{team}|normal")
    });

    // The default account's only association moves to a partition, which Slurm has no command for.
    user.change(json!({ "associations": [{ "account": team, "partition": "main" }] }))
        .synced();
    assert_eq!(
        associations(&format!("user={ada}"), "Account,Partition"),
        [format!("{team}|main")]
    );
    assert_eq!(sacctmgr(&format!("list user {ada} format=DefaultAccount")), team);
    assert_eq!(sacctmgr("list account k8s-slurm-injector-aside"), "");
    assert_eq!(
        lab.events().lines().collect::<Vec<_>>(),
        ["Synced: Slurm matches the spec"; 2]
    );

    user.delete().gone();
    account.delete().gone();
    assert_eq!(
        sacctmgr(&format!("list account {team}")) + &sacctmgr(&format!("list user {ada}")),
        ""
    );
    until(
        "both deletions are Events",
        || lab.events(),
        |events| events.matches("Deleted: ").count() == 2,
    );
}

#[test]
fn what_slurm_drops_or_rewrites_is_a_condition_and_is_not_written_again() {
    let lab = Lab::shared_as("accounting");
    let [untracked, cased, odd, clock, ada] = names(&lab, ["untracked", "cased", "odd", "clock", "ada"]);
    let user = Resource::create(&lab.namespace, &ada, member_of(&untracked));
    user.becomes("AccountNotReady", "has no account");
    let account = Resource::create(
        &lab.namespace,
        &untracked,
        json!({ "limits": { "grpTRES": { "cpu": 1, "gres/tpu": 1 } } }),
    );
    let text = "Ada's \"$(lab)\"; a|b, c=d";
    let rewritten = Resource::create(
        &lab.namespace,
        &cased,
        json!({ "description": text, "limits": { "grpWall": "90s" } }),
    );
    // Slurm prints this size as 1.50T, which is 512 MiB less.
    let unkept = Resource::create(
        &lab.namespace,
        &odd,
        json!({ "limits": { "grpTRES": { "mem": 1_573_376 } } }),
    );
    Resource::create(&lab.namespace, &clock, json!({})).synced();
    account.becomes("SyncFailed", "does not track gres/tpu");
    user.becomes("AccountNotReady", "does not track gres/tpu");
    rewritten.becomes(
        "Rewritten",
        r#"grpWall 90s as 2m, and description as "ada`s `$(lab)`; a|b, c=d""#,
    );
    unkept.becomes("SyncFailed", "did not keep it");

    let await_a_check = |drift| {
        sacctmgr(&format!("modify account {clock} set MaxJobs={drift}"));
        until(
            "drift is undone",
            || associations(&format!("account={clock}"), LIMITS),
            |rows| *rows == [NO_LIMITS],
        );
    };
    let writes =
        || [&untracked, &cased, &odd].map(|name| webhook::logs().matches(&format!("because account {name}")).count());
    until("the odd size has had its second try", writes, |writes| writes[2] >= 3);
    (0..3).for_each(await_a_check);
    assert_eq!(writes(), [1, 1, 3]);

    account
        .change(json!({ "limits": { "grpTRES": { "gres/tpu": null } } }))
        .synced();
    user.synced();
}

#[test]
fn a_strangers_record_changes_only_once_adopted_and_a_second_claim_conflicts() {
    let lab = Lab::shared_as("accounting");
    let [old, ada, fresh] = names(&lab, ["old", "ada", "fresh"]);
    run(&format!(
        "sacctmgr -i add account {old} MaxJobs=5; sacctmgr -i add user {ada} account={old}"
    ));
    let max_jobs = || associations(&format!("account={old}"), "User,MaxJobs");
    let spec = json!({ "accountName": old, "limits": { "maxJobs": 1 } });
    let passer_by = Resource::create(&lab.namespace, "passer-by", spec.clone());
    passer_by.becomes("AlreadyExists", "k8s-slurm-injector/adopt");
    passer_by.delete().gone();
    let first = Resource::create(&lab.namespace, "z-first", spec.clone());
    let second = Resource::create(&lab.namespace, "second", spec);
    second.adopt().becomes("Conflict", "z-first");
    assert_eq!(max_jobs(), [format!("{ada}|"), "|5".into()]);

    first.adopt().synced();
    second.delete().gone();
    first.delete().becomes("DeleteFailed", &format!("still has user {ada}"));
    assert_eq!(max_jobs(), [format!("{ada}|"), "|1".into()]);

    let account = Resource::create(
        &lab.namespace,
        &fresh,
        json!({ "deletionPolicy": "Orphan", "controllerRef": { "name": "lab" } }),
    );
    let user = Resource::create(
        &lab.namespace,
        &ada,
        json!({ "associations": [{ "account": "lab" }, { "account": fresh }], "defaultAccount": fresh }),
    );
    user.becomes(
        "AlreadyExists",
        &format!("removes what the spec does not list: user {ada} in {old}"),
    );
    user.adopt().synced();
    assert_eq!(sacctmgr(&format!("list user {ada} format=DefaultAccount")), fresh);
    first.gone();
    user.delete().gone();
    account.delete().gone();
    assert_eq!(sacctmgr(&format!("list account {old},{fresh} format=Account")), fresh);
    until(
        "the orphan is an Event",
        || lab.events(),
        |events| events.contains("Orphaned: "),
    );
    sacctmgr(&format!("delete account {fresh}"));
}

#[test]
fn manifests_for_slurm_operator_reach_the_login_hosts_cluster() {
    let lab = Lab::shared_as("accounting");
    let [team, ada] = names(&lab, ["team", "ada"]);
    let limits = json!({
        "maxJobs": 10, "maxSubmitJobs": 20, "maxWallPerJob": "24h0m0s", "maxTRESPerJob": { "cpu": "16", "mem": "64G" },
        "grpJobs": 30, "grpSubmitJobs": 40, "grpWall": "168h", "grpTRES": { "cpu": "128" },
        "fairshare": "100", "priority": 5, "qos": ["normal"], "defaultQos": "normal",
    });
    let manifest =
        |kind, name, spec| json!({ "apiVersion": VERSION, "kind": kind, "metadata": { "name": name }, "spec": spec });
    // By kubectl, which refuses a field that the CRD lacks.
    let account = json!({ "controllerRef": { "name": "slurm", "namespace": "slurm" }, "limits": limits });
    lab.apply(&manifest("Account", &team, account));
    let user = json!({ "controllerRef": { "name": "slurm" }, "associations": [{ "account": team, "limits": limits }] });
    lab.apply(&manifest("User", &ada, user));
    lab.kubectl("wait --for condition=Ready --timeout 120s slurmaccounts,slurmusers --all");
    let expected = "lab|10|20|1-00:00:00|cpu=16,mem=64G|30|40|7-00:00:00|cpu=128|100|5|normal|normal";
    let in_slurm = || associations(&format!("account={team}"), &format!("Cluster,{LIMITS}"));
    assert_eq!(in_slurm(), [expected; 2]);

    lab.kubectl("delete --timeout 120s slurmusers,slurmaccounts --all");
    assert_eq!(in_slurm(), [""; 0]);
}

#[test]
fn deleting_a_namespace_finishes_and_keeps_what_is_not_its_own() {
    let lab = Lab::shared_as("accounting");
    let example = std::fs::read_to_string(repository().join("deploy/examples/accounting.yaml")).unwrap();
    lab.apply(&example.replace(&format!("namespace: {NAME}"), &format!("namespace: {}", lab.namespace)));
    let [shared, guest] = names(&lab, ["shared", "guest"]);
    Resource::create(&lab.namespace, &shared, json!({})).synced();
    sacctmgr(&format!("add user {guest} account={shared}"));
    lab.kubectl("wait --for condition=Ready --timeout 120s slurmaccounts,slurmusers --all");
    let table = lab.kubectl("get slurmacct optics --no-headers");
    assert_eq!(
        table.split_whitespace().take(5).collect::<Vec<_>>(),
        ["optics", "optics", "physics", "True", "Synced"]
    );
    assert_eq!(
        associations("user=student1", "Account,Partition,MaxJobs"),
        ["optics||4", "physics|urgent|1"]
    );

    run(&format!("kubectl delete namespace {} --wait=false", lab.namespace));
    await_gone(&format!("/api/v1/namespaces/{}", lab.namespace));
    assert_eq!(
        associations(&format!("account=physics,optics,{shared}"), "User,Account"),
        [format!("{guest}|{shared}"), format!("|{shared}")]
    );
    run(&format!(
        "sacctmgr -i delete user {guest} && sacctmgr -i delete account {shared}"
    ));
}

#[test]
fn an_account_may_have_any_name_that_slurm_keeps() {
    let lab = Lab::shared_as("accounting");
    let [parent, child] = names(&lab, ["chem@uni", "química: wet/lab (b)"]);
    Resource::create(&lab.namespace, "parent", json!({ "accountName": parent })).synced();
    Resource::create(
        &lab.namespace,
        "child",
        json!({ "accountName": child, "parentAccount": parent }),
    )
    .synced();
    let user = crate::support::bring_own_user(&lab, crate::support::REAL_SBATCH);
    let associations =
        json!({ "associations": [{ "account": "lab" }, { "account": child }], "deletionPolicy": "Orphan" });
    Resource::create(&lab.namespace, &user, associations).adopt().synced();
    eventually("slurmctld knows", || {
        try_run(&format!(
            "runuser -u {user} -- sbatch --test-only -A '{child}' --wrap true"
        ))
    });
    let billed = pod("billed")
        .key("account", &child)
        .script("echo started $SLURM_JOB_ACCOUNT");
    assert_eq!(lab.create(&billed).await_start(), child);
}

#[test]
fn a_bad_spec_is_refused_at_apply() {
    let lab = Lab::shared_as("accounting");
    let limits = |limits| json!({ "limits": limits });
    let twice = json!([{ "account": "a", "partition": "main" }, { "account": "a", "partition": "main" }]);
    let many =
        |count| json!({ "associations": Vec::from_iter((0..count).map(|n| json!({ "account": format!("a{n}") }))) });
    let cases = [
        (
            limits(json!({ "qos": ["a"], "defaultQos": "b" })),
            "defaultQos must be one of qos",
        ),
        (limits(json!({ "maxJobs": -1 })), "maxJobs"),
        (limits(json!({ "maxWallPerJob": "soon" })), "maxWallPerJob"),
        (limits(json!({ "grpWall": -1 })), "grpWall"),
        (limits(json!({ "fairshare": "half" })), "fairshare"),
        (limits(json!({ "grpTRES": { "cpu": "1,mem=2" } })), "grpTRES"),
        (limits(json!({ "grpTRES": { "cpu=1,mem": 2 } })), "a TRES is named like"),
        (json!({ "accountName": "a,lab" }), "accountName"),
        (json!({ "description": "ends in \\" }), "description"),
        (json!({ "parentAccount": "x" }), "its own parentAccount"),
        (json!({ "accountName": "root" }), "root is off limits"),
        (
            json!({ "userName": "Root", "associations": [{ "account": "a" }] }),
            "root is off limits",
        ),
        (member_of("root"), "root is off limits"),
        (
            json!({ "defaultAccount": "b", "associations": [{ "account": "a" }] }),
            "defaultAccount must be",
        ),
        (json!({ "associations": twice }), "Duplicate value"),
        (
            json!({ "associations": [{ "account": "a" }, { "account": "a" }] }),
            "Duplicate value",
        ),
        (many(0), "at least 1"),
        (many(129), "at most 128"),
        (
            json!({ "adminLevel": "Operator", "associations": [{ "account": "a" }] }),
            "--accounting-admin-levels",
        ),
        (
            json!({ "userName": "k8sadmin", "associations": [{ "account": "lab" }] }),
            "lock itself out",
        ),
    ];
    for (spec, words) in cases {
        let refusal = Resource::try_create(&lab.namespace, "x", spec.clone()).1.refusal();
        assert!(refusal.contains(words), "{spec}: {refusal}");
    }

    let [name] = names(&lab, ["fixed"]);
    let user = Resource::create(&lab.namespace, &name, many(128));
    user.becomes("AccountNotReady", "and 123 more");
    let account = Resource::create(&lab.namespace, &name, json!({ "controllerRef": { "name": "nowhere" } }));
    account
        .change(json!({ "accountName": name }))
        .becomes("SyncFailed", "no cluster nowhere");
    let changes = [
        (&user, json!({ "userName": "other" }), "userName cannot change"),
        (
            &user,
            json!({ "controllerRef": { "name": "lab" } }),
            "controllerRef cannot change",
        ),
        (
            &user,
            json!({ "adminLevel": "Administrator" }),
            "--accounting-admin-levels",
        ),
        (&account, json!({ "accountName": "other" }), "accountName cannot change"),
        (
            &account,
            json!({ "controllerRef": null }),
            "controllerRef cannot change",
        ),
    ];
    for (resource, spec, words) in changes {
        let refusal = request("PATCH", &resource.path, &json!({ "spec": spec })).refusal();
        assert!(refusal.contains(words), "{spec}: {refusal}");
    }

    let stray = "{apiVersion: k8s-slurm-injector.io/v1alpha1, kind: Account, metadata: {name: x}, spec: {}}";
    let refusal = with_input("head", "kubectl -n default apply -f -", &format!("---\n{stray}")).unwrap_err();
    assert!(refusal.contains("namespace default may not hold"), "{refusal}");
}

#[test]
fn an_account_limits_pods_and_loses_nothing_in_an_outage() {
    let lab = Lab::alone();
    let [team, doomed, late] = ["one-gpu", "doomed", "late"].map(|stem| format!("{stem}-{}", lab.namespace));
    let create = |name: &str, spec| Resource::create(NAME, name, spec);
    let account = create(&team, json!({ "limits": { "grpTRES": { "gres/gpu": "1" } } }));
    let doomed = create(&doomed, json!({}));
    let both = json!([{ "account": "lab" }, { "account": team }]);
    let user = create("k8s", json!({ "associations": both, "deletionPolicy": "Orphan" }));
    let undo = format!(
        "kubectl -n {NAME} delete slurmuser k8s; scancel --account {team}
         until ! sacctmgr -nP list associations user=k8s account={team} | grep -q .; do
           sacctmgr -i delete user k8s account={team} || sleep 1
         done; kubectl -n {NAME} delete slurmaccounts --all"
    );
    lab.afterwards(move || _ = run(&format!("timeout 120 bash -c '{undo}'")));
    user.adopt().synced();

    let first = lab.create(&pod("first").gpus(1).key("account", &team));
    first.await_start();
    let second = lab.create(&pod("second").by_kubernetes().gpus(1).key("account", &team));
    second.await_log("slurm-shim", "AssocGrpGRES");

    lab.stop("slurmdbd");
    account
        .change(json!({ "description": "changed in the dark" }))
        .becomes("NoClient", "Connection refused");
    doomed.delete().becomes("NoClient", "Connection refused");
    let late = create(&late, json!({}));
    late.becomes("NoClient", "Connection refused");
    lab.start("slurmdbd");
    [&account, &late, &user].into_iter().for_each(Resource::synced);
    doomed.gone();
    let listed = sacctmgr(&format!("list account {team},{} format=Description", doomed.name));
    assert_eq!(listed, "changed in the dark");

    user.change(member_of("lab")).becomes("SyncFailed", "Job(s) active");
    account.delete().becomes("DeleteFailed", "still has user k8s");
    assert!(first.app_runs() && !second.app_runs());
    [second, first].iter().for_each(Pod::delete);
    user.synced();
    account.gone();
}
