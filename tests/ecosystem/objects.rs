//! The objects that own the pods, named as `KIND/NAME`.

use serde_json::{Value, json};
use slurm_injector_tests::*;

const TIME: &str = "k8s-slurm-injector/time";

/// Applies a recipe, once its controller's webhook answers.
#[track_caller]
pub fn submit(lab: &Lab, manifest: &Value) {
    told_at_apply(lab, manifest).unwrap();
}

/// What `kubectl apply` prints.
#[track_caller]
pub fn told_at_apply(lab: &Lab, manifest: &Value) -> Result<String, String> {
    let is_reviewed =
        |answer: &Result<_, String>| !answer.as_ref().is_err_and(|it| it.contains("failed calling webhook"));
    until("the webhooks answer", || lab.try_apply(manifest), is_reviewed)
}

#[track_caller]
pub fn await_status(lab: &Lab, object: &str, json_path: &str, value: &str) {
    let look = || lab.kubectl(&format!("get {object} -o 'jsonpath={{.status.{json_path}}}'"));
    until(&format!("{object} has {json_path} {value}"), look, |seen| seen == value);
}

#[track_caller]
pub fn await_condition(lab: &Lab, object: &str, condition: &str) {
    await_status(
        lab,
        object,
        &format!(r#"conditions[?(@.type=="{condition}")].status"#),
        "True",
    );
}

#[track_caller]
pub fn set(lab: &Lab, object: &str, pointer: &str, value: u32) {
    let patch = json!([{ "op": "add", "path": pointer, "value": value }]);
    lab.kubectl(&format!("patch {object} --type json --patch '{patch}'"));
}

/// Moves the labels of these pod templates to the object's own metadata.
pub fn with_labels_on_top(mut object: Value, templates: &[&str]) -> Value {
    for template in templates {
        let template = object.pointer_mut(template).unwrap().as_object_mut().unwrap();
        let labels = template.remove("metadata").unwrap()["labels"].take();
        object["metadata"]["labels"] = labels;
    }
    object
}

/// Asserts that `kubectl apply` refuses the object if its pod templates have a `time` that is none.
#[track_caller]
pub fn assert_bad_time_is_refused(lab: &Lab, mut object: Value, templates: &[&str]) {
    for template in templates {
        object.pointer_mut(template).unwrap()["metadata"]["labels"][TIME] = "soon".into();
    }
    let refusal = told_at_apply(lab, &object).unwrap_err();
    assert!(refusal.contains("soon"), "{refusal}");
}

/// Asserts that `kubectl apply` refuses or warns of a gang for which Slurm has too few nodes.
#[track_caller]
pub fn assert_too_few_nodes_are_told(lab: &Lab, object: &Value) {
    let told = told_at_apply(lab, object).unwrap_or_else(|refusal| refusal);
    assert!(told.contains("nodes"), "{told}");
}
