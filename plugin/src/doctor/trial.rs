//! A real pod's whole life. It runs the shim's image, which is the one that every node must be able to pull.

use std::time::Duration;

use anyhow::Context;
use common::api::inspection::Checkup;
use common::api::keys::{self, Key, annotation};
use common::api::protocol::KEEPER_IS_BLIND;
use common::units::quantity::Quantity;
use k8s_openapi::api::core::v1::{LimitRange, Pod};
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams, PostParams};
use serde_json::{Map, Value, json};
use tokio::signal::unix::{SignalKind, signal};

use super::finding::{Finding, Verdict};
use super::gpu;
use super::retry::retry_while;
use crate::cluster::{Cluster, describe};
use crate::why::{self, WhyInputs};
use crate::{output, pods};

#[derive(Debug, clap::Args)]
pub struct TrialArgs {
    /// The node for the trial pod. By default any that Slurm knows.
    #[arg(long)]
    node: Option<String>,
    /// One of our keys for the trial pod, such as `account=physics` or `ngpus=1`. It may be repeated.
    #[arg(long, value_name = "KEY=VALUE", value_parser = key)]
    key: Vec<(Key, String)>,
    /// How long the trial pod may take.
    #[arg(long, value_name = "TIME", default_value = "90s", value_parser = timeout)]
    timeout: Duration,
}

fn key(text: &str) -> Result<(Key, String), String> {
    let pair = text
        .split_once('=')
        .and_then(|(name, value)| Some((Key::from_name(name)?, value.to_owned())));
    let names: Vec<_> = Key::ALL.iter().map(|key| key.name()).collect();
    pair.ok_or_else(|| format!("use KEY=VALUE, with one of {}", names.join(", ")))
}

fn timeout(text: &str) -> Result<Duration, &'static str> {
    common::units::duration::parse(text).ok_or("use a form such as 90s or 5m")
}

const NO_JOB: &str = "the trial pod got no job";
const CONTAINER: &str = "trial";

/// How a trial pod fared.
enum Trial {
    Refused(String),
    /// With its container's log.
    Made(Box<WhyInputs>, Option<String>),
}

/// The findings of the pod, of its keeper and of its GPU. A second pod asks for that, since all GPUs may be busy.
pub async fn run(cluster: &Cluster, args: &TrialArgs, checkup: &Checkup) -> anyhow::Result<[Finding; 3]> {
    let ranges = cluster.namespaced::<LimitRange>().list(&ListParams::default()).await;
    // Whoever may not read them learns of them from the refusal.
    let limits = size(&ranges.map(|list| list.items).unwrap_or_default());
    let mut gpu_nodes = checkup.facts().into_iter().flat_map(|facts| &facts.gpu_nodes);
    let has_gpus = gpu_nodes.any(|node| args.node.as_ref().is_none_or(|named| named == node));
    let pod_with = |key, command| manifest(args, &checkup.shim_image, &limits, key, command);
    let with_gpu = async {
        let pod = pod_with(Some((Key::Ngpus, "1".to_owned())), "devices")?;
        match has_gpus {
            true => try_pod(cluster, args, &pod).await.map(Some),
            false => Ok(None),
        }
    };
    let plain = pod_with(None, "--version")?;
    // Not `try_join`: each must live to delete its pod.
    let (plain, with_gpu) = tokio::join!(try_pod(cluster, args, &plain), with_gpu);
    let agent_nodes = checkup.facts().map_or(&[][..], |facts| &facts.agent_nodes);
    let [pod, keeper] = match plain? {
        Trial::Refused(why) => [refused(&why), Finding::skip(NO_JOB)],
        Trial::Made(inputs, _) => [judge_pod(&inputs), judge_keeper(&inputs, agent_nodes)],
    };
    let of_the_gpu = |trial: &Trial| match trial {
        Trial::Refused(why) => gpu::refused(why),
        Trial::Made(inputs, log) => gpu::judge(inputs.pod.as_ref()?, log.as_deref(), checkup),
    };
    let gpu = match with_gpu? {
        None => Finding::skip("Slurm has no GPU on a node that the trial may use"),
        Some(trial) if let Some(finding) = of_the_gpu(&trial) => finding,
        Some(_) if pod.outcome == Verdict::Fail => Finding::skip("mend the failure of the trial pod first"),
        Some(Trial::Refused(why)) => refused(&why),
        Some(Trial::Made(inputs, _)) => judge_pod(&inputs),
    };
    Ok([pod, keeper, gpu])
}

