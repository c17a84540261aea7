//! The objects in manifest files, and the object that each one's controller would make.

use std::ffi::OsStr;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use common::k8s::json::list;
use serde_json::{Value, json};

/// The kinds that make pods, and where the API server takes each.
const KINDS: [(&str, &str, &str); 7] = [
    ("v1", "Pod", "pods"),
    ("batch/v1", "Job", "jobs"),
    ("batch/v1", "CronJob", "cronjobs"),
    ("apps/v1", "Deployment", "deployments"),
    ("apps/v1", "StatefulSet", "statefulsets"),
    ("apps/v1", "ReplicaSet", "replicasets"),
    ("apps/v1", "DaemonSet", "daemonsets"),
];

pub fn read_all(paths: &[PathBuf]) -> anyhow::Result<Vec<Value>> {
    let each: anyhow::Result<Vec<_>> = paths.iter().map(|path| read(path)).collect();
    Ok(each?.concat())
}

/// A file, the manifests of a directory, or `-` for stdin.
fn read(path: &Path) -> anyhow::Result<Vec<Value>> {
    let read = || {
        if path.is_dir() {
            let files = path.read_dir()?.map(|entry| Ok(entry?.path()));
            let mut files = files.collect::<anyhow::Result<Vec<_>>>()?;
            files.retain(|file| matches!(file.extension().and_then(OsStr::to_str), Some("yaml" | "yml" | "json")));
            files.sort();
            return read_all(&files);
        }
        let mut bytes = Vec::new();
        match path.to_str() {
            Some("-") => std::io::stdin().read_to_end(&mut bytes)?,
            _ => std::fs::File::open(path)?.read_to_end(&mut bytes)?,
        };
        parse(std::str::from_utf8(&bytes)?)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn parse(text: &str) -> anyhow::Result<Vec<Value>> {
    // kubectl reads `defaultMode: 0644` as octal.
    let options = serde_saphyr::options! { legacy_octal_numbers: true };
    let documents: Vec<Value> = serde_saphyr::from_multiple_with_options(text.trim_start_matches('\u{feff}'), options)?;
    let items = |document: Value| document["items"].as_array().cloned().unwrap_or_else(|| vec![document]);
    let objects: Vec<_> = documents
        .into_iter()
        .filter(|document| !document.is_null())
        .flat_map(items)
        .collect();
    for object in &objects {
        let is_whole = object["apiVersion"].is_string() && object["kind"].is_string() && object["metadata"].is_object();
        ensure!(is_whole, "an object lacks apiVersion, kind or metadata");
    }
    Ok(objects)
}

/// Where to create the object, if it is of a kind that makes pods.
pub fn url(object: &Value, namespace: &str) -> Option<String> {
    let (version, _, plural) = KINDS
        .iter()
        .find(|(version, kind, _)| object["apiVersion"] == *version && object["kind"] == *kind)?;
    Some(format!(
        "/{}/{version}/namespaces/{namespace}/{plural}",
        if *version == "v1" { "api" } else { "apis" }
    ))
}

/// The Job of a CronJob, or the first pod of any other workload. The API server has validated the workload.
pub fn child(workload: &Value) -> Option<Value> {
    let (spec, name) = (&workload["spec"], workload["metadata"]["name"].as_str()?);
    let (version, kind, template) = match workload["kind"].as_str()? {
        "Pod" => return None,
        "CronJob" => ("batch/v1", "Job", &spec["jobTemplate"]),
        _ => ("v1", "Pod", &spec["template"]),
    };
    let names = &template["metadata"];
    let metadata =
        json!({ "generateName": format!("{name}-"), "labels": names["labels"], "annotations": names["annotations"] });
    let mut child = json!({ "apiVersion": version, "kind": kind, "metadata": metadata, "spec": template["spec"] });
    if let Some(claims) = spec["volumeClaimTemplates"].as_array() {
        let claims: Vec<_> = claims
            .iter()
            .filter_map(|claim| claim["metadata"]["name"].as_str())
            .collect();
        let is_own = |volume: &&Value| !claims.iter().any(|claim| volume["name"] == *claim);
        let own = list(&template["spec"]["volumes"]).iter().filter(is_own).cloned();
        let volume =
            |claim| json!({ "name": claim, "persistentVolumeClaim": { "claimName": format!("{claim}-{name}-0") } });
        child["spec"]["volumes"] = claims.iter().map(volume).chain(own).collect();
    }
    Some(child)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_as_kubectl_reads_it() {
        let text = "\u{feff}---\n# nothing\n---\n{ apiVersion: v1, kind: Pod, metadata: {}, mode: 0644 }\n---\n\
            { kind: List, items: [{ apiVersion: v1, kind: Service, metadata: {} }] }";
        let objects = parse(text).unwrap();
        assert_eq!((objects.len(), &objects[0]["mode"]), (2, &json!(0o644)));
        assert_eq!(
            [url(&objects[0], "ml"), url(&objects[1], "ml")],
            [Some("/api/v1/namespaces/ml/pods".into()), None]
        );
        assert!(
            ["words", "[1]", "kind: Pod", "a: ["]
                .iter()
                .all(|text| parse(text).is_err())
        );
    }

    #[test]
    fn a_stateful_sets_pod_has_its_claims() {
        let spec = json!({ "template": { "spec": {} }, "volumeClaimTemplates": [{ "metadata": { "name": "data" } }] });
        let pod = child(&json!({ "kind": "StatefulSet", "metadata": { "name": "db" }, "spec": spec })).unwrap();
        assert_eq!(
            pod["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"],
            "data-db-0"
        );
        assert_eq!(child(&pod), None);
    }
}
