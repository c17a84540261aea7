//! Which Slurm user a pod runs as.

use super::*;

const CONTROLLER: &[&str] = &["system:serviceaccount:kube-system:replicaset-controller"];

fn rule(run_as: Value) -> Value {
    json!({ "match": { "userLabel": { "key": "user", "creators": ["hub"] } }, "slurm": { "inject": true, "runAs": run_as } })
}

fn site() -> Site {
    let run_as = json!({ "stripSuffix": "@example.edu", "names": { "Mary-Jo@example.edu": "mjo" } });
    Site::new(json!({ "r": rule(run_as) }))
}

/// The Slurm user, or the refusal.
fn user_of(site: &Site, identity: &[&str], pod: &Value) -> String {
    let admitted = site.review(identity, pod, &Value::Null);
    admitted.map_or_else(
        |refusal| refusal,
        |it| it.request()["user"].as_str().unwrap().to_owned(),
    )
}

#[test]
fn a_user_is_mapped_by_name_or_by_suffix_and_any_other_is_refused() {
    let user = |name| user_of(&site(), &[name], &pod(json!({})));
    assert_eq!(["bob@example.edu", "Mary-Jo@example.edu"].map(user), ["bob", "mjo"]);
    for (name, words) in [
        ("bob", "does not map"),
        ("bob@example.edu.evil", "does not map"),
        (CONTROLLER[0], "does not map"),
        ("Root@example.edu", "a system account"),
        ("k8s@example.edu", "the site's account"),
        ("boss@example.edu", "operator or administrator"),
        ("MJO@example.edu", "gives MJO to \"Mary-Jo@example.edu\""),
        ("@example.edu", "no login name"),
        ("0@example.edu", "no login name"),
        ("-o@example.edu", "no login name"),
        ("a,root@example.edu", "no login name"),
        ("oidc:bob@example.edu", "no login name"),
    ] {
        assert_holds(&user(name), words);
    }
}

#[test]
fn a_pod_that_is_not_injected_needs_no_slurm_user_and_a_copy_gets_its_own() {
    assert!(site().create(&keyed(&[("injection", "disabled")])).request().is_null());
    let bobs = site().create_as(&["bob@example.edu"], &pod(json!({}))).object;
    assert_eq!(user_of(&site(), &["eve@example.edu"], &bobs), "eve");
}

#[test]
fn a_workloads_pods_run_as_whoever_wrote_its_template() {
    let (site, deployment) = (site(), workload("Deployment", pod(json!({}))));
    assert_holds(&site.refusal(&deployment), "does not map");
    let template = site.create_as(&["bob@example.edu"], &deployment).object["spec"]["template"].take();
    let owners = json!([{ "kind": "ReplicaSet", "name": "web-1", "controller": true }]);
    let pod = merged(template, json!({ "metadata": { "ownerReferences": owners } }));
    assert_eq!(user_of(&site, CONTROLLER, &pod), "bob");
}

#[test]
fn a_hub_names_the_user_by_a_label_or_where_that_is_hashed_by_an_annotation() {
    let user = |creator, label: Value, annotation: Value| {
        let metadata = json!({ "labels": { "user": label }, "annotations": { "user": annotation } });
        user_of(&site(), &[creator], &pod(json!({ "metadata": metadata })))
    };
    let (bob, hashed) = (json!("bob@example.edu"), json!("bob-example-edu---0a1b2c3d"));
    assert_eq!(user("hub", hashed.clone(), bob.clone()), "bob");
    assert_eq!(user("hub", Value::Null, bob.clone()), "bob");
    assert_eq!(user("hub", "mary-2djo-40example-2eedu".into(), bob.clone()), "mjo");
    assert_eq!(user("hub", "ann-40example-2eedu".into(), Value::Null), "ann");
    assert_eq!(user("eve@example.edu", hashed.clone(), bob), "eve");
    assert_holds(&user("hub", hashed, Value::Null), "does not map");
    let lookalike = json!("bob-40example-2eedu");
    assert_holds(&user("hub", lookalike.clone(), lookalike), "does not map");
}

#[test]
fn two_domains_share_no_account_by_accident() {
    let other = rule(json!({ "stripSuffix": "@other.edu" }));
    let both = Site::new(json!({ "a": rule(json!({ "stripSuffix": "@example.edu" })), "b": other }));
    assert_holds(
        &user_of(&both, &["bob@example.edu"], &pod(json!({}))),
        "\"bob@other.edu\" too",
    );
    let applied = site().create(&json!({ "kind": "PodRule", "metadata": { "name": "b" }, "spec": other }));
    assert_holds(&applied.warnings, "are one Slurm user");
}

#[test]
fn a_name_that_another_namespaces_rule_lists_is_no_one_elses() {
    let mut elsewhere = rule(json!({ "names": { "mary-jo@example.edu": "mjo" } }));
    elsewhere["match"]["namespaces"] = json!(["elsewhere"]);
    let site = Site::new(json!({ "a": rule(json!({ "stripSuffix": "@example.edu" })), "b": elsewhere }));
    assert_holds(
        &user_of(&site, &["mjo@example.edu"], &pod(json!({}))),
        "PodRule b gives mjo",
    );
}

#[test]
fn a_rule_that_names_a_forbidden_user_or_no_one_is_refused() {
    for (run_as, words) in [
        (json!({}), "maps no one"),
        (
            json!({ "names": { "a": "root" } }),
            "names.a is \"root\", which is a system account",
        ),
        (json!({ "names": { "a": "k8s" } }), "the site's account"),
        (json!({ "stripSuffix": "@a " }), "stripSuffix"),
    ] {
        assert_holds(
            &site().refusal(&json!({ "kind": "PodRule", "spec": rule(run_as) })),
            words,
        );
    }
}