async fn try_pod(cluster: &Cluster, args: &TrialArgs, pod: &Pod) -> anyhow::Result<Trial> {
    let api = cluster.namespaced::<Pod>();
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let is_unreached = |made: &kube::Result<Pod>| matches!(made, Err(kube::Error::Api(status)) if status.message.contains("failed calling webhook"));
    let params = PostParams::default();
    let name = match retry_while(is_unreached, || api.create(&params, pod)).await {
        Ok(pod) => pod.name_any(),
        Err(error) => return Ok(Trial::Refused(describe(error))),
    };
    let watched = async {
        let ended = async {
            while !api
                .get_opt(&name)
                .await
                .is_ok_and(|pod| pod.as_ref().is_none_or(is_settled))
            {
                tokio::time::sleep(Duration::from_millis(300)).await;
            }
        };
        tokio::time::timeout(args.timeout, ended).await.ok();
        let (inputs, log) = tokio::join!(why::gather(cluster, &name), why::log_tail(&api, &name, CONTAINER));
        inputs.map(|inputs| Trial::Made(inputs.into(), log))
    };
    let trial = tokio::select! {
        trial = watched => Some(trial),
        _ = interrupt.recv() => None,
        _ = terminate.recv() => None,
    };
    if let Err(error) = api.delete_opt(&name, &DeleteParams::default()).await {
        output::note(&format!(
            "Warning: cannot delete the trial pod {name}: {}",
            describe(error)
        ));
    }
    trial.transpose()?.context("interrupted")
}

/// Small, but no less than the namespace's LimitRanges demand.
fn size(ranges: &[LimitRange]) -> Value {
    let least = |(resource, ours): (&'static str, &str)| {
        let items = ranges
            .iter()
            .flat_map(|range| &range.spec)
            .flat_map(|spec| &spec.limits);
        let minimums = items.filter_map(|item| Some(item.min.as_ref()?.get(resource)?.0.as_str()));
        (
            resource,
            json!(minimums.chain([ours]).max_by_key(|amount| Quantity::parse(amount))),
        )
    };
    [("cpu", "100m"), ("memory", "32Mi")].into_iter().map(least).collect()
}

/// It meets the `restricted` Pod Security level and a ResourceQuota.
fn manifest(
    args: &TrialArgs,
    image: &str,
    limits: &Value,
    key: Option<(Key, String)>,
    command: &str,
) -> serde_json::Result<Pod> {
    let keys = [(Key::Time, "5".to_owned())]
        .into_iter()
        .chain(key)
        .chain(args.key.iter().cloned());
    let keys: Map<_, _> = keys.map(|(key, value)| (key.qualified(), value.into())).collect();
    // On a node that Slurm does not know, a pod without a GPU runs with no job, and would prove nothing.
    let mut term = json!({ "matchExpressions": [{ "key": keys::node::CPUS, "operator": "Exists" }] });
    if let Some(node) = &args.node {
        term["matchFields"] = json!([{ "key": "metadata.name", "operator": "In", "values": [node] }]);
    }
    serde_json::from_value(json!({
        "metadata": {
            "generateName": "slurm-doctor-",
            "labels": { Key::Injection.qualified(): "enabled" },
            "annotations": keys,
        },
        "spec": {
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "affinity": { "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": [term] } } },
            "tolerations": [{ "key": "nvidia.com/gpu", "operator": "Exists" }],
            "containers": [{
                "name": CONTAINER,
                "image": image,
                "args": [command],
                "resources": { "limits": limits },
                "securityContext": {
                    "runAsNonRoot": true,
                    "allowPrivilegeEscalation": false,
                    "capabilities": { "drop": ["ALL"] },
                    "seccompProfile": { "type": "RuntimeDefault" },
                },
            }],
        },
    }))
}

/// Whether more waiting would tell nothing new.
fn is_settled(pod: &Pod) -> bool {
    pods::has_finished(pod)
        || pods::annotation(pod, annotation::STOPPED).is_some()
        || pods::containers(pod)
            .filter_map(pods::stuck)
            .any(|(word, _)| word.ends_with("BackOff"))
        || pods::containers(pod).any(|container| pods::start_error(container).is_some())
}

fn refused(why: &str) -> Finding {
    let fix = if why.contains("failed calling webhook") {
        "The API server must reach port 8080 of the webhook's pods. Check any firewall or NetworkPolicy between them."
    } else {
        "Try another namespace with --namespace, or another request with --key."
    };
    Finding::fail(format!("it was refused: {why}"), fix)
}

