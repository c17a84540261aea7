//! Our containers, under what admission plugins and a namespace's policies do to them and ask of them.

use serde_json::{Value, json};
use slurm_injector_admission::LimitRange;

use crate::site::*;

/// Admits the pod, merges the fields into the shim as another plugin would, and admits it again.
fn reinvoked(fields: Value) -> (Value, Value) {
    let mut admitted = create(&pod(&[])).unwrap().object;
    let first = admitted["spec"]["initContainers"][0].clone();
    admitted["spec"]["initContainers"][0] = merged(first.clone(), fields);
    (
        first,
        create(&admitted).unwrap().object["spec"]["initContainers"][0].take(),
    )
}

#[test]
fn what_others_set_on_the_shim_is_kept_where_it_is_harmless() {
    let fields = json!({
        "imagePullPolicy": "Always",
        "resources": { "requests": { "cpu": "1" }, "limits": { "cpu": "2", "ephemeral-storage": "1Gi" } },
        "securityContext": { "runAsUser": 1_000_680_000, "runAsGroup": 5, "seLinuxOptions": { "level": "s0:c26,c15" } },
    });
    let (first, second) = reinvoked(fields.clone());
    assert_eq!(second, merged(first, fields));
}

#[test]
fn all_else_on_the_shim_is_rebuilt() {
    let (first, second) = reinvoked(json!({
        "image": "mine", "command": ["sh"], "args": ["wait"], "env": [{ "name": "SLURM_SHIM_WEBHOOK", "value": "me" }],
        "envFrom": [{ "configMapRef": { "name": "mine" } }], "lifecycle": { "preStop": { "sleep": { "seconds": 9 } } },
        "resources": { "limits": { "nvidia.com/gpu": "1" }, "claims": [{ "name": "gpu" }] },
        "securityContext": { "privileged": true, "runAsNonRoot": false, "capabilities": { "add": ["SYS_ADMIN"] } },
    }));
    assert_eq!(second, first);
    assert_eq!(
        reinvoked(json!({ "securityContext": { "runAsUser": 0 } })).1["securityContext"]["runAsUser"],
        65532
    );
}

fn under(limit: Value, pod: &Value) -> Admitted {
    let range =
        serde_json::from_value(json!({ "spec": { "limits": [merged(json!({ "type": "Container" }), limit)] } }));
    let mut site = Site::new(&[]);
    site.limits.range = LimitRange::read(range.unwrap()).unwrap();
    let admitted = site.create(pod).unwrap();
    assert_eq!(site.create(&admitted.object).unwrap().object, admitted.object);
    admitted
}

#[test]
fn the_shim_takes_the_nearest_size_that_a_limit_range_allows() {
    let resources = json!({ "requests": { "cpu": "1", "memory": "1Gi" }, "limits": { "cpu": "2", "memory": "1Gi" } });
    let pod = merged(
        pod(&[]),
        json!({ "spec": { "containers": [{ "name": "main", "resources": resources }] } }),
    );
    for (limit, sizes) in [
        (json!({ "default": { "cpu": "4" } }), "10m 200m 16Mi 64Mi"),
        (
            json!({ "min": { "cpu": "100m", "memory": "90Mi" } }),
            "100m 200m 90Mi 90Mi",
        ),
        (
            json!({ "min": { "memory": "100M" }, "max": { "cpu": "50m" } }),
            "10m 50m 100000000 100000000",
        ),
        (
            json!({ "maxLimitRequestRatio": { "cpu": "2", "memory": "5" } }),
            "100m 100m 16Mi 64Mi",
        ),
        (
            json!({ "type": "Pod", "max": { "cpu": "2050m", "memory": "1Gi" } }),
            "10m 50m 0Mi 0Mi",
        ),
    ] {
        for container in under(limit.clone(), &pod).object["spec"]["initContainers"]
            .as_array()
            .unwrap()
        {
            let of = |name| ["requests", "limits"].map(|kind| container["resources"][kind][name].as_str().unwrap());
            assert_eq!(["cpu", "memory"].map(of).concat().join(" "), sizes, "{limit}");
        }
    }
}

#[test]
fn a_guaranteed_pod_stays_so_under_a_limit_range() {
    let pod = limited(pod(&[]), json!({ "cpu": "1", "memory": "1Gi" }));
    let admitted = under(json!({ "min": { "cpu": "250m", "memory": "90Mi" } }), &pod);
    let resources = &admitted.object["spec"]["initContainers"][0]["resources"];
    assert_eq!(
        [&resources["requests"], &resources["limits"]],
        [&json!({ "cpu": "250m", "memory": "90Mi" }); 2]
    );
}

#[test]
fn a_limit_range_on_gpus_finds_a_zero_on_every_container_and_the_job_keeps_its_gpus() {
    let pod = limited(pod(&[]), json!({ "nvidia.com/gpu": "1" }));
    let admitted = under(json!({ "max": { "nvidia.com/gpu": "2" } }), &pod);
    assert_eq!(admitted.request().gpu_count(), 1);
    for container in ["/initContainers/0", "/initContainers/1", "/containers/0"] {
        assert_eq!(
            admitted.object["spec"].pointer(container).unwrap()["resources"]["limits"]["nvidia.com/gpu"],
            "0"
        );
    }
}

#[test]
fn a_hook_that_sleeps_past_the_capped_grace_period_is_trimmed() {
    let admit = |grace: Value, hook: &str, seconds: u32| {
        let containers = json!([{ "name": "main", "lifecycle": { hook: { "sleep": { "seconds": seconds } } } }]);
        let spec = json!({ "terminationGracePeriodSeconds": grace, "containers": containers });
        let admitted = create(&merged(pod(&[]), json!({ "spec": spec }))).unwrap();
        let warned = admitted.warnings.iter().any(|warning| warning.contains(hook));
        (
            admitted.object["spec"]["containers"][0]["lifecycle"][hook]["sleep"]["seconds"]
                .as_u64()
                .unwrap(),
            warned,
        )
    };
    assert_eq!(admit(130.into(), "preStop", 30), (10, true));
    assert_eq!(admit(Value::Null, "preStop", 25), (10, true));
    assert_eq!(admit(130.into(), "preStop", 15), (15, false));
    assert_eq!(admit(130.into(), "postStart", 30), (20, true));
}

#[test]
fn a_request_on_the_shim_that_would_fill_a_node_is_not_kept() {
    for amounts in [json!({ "cpu": "60" }), json!({ "memory": "60Gi" })] {
        let (first, second) = reinvoked(json!({ "resources": { "requests": amounts } }));
        assert_eq!(second, first);
    }
}

#[test]
fn a_pod_at_its_maximum_is_admitted_and_told_if_it_loses_its_class() {
    let most = json!({ "cpu": "2", "memory": "1Gi", "ephemeral-storage": "2Gi" });
    let admitted = under(json!({ "type": "Pod", "max": most }), &limited(pod(&[]), most.clone()));
    assert_eq!(
        admitted.object["spec"]["initContainers"][0]["resources"]["limits"]["ephemeral-storage"],
        "0"
    );
    assert!(admitted.warnings.concat().contains("Burstable"));
}
