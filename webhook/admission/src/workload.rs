//! Objects that make pods. Their pods are injected one by one; here wrong values are refused while the user is
//! still looking, and a Job's or CronJob's own keys are handed down.

use common::api::keys::Key;
use serde_json::Value;

use super::inject::undo;
use super::policy::{self, MatchedRules};
use super::{AdmissionInputs, AdmissionRequest, Denial, gang, inheritance, kueue, other_gpus, pod};
use crate::podspec::json;
use crate::podspec::keys::Keys;
use crate::podspec::operators::{self, JOB_SET};

const TEMPLATE: [&str; 2] = ["spec", "template"];
const JOB_TEMPLATE: [&str; 2] = ["spec", "jobTemplate"];

pub(crate) fn admit(
    object: &mut Value,
    review: &AdmissionRequest,
    inputs: &AdmissionInputs<'_>,
    warnings: &mut Vec<String>,
) -> Result<(), Denial> {
    let matched = policy::workload(object, review, inputs, warnings)?;
    let mut check = TemplateCheck {
        review,
        matched,
        inputs,
        warnings,
    };
    let old = &review.old_object;
    match review.kind.kind.as_str() {
        "Job" if old.is_null() => check.job(object),
        "CronJob" => {
            let problems = hand_down_to_jobs(object, check.warnings);
            // An update that is about something else must not fail because Slurm has changed.
            if problems.is_empty() && json::at(object, &JOB_TEMPLATE) == json::at(old, &JOB_TEMPLATE) {
                return Ok(());
            }
            check.job(&mut json::at(object, &JOB_TEMPLATE).clone())?;
            problems
                .into_iter()
                .next()
                .map_or(Ok(()), |problem| Err(Denial::Invalid(problem)))
        }
        "Deployment" | "StatefulSet" | "DaemonSet" if json::at(object, &TEMPLATE) != json::at(old, &TEMPLATE) => {
            let keys = Keys::of_pod(json::at(object, &TEMPLATE));
            let mut outer = Keys::of_metadata(&object["metadata"]);
            check.warnings.append(&mut outer.warnings);
            if keys.switch().is_none() && outer.switch().is_some() {
                let key = Key::Injection.qualified();
                check
                    .warnings
                    .push(format!("{key} does nothing here: put it under spec.template.metadata"));
            }
            check.template(&review.kind.kind, &object["spec"], &keys)
        }
        // Scaling must work whatever has become of Slurm or the rules, so this only warns.
        kind @ ("Deployment" | "StatefulSet") if object["spec"] != old["spec"] => {
            let keys = Keys::of_pod(json::at(object, &TEMPLATE));
            let told = check.check_gang(kind, &object["spec"], &keys, &mut Vec::new());
            check.warnings.extend(told.ok().flatten());
            Ok(())
        }
        _ => Ok(()),
    }
}

struct TemplateCheck<'a> {
    review: &'a AdmissionRequest,
    matched: MatchedRules<'a>,
    inputs: &'a AdmissionInputs<'a>,
    warnings: &'a mut Vec<String>,
}

impl TemplateCheck<'_> {
    fn template(&mut self, kind: &str, spec: &Value, keys: &Keys) -> Result<(), Denial> {
        let mut warnings = Vec::new();
        let told = self.check_gang(kind, spec, keys, &mut warnings);
        self.warnings.append(&mut warnings);
        self.warnings.extend(told?);
        Ok(())
    }

    /// What there is to say of the gang that the template's pods make. `warnings` gets those about the pods themselves.
    fn check_gang(
        &self,
        kind: &str,
        spec: &Value,
        keys: &Keys,
        warnings: &mut Vec<String>,
    ) -> Result<Option<String>, Denial> {
        let mut pod = spec["template"].clone();
        let by_default = undo::undo(&mut pod) || pod::is_targeted(&pod, &self.review.namespace, self.inputs);
        let subject = pod::Subject {
            pod: &pod,
            tell: &|size| operators::tell(&pod, &self.review.owner, size),
            keys,
            claims: &self.review.claims,
            by_default,
        };
        let request = pod::request_of(subject, &self.matched, self.inputs, warnings)?;
        let Some(request) = request else {
            return other_gpus::check_uninjected(&pod, self.review, self.inputs, warnings).map(|_| None);
        };
        other_gpus::check_injected(&pod, &self.review.claims, self.inputs.settings)?;
        warnings.extend(kueue::warnings(kind, &self.review.object, &pod, &request));
        gang::check_workload(kind, spec, &request, self.inputs)
    }

    fn job(&mut self, job: &mut Value) -> Result<(), Denial> {
        let template = json::at(job, &TEMPLATE);
        let mut keys = Keys::of_pod(template);
        let mut added = keys.inherit(Keys::of_metadata(&job["metadata"]));
        let switch = self.matched.switch(keys.switch(), &mut Vec::new());
        if switch.unwrap_or_else(|| pod::is_targeted(template, &self.review.namespace, self.inputs)) {
            // An MPIJob's deadline is on its launcher's Job alone, and a gang's members must agree on their time.
            let is_launcher =
                keys.get(Key::Gang).is_some() && operators::owner(template).is_some_and(|it| it.plural == "mpijobs");
            let time = keys.time_from_deadline(job).filter(|_| !is_launcher);
            added.extend(time.map(|minutes| (Key::Time, minutes)));
            let is_told = operators::tell(template, &self.review.owner, None).size.is_some();
            let is_sizeless_gang = keys.get(Key::Gang).is_some() && !is_told && keys.get(Key::GangSize).is_none();
            let jobs = operators::number(template, JOB_SET, "replicatedjob-replicas").unwrap_or(1);
            if is_sizeless_gang && job["spec"]["completionMode"] == "Indexed" {
                let size = self.size_of_gang(job)?.saturating_mul(jobs.into()).to_string();
                keys.set(Key::GangSize, &size);
                // By the record, the leader tells a Job that has shrunk from one that is only a part of its gang.
                inheritance::record(vec![(Key::GangSize, size)], json::make(job, &TEMPLATE));
            }
        }
        for (key, value) in added {
            keys.set(key, &value);
            *json::make(
                json::make(job, &TEMPLATE),
                &["metadata", "annotations", &key.qualified()],
            ) = value.into();
        }
        self.template("Job", &job["spec"], &keys)
    }

    fn size_of_gang(&mut self, job: &mut Value) -> Result<u64, Denial> {
        let size = job["spec"]["completions"].as_u64().unwrap_or(1);
        match job["spec"]["parallelism"].as_u64().unwrap_or(1) {
            parallelism if parallelism >= size => {}
            // The default, which cannot be told from a choice.
            1 => {
                self.warnings.push(format!(
                    "parallelism is raised to {size}, since a gang's pods run together"
                ));
                *json::make(job, &["spec", "parallelism"]) = size.into();
            }
            parallelism => {
                let problem =
                    format!("parallelism is {parallelism}, so a gang of {size} would never be whole: use {size}");
                return Err(Denial::Invalid(problem));
            }
        }
        Ok(size)
    }
}

/// Copies a CronJob's keys to its Jobs' metadata, in place of those copied before. Returns what is wrong with them.
fn hand_down_to_jobs(cron_job: &mut Value, warnings: &mut Vec<String>) -> Vec<String> {
    let mut outer = Keys::of_metadata(&cron_job["metadata"]);
    warnings.append(&mut outer.warnings);
    let problems = std::mem::take(&mut outer.problems);
    if let Some(job) = json::find(cron_job, &JOB_TEMPLATE) {
        inheritance::hand_down(outer, job);
    }
    problems
}