fn judge_pod(inputs: &WhyInputs) -> Finding {
    let value_of = |name| pods::annotation(inputs.pod.as_ref()?, name);
    let explanation = why::explain(inputs).unwrap_or_default();
    let explanation = [vec![explanation.summary], explanation.details].concat().join(" ");
    let Some(pod) = &inputs.pod else {
        return Finding::fail(format!("it was deleted. {explanation}"), "Run the check again.");
    };
    let released = inputs.shim_log.as_ref().is_none_or(|log| log.contains("Released job"));
    match (value_of(annotation::GRANTED), pods::phase(pod)) {
        _ if value_of(annotation::STATUS).is_none() => Finding::fail(
            "it was not injected",
            "Name a tenant's namespace with --namespace: kube-system and the injector's own are never injected.",
        ),
        (Some(granted), "Succeeded") if released => Finding::pass(format!("it ran in {granted}")),
        (Some(granted), "Succeeded") => Finding::warn(
            format!("it ran in {granted}, and its shim did not release the job in time"),
            "The webhook does so a little later. Look for a slow login host or slurmctld.",
        ),
        _ if value_of(annotation::STOPPED).is_some() => Finding::fail(
            explanation,
            "If the site needs an account, a partition or a QOS, give it with --key, as in --key account=NAME.",
        ),
        _ if value_of(annotation::STATE) == Some("PENDING") => Finding::warn(
            format!("its job was queued, and did not start in time. {explanation}"),
            "Allow longer with --timeout, or name an idle node with --node.",
        ),
        _ if pods::unschedulable(pod).is_some() => Finding::fail(
            explanation,
            "Name a node that is open, and that Slurm knows, with --node.",
        ),
        _ if pods::containers(pod).any(|container| pods::stuck(container).is_some()) => Finding::fail(
            explanation,
            "Every node must be able to pull the webhook's --shim-image, from every namespace.",
        ),
        _ => Finding::fail(
            explanation,
            "Pods must reach port 8444 of the webhook and the login host's SSH port, and srun must work from the login \
             host. If the cluster is just slow, allow longer with --timeout.",
        ),
    }
}

/// The shim says so before it lets the pod start, so a pod that ran without a word of it was seen.
fn judge_keeper(inputs: &WhyInputs, agent_nodes: &[String]) -> Finding {
    let (pod, log) = (inputs.pod.as_ref(), inputs.shim_log.as_ref());
    let node = pod.and_then(pods::node).unwrap_or("the node");
    let mut reasons = inputs.events.iter().flat_map(|event| &event.reason);
    let is_blind = reasons.any(|it| it == "SlurmKeeperBlind") || log.is_some_and(|log| log.contains(KEEPER_IS_BLIND));
    let granted = pod.filter(|pod| pods::annotation(pod, annotation::GRANTED).is_some());
    let has_run = granted.is_some_and(|pod| pods::phase(pod) == "Succeeded");
    match log {
        _ if is_blind => Finding::fail(
            format!(
                "a job on {node} cannot see the pod's processes, so Slurm may give away GPUs that a pod still uses"
            ),
            "Let jobs read either /proc (no hidepid, or its gid= option) or the kubepods directories under /sys/fs/cgroup.",
        ),
        _ if !has_run => Finding::skip(NO_JOB),
        None => Finding::skip("the shim's log cannot be read"),
        Some(_) if agent_nodes.iter().any(|name| name == node) => {
            Finding::pass(format!("the agent on {node} sees the pod's processes for the job"))
        }
        Some(_) => Finding::pass(format!("a job on {node} sees the pod's processes")),
    }
}

#[cfg(test)]
mod tests {
    use super::super::finding::Verdict::*;
    use super::*;
    use crate::pods::samples::injected;

    #[test]
    fn only_a_pod_that_ran_in_a_job_vouches_for_the_keeper() {
        let judge = |stored: &[(&str, &str)], phase: &str, log: Option<&str>| {
            let pod = Some(injected(
                &[&[("status", "injected")], stored].concat(),
                json!({ "phase": phase }),
            ));
            let inputs = WhyInputs {
                pod,
                shim_log: log.map(Into::into),
                ..WhyInputs::default()
            };
            [judge_pod(&inputs).outcome, judge_keeper(&inputs, &[]).outcome]
        };
        let granted = [("granted", "job 1")];
        assert_eq!(judge(&granted, "Succeeded", Some("Released job 1.")), [Pass, Pass]);
        assert_eq!(judge(&granted, "Succeeded", Some(KEEPER_IS_BLIND)), [Warn, Fail]);
        assert_eq!(judge(&granted, "Succeeded", None), [Pass, Skip]);
        assert_eq!(judge(&[], "Succeeded", Some("")), [Fail, Skip]);
        assert_eq!(
            judge(&[("jobid", "1"), ("state", "PENDING")], "Pending", Some("")),
            [Warn, Skip]
        );
    }
}
