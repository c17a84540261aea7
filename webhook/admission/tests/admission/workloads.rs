//! Keys on objects that make pods.

use serde_json::{Value, json};

use crate::site::*;

fn job(own_keys: &[(&str, &str)], template_keys: &[(&str, &str)]) -> Value {
    let template =
        json!({ "metadata": { "labels": qualified(template_keys) }, "spec": { "containers": [{ "name": "a" }] } });
    json!({ "kind": "Job", "metadata": { "labels": qualified(own_keys) }, "spec": { "template": template } })
}

fn pod_of(job: &Value) -> Admitted {
    create(&create(job).unwrap().object["spec"]["template"]).unwrap()
}

#[test]
fn a_jobs_keys_reach_its_pods_unless_the_template_has_its_own() {
    let mut job = job(
        &[("injection", "enabled"), ("ncpus", "2"), ("ntasks", "2")],
        &[("ncpus", "3")],
    );
    job["spec"]["activeDeadlineSeconds"] = 600.into();
    let request = pod_of(&job).request();
    assert_eq!(
        (request.cpus_per_task, request.tasks, request.minutes),
        (3, 2, Some(10))
    );
}

#[test]
fn disabled_on_the_job_beats_enabled_on_its_template() {
    assert!(
        pod_of(&job(&[("injection", "disabled")], &[("injection", "enabled")]))
            .patch
            .is_empty()
    );
}

#[test]
fn an_indexed_job_gives_its_gang_the_size() {
    let indexed = |parallelism: u32| {
        let mut job = job(&[("injection", "enabled"), ("gang", "g")], &[]);
        (job["spec"]["completionMode"], job["spec"]["completions"]) = ("Indexed".into(), 3.into());
        job["spec"]["parallelism"] = parallelism.into();
        job
    };
    assert_eq!(pod_of(&indexed(3)).request().nodes(), 3);
    assert_eq!(create(&indexed(1)).unwrap().object["spec"]["parallelism"], 3);
    assert!(create(&indexed(2)).unwrap_err().contains("would never be whole"));
}

#[test]
fn a_key_that_leaves_a_cron_job_leaves_its_jobs() {
    let mut cron_job = json!({ "kind": "CronJob", "spec": { "jobTemplate": { "spec": job(&[], &[])["spec"] } } });
    cron_job["metadata"]["labels"] = qualified(&[("injection", "enabled"), ("ngpus", "2")]);
    let stored = create(&cron_job).unwrap().object;
    let gpus = |cron_job: &Value| {
        let mut job = cron_job["spec"]["jobTemplate"].clone();
        job["kind"] = "Job".into();
        pod_of(&job).request().gpu_count()
    };
    assert_eq!(gpus(&stored), 2);
    let mut edited = stored.clone();
    edited["metadata"]["labels"] = qualified(&[("injection", "enabled")]);
    assert_eq!(
        gpus(&Site::new(&[]).review("team", &edited, &stored).unwrap().object),
        0
    );
}

#[test]
fn a_label_on_a_deployment_itself_gets_a_hint() {
    let mut deployment = job(&[("injection", "enabled")], &[]);
    deployment["kind"] = "Deployment".into();
    assert!(create(&deployment).unwrap().warnings[0].contains("put it under spec.template.metadata"));
}
