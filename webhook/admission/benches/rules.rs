//! Times admission, from a review's bytes to the answer's, with no rules and with 1,000 rules and 10,000 members.

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use common::k8s::Items;
use serde_json::{Value, json};
use slurm_injector_admission::rules::{Rule, RuleSet, Rules, Secret};
use slurm_injector_admission::{self as admission, AdmissionInputs, Review, STAMP, Settings};

const RULES: usize = 1000;
const MEMBERS_OF_EACH: usize = 10;
const ROUNDS: usize = 201;
const REVIEWS_A_ROUND: u32 = 10;
/// The one that the pod is in. It sorts last, so a search from the start would be at its slowest.
const CLASS: usize = RULES - 1;
const NOTEBOOKS: &str = "system:serviceaccount:hub:notebooks";

fn main() -> anyhow::Result<()> {
    let settings = common::flags::parse::<Settings>(&[])?;
    let (none, many) = (Rules::default(), many_rules(&settings)?);
    let student = format!("student-{CLASS}-0@example.edu");
    let mut notebook = pod();
    notebook["metadata"]["labels"]["opendatahub.io/user"] = format!("student-2d{CLASS}-2d0-40example-2eedu").into();
    let cases = [
        ("a student's pod", review(&student, &pod())),
        ("a notebook's pod", review(NOTEBOOKS, &notebook)),
        (
            "a Job's pod",
            review(
                "system:serviceaccount:kube-system:job-controller",
                &of_job(&student, &many, &settings)?,
            ),
        ),
    ];
    println!(
        "{:<18}{:>12}{:>14}{:>7}",
        "Median of a review", "no rules", "1,000 rules", "ratio"
    );
    for (name, body) in cases {
        let patch = String::from_utf8(decide(&body, &many, &settings)?.result?.to_json())?;
        ensure!(
            patch.contains(&format!("\"class-{CLASS}\"")),
            "the rule did not apply to {name}: {patch}"
        );
        // In turns, so that the machine's other work falls on both alike.
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            for (rules, times) in [&none, &many].into_iter().zip(&mut times) {
                times.push(time(&body, rules, &settings)?);
            }
        }
        let [without, with] = times.map(|mut times| times.select_nth_unstable(ROUNDS / 2).1.as_secs_f64() * 1e6);
        println!("{name:<18}{without:>9.1} µs{with:>11.1} µs{:>7.2}", with / without);
    }
    Ok(())
}

fn time(body: &[u8], rules: &Rules, settings: &Settings) -> anyhow::Result<Duration> {
    let start = Instant::now();
    for _ in 0..REVIEWS_A_ROUND {
        black_box(decide(black_box(body), rules, settings)?.into_review("1").to_string());
    }
    Ok(start.elapsed() / REVIEWS_A_ROUND)
}

fn decide(body: &[u8], rules: &Rules, settings: &Settings) -> anyhow::Result<admission::Decision> {
    let Review { request } = serde_json::from_slice(body)?;
    let inputs = AdmissionInputs {
        settings,
        own_namespace: common::api::NAME,
        authority: "",
        cluster: None,
        constraining_cluster: None,
        budget: Default::default(),
        nodes: &Items::new(),
        rules,
    };
    Ok(admission::decide(&Default::default(), &request, &inputs))
}

/// Classes that share one namespace and one pod label, so that only the user tells them apart.
fn many_rules(settings: &Settings) -> anyhow::Result<Rules> {
    let (mut rules, mut groups) = (Vec::new(), Items::new());
    for number in 0..RULES {
        let class = format!("class-{number}");
        let spec = json!({
            "match": {
                "namespaces": ["notebooks"], "podSelector": { "matchLabels": { "app": "lab" } }, "groups": [class],
                "userLabel": { "key": "opendatahub.io/user", "creators": [NOTEBOOKS] },
            },
            "labels": { "class": class },
            "tolerations": [{ "key": "dedicated", "value": "gpu" }],
            "slurm": { "defaults": { "time": "2h" }, "enforce": { "account": class } },
            "limits": { "images": ["registry.example/*"], "maxCpu": 2, "maxMemory": "8Gi", "maxGpus": 1 },
        });
        rules.push(Arc::new(
            Rule::read(&class, &spec, settings).map_err(anyhow::Error::msg)?,
        ));
        let members = (0..MEMBERS_OF_EACH).map(|member| format!("student-{number}-{member}@example.edu"));
        groups.insert(class.into(), Arc::new(members.collect()));
    }
    Ok(Rules {
        set: Arc::new(RuleSet::new(rules, &groups)),
        secret: Secret("secret".into()),
        ..Rules::default()
    })
}

fn pod() -> Value {
    let resources = json!({ "limits": { "cpu": "1", "memory": "2Gi", "nvidia.com/gpu": "1" } });
    json!({
        "kind": "Pod",
        "metadata": { "name": "work", "labels": { "app": "lab", "k8s-slurm-injector/injection": "enabled" } },
        "spec": { "containers": [{ "name": "main", "image": "registry.example/lab:1", "resources": resources }] },
    })
}

/// The pod that a controller makes for this user's Job.
fn of_job(user: &str, rules: &Rules, settings: &Settings) -> anyhow::Result<Value> {
    let mut job = json!({ "kind": "Job", "metadata": { "name": "work" }, "spec": { "template": pod() } });
    let patch = decide(&review(user, &job), rules, settings)?.result?;
    json_patch::patch(
        &mut job,
        &serde_json::from_slice::<json_patch::Patch>(&patch.to_json())?,
    )?;
    let mut pod = job["spec"]["template"].take();
    pod["metadata"]["annotations"]
        .get(STAMP)
        .context("the Job was not stamped")?;
    pod["metadata"]["ownerReferences"] = json!([{ "kind": "Job", "name": "work", "controller": true }]);
    Ok(pod)
}

fn review(user: &str, object: &Value) -> Vec<u8> {
    let request = json!({
        "uid": "1", "kind": { "kind": object["kind"] }, "operation": "CREATE", "namespace": "notebooks", "object": object,
        "userInfo": { "username": user, "groups": ["system:authenticated"] },
    });
    json!({ "request": request }).to_string().into()
}
