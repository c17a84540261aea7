//! A site of three nodes for admission to decide in.

use std::sync::Arc;

use common::api::request::Request;
use common::k8s::claims::Known;
use common::k8s::{Items, Node};
use common::slurm::ClusterInfo;
use serde_json::{Value, json};
use slurm_injector_admission::rules::Rules;
use slurm_injector_admission::{
    self as admission, AdmissionInputs, AdmissionRequest, Logins, NamespaceLimits, Settings,
};

const NODES: &str = "\
NodeName=node1 CPUTot=64 RealMemory=64000 Gres=gpu:a100:4(S:0-1) State=IDLE Partitions=main,urgent
NodeName=node2 CPUTot=64 RealMemory=64000 Gres=gpu:a100:4 State=MIXED Partitions=main
NodeName=n3 CPUTot=128 RealMemory=8000 Gres=fpga:1 State=IDLE Partitions=main";
const PARTITIONS: &str =
    "PartitionName=main Default=YES State=UP\nPartitionName=urgent Default=NO State=UP MaxTime=08:00:00";

pub struct Site {
    pub settings: Settings,
    pub cluster: Option<ClusterInfo>,
    pub constraining_cluster: Option<ClusterInfo>,
    pub limits: NamespaceLimits,
    /// What the API server has for a pod that an operator made.
    pub owner: Value,
    pub claims: Known,
    pub nodes: Items<Node>,
    pub rules: Rules,
}

#[derive(Debug)]
pub struct Admitted {
    pub object: Value,
    pub patch: Vec<Value>,
    pub warnings: Vec<String>,
}

impl Site {
    pub fn new(flags: &[&str]) -> Self {
        let node = |name: &str, slurm_name: Option<&str>| {
            let node = Node {
                name: name.into(),
                slurm_name: slurm_name.map(Into::into),
                ..Node::default()
            };
            (name.into(), Arc::new(node))
        };
        Self {
            settings: Settings {
                logins: Logins {
                    ports: vec![22],
                    ..Logins::default()
                },
                ..common::flags::parse(flags).unwrap()
            },
            cluster: Some(ClusterInfo::parse(NODES, PARTITIONS)),
            constraining_cluster: None,
            rules: Rules::default(),
            limits: NamespaceLimits::default(),
            owner: Value::Null,
            claims: Known::default(),
            nodes: [
                node("node1", None),
                node("node2.lab.example", None),
                node("third", Some("n3")),
            ]
            .into(),
        }
    }

    /// node2 also has MIG devices.
    pub fn with_slices(flags: &[&str]) -> Self {
        let nodes = NODES.replace("a100:4 State", "a100:4,gpu:1g.5gb:7 State");
        Self {
            cluster: Some(ClusterInfo::parse(&nodes, PARTITIONS)),
            ..Self::new(flags)
        }
    }

    pub fn review(&self, namespace: &str, object: &Value, old: &Value) -> Result<Admitted, String> {
        let mut review: AdmissionRequest = serde_json::from_value(json!({
            "uid": "1", "kind": { "kind": object["kind"].as_str().unwrap_or("Pod") }, "namespace": namespace,
            "operation": if old.is_null() { "CREATE" } else { "UPDATE" }, "object": object, "oldObject": old,
        }))
        .unwrap();
        (review.owner, review.claims) = (self.owner.clone(), self.claims.clone());
        let inputs = AdmissionInputs {
            settings: &self.settings,
            own_namespace: "k8s-slurm-injector",
            authority: "AUTHORITY",
            cluster: self.cluster.as_ref(),
            constraining_cluster: self.constraining_cluster.as_ref(),
            budget: Default::default(),
            nodes: &self.nodes,
            rules: &self.rules,
        };
        let decision = admission::decide(&self.limits, &review, &inputs);
        let (patch, mut object) = (decision.result.map_err(|denial| denial.to_string())?, object.clone());
        let patch: Vec<Value> = serde_json::from_slice(&patch.to_json()).unwrap();
        json_patch::patch(
            &mut object,
            &serde_json::from_value::<json_patch::Patch>(json!(patch)).unwrap(),
        )
        .unwrap();
        Ok(Admitted {
            object,
            patch,
            warnings: decision.warnings,
        })
    }

    pub fn create(&self, object: &Value) -> Result<Admitted, String> {
        self.review("team", object, &Value::Null)
    }
}

pub fn create(object: &Value) -> Result<Admitted, String> {
    Site::new(&[]).create(object)
}

impl Admitted {
    pub fn request(&self) -> Request {
        serde_json::from_str(
            self.object["spec"]["initContainers"][0]["env"][0]["value"]
                .as_str()
                .unwrap(),
        )
        .unwrap()
    }
}

/// A labelled pod with these keys as annotations.
pub fn pod(keys: &[(&str, &str)]) -> Value {
    json!({
        "kind": "Pod",
        "metadata": { "labels": qualified(&[("injection", "enabled")]), "annotations": qualified(keys) },
        "spec": { "containers": [{ "name": "main" }] },
    })
}

pub fn qualified(keys: &[(&str, &str)]) -> Value {
    keys.iter()
        .map(|(key, value)| (format!("k8s-slurm-injector/{key}"), json!(value)))
        .collect()
}

pub fn limited(mut pod: Value, limits: Value) -> Value {
    pod["spec"]["containers"][0]["resources"] = json!({ "limits": limits });
    pod
}

/// As a merge patch does.
pub fn merged(mut object: Value, fields: Value) -> Value {
    json_patch::merge(&mut object, &fields);
    object
}
