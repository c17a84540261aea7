//! Which rules apply, and the labels and tolerations that they give.

use super::*;

#[test]
fn all_that_a_match_gives_must_hold() {
    let mut site = Site::new(json!({ "r": { "match": {
        "namespaces": ["notebooks", "unlabelled"], "namespaceSelector": { "matchLabels": { "team": "a" } },
        "podSelector": { "matchExpressions": [
            { "key": "app", "operator": "Exists" }, { "key": "tier", "operator": "NotIn", "values": ["free"] },
        ] },
        "users": ["alice"], "serviceAccounts": ["ci/runner"], "groups": ["staff"],
    } } }));
    let (good, alice) = (labelled(json!({ "app": "x" })), ["alice", "staff"]);
    assert_eq!(site.create_as(&alice, &good).rules(), "r");
    assert_eq!(
        site.create_as(&["system:serviceaccount:ci:runner", "staff"], &good)
            .rules(),
        "r"
    );
    for identity in [&["alice"][..], &["bob", "staff"], &["staff", "alice"]] {
        assert_eq!(site.create_as(identity, &good).rules(), "", "{identity:?}");
    }
    for labels in [json!({}), json!({ "app": "x", "tier": "free" })] {
        assert_eq!(site.create_as(&alice, &labelled(labels)).rules(), "");
    }
    for namespace in ["unlabelled", "other"] {
        site.namespace = namespace;
        assert_eq!(site.create_as(&alice, &good).rules(), "");
    }
}

#[test]
fn the_higher_priority_wins_and_then_the_first_name() {
    let site = Site::new(json!({
        "a": { "labels": { "x": "a", "y": "a" } },
        "b": { "labels": { "x": "b", "y": "b", "z": "b" } },
        "c": { "priority": 1, "labels": { "x": "c" } },
    }));
    let made = site.create(&pod(json!({})));
    assert_eq!(
        (made.rules(), &made.object["metadata"]["labels"]),
        ("c,a,b", &json!({ "x": "c", "y": "a", "z": "b" }))
    );
}

#[test]
fn a_rule_sees_the_labels_that_earlier_rules_gave_and_no_forged_one() {
    let site = Site::new(json!({
        "class": { "priority": 1, "match": { "users": ["alice"] }, "labels": { "class": "x" } },
        "perk": { "match": { "podSelector": { "matchLabels": { "class": "x" } } } },
    }));
    assert_eq!(site.create(&labelled(json!({ "class": "y" }))).rules(), "class,perk");
    let forged = site.create_as(&["bob"], &labelled(json!({ "class": "x", "own": "1" })));
    assert_eq!(
        (forged.rules(), &forged.object["metadata"]["labels"]),
        ("", &json!({ "own": "1" }))
    );
    assert_holds(&forged.warnings, "the label class belongs to PodRule class");
}

#[test]
fn a_label_is_owned_only_in_the_rules_namespaces() {
    let site = Site::new(json!({ "r": { "match": { "namespaces": ["other"] }, "labels": { "class": "x" } } }));
    let pod = labelled(json!({ "class": "y" }));
    assert_eq!(site.create(&pod).object, pod);
}

#[test]
fn a_forged_label_that_a_controller_may_select_by_is_refused() {
    let site = Site::new(json!({ "r": { "labels": { "class": "x" } } }));
    let (forged, owner) = (
        labelled(json!({ "class": "y" })),
        json!([{ "kind": "ReplicaSet", "controller": true }]),
    );
    let deployment = workload("Deployment", forged.clone());
    assert_eq!(
        site.create(&deployment).object["spec"]["template"]["metadata"]["labels"],
        json!({})
    );
    let selecting = merged(
        deployment,
        json!({ "spec": { "selector": { "matchLabels": { "class": "y" } } } }),
    );
    for object in [
        selecting,
        merged(forged, json!({ "metadata": { "ownerReferences": owner } })),
    ] {
        assert_holds(
            &site.refusal(&object),
            "take it out of the workload's template and selector",
        );
    }
}

#[test]
fn a_record_that_the_pod_brings_is_dropped() {
    assert_eq!(Site::new(json!({})).create(&keyed(&[("rules", "staff")])).rules(), "");
}

#[test]
fn a_toleration_is_added_once_beside_the_pods_own_and_never_to_a_mirror_pod() {
    let (own, ours) = (json!({ "key": "own" }), json!({ "key": "gpu", "value": "1" }));
    let site = Site::new(json!({ "a": { "tolerations": [ours] }, "b": { "tolerations": [ours] } }));
    let with = |tolerations: Value| pod(json!({ "spec": { "tolerations": tolerations } }));
    assert_eq!(
        site.create(&with(json!([own]))).object["spec"]["tolerations"],
        json!([own, ours])
    );
    let spelt_out = json!([{ "key": "gpu", "operator": "Equal", "value": "1" }]);
    assert_eq!(
        site.create(&with(spelt_out.clone())).object["spec"]["tolerations"],
        spelt_out
    );
    let mirror = pod(json!({ "metadata": { "annotations": { "kubernetes.io/config.mirror": "1" } } }));
    assert_eq!(site.create(&mirror).object, mirror);
}

#[test]
fn a_new_rule_starts_no_rollout_when_a_deployment_is_scaled() {
    let site = Site::new(json!({ "r": { "match": { "users": ["alice"] }, "tolerations": [{ "key": "gpu" }] } }));
    let old = workload("Deployment", pod(json!({})));
    let scaled = merged(old.clone(), json!({ "spec": { "replicas": 2 } }));
    assert_eq!(site.review(&["alice"], &scaled, &old).unwrap().object, scaled);
}

#[test]
fn a_rules_time_is_the_first_that_eviction_finds() {
    let timed = |key: &str, seconds: u32| {
        let key = format!("node.kubernetes.io/{key}");
        json!({ "key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds })
    };
    let (winner, loser) = (timed("unreachable", 5), timed("unreachable", 900));
    let site = Site::new(json!({ "a": { "tolerations": [loser] }, "b": { "priority": 1, "tolerations": [winner] } }));
    let (other, own, all) = (
        timed("not-ready", 300),
        timed("unreachable", 60),
        json!({ "operator": "Exists" }),
    );
    for (before, after) in [
        (json!([other, timed("unreachable", 300)]), json!([other, winner, loser])),
        (json!([other, own]), json!([other, winner, loser, own])),
        (json!([all]), json!([winner, loser, all])),
    ] {
        let manifest = pod(json!({ "spec": { "tolerations": before } }));
        let stored = site.create(&manifest).object;
        assert_eq!(stored["spec"]["tolerations"], after);
        assert_eq!(
            site.review(&["alice"], &merged(stored.clone(), manifest), &stored)
                .unwrap()
                .object,
            stored
        );
    }
}
