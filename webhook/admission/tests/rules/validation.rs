//! Bad rules.

use super::*;

#[test]
fn a_bad_rule_is_refused_with_the_fields_name() {
    let matching = |fields: Value| json!({ "match": fields });
    let selecting = |requirement: Value| matching(json!({ "podSelector": { "matchExpressions": [requirement] } }));
    let tolerating = |toleration: Value| json!({ "tolerations": [{ "key": "good" }, toleration] });
    for (field, spec) in [
        ("match.namespaces[0]", matching(json!({ "namespaces": ["team-*"] }))),
        ("match.groups", matching(json!({ "groups": [] }))),
        (
            "match.serviceAccounts[0]",
            matching(json!({ "serviceAccounts": ["runner"] })),
        ),
        (
            "match.userLabel",
            matching(json!({ "userLabel": { "key": "user", "creators": ["hub"] } })),
        ),
        (
            "match.userLabel.creators",
            matching(json!({ "users": ["a"], "userLabel": { "key": "u", "creators": [] } })),
        ),
        (
            "match.namespaceSelector.matchLabels.a",
            matching(json!({ "namespaceSelector": { "matchLabels": { "a": "'" } } })),
        ),
        (
            "match.podSelector.matchExpressions[0].values",
            selecting(json!({ "key": "a", "operator": "In" })),
        ),
        (
            "match.podSelector.matchExpressions[0].key",
            selecting(json!({ "key": "a b", "operator": "Exists" })),
        ),
        ("labels.class", json!({ "labels": { "class": "cs 101" } })),
        ("labels", json!({ "labels": { "a/b/c": "x" } })),
        (
            "labels.k8s-slurm-injector/status",
            json!({ "labels": { "k8s-slurm-injector/status": "injected" } }),
        ),
        (
            "labels.a",
            merged(
                selecting(json!({ "key": "a", "operator": "Exists" })),
                json!({ "labels": { "a": "x" } }),
            ),
        ),
        ("tolerations[1].key", tolerating(json!({ "value": "x" }))),
        (
            "tolerations[1].operator",
            tolerating(json!({ "key": "a", "operator": "Is" })),
        ),
        (
            "tolerations[1].value",
            tolerating(json!({ "key": "a", "operator": "Exists", "value": "x" })),
        ),
        (
            "tolerations[1].effect",
            tolerating(json!({ "key": "a", "effect": "Never" })),
        ),
        (
            "tolerations[1].effect",
            tolerating(json!({ "key": "a", "tolerationSeconds": 1 })),
        ),
        (
            "slurm.defaults.time",
            json!({ "slurm": { "defaults": { "time": "soon" } } }),
        ),
        (
            "slurm.defaults.injection",
            json!({ "slurm": { "defaults": { "injection": true } } }),
        ),
        (
            "slurm.enforce.injection",
            json!({ "slurm": { "enforce": { "injection": "maybe" } } }),
        ),
        (
            "slurm.enforce.account",
            json!({ "slurm": { "enforce": { "account": "a; b" } } }),
        ),
        ("slurm.enforce.qos", json!({ "slurm": { "enforce": { "qos": [] } } })),
        (
            "slurm.enforce.acount",
            json!({ "slurm": { "enforce": { "acount": "a" } } }),
        ),
        ("limits.images[0]", json!({ "limits": { "images": [""] } })),
        ("limits.maxCpu", json!({ "limits": { "maxCpu": -1 } })),
    ] {
        let refusal = Site::new(json!({})).refusal(&json!({ "kind": "PodRule", "spec": spec }));
        assert!(refusal.starts_with(&format!("spec.{field} ")), "{field}: {refusal}");
    }
}

#[test]
fn a_key_that_needs_another_may_leave_that_to_the_pod() {
    let spec = json!({ "slurm": { "defaults": { "gang-size": 2, "node-specification-mode": "manual" } } });
    Site::new(json!({})).create(&json!({ "kind": "PodRule", "spec": spec }));
}

#[test]
fn a_bad_environment_is_named() {
    let settings =
        common::flags::parse::<Settings>(&["--match-label-key=a", "--toleration-key=b", "--toleration-effect=No"])
            .unwrap();
    assert_holds(
        &Rule::of_environment(&settings).unwrap_err().to_string(),
        r#"effect is "No""#,
    );
}
