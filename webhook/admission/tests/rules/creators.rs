//! Who a pod's user is.

use slurm_injector_admission::STAMP;

use super::*;

const CONTROLLER: &[&str] = &["system:serviceaccount:kube-system:replicaset-controller"];
const STUDENT: &[&str] = &["alice", "cs101"];

fn class() -> Site {
    let label = json!({ "key": "user", "creators": ["hub"] });
    Site::new(json!({ "r": { "match": { "groups": ["cs101"], "members": ["Dan.B"], "userLabel": label } } }))
}

fn pod_of(workload: &Value, owner: &str) -> Value {
    let owners = json!([{ "kind": "ReplicaSet", "name": owner, "controller": true }]);
    merged(
        workload["spec"]["template"].clone(),
        json!({ "metadata": { "ownerReferences": owners } }),
    )
}

#[test]
fn a_member_is_known_by_the_request_by_openshift_or_by_the_rules_list() {
    for (identity, rules) in [
        (STUDENT, "r"),
        (&["Mary-Jo@example.edu"], "r"),
        (&["Dan.B"], "r"),
        (&["dan-2eb"], ""),
    ] {
        assert_eq!(
            class().create_as(identity, &pod(json!({}))).rules(),
            rules,
            "{identity:?}"
        );
    }
}

#[test]
fn a_user_label_is_believed_encoded_or_plain_and_only_from_its_creators() {
    for user in ["mary-2djo-40example-2eedu", "dan-2eb", "Dan.B"] {
        let pod = labelled(json!({ "user": user }));
        assert_eq!(
            [["hub"], ["bob"]].map(|creator| class().create_as(&creator, &pod).rules() == "r"),
            [true, false]
        );
    }
    let of_outsider = labelled(json!({ "user": "bob" }));
    assert_eq!(class().create_as(&["hub", "cs101"], &of_outsider).rules(), "");
    assert_eq!(class().create_as(STUDENT, &of_outsider).rules(), "r");
}

#[test]
fn a_stamp_is_believed_only_whole_from_a_controller_and_for_its_own_workload() {
    let mut site = class();
    let deployment = site.create_as(STUDENT, &workload("Deployment", pod(json!({})))).object;
    let replica = pod_of(&deployment, "web-5d4f");
    assert_eq!(site.create_as(CONTROLLER, &replica).rules(), "r");

    assert_eq!(site.create_as(&["bob"], &replica).rules(), "");
    assert_eq!(
        site.create_as(CONTROLLER, &pod_of(&deployment, "other-5d4f")).rules(),
        ""
    );
    let altered = serde_json::from_str(&replica.to_string().replace("alice", "carol")).unwrap();
    assert_eq!(site.create_as(CONTROLLER, &altered).rules(), "");
    site.namespace = "other";
    assert_eq!(site.create_as(CONTROLLER, &replica).rules(), "");
}

#[test]
fn a_copied_stamp_is_replaced_on_every_kind_and_removed_where_no_rule_asks() {
    let template = class().create_as(STUDENT, &workload("Job", pod(json!({})))).object["spec"]["template"].take();
    for kind in [
        "Deployment",
        "ReplicaSet",
        "StatefulSet",
        "DaemonSet",
        "ReplicationController",
        "Job",
    ] {
        let copy = workload(kind, template.clone());
        let stamp = |site: Site| {
            site.create_as(&["bob"], &copy).object["spec"]["template"]["metadata"]["annotations"][STAMP].take()
        };
        assert_holds(stamp(class()).as_str().unwrap(), r#""username":"bob""#);
        assert_eq!(stamp(Site::new(json!({}))), Value::Null);
    }
}

#[test]
fn swapping_only_the_stamp_changes_nothing() {
    let (site, deployment) = (class(), workload("Deployment", pod(json!({}))));
    let [of_bob, of_alice] = [&["bob"], STUDENT].map(|identity| site.create_as(identity, &deployment).object);
    assert_eq!(site.review(&["bob"], &of_alice, &of_bob).unwrap().object, of_bob);
}

/// The user whom a Job's template names after Kueue has made this edit to it.
fn user_after(edit: Value) -> Value {
    let site = class();
    let job = site.create_as(STUDENT, &workload("Job", pod(json!({})))).object;
    let edited = merged(job.clone(), json!({ "spec": { "template": edit } }));
    let stored = site.review(&["kueue"], &edited, &job).unwrap().object;
    let stamp = stored["spec"]["template"]["metadata"]["annotations"][STAMP].as_str();
    serde_json::from_str::<Value>(stamp.unwrap()).unwrap()["username"].take()
}

#[test]
fn an_edit_that_only_schedules_keeps_the_user() {
    let resumed = json!({
        "metadata": {
            "labels": { "kueue.x-k8s.io/podset": "main" }, "annotations": { "kueue.x-k8s.io/workload": "job-web-1" },
        },
        "spec": {
            "nodeSelector": { "flavor": "a100" }, "tolerations": [{ "key": "gpu" }],
            "schedulingGates": [{ "name": "kueue.x-k8s.io/topology" }],
        },
    });
    assert_eq!(user_after(resumed), "alice");
}

#[test]
fn any_other_edit_beside_it_makes_the_editor_the_user() {
    for other in [
        json!({ "spec": { "containers": [{ "name": "main", "image": "other" }] } }),
        json!({ "spec": { "serviceAccountName": "other" } }),
        json!({ "metadata": { "annotations": { "k8s-slurm-injector/account": "other" } } }),
        json!({ "metadata": { "labels": { "app": "other" } } }),
        json!({ "metadata": { "annotations": { "kueue.x-k8s.io/workload": "$(id)" } } }),
    ] {
        let edit = merged(json!({ "spec": { "nodeSelector": { "flavor": "a100" } } }), other);
        assert_eq!(user_after(edit.clone()), "kueue", "{edit}");
    }
}
