//! What the API server would refuse, had we left the GPUs in the pod.

use serde_json::{Value, from_value, json};
use slurm_injector_admission::{GpuQuota, LimitRange};

use crate::site::*;

const GPU: &str = "nvidia.com/gpu";

fn asking(resources: &Value) -> Value {
    let containers = json!([{ "name": "main", "resources": resources }]);
    merged(pod(&[]), json!({ "spec": { "containers": containers } }))
}

#[test]
fn an_amount_that_kubernetes_refuses_is_refused_in_a_pod_and_in_a_template() {
    for (resources, why) in [
        (
            json!({ "limits": { GPU: "500m" } }),
            "main asks for 500m of nvidia.com/gpu: use a whole number",
        ),
        (json!({ "limits": { GPU: 1.5 } }), "asks for 1.5 of"),
        (json!({ "limits": { GPU: "-1" } }), "asks for -1 of"),
        (json!({ "requests": { GPU: "1" } }), "has no limit on it"),
        (
            json!({ "requests": { GPU: "1" }, "limits": { GPU: "2" } }),
            "make them equal",
        ),
        (
            json!({ "requests": { GPU: "0" }, "limits": { GPU: "2" } }),
            "make them equal",
        ),
    ] {
        let pod = asking(&resources);
        let job = json!({ "kind": "Job", "spec": { "template": pod } });
        for refusal in [&pod, &job].map(|object| create(object).unwrap_err()) {
            assert!(refusal.contains(why), "{refusal}");
        }
    }
    let whole = asking(&json!({ "requests": { GPU: "2000m" }, "limits": { GPU: 2 } }));
    assert_eq!(create(&whole).unwrap().request().gpu_count(), 2);
}

#[test]
fn a_limit_range_bounds_the_gpus_that_we_take_out_and_those_of_a_key() {
    let refusal = |limit: Value, pod: &Value| {
        let mut site = Site::new(&[]);
        site.limits.range = LimitRange::read(from_value(json!({ "spec": { "limits": [limit] } })).unwrap()).unwrap();
        site.create(pod).err().unwrap_or_default()
    };
    for pod in [asking(&json!({ "limits": { GPU: "3" } })), pod(&[("ngpus", "3")])] {
        for (kind, who) in [("Container", "container main"), ("Pod", "the pod")] {
            let under = |max: &str| refusal(json!({ "type": kind, "max": { GPU: max } }), &pod);
            assert!(
                under("2").starts_with(&format!("{who} asks for 3 of")),
                "{}",
                under("2")
            );
            assert_eq!(under("3"), "");
        }
        assert!(refusal(json!({ "type": "Container", "min": { GPU: "1" } }), &pod).contains("minimum removed"));
    }
}

#[test]
fn a_pod_that_alone_exceeds_a_quota_of_its_scope_is_refused() {
    let is_refused = |scopes: Value, pod: &Value| {
        let mut site = Site::with_slices(&[]);
        let hard = json!({ "requests.nvidia.com/gpu": "2", "requests.nvidia.com/mig-1g.5gb": "0" });
        let quota = json!({ "metadata": { "name": "gpus" }, "spec": merged(json!({ "hard": hard }), scopes) });
        let quota = GpuQuota::read(from_value(quota).unwrap(), &site.settings);
        site.limits.quotas = vec![quota.unwrap().into()];
        site.create(pod)
            .is_err_and(|why| why.contains("ResourceQuota gpus allows"))
    };
    let (two, three) = (pod(&[("ngpus", "2")]), pod(&[("ngpus", "3")]));
    assert!(!is_refused(json!({}), &two) && is_refused(json!({}), &three));
    assert!(is_refused(json!({}), &asking(&json!({ "limits": { GPU: "3" } }))));
    assert!(is_refused(json!({}), &pod(&[("gres", "gpu:1g.5gb:1")])));

    let term = json!({ "topologyKey": "zone", "namespaces": ["other"] });
    let affinity = json!({ "podAntiAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": [term] } });
    let spec = json!({ "priorityClassName": "high", "activeDeadlineSeconds": 60, "affinity": affinity });
    let special = merged(three.clone(), json!({ "spec": spec }));
    let class = |operator: &str| {
        let expression = json!({ "scopeName": "PriorityClass", "operator": operator, "values": ["high"] });
        json!({ "scopeSelector": { "matchExpressions": [expression] } })
    };
    for (scopes, expected) in [
        (class("In"), [false, true]),
        (class("NotIn"), [true, false]),
        (class("DoesNotExist"), [true, false]),
        (json!({ "scopes": ["PriorityClass"] }), [false, true]),
        (json!({ "scopes": ["Terminating"] }), [false, true]),
        (json!({ "scopes": ["NotTerminating", "NotBestEffort"] }), [true, false]),
        (json!({ "scopes": ["BestEffort"] }), [false, false]),
        (json!({ "scopes": ["CrossNamespacePodAffinity"] }), [false, true]),
    ] {
        assert_eq!(
            [&three, &special].map(|pod| is_refused(scopes.clone(), pod)),
            expected,
            "{scopes}"
        );
    }
}
