//! The keys that rules give.

use super::*;

fn site(slurm: Value) -> Site {
    Site::new(json!({ "r": { "slurm": slurm } }))
}

#[test]
fn enforce_beats_the_pods_keys_with_a_warning() {
    let site = site(json!({ "inject": true, "enforce": { "account": "class", "ngpus": 1 } }));
    let mut pod = keyed(&[("gres", "gpu:4,fpga:1")]);
    pod["spec"]["containers"][0]["env"] = json!([{ "name": "K8S_SLURM_INJECTOR_ACCOUNT", "value": "rich" }]);
    let made = site.create(&pod);
    let request = made.request();
    assert_eq!(
        json!([
            request["options"]["account"],
            request["gpus"]["gres"]["count"],
            request["gres"][0]["name"]
        ]),
        json!(["class", 1, "fpga"])
    );
    assert_holds(
        &made.warnings,
        r#"k8s-slurm-injector/account is "rich", but PodRule r makes it "class""#,
    );
    assert_eq!(site.create(&keyed(&[("account", "class")])).warnings, "");
}

#[test]
fn a_default_yields_to_the_pods_word_in_any_form() {
    let site = site(json!({ "inject": true, "defaults": { "time": "2h", "mem": "4G" } }));
    for (pod, minutes, mib) in [
        (pod(json!({})), 120, 4096),
        (keyed(&[("time", "5"), ("mem", "1G")]), 5, 1024),
        (
            merged(
                limited(json!({ "memory": "1Gi" })),
                json!({ "spec": { "activeDeadlineSeconds": 300 } }),
            ),
            5,
            1024,
        ),
    ] {
        let request = site.create(&pod).request();
        assert_eq!([&request["minutes"], &request["memoryMib"]], [minutes, mib]);
    }
}

#[test]
fn disabled_anywhere_wins_unless_injection_is_enforced() {
    for (slurm, own, is_injected) in [
        (json!({ "defaults": { "time": 5 } }), "", false),
        (json!({ "inject": true }), "", true),
        (json!({ "inject": true }), "disabled", false),
        (json!({ "inject": false }), "enabled", false),
        (json!({ "enforce": { "injection": "enabled" } }), "disabled", true),
    ] {
        let made = site(slurm.clone()).create(&keyed(&[("injection", own)]));
        assert_eq!(made.request().is_object(), is_injected, "{slurm} and {own:?}");
    }
}

#[test]
fn ntasks_from_a_rule_counts_as_set() {
    for (slurm, has_ntasks) in [
        (json!({ "inject": true }), false),
        (json!({ "inject": true, "defaults": { "ntasks": 1 } }), true),
        (json!({ "inject": true, "enforce": { "ntasks": 1 } }), true),
    ] {
        let made = site(slurm.clone()).create(&keyed(&[("ngpus", "2")]));
        let env = made.object["spec"]["containers"][0]["env"].as_array().unwrap();
        assert_eq!(
            env.iter().any(|variable| variable["name"] == "SLURM_NTASKS"),
            has_ntasks,
            "{slurm}"
        );
    }
}
