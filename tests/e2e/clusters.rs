//! Making MiniClusters of either group, and looking at them.

use serde_json::{Value, json};
use slurm_injector_tests::*;

pub const GROUP: &str = "apis/k8s-slurm-injector.io/v1alpha1";
pub const OPERATORS: &str = "apis/flux-framework.org/v1alpha2";

pub struct Cluster<'a> {
    lab: &'a Lab,
    pub name: &'a str,
    group: &'a str,
}

impl<'a> Cluster<'a> {
    pub fn example(lab: &'a Lab, file: &str, name: &'a str) -> Self {
        lab.kubectl(&format!("apply -f deploy/examples/minicluster-{file}.yaml"));
        Self::guard(lab, GROUP, name)
    }

    pub fn create(lab: &'a Lab, name: &'a str, spec: Value) -> Self {
        let reply = post(lab, name, spec, "");
        assert!(reply.is_ok(), "{reply:?}");
        Self::guard(lab, GROUP, name)
    }

    pub fn operators(lab: &'a Lab, name: &'a str, spec: Value) -> Self {
        let reply = post_to(lab, OPERATORS, name, spec, "");
        assert!(reply.is_ok(), "{reply:?}");
        Self::guard(lab, OPERATORS, name)
    }

    /// Left alone, it would replace the pods that the harness deletes.
    pub fn guard(lab: &'a Lab, group: &'a str, name: &'a str) -> Self {
        let cluster = Self { lab, name, group };
        let path = cluster.path();
        lab.afterwards(move || _ = request("DELETE", &path, &Value::Null));
        cluster
    }

    pub fn path(&self) -> String {
        format!("{}/{}", self.lab.path(self.group, "miniclusters"), self.name)
    }

    #[track_caller]
    pub fn await_status(&self, what: &str, accept: impl Fn(&Value) -> bool) -> Value {
        until(
            &format!("{} {what}", self.name),
            || get(&self.path())["status"].take(),
            accept,
        )
    }

    /// Returns the status. Fails at once if the cluster ends in another way.
    #[track_caller]
    pub fn await_phase(&self, phase: &str) -> Value {
        let phases = [phase, "Succeeded", "Failed"];
        let status = self.await_status(&format!("is {phase}"), |status| {
            phases.iter().any(|p| status["phase"] == *p)
        });
        assert_eq!(status["phase"], phase, "{status}");
        status
    }

    #[track_caller]
    pub fn await_message(&self, part: &str) -> Value {
        self.await_status(&format!("says {part:?}"), |status| {
            status["message"].as_str().is_some_and(|m| m.contains(part))
        })
    }

    #[track_caller]
    pub fn pod(&self, rank: u32) -> Pod {
        let start = format!("{}-{rank}-", self.name);
        let find = || self.lab.pods().into_iter().find(|pod| pod.name.starts_with(&start));
        until(&format!("there is a pod {start}"), find, Option::is_some).unwrap()
    }

    pub fn log(&self, rank: u32) -> String {
        self.pod(rank).log(self.name)
    }

    #[track_caller]
    pub fn exec(&self, script: &str) -> String {
        self.lab
            .kubectl(&format!("exec {} -- sh -c '{script}'", self.pod(0).name))
    }

    pub fn scale(&self, size: u32) -> Result<String, String> {
        let kind = if self.group == GROUP { "smc" } else { "minicluster" };
        self.lab
            .try_kubectl(&format!("scale {kind}/{} --replicas {size}", self.name))
    }
}

pub fn post(lab: &Lab, name: &str, spec: Value, query: &str) -> Reply {
    post_to(lab, GROUP, name, spec, query)
}

pub fn post_to(lab: &Lab, group: &str, name: &str, spec: Value, query: &str) -> Reply {
    let cluster = json!({
        "apiVersion": group.trim_start_matches("apis/"), "kind": "MiniCluster", "metadata": { "name": name }, "spec": spec,
    });
    request("POST", &format!("{}{query}", lab.path(group, "miniclusters")), &cluster)
}

pub fn busybox(fields: Value) -> Value {
    let mut container = fields;
    container["image"] = json!("lab.local/busybox:1");
    container
}

pub fn build_image(arguments: &[&str]) {
    let script = repository().join("tests/e2e/fixtures/minicluster/image.sh");
    let output = std::process::Command::new(script)
        .args(arguments)
        .env("LAB", state_dir())
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

pub fn true_conditions(status: &Value) -> Vec<&str> {
    let conditions = status["conditions"].as_array().unwrap().iter();
    conditions
        .filter(|condition| condition["status"] == "True")
        .filter_map(|c| c["type"].as_str())
        .collect()
}

#[track_caller]
pub fn assert_lines(log: &str, lines: &[&str]) {
    let found: Vec<_> = log.lines().filter(|line| lines.contains(line)).collect();
    assert_eq!(found, lines, "in: {log}");
}
