//! A pod's manifest, applied a second time.

use serde_json::{Value, json};

use crate::site::*;

fn affinity(zone: &str) -> Value {
    let term = json!({ "matchExpressions": [{ "key": "zone", "operator": "In", "values": [zone] }] });
    json!({ "nodeAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": [term] },
        "preferredDuringSchedulingIgnoredDuringExecution": [{ "weight": 1, "preference": term }],
    } })
}

/// It has one of each field that we edit.
fn manifest() -> Value {
    let gpus = json!({ "nvidia.com/gpu": "2" });
    let main = json!({
        "name": "main", "resources": { "requests": gpus, "limits": gpus },
        "env": [{ "name": "A", "value": "1" }, { "name": "NVIDIA_VISIBLE_DEVICES", "value": "all" }],
        "lifecycle": { "preStop": { "sleep": { "seconds": 30 } } },
    });
    let spec = json!({
        "containers": [main], "affinity": affinity("a"), "tolerations": [{ "key": "own" }],
        "terminationGracePeriodSeconds": 130,
    });
    merged(pod(&[]), json!({ "spec": spec }))
}

/// The spec of the stored pod, and what admission makes of it once the changed manifest is merged in.
fn applied(change: impl Fn(&mut Value)) -> [Value; 2] {
    let (site, mut manifest) = (Site::new(&["--guard-taint=shared"]), manifest());
    let mut stored = site.create(&manifest).unwrap().object;
    change(&mut manifest["spec"]);
    let ours = stored["spec"]["containers"][0]["env"].as_array().unwrap().iter();
    let ours = ours.filter(|variable| !["A", "NVIDIA_VISIBLE_DEVICES"].contains(&variable["name"].as_str().unwrap()));
    manifest["spec"]["containers"][0]["env"]
        .as_array_mut()
        .unwrap()
        .extend(ours.cloned());
    let mut again = site
        .review("team", &merged(stored.clone(), manifest), &stored)
        .unwrap()
        .object;
    [stored["spec"].take(), again["spec"].take()]
}

#[test]
fn the_same_manifest_changes_nothing() {
    let [stored, again] = applied(|_| {});
    assert_eq!(again, stored);
}

#[test]
fn a_real_change_is_left_for_the_api_server_to_judge() {
    for (pointer, value) in [
        ("/containers/0/resources/limits/nvidia.com~1gpu", json!("3")),
        ("/containers/0/env/0/value", json!("2")),
        ("/affinity", affinity("b")),
        ("/tolerations/0/key", json!("other")),
        ("/terminationGracePeriodSeconds", json!(5)),
    ] {
        let [stored, again] = applied(|spec| *spec.pointer_mut(pointer).unwrap() = value.clone());
        assert!(again != stored && again.pointer(pointer) == Some(&value), "{pointer}");
    }
}

#[test]
fn an_update_of_a_pod_from_before_the_cap_leaves_its_grace_period() {
    let stored = Site::new(&["--cap-grace-period=false"])
        .create(&manifest())
        .unwrap()
        .object;
    let changed = merged(stored.clone(), json!({ "spec": { "activeDeadlineSeconds": 1 } }));
    assert!(
        Site::new(&[])
            .review("team", &changed, &stored)
            .unwrap()
            .patch
            .is_empty()
    );
}

#[test]
fn a_new_value_for_a_job_variable_is_not_dropped() {
    let own = json!({ "name": "SLURM_JOB_ID", "value": "4" });
    let [_, again] = applied(|spec| spec["containers"][0]["env"].as_array_mut().unwrap().push(own.clone()));
    assert!(again["containers"][0]["env"].as_array().unwrap().contains(&own));
}
