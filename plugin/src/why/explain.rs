//! From a pod, its Events and its shim's log to an explanation. No I/O and no clock.

use std::fmt;

use common::Epoch;
use common::api::agent::SignedGrant;
use common::api::keys::{Key, PREFIX, SLURM_BRIDGE, annotation};
use common::api::protocol::WAIT_CONTAINER;
use common::api::{RENEWAL_EVENT, Reason, ReasonCode, StopReason};
use common::clock::timestamp;
use common::k8s::{Pod, PodState};
use common::slurm::JobState;
use common::text::one_line;
use k8s_openapi::api::core::v1::{self as core, ContainerStatus, Event};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::ResourceExt;
use serde::Serialize;

use super::{network_policy, reasons};
use crate::output::span;
use crate::pods;

const DOCTOR: &str = "If this lasts, an administrator should run `kubectl slurm doctor`.";
const QUOTA: &str = "In `kubectl get resourcequota --output yaml`, the annotation k8s-slurm-injector/used has the GPUs of \
    pods under Slurm, and status.used has those of the others.";
const BRIDGE: &str =
    "Its schedulerName belongs to slurm-bridge, which is another project. This one needs none: take it out";
/// Slurm takes a job with no time limit to end in a year, and estimates by that.
const NO_ESTIMATE: Epoch = 300 * 86_400;

#[derive(Debug, Default)]
pub struct WhyInputs {
    pub name: String,
    pub pod: Option<core::Pod>,
    /// Oldest first.
    pub events: Vec<Event>,
    pub shim_log: Option<String>,
    /// The names of the labels and annotations of the namespace, if the pod is not injected.
    pub namespace_keys: Vec<String>,
    /// The namespace's, if they were listed.
    pub network_policies: Option<Vec<NetworkPolicy>>,
    pub now: Epoch,
}

#[derive(Debug, Default, PartialEq, Eq, Serialize)]
pub struct Explanation {
    pub summary: String,
    pub details: Vec<String>,
    pub advice: Option<String>,
}

impl Explanation {
    fn new(summary: impl AsRef<str>) -> Self {
        Self {
            summary: sentence(summary.as_ref()),
            ..Self::default()
        }
    }

    fn with(mut self, details: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.details
            .extend(details.into_iter().map(|detail| sentence(detail.as_ref())));
        self
    }

    fn advise<'a>(self, advice: impl Into<Option<&'a str>>) -> Self {
        Self {
            advice: advice.into().map(sentence),
            ..self
        }
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.summary)?;
        let mut lines = self.details.iter().chain(&self.advice);
        lines.try_for_each(|line| writeln!(f, "{line}"))
    }
}

fn sentence(text: &str) -> String {
    one_line(text).trim_end_matches(['.', ':']).to_owned() + "."
}

/// Nothing, if there is no trace of such a pod.
pub fn explain(inputs: &WhyInputs) -> Option<Explanation> {
    let Some(whole) = &inputs.pod else {
        return deleted(inputs);
    };
    let Some(pod) = Pod::read(whole.clone()) else {
        return Some(not_ours(inputs, whole));
    };
    let case = Case {
        inputs,
        whole,
        pod: &pod,
        name: &inputs.name,
    };
    let mut explanation = case
        .without_its_gpus()
        .or_else(|| case.ended())
        .unwrap_or_else(|| case.with_network_policy(case.running().unwrap_or_else(|| case.waiting())));
    if let Some(job) = pod.annotations.job {
        explanation.advice = explanation
            .advice
            .map(|advice| advice.replace(" JOB`", &format!(" {job}`")));
    }
    Some(explanation)
}

fn message(event: &Event) -> &str {
    event.message.as_deref().unwrap_or_default()
}

