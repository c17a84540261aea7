//! Edits of a waiting pod's time and partition.

use super::*;

fn stored(site: &Site, pod: &Value) -> Value {
    let identity = json!({ "metadata": { "namespace": site.namespace, "uid": "uid" } });
    merged(site.create(pod).object, identity)
}

fn annotated(pod: &Value, name: &str, value: impl Into<Value>) -> Value {
    let annotations = json!({ format!("k8s-slurm-injector/{name}"): value.into() });
    merged(pod.clone(), json!({ "metadata": { "annotations": annotations } }))
}

fn edit(site: &Site, pod: &Value, name: &str, value: impl Into<Value>) -> Result<Value, String> {
    Ok(site.review(&["alice"], &annotated(pod, name, value), pod)?.object)
}

fn record(pod: &Value) -> Value {
    serde_json::from_str(
        pod["metadata"]["annotations"]["k8s-slurm-injector/edit"]
            .as_str()
            .unwrap(),
    )
    .unwrap()
}

#[test]
fn edits_add_up_in_a_record_that_only_admission_writes() {
    let site = Site::new(json!({ "r": { "slurm": { "inject": true, "defaults": { "time": "10" } } } }));
    let pod = stored(&site, &keyed(&[("time", "2h")]));
    let moved = edit(&site, &edit(&site, &pod, "time", "1h").unwrap(), "partition", "long").unwrap();
    assert_eq!(
        record(&moved),
        json!({ "number": 2, "minutes": 60, "partition": "long", "set_by": [1, 2] })
    );
    assert_eq!(
        record(&edit(&site, &moved, "time", Value::Null).unwrap())["minutes"],
        10
    );

    let forged = r#"{"number":9,"partition":"urgent"}"#;
    assert_holds(&edit(&site, &pod, "edit", forged).unwrap_err(), "admission's record");
    let both = annotated(&annotated(&pod, "edit", forged), "time", "5");
    let admitted = site.review(&["alice"], &both, &pod).unwrap().object;
    assert_eq!(record(&admitted), json!({ "number": 1, "minutes": 5, "set_by": [1, 0] }));
    let copy = site.create(&moved).object;
    assert!(copy["metadata"]["annotations"]["k8s-slurm-injector/edit"].is_null());
}

#[test]
fn an_edit_that_is_wrong_late_or_overruled_is_refused() {
    let site = Site::new(json!({ "r": { "slurm": { "inject": true } } }));
    let pod = stored(&site, &keyed(&[("time", "2h")]));
    let refusal = |pod: &Value, value: Value| edit(&site, pod, "time", value).unwrap_err();
    assert_holds(&refusal(&pod, "soon".into()), "use minutes");
    assert_holds(&refusal(&pod, Value::Null), "needs a value");
    for (name, value) in [("granted", "job 7"), ("state", "RUNNING"), ("stopped", "Refused")] {
        assert_holds(&refusal(&annotated(&pod, name, value), "5".into()), "no longer waits");
    }
    let mut by_env = keyed(&[]);
    by_env["spec"]["containers"][0]["env"] = json!([{ "name": "K8S_SLURM_INJECTOR_TIME", "value": "9" }]);
    assert_holds(&refusal(&stored(&site, &by_env), "5".into()), "K8S_SLURM_INJECTOR_TIME");
}

#[test]
fn a_rule_holds_against_an_edit_whenever_it_came_and_for_a_whole_gang() {
    let enforcing = json!({ "inject": true, "enforce": { "partition": "main" } });
    let ruled = Site::new(json!({ "r": { "slurm": enforcing } }));
    let free = Site::new(json!({ "r": { "slurm": { "inject": true } } }));
    for (then, now) in [(&ruled, &ruled), (&free, &ruled), (&ruled, &free)] {
        let pod = stored(then, &keyed(&[]));
        assert_holds(&edit(now, &pod, "partition", "urgent").unwrap_err(), "PodRule");
        assert_eq!(record(&edit(now, &pod, "time", "5").unwrap())["minutes"], 5);
    }
    let selector = json!({ "matchLabels": { "app": "other" } });
    let of_others = Site::new(json!({ "s": { "match": { "podSelector": selector }, "slurm": enforcing } }));
    let edited = |keys| edit(&of_others, &stored(&free, &keyed(keys)), "partition", "urgent");
    assert!(edited(&[]).is_ok());
    assert_holds(&edited(&[("gang", "g"), ("gang-size", "2")]).unwrap_err(), "PodRule s");
}
