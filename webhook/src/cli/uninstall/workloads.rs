//! The workloads whose next pod would be injected today, and would run outside Slurm once we are gone.

use std::collections::BTreeSet;

use admission::Settings;
use admission::podspec::json;
use admission::podspec::keys::Keys;
use admission::rules::selector::labels_of;
use admission::rules::spec::PodRule;
use admission::rules::{Labels, Rule};
use common::api::is_served;
use common::k8s::{Items, Pod, PodState};
use k8s_openapi::api::core::v1 as core;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::{Api, Client, ResourceExt};
use runtime::k8s::list;
use serde_json::Value;

/// The kinds that can be between pods. Any other shows by its pods.
const KINDS: [(&str, &str); 5] = [
    ("batch", "CronJob"),
    ("batch", "Job"),
    ("apps", "Deployment"),
    ("apps", "StatefulSet"),
    ("apps", "DaemonSet"),
];

/// Each as `KIND NAMESPACE/NAME`.
pub async fn find(client: &Client, settings: &Settings) -> kube::Result<BTreeSet<String>> {
    let (all, own_namespace) = (ListParams::default, client.default_namespace());
    let dynamic = |resource| Api::<DynamicObject>::all_with(client.clone(), &resource);
    let read_rule = |rule: DynamicObject| Rule::read(&rule.name_any(), &rule.data["spec"], settings).ok();
    let read_labels = |it: core::Namespace| Some((it.name_any().into(), it.labels().clone().into()));
    let namespaces = list(&Api::all(client.clone()), all(), read_labels).await?;
    let site = Site {
        settings,
        own_namespace,
        rules: list(&dynamic(ApiResource::erase::<PodRule>(&())), all(), read_rule).await?,
        namespaces: namespaces.into_iter().collect(),
    };
    let injected = all().labels(Pod::SELECTOR);
    let mut found = list(&Api::all(client.clone()), injected, |pod| of_pod(pod, own_namespace)).await?;
    for (group, kind) in KINDS {
        let api = dynamic(ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind)));
        found.extend(list(&api, all(), |object| site.of_object(kind, &object)).await?);
    }
    Ok(found.into_iter().collect())
}

/// The workload that would replace an injected pod.
fn of_pod(pod: core::Pod, own_namespace: &str) -> Option<String> {
    let owner = pod.owner_references().iter().find(|it| it.controller == Some(true))?;
    let hash = pod.labels().get("pod-template-hash");
    let deployment = hash.and_then(|hash| owner.name.strip_suffix(hash)?.strip_suffix('-'));
    let (kind, name) = deployment.map_or((owner.kind.as_str(), owner.name.as_str()), |name| ("Deployment", name));
    let workload = format!("{kind} {}/{name}", pod.namespace()?);
    (Pod::read_own(pod, own_namespace)?.life == PodState::Live).then_some(workload)
}

struct Site<'a> {
    settings: &'a Settings,
    own_namespace: &'a str,
    rules: Vec<Rule>,
    namespaces: Items<Labels>,
}

impl Site<'_> {
    /// The workload, if it is to make injected pods. Its controller is named too, since that would make it anew.
    fn of_object(&self, kind: &str, object: &DynamicObject) -> Option<String> {
        let namespace = object.namespace().filter(|it| is_served(it, self.own_namespace))?;
        let (spec, status) = (&object.data["spec"], &object.data["status"]);
        let has_ended = |condition: &Value| {
            ["Complete", "Failed", "SuccessCriteriaMet", "FailureTarget"].contains(&json::text(&condition["type"]))
                && condition["status"] == "True"
        };
        let is_stopped = match kind {
            "CronJob" => spec["suspend"] == true,
            // A suspended one is not stopped: a queue such as Kueue resumes it by itself.
            "Job" => json::list(&status["conditions"]).iter().any(has_ended),
            _ => spec["replicas"] == 0,
        };
        let job = spec.get("jobTemplate");
        let template = &job.map_or(spec, |job| &job["spec"])["template"];
        // A CronJob's keys may be on its Job's metadata.
        let of_job = job.and_then(|job| Keys::of_metadata(&job["metadata"]).switch());
        let own = Keys::of_pod(template).switch().or(of_job);
        if is_stopped || object.metadata.deletion_timestamp.is_some() || !self.may_inject(own, template, &namespace) {
            return None;
        }
        let owner = object.owner_references().iter().find(|it| it.controller == Some(true));
        let made_by = owner.map_or_else(String::new, |owner| format!("{MADE_BY}{} {}", owner.kind, owner.name));
        Some(format!("{kind} {namespace}/{}{made_by}", object.name_any()))
    }

    /// It errs towards yes: a rule counts whoever made the workload, and whichever rule would beat it.
    fn may_inject(&self, own: Option<bool>, template: &Value, namespace: &str) -> bool {
        let of_namespace = self.namespaces.get(namespace).into_iter().flat_map(|it| it.iter());
        let of_namespace = of_namespace
            .map(|(key, value)| (key.as_str(), value.as_str()))
            .collect();
        let covering = self.rules.iter().filter(|rule| rule.covers(namespace, &of_namespace));
        // A rule can select by a label that another gives.
        let mut labelled = labels_of(template);
        let given = covering.clone().flat_map(|rule| &rule.labels);
        labelled.extend(given.map(|(key, value)| (key.as_str(), value.as_str())));
        let injects = |rule: &Rule| {
            rule.switch(own) == Some(true)
                && (rule.pod_selector.matches(&labels_of(template)) || rule.pod_selector.matches(&labelled))
        };
        own.unwrap_or_else(|| self.settings.target_namespaces.matches(namespace)) || covering.clone().any(injects)
    }
}