fn deleted(inputs: &WhyInputs) -> Option<Explanation> {
    let (name, last) = (&inputs.name, inputs.events.last()?);
    let news = inputs.events.iter().rev();
    let news = news.filter_map(|event| Some((event.reason.as_deref()?, message(event))));
    let mut ours = news.filter(|(reason, _)| reason.starts_with("Slurm"));
    if let Some((_, message)) = ours.clone().find(|(reason, _)| *reason == RENEWAL_EVENT) {
        return Some(Explanation::new(format!("Pod {name} was renewed, and is deleted")).with([message]));
    }
    let as_stop = |(reason, message)| Some((StopReason::from_event_reason(reason)?, message));
    if let Some((reason, message)) = ours.clone().find_map(as_stop) {
        let summary = format!("Pod {name} was stopped, and is deleted: {message}");
        return Some(Explanation::new(summary).advise(reasons::after_stop(reason)));
    }
    let summary = format!("Pod {name} was deleted, and no Event says that Slurm stopped it");
    let last = ours.next().map_or(message(last), |(_, message)| message);
    Some(Explanation::new(summary).with([format!("The last news of it: {last}")]))
}

/// The ways of asking for Slurm that other tools know, and we do not.
fn misunderstandings(pod: &core::Pod, namespace_keys: &[String]) -> Vec<String> {
    let names = pod.labels().keys().chain(pod.annotations().keys());
    let misspelt = |name: &String| {
        Some(format!(
            "{name} does nothing: the key is {}",
            Key::behind_wrong_prefix(name)?.qualified()
        ))
    };
    let is_ours = |name: &&String| name.starts_with(PREFIX) || Key::behind_wrong_prefix(name).is_some();
    let on_namespace = namespace_keys.iter().find(is_ours).map(|name| {
        format!(
            "{name} does nothing on a Namespace: an administrator can cover one by a PodRule or --target-namespaces"
        )
    });
    let bridge = bridge(pod).map(str::to_owned);
    names.filter_map(misspelt).chain(on_namespace).chain(bridge).collect()
}

fn bridge(pod: &core::Pod) -> Option<&'static str> {
    (other_scheduler(pod) == Some(SLURM_BRIDGE)).then_some(BRIDGE)
}

fn other_scheduler(pod: &core::Pod) -> Option<&str> {
    pod.spec
        .as_ref()?
        .scheduler_name
        .as_deref()
        .filter(|name| *name != "default-scheduler")
}

fn not_ours(inputs: &WhyInputs, pod: &core::Pod) -> Explanation {
    let (name, key) = (&inputs.name, Key::Injection.qualified());
    let switches = [pod.labels(), pod.annotations()].map(|keys| keys.get(&key).map(String::as_str));
    let advice = if switches.contains(&Some("disabled")) {
        format!("It has opted out, with {key}: disabled")
    } else if switches.contains(&Some("enabled")) {
        "The webhook did not see it: it got its label later, is older than the installation, or is in a namespace \
         that is never injected. Create it again"
            .to_owned()
    } else {
        format!("To put it under Slurm, create it with the label {key}: enabled")
    };
    Explanation::new(format!("Pod {name} is {}, and is not under Slurm", pods::phase(pod)))
        .with(pods::unschedulable(pod).map(|why| format!("Kubernetes finds no node for it: {why}")))
        .with(pods::containers(pod).filter_map(cannot_start))
        .with(misunderstandings(pod, &inputs.namespace_keys))
        .advise(advice.as_str())
}

fn cannot_start(container: &ContainerStatus) -> Option<String> {
    let (word, message) = pods::stuck(container)?;
    Some(format!(
        "Container {} does not start ({word}): {message}",
        container.name
    ))
}

fn failure(container: &ContainerStatus) -> Option<String> {
    let end = container
        .state
        .as_ref()?
        .terminated
        .as_ref()
        .filter(|end| end.exit_code != 0)?;
    let name = &container.name;
    Some(match (end.reason.as_deref(), &end.message) {
        (Some("OOMKilled"), _) => format!("Container {name} ran out of memory"),
        (_, Some(message)) => format!("Container {name} ended with code {}: {message}", end.exit_code),
        _ => format!("Container {name} exited with code {}", end.exit_code),
    })
}

struct Case<'a> {
    inputs: &'a WhyInputs,
    whole: &'a core::Pod,
    pod: &'a Pod,
    name: &'a str,
}

