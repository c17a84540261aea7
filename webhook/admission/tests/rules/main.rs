//! What admission makes of pods under PodRules, with no cluster.
#![cfg(test)]

mod creators;
mod edits;
mod guard;
mod limits;
mod matching;
mod run_as;
mod slurm;
mod validation;

use std::sync::Arc;

use common::k8s::{Items, Node};
use serde_json::{Value, json};
use slurm_injector_admission::rules::{Rule, RuleSet, Rules, Secret};
use slurm_injector_admission::{self as admission, AdmissionInputs, Logins, Settings};

struct Site {
    settings: Settings,
    rules: Rules,
    nodes: Items<Node>,
    namespace: &'static str,
}

#[derive(Debug)]
struct Admitted {
    object: Value,
    warnings: String,
}

impl Site {
    /// From specs by name. OpenShift has Mary-Jo in the group `cs101`, and the namespace has the label `team: a`.
    fn new(specs: Value) -> Self {
        Self::with_flags(specs, &[])
    }

    fn with_flags(specs: Value, flags: &[&str]) -> Self {
        let logins = Logins {
            ports: vec![22],
            site_user: Some("k8s".into()),
            accounting_user: Some("boss".into()),
        };
        let settings = Settings {
            logins,
            ..common::flags::parse(flags).unwrap()
        };
        let rules = specs
            .as_object()
            .unwrap()
            .iter()
            .map(|(name, spec)| Rule::read(name, spec, &settings).unwrap());
        let rules = rules.chain(Rule::of_environment(&settings).unwrap()).map(Arc::new);
        let groups = [("cs101".into(), Arc::new(vec!["Mary-Jo@example.edu".to_owned()]))].into();
        let namespaces = [(
            "notebooks".into(),
            Arc::new([("team".to_owned(), "a".to_owned())].into()),
        )]
        .into();
        let rule_set = Arc::new(RuleSet::new(rules, &groups));
        let rules = Rules {
            set: rule_set,
            namespaces: Arc::new(namespaces),
            secret: Secret("secret".into()),
        };
        Self {
            settings,
            rules,
            nodes: Items::new(),
            namespace: "notebooks",
        }
    }

    /// The identity is a user and then their groups.
    fn review(&self, identity: &[&str], object: &Value, old: &Value) -> Result<Admitted, String> {
        let review = json!({
            "uid": "1", "kind": { "kind": object["kind"].as_str().unwrap_or("Pod") }, "namespace": self.namespace,
            "operation": if old.is_null() { "CREATE" } else { "UPDATE" }, "object": object, "oldObject": old,
            "userInfo": { "username": identity[0], "groups": identity[1..] },
        });
        let inputs = AdmissionInputs {
            settings: &self.settings,
            own_namespace: common::api::NAME,
            authority: "",
            cluster: None,
            constraining_cluster: None,
            budget: Default::default(),
            nodes: &self.nodes,
            rules: &self.rules,
        };
        let decision = admission::decide(&Default::default(), &serde_json::from_value(review).unwrap(), &inputs);
        let (patch, mut object) = (decision.result.map_err(|denial| denial.to_string())?, object.clone());
        json_patch::patch(
            &mut object,
            &serde_json::from_slice::<json_patch::Patch>(&patch.to_json()).unwrap(),
        )
        .unwrap();
        Ok(Admitted {
            object,
            warnings: decision.warnings.join("\n"),
        })
    }

    /// The API server may call us again with our own output, which must then stay as it is.
    #[track_caller]
    fn create_as(&self, identity: &[&str], object: &Value) -> Admitted {
        let first = self.review(identity, object, &Value::Null).unwrap();
        assert_eq!(
            self.review(identity, &first.object, &Value::Null).unwrap().object,
            first.object
        );
        first
    }

    #[track_caller]
    fn create(&self, object: &Value) -> Admitted {
        self.create_as(&["alice"], object)
    }

    #[track_caller]
    fn refusal(&self, object: &Value) -> String {
        self.review(&["alice"], object, &Value::Null).unwrap_err()
    }
}

impl Admitted {
    fn rules(&self) -> &str {
        self.object["metadata"]["annotations"]["k8s-slurm-injector/rules"]
            .as_str()
            .unwrap_or_default()
    }

    /// What the shim will ask of Slurm, or null.
    fn request(&self) -> Value {
        serde_json::from_str(
            self.object["spec"]["initContainers"][0]["env"][0]["value"]
                .as_str()
                .unwrap_or("null"),
        )
        .unwrap()
    }
}

fn merged(mut object: Value, fields: Value) -> Value {
    json_patch::merge(&mut object, &fields);
    object
}

fn pod(fields: Value) -> Value {
    merged(
        json!({ "metadata": { "name": "p" }, "spec": { "containers": [{ "name": "main", "image": "class/a" }] } }),
        fields,
    )
}

fn labelled(labels: Value) -> Value {
    pod(json!({ "metadata": { "labels": labels } }))
}

fn keyed(keys: &[(&str, &str)]) -> Value {
    let annotations: Value = keys
        .iter()
        .map(|(key, value)| (format!("k8s-slurm-injector/{key}"), *value))
        .collect();
    pod(json!({ "metadata": { "annotations": annotations } }))
}

fn limited(limits: Value) -> Value {
    pod(
        json!({ "spec": { "containers": [{ "name": "main", "image": "class/a", "resources": { "requests": limits, "limits": limits } }] } }),
    )
}

fn workload(kind: &str, template: Value) -> Value {
    json!({ "kind": kind, "metadata": { "name": "web" }, "spec": { "template": template } })
}

#[track_caller]
fn assert_holds(text: &str, part: &str) {
    assert!(text.contains(part), "{text:?} lacks {part:?}");
}