const MADE_BY: &str = ", made by ";

/// A Job that its pod and its own entry both name is listed once.
pub fn in_words(found: &BTreeSet<String>) -> String {
    let with_owner: BTreeSet<_> = found.iter().filter_map(|it| Some(it.split_once(MADE_BY)?.0)).collect();
    let once = found.iter().filter(|it| !with_owner.contains(it.as_str()));
    Vec::from_iter(once.map(String::as_str)).join("; ")
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use common::api::keys::Key;
    use serde_json::{from_value, json};

    use super::*;
    use crate::cli::Cli;

    fn named(kind: &str, namespace: &str, mut object: Value) -> Option<String> {
        let settings = Cli::parse_from(["webhook", "--target-namespaces=^swept$"])
            .flags
            .admission();
        let rule = json!({ "match": { "namespaces": ["ruled"] }, "slurm": { "inject": true } });
        let site = Site {
            settings: &settings,
            own_namespace: "ours",
            rules: vec![Rule::read("rule", &rule, &settings).unwrap()],
            namespaces: Items::new(),
        };
        object["metadata"]["name"] = "a".into();
        object["metadata"]["namespace"] = namespace.into();
        site.of_object(kind, &from_value(object).unwrap())
    }

    fn template(injection: &str) -> Value {
        json!({ "metadata": { "labels": { Key::Injection.qualified(): injection } } })
    }

    #[test]
    fn a_workload_with_no_pod_counts_until_it_is_stopped() {
        let (template, ended) = (template("enabled"), json!([{ "type": "Complete", "status": "True" }]));
        let job = json!({ "spec": { "template": template } });
        for (kind, object, counts) in [
            ("CronJob", json!({ "spec": { "jobTemplate": job } }), true),
            ("CronJob", json!({ "spec": { "jobTemplate": template } }), true),
            (
                "CronJob",
                json!({ "spec": { "jobTemplate": job, "suspend": true } }),
                false,
            ),
            (
                "Job",
                json!({ "spec": { "template": template, "suspend": true } }),
                true,
            ),
            (
                "Job",
                json!({ "spec": job["spec"], "status": { "conditions": ended } }),
                false,
            ),
            (
                "StatefulSet",
                json!({ "spec": { "template": template, "replicas": 1 } }),
                true,
            ),
            (
                "Deployment",
                json!({ "spec": { "template": template, "replicas": 0 } }),
                false,
            ),
        ] {
            let expected = counts.then(|| format!("{kind} team/a"));
            assert_eq!(named(kind, "team", object.clone()), expected, "{object}");
        }
    }

    #[test]
    fn a_workload_counts_by_its_key_its_namespace_or_a_rule() {
        for (namespace, injection, counts) in [
            ("team", "", false),
            ("swept", "", true),
            ("ruled", "", true),
            ("swept", "disabled", false),
            ("ruled", "disabled", false),
            ("kube-system", "enabled", false),
        ] {
            let job = json!({ "spec": { "template": template(injection) } });
            assert_eq!(
                named("Job", namespace, job).is_some(),
                counts,
                "{namespace} {injection}"
            );
        }
    }

    #[test]
    fn a_miniclusters_job_is_listed_once_with_its_owner() {
        let owner = json!({ "apiVersion": "v1", "kind": "MiniCluster", "name": "m", "uid": "1", "controller": true });
        let job = json!({ "metadata": { "ownerReferences": [owner] }, "spec": { "template": template("enabled") } });
        let found = [named("Job", "team", job).unwrap(), "Job team/a".into()].into();
        assert_eq!(in_words(&found), "Job team/a, made by MiniCluster m");
    }
}
