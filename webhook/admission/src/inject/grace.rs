//! Caps a pod's grace period. Nothing hastens a pod that is terminating, and Slurm gives the devices away after
//! `KillWait`. A node's agent can hasten it, and goes by what the pod asked for.

use common::api::request::{CappedGrace, Request};
use common::budget::DEFAULT_GRACE_SECONDS;
use common::text::one_line;
use serde_json::Value;

use crate::podspec::json::{self, text};
use crate::{AdmissionInputs, check};

/// Whether `cap` would cut the pod's grace period.
pub fn is_too_long(pod: &Value, inputs: &AdmissionInputs<'_>) -> bool {
    asked(pod) > longest(inputs)
}

/// Nothing for the default, which is no sign that the app needs the time.
pub fn to_be_capped(pod: &Value, inputs: &AdmissionInputs<'_>) -> Option<CappedGrace> {
    let is_cut = inputs.settings.cap_grace_period && is_too_long(pod, inputs) && asked(pod) != DEFAULT_GRACE_SECONDS;
    let [asked, cap] = [asked(pod), longest(inputs)].map(|seconds| seconds.try_into().unwrap_or(u32::MAX));
    is_cut.then_some(CappedGrace { asked, cap })
}

/// What the pod will get, and when.
pub fn warning(pod: &Value, request: &Request, inputs: &AdmissionInputs<'_>) -> Option<String> {
    let CappedGrace { asked, cap } = request.grace?;
    let cut = format!("terminationGracePeriodSeconds is cut from {asked} to {cap}");
    let elsewhere = match check::count_agents(pod, request, inputs) {
        (0, _) => {
            return Some(format!(
                "{cut}: Slurm gives the pod's devices away {} s after its job ends. It gets {cap} s also on \
                 preemption and at its time limit, since no node that it may use has the agent",
                inputs.budget.kill_wait
            ));
        }
        (_, 0) => "",
        _ => ", and on a node without the agent",
    };
    Some(format!(
        "{cut}: the pod gets {cap} s on deletion{elsewhere}. With the agent it gets {asked} s before its time limit, \
         as much on preemption if GraceTime allows, and {cap} s after scancel"
    ))
}

/// So that a copy of the pod asks again.
pub fn restore(pod: &mut Value, request: &Request) {
    if let Some(grace) = request.grace.filter(|grace| asked(pod) == i64::from(grace.cap)) {
        *json::make(pod, &["spec", "terminationGracePeriodSeconds"]) = grace.asked.into();
    }
}

pub fn cap(pod: &mut Value, inputs: &AdmissionInputs<'_>, warnings: &mut Vec<String>) {
    let (asked, longest) = (asked(pod), longest(inputs));
    if !inputs.settings.cap_grace_period || asked < longest {
        return;
    }
    *json::make(pod, &["spec", "terminationGracePeriodSeconds"]) = longest.into();
    json::containers_mut(pod).for_each(|container| trim_hooks(container, longest, warnings));
}

fn asked(pod: &Value) -> i64 {
    pod["spec"]["terminationGracePeriodSeconds"]
        .as_i64()
        .unwrap_or(DEFAULT_GRACE_SECONDS)
}

fn longest(inputs: &AdmissionInputs<'_>) -> i64 {
    inputs.budget.longest_grace().max(1)
}

/// The API server refuses a hook that sleeps longer than the grace period.
fn trim_hooks(container: &mut Value, grace: i64, warnings: &mut Vec<String>) {
    let name = one_line(text(&container["name"]));
    // SIGTERM follows `preStop`, so that one leaves the app half of the time.
    for (hook, trimmed) in [("preStop", (grace + 1) / 2), ("postStart", grace)] {
        let Some(seconds) = json::find(container, &["lifecycle", hook, "sleep", "seconds"]) else {
            continue;
        };
        if seconds.as_i64().is_some_and(|seconds| seconds > grace) {
            warnings.push(format!(
                "the {hook} sleep of container {name} is cut from {seconds} to {trimmed} s, \
                 to fit the {grace} s that Slurm leaves a pod to stop"
            ));
            *seconds = trimmed.into();
        }
    }
}