impl Case<'_> {
    fn theirs(&self) -> impl Iterator<Item = &ContainerStatus> {
        pods::containers(self.whole).filter(|container| !pods::is_ours(container))
    }

    fn grant(&self) -> Option<String> {
        pods::annotation(self.whole, annotation::GRANTED).map(|words| format!("Slurm granted {words}"))
    }

    /// As Slurm has it, which need not be what the pod asks for.
    fn time_limit(&self) -> Option<String> {
        Some(match self.pod.annotations.time_limit.as_deref()? {
            "unlimited" => "Its job has no time limit".to_owned(),
            limit => format!("Its job's time limit is {limit}"),
        })
    }

    fn renewal_event(&self) -> Option<&str> {
        let is_renewal = |event: &&Event| event.reason.as_deref() == Some(RENEWAL_EVENT);
        self.inputs.events.iter().find(is_renewal).map(message)
    }

    /// What the shim is retrying, unless it has had better news since.
    fn shim_problem(&self) -> Option<&str> {
        let mut news = self
            .inputs
            .shim_log
            .as_deref()?
            .lines()
            .rev()
            .filter(|line| !line.starts_with("Waiting: "));
        news.next()?.strip_suffix(" Trying again.")
    }

    /// Only until the shim has let the pod start: after that an outage is the likelier cause.
    fn with_network_policy(&self, explanation: Explanation) -> Explanation {
        let has_started = pods::containers(self.whole).any(|container| {
            container.name == WAIT_CONTAINER && container.state.iter().any(|state| state.terminated.is_some())
        });
        let (problem, policies) = (
            self.shim_problem().filter(|_| !has_started),
            self.inputs.network_policies.as_deref(),
        );
        let Some(found) = problem.and_then(|problem| network_policy::diagnose(problem, self.whole, policies)) else {
            return explanation;
        };
        let advice = format!(
            "{}. {}",
            found.advice,
            explanation.advice.as_deref().unwrap_or_default()
        );
        explanation.with([found.cause]).advise(advice.trim_end())
    }

    fn without_its_gpus(&self) -> Option<Explanation> {
        let why = self
            .theirs()
            .filter_map(pods::start_error)
            .find(|why| why.contains(pods::UNRESOLVABLE))?;
        let summary = format!(
            "Pod {} cannot start, since the node's runtime does not know its GPUs by name",
            self.name
        );
        let advice = "An administrator should run `kubectl slurm doctor`: the GPU Operator needs --gpu-device-prefix";
        self.pod
            .annotations
            .stopped
            .is_none()
            .then(|| Explanation::new(summary).with([why]).with(self.grant()).advise(advice))
    }

    fn ended(&self) -> Option<Explanation> {
        let Self { name, whole, pod, .. } = self;
        if let Some(word) = &pod.annotations.stopped {
            let verb = if pod.annotations.granted {
                "was stopped"
            } else {
                "will never start"
            };
            let summary = format!(
                "Pod {name} {verb}: {}",
                pod.annotations.reason.as_ref().map_or(word, |it| &it.message)
            );
            return Some(
                Explanation::new(summary)
                    .with(self.grant())
                    .advise(word.parse().ok().map(reasons::after_stop)),
            );
        }
        let by_kubernetes = whole
            .status
            .as_ref()
            .and_then(|status| Some((status.reason.as_ref()?, &status.message)));
        let failures: Vec<_> = self.theirs().filter_map(failure).collect();
        let explanation = match (pod.life, pods::phase(whole), by_kubernetes) {
            (PodState::Live, ..) => return None,
            _ if whole.metadata.deletion_timestamp.is_some() => Explanation::new(format!(
                "Pod {name} is being deleted. Its job ends when its containers have"
            ))
            .with(self.renewal_event()),
            (_, "Failed", Some((word, message))) => {
                let message = message.as_deref().unwrap_or_default();
                // The shim has the kubelet evict a pod whose job has ended, if the webhook is out of reach.
                let mut log = self.inputs.shim_log.iter().flat_map(|log| log.lines());
                Explanation::new(format!("Kubernetes ended pod {name} ({word}): {message}"))
                    .with(log.find_map(|line| line.strip_suffix(" Stopping the pod.")))
            }
            (_, phase, _) if phase == "Failed" || (phase != "Succeeded" && !failures.is_empty()) => {
                Explanation::new(format!("Pod {name} failed by itself: Slurm did not stop it"))
                    .with(failures)
                    .advise(format!("See `kubectl logs -n {} {name}`", pod.namespace).as_str())
            }
            _ => Explanation::new(format!("Pod {name} has done its work")),
        };
        Some(explanation.with(self.grant()))
    }

    fn is_frozen(&self) -> bool {
        let grant = pods::annotation(self.whole, annotation::SIGNED_GRANT).and_then(SignedGrant::read_unverified);
        self.pod.annotations.agent == Some(true) && grant.and_then(|grant| grant.job).is_some_and(|job| job.freezes)
    }

    fn running(&self) -> Option<Explanation> {
        let (name, annotations) = (self.name, &self.pod.annotations);
        let has_started = pods::phase(self.whole) == "Running";
        if !annotations.granted {
            let why = annotations
                .reason
                .as_ref()
                .filter(|_| has_started && annotations.job.is_none())?;
            return Some(Explanation::new(format!("Pod {name} runs: {}", why.message)));
        }
        let stuck: Vec<_> = self.theirs().filter_map(cannot_start).collect();
        let summary = match annotations.state {
            Some(JobState::Suspended) if self.is_frozen() => {
                format!("Pod {name} is frozen, and goes on when its job does")
            }
            Some(JobState::Suspended) => format!("Pod {name} runs on, though Slurm has suspended its job"),
            _ if !stuck.is_empty() => format!("Pod {name} has its job and cannot use it"),
            _ if has_started => format!("Pod {name} is running"),
            _ => format!("Pod {name} has its job, and its containers are starting"),
        };
        let left = annotations
            .end
            .map(|end| end - self.inputs.now)
            .filter(|left| *left < NO_ESTIMATE);
        let advice = (!stuck.is_empty()).then_some("The job is held, and billed, until the pod is mended or deleted.");
        let suspension = annotations.reason.iter().filter(|it| it.code == ReasonCode::Suspended);
        let explanation = Explanation::new(summary)
            .with(suspension.map(|it| &it.message))
            .with(stuck)
            .with(self.grant())
            .with(
                self.time_limit()
                    .filter(|_| annotations.edit.is_some() || left.is_some()),
            )
            .with(
                annotations
                    .warning
                    .clone()
                    .or(left.map(|left| format!("Its time limit runs out in {}", span(left)))),
            )
            .with(pods::annotation(self.whole, annotation::RENEWAL))
            .with(
                self.shim_problem()
                    .map(|problem| format!("Its shim has trouble, which stops no pod: {problem}")),
            );
        Some(explanation.advise(advice))
    }

    fn waiting(&self) -> Explanation {
        let (name, pod, annotations) = (self.name, self.pod, &self.pod.annotations);
        let shim_stuck = pods::containers(self.whole)
            .filter(|container| pods::is_ours(container))
            .find_map(cannot_start);
        let explanation = if let Some(why) = pods::unschedulable(self.whole) {
            Explanation::new(format!("Pod {name} waits for Kubernetes to find it a node: {why}"))
                .advise("It needs a node that suits both its own constraints and its Slurm request.")
        } else if let Some(why) = shim_stuck {
            Explanation::new(format!("Pod {name} waits for its shim"))
                .with([why])
                .advise(DOCTOR)
        } else if let (Some(job), Some(JobState::Pending | JobState::RequeueHold | JobState::SpecialExit)) =
            (annotations.job, &annotations.state)
        {
            self.in_the_queue(job)
        } else if let Some(job) = annotations.job.filter(|_| self.awaits_its_nodes()) {
            Explanation::new(format!(
                "Pod {name} has job {job}, and waits for Slurm to make its node ready (Prolog)"
            ))
        } else if let (Some(job), Some(JobState::Completing)) = (annotations.job, &annotations.state) {
            // Any other job that completes has had its pod stopped.
            Explanation::new(format!("Pod {name} waits while Slurm puts job {job} back in the queue"))
        } else if let Some(problem) = self.shim_problem() {
            Explanation::new(format!("Pod {name} waits for its shim to get through to Slurm"))
                .with([problem])
                .advise(DOCTOR)
        } else if let Some(Reason { code, message }) = &annotations.reason {
            Explanation::new(format!("Pod {name} waits: {message}"))
                .advise((*code == ReasonCode::Quota).then_some(QUOTA))
        } else if let Some(warning) = self.kubelet_warning() {
            Explanation::new(format!("Pod {name} waits for its node to set it up: {warning}"))
        } else if let Some(scheduler) =
            other_scheduler(self.whole).filter(|_| pod.gated.is_none() && pod.node.is_none())
        {
            Explanation::new(format!(
                "Pod {name} waits for the scheduler {scheduler} to pick its node"
            ))
            .advise("Check that it runs, or take schedulerName out")
        } else if let Some(job) = annotations.job {
            let state = annotations.state.as_ref().map_or("submitted", JobState::as_ref);
            let whom = if pod.request.gang.is_some() {
                "its whole gang"
            } else {
                "it"
            };
            Explanation::new(format!(
                "Slurm job {job} is {state}, and pod {name} waits for Kubernetes to start {whom}"
            ))
        } else {
            let who = match (&pod.gated, &pod.node) {
                (None, None) => "kube-scheduler to pick its node",
                (Some(_), _) if !pod.is_placed_by_slurm() => "the webhook to see where it can start",
                (None, Some(_)) if pod.request.user.is_none() => "its shim to submit its job",
                _ => "the webhook to submit its job",
            };
            Explanation::new(format!("Pod {name} waits for {who}")).advise(DOCTOR)
        };
        let age = span(self.inputs.now - pod.created);
        explanation
            .with(bridge(self.whole))
            .with([format!("It asks for {}, and has waited {age}", pod.request)])
    }

    /// Slurm runs the site's Prolog, or boots the nodes.
    fn awaits_its_nodes(&self) -> bool {
        let annotations = &self.pod.annotations;
        let is_prolog = |why: &Reason| why.code == ReasonCode::Slurm && why.message == "Prolog";
        annotations.state == Some(JobState::Configuring) || annotations.reason.as_ref().is_some_and(is_prolog)
    }

    fn in_the_queue(&self, job: u32) -> Explanation {
        let (name, annotations) = (self.name, &self.pod.annotations);
        let place = self
            .pod
            .node
            .as_ref()
            .map(|node| format!(" for {node}"))
            .unwrap_or_default();
        let queued = format!("Pod {name} waits in Slurm's queue{place}, as job {job}");
        let (summary, advice) = match &annotations.reason {
            None => (format!("{queued}. Slurm has not looked at it yet"), None),
            Some(ours) if ours.code != ReasonCode::Slurm => (format!("{queued}: {}", ours.message), None),
            Some(reason) => {
                let (because, advice) = reasons::of_waiting(&reason.message);
                (format!("{queued}, because {because}"), advice)
            }
        };
        let estimate = match annotations
            .start
            .map(|start| (start - self.inputs.now, timestamp(start)))
        {
            Some((wait @ ..NO_ESTIMATE, Some(at))) => format!("Slurm expects it to start in {}, at {at}", span(wait)),
            Some(_) => "Slurm cannot tell when it will start, since a job ahead of it has no time limit".to_owned(),
            None => "Slurm has no estimate of its start yet".to_owned(),
        };
        Explanation::new(summary)
            .with([estimate])
            .with(self.time_limit())
            .with(match annotations.unsent_edit() {
                Some(_) => Some("Its last edit has not reached the job yet"),
                None => annotations.warning.as_deref(),
            })
            .with(
                self.shim_problem()
                    .map(|problem| format!("This may be out of date. Its shim says: {problem}")),
            )
            .advise(advice)
    }

    /// Such as a volume that cannot be mounted, which shows nowhere in the pod's status.
    fn kubelet_warning(&self) -> Option<&str> {
        let is_warning = |event: &&Event| {
            event.type_.as_deref() == Some("Warning") && event.reason.as_deref() != Some("FailedScheduling")
        };
        self.inputs
            .events
            .iter()
            .rfind(is_warning)
            .filter(|_| !pods::runs(self.whole))
            .map(message)
    }
}
