//! `render`: what admission makes of a manifest, by dry runs on the API server.

mod manifests;

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use common::api::request::Mode;
use common::k8s::{Pod, submission};
use common::slurm::sbatch::Nodes;
use common::text::one_line;
use hyper::StatusCode;
use hyper::header::CONTENT_TYPE;
use serde::Serialize;
use serde_json::Value;

use crate::cluster::{Cluster, Reply, check_name};
use crate::output::{self, Data};

#[derive(Debug, clap::Args)]
pub struct RenderArgs {
    /// A manifest, a directory of them, or `-` for stdin. It may be repeated.
    #[arg(short, long, value_name = "FILE", required = true)]
    filename: Vec<PathBuf>,
    /// The output's format. In YAML the sbatch line is a comment.
    #[arg(short, long, value_name = "FORMAT", default_value = "yaml")]
    output: Data,
}

#[derive(Debug, Serialize)]
struct Rendered {
    /// `KIND/NAME` in the manifest.
    source: String,
    /// Absent if the pod is not injected.
    sbatch: Option<Vec<String>>,
    pod: Value,
}

pub async fn run(cluster: &Cluster, args: &RenderArgs) -> anyhow::Result<()> {
    let mut all = Vec::new();
    for object in manifests::read_all(&args.filename)? {
        let text = |pointer| object.pointer(pointer)?.as_str().filter(|text| !text.is_empty());
        let name = text("/metadata/name")
            .or(text("/metadata/generateName"))
            .unwrap_or_default();
        let source = one_line(&format!("{}/{name}", text("/kind").unwrap_or_default()));
        let namespace = text("/metadata/namespace").unwrap_or(cluster.namespace());
        check_name("namespace", namespace)?;
        let clashes = cluster.namespace_given && namespace != cluster.namespace();
        ensure!(
            !clashes,
            "{source} is for namespace {namespace}, and --namespace says {}",
            cluster.namespace()
        );
        match pod_of(cluster, namespace, &object)
            .await
            .with_context(|| format!("{source} would be refused"))?
        {
            Some(pod) => all.push(Rendered {
                source,
                sbatch: sbatch(&pod),
                pod,
            }),
            None => output::note(&format!(
                "Skipping {source}: it is not a pod or one of Kubernetes' own workloads."
            )),
        }
    }
    ensure!(!all.is_empty(), "there is no pod to render");
    if args.output == Data::Json {
        return Data::Json.print_items(&all);
    }
    for Rendered { source, sbatch, pod } in &all {
        let line = match sbatch {
            Some(words) => words.iter().map(|word| quote(word)).collect::<Vec<_>>().join(" "),
            None => "It is not injected, and gets no Slurm job.".to_owned(),
        };
        output::print(&format!("---\n# {source}\n# {line}\n"))?;
        Data::Yaml.print(pod)?;
    }
    Ok(())
}

/// A workload goes through admission before its pod does, since a Job hands its keys down there.
async fn pod_of(cluster: &Cluster, namespace: &str, object: &Value) -> anyhow::Result<Option<Value>> {
    let (mut object, mut warned) = (object.clone(), Vec::new());
    while let Some(url) = manifests::url(&object, namespace) {
        let mut reply = dry_run(cluster, &url, &object).await?;
        let name = object["metadata"]["name"].as_str().map(str::to_owned);
        let taken = name.filter(|_| reply.status == StatusCode::CONFLICT);
        if let Some(name) = &taken {
            // Admission has passed it, and only the name stands in the way of an answer.
            let stem: String = name.chars().take(40).collect();
            object["metadata"]["name"] = format!("{}-render", stem.trim_end_matches(['.', '-'])).into();
            reply = dry_run(cluster, &url, &object).await?;
        }
        for warning in reply.warnings.iter().filter(|warning| !warned.contains(*warning)) {
            output::note(&format!("Warning: {warning}"));
        }
        warned.extend(reply.warnings.iter().cloned());
        if !reply.status.is_success() {
            bail!(reply.complaint());
        }
        object = serde_json::from_str(&reply.body).context("cannot read the API server's answer")?;
        if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
            metadata.remove("managedFields");
            metadata.extend(taken.map(|name| ("name".to_owned(), name.into())));
        }
        match manifests::child(&object) {
            Some(child) => object = child,
            None => return Ok(Some(object)),
        }
    }
    Ok(None)
}

async fn dry_run(cluster: &Cluster, url: &str, object: &Value) -> anyhow::Result<Reply> {
    let mut object = object.clone();
    // As in the output of `kubectl get`, which a creation would be refused for.
    object["metadata"]
        .as_object_mut()
        .map(|metadata| metadata.remove("resourceVersion"));
    let request = hyper::Request::post(format!("{url}?dryRun=All&fieldValidation=Strict"));
    let request = request.header(CONTENT_TYPE, "application/json");
    cluster.send(request.body(serde_json::to_vec(&object)?)?).await
}

/// The webhook's own line. Words in capitals stand for what is known only when the job is submitted.
fn sbatch(pod: &Value) -> Option<Vec<String>> {
    let mut pod = Pod::read(serde_json::from_value(pod.clone()).ok()?)?;
    (pod.uid, pod.annotations.gang_id) = ("UID".into(), Some("UID".into()));
    let nodes = match pod.request.mode {
        Mode::Slurm => Nodes::AnyBut(vec!["UNFIT_NODES".into()]),
        _ => Nodes::Exactly(pod.request.node.clone().or(pod.node.clone()).unwrap_or("NODE".into())),
    };
    let submission = submission::of(&[&pod], Some("PARTITION".into()), nodes, "INSTALLATION")?;
    Some([vec!["sbatch".to_owned()], submission.arguments()].concat())
}

/// Quotes an option's value alone, and only where a shell needs it.
fn quote(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-/:,@+".contains(c);
    match word.split_once('=') {
        Some((option, value)) if !value.chars().all(is_plain) => {
            format!("{option}={}", shlex::try_quote(&one_line(value)).unwrap_or_default())
        }
        _ => word.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_line_can_be_pasted_into_a_shell() {
        let words = ["--gres=gpu:a100:2", "--constraint=a|b", "--no-requeue"].map(quote);
        assert_eq!(words, ["--gres=gpu:a100:2", "--constraint='a|b'", "--no-requeue"]);
    }
}
