//! The dashboard and the alerts, against a Prometheus that scrapes the webhook.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use slurm_injector_tests::*;

const ALERTS: &str = "deploy/chart/monitoring/alerts.yaml";
const ADDRESS: &str = "127.0.0.1:9090";

fn read(path: &str) -> String {
    std::fs::read_to_string(repository().join(path)).unwrap()
}

struct Prometheus {
    directory: String,
}

impl Prometheus {
    fn start(lab: &Lab) -> Self {
        let prometheus = Self {
            directory: run("mktemp -d"),
        };
        let directory = prometheus.directory.clone();
        let config = json!({
            "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
            "rule_files": [repository().join(ALERTS)],
            "scrape_configs": [{ "job_name": NAME, "file_sd_configs": [{ "files": ["targets.json"] }] }],
        });
        with_input("head", &format!("cat >{directory}/prometheus.yml"), &config.to_string()).unwrap();
        let address = |pod: &Value| format!("{}:8081", pod["status"]["podIP"].as_str().unwrap());
        prometheus.scrape(&webhook::pods().iter().map(address).collect::<Vec<_>>());
        let pid = run(&format!(
            "cd {directory}; /opt/prometheus/prometheus --config.file prometheus.yml --storage.tsdb.path data \
             --web.listen-address {ADDRESS} </dev/null &>/lab/log/prometheus.log & echo $!"
        ));
        lab.afterwards(move || _ = run(&format!("kill -KILL {pid}; rm -rf {directory}")));
        prometheus
    }

    fn scrape(&self, targets: &[String]) {
        let replace = format!("cd {}; cat >new; mv new targets.json", self.directory);
        with_input("head", &replace, &json!([{ "targets": targets }]).to_string()).unwrap();
    }

    /// Waits until the query has a sample that is a number.
    #[track_caller]
    fn await_answer(&self, query: &str) {
        let ask = format!("/opt/prometheus/promtool query instant --format json http://{ADDRESS} \"$(cat)\"");
        let is_number = |sample: &Value| sample["value"][1].as_str().unwrap().parse::<f64>().unwrap().is_finite();
        eventually(query, || {
            let samples: Vec<Value> = serde_json::from_str(&with_input("head", &ask, query)?).unwrap();
            if samples.iter().any(is_number) {
                Ok(())
            } else {
                Err(json!(samples).to_string())
            }
        });
    }
}

/// The metrics' names in a text, each with the selector that follows it.
fn selectors(text: &str) -> BTreeSet<&str> {
    let selector = |(start, _)| {
        let rest: &str = &text[start..];
        let name = rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap();
        &rest[..if rest[name..].starts_with('{') {
            rest.find('}').unwrap() + 1
        } else {
            name
        }]
    };
    text.match_indices("slurm_injector_").map(selector).collect()
}

#[test]
fn prometheus_sees_a_pods_life_and_answers_every_query_of_the_dashboard_and_the_alerts() {
    let lab = Lab::one_node();
    let prometheus = Prometheus::start(&lab);
    prometheus.await_answer("sum(slurm_injector_ready) == 2 and sum(slurm_injector_leader) == 1");

    let holder = lab.create(&pod("holder").gpus(3).on(lab.node));
    holder.await_start();
    let waiter = lab.create(&pod("waiter").gpus(2).on(lab.node));
    let held = format!("slurm_injector_gpus_held{{namespace=\"{}\"}}", lab.namespace);
    prometheus.await_answer(&format!("sum({held}) == 3"));
    prometheus.await_answer(r#"slurm_injector_jobs{state="PENDING"} >= 1"#);
    run(&format!("scancel {}", waiter.job()));
    prometheus.await_answer(r#"increase(slurm_injector_revocations_total{reason="Cancelled"}[10m]) > 0"#);

    let dashboard: Value = serde_json::from_str(&read("deploy/chart/monitoring/dashboard.json")).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries: Vec<_> = targets.map(|target| target["expr"].as_str().unwrap()).collect();
    let alerts = read(ALERTS);
    assert!(queries.len() > 10 && selectors(&alerts).len() > 5);
    for query in queries.into_iter().chain(selectors(&alerts)) {
        prometheus.await_answer(&query.replace("$__rate_interval", "10m"));
    }

    holder.delete();
    prometheus.await_answer(&format!("absent({held})"));
    let down = r#"ALERTS{alertname="SlurmInjectorDown"}"#;
    prometheus.await_answer(&format!("absent({down})"));
    // Nothing listens there, as when the replicas are gone.
    prometheus.scrape(&["127.0.0.1:9".to_owned()]);
    prometheus.await_answer(down);
}

#[test]
fn the_manuals_query_gives_dcgms_series_the_pod_that_holds_the_gpu() {
    let lab = Lab::agent_node();
    let nvidia_smi = "#!/bin/sh\nfor index in $(echo $SLURM_STEP_GPUS | tr , ' '); do echo \"GPU 0: A100 (UUID: GPU-a$index)\"; done";
    // Only this node's jobs find it.
    lab.afterwards(|| drop(on(agent::NODE, "umount /usr/local/bin")));
    let install = "mount -t tmpfs -o mode=755 tmpfs /usr/local/bin && install /dev/stdin /usr/local/bin/nvidia-smi";
    with_input(agent::NODE, install, nvidia_smi).unwrap();
    lab.occupy(lab.node, 1);
    let holder = lab.create(&pod("holder").gpus(1).on(lab.node));
    assert_eq!(holder.await_start(), "GPU-a1");

    let (manual, metrics) = (read("docs/monitoring.md"), agent::metrics());
    let query = manual
        .lines()
        .find(|line| line.starts_with("DCGM_FI_DEV_GPU_UTIL"))
        .unwrap();
    let held = metrics.lines().find(|line| line.contains(&lab.namespace)).unwrap();
    let dcgm = |index| json!({ "series": format!(r#"DCGM_FI_DEV_GPU_UTIL{{UUID="GPU-a{index}",namespace="gpu-operator",pod="exporter"}}"#), "values": "87" });
    let joined = format!(r#"{{UUID="GPU-a1",namespace="{}",pod="holder"}}"#, lab.namespace);
    let case = json!({ "tests": [{
        "interval": "1m",
        "input_series": [dcgm(0), dcgm(1), { "series": held.strip_suffix(" 1").unwrap(), "values": "1" }],
        "promql_expr_test": [{ "expr": query, "eval_time": "0m", "exp_samples": [{ "labels": joined, "value": 87 }] }],
    }] });
    with_input(
        "head",
        "file=$(mktemp); cat >$file; /opt/prometheus/promtool test rules $file",
        &case.to_string(),
    )
    .unwrap();
    holder.delete();
    until("the series has gone", agent::metrics, |text| {
        !text.contains(&lab.namespace)
    });
}

#[test]
fn each_alert_fires_on_its_fault_and_on_no_other() {
    const CASES: &str = "tests/e2e/data/alerts.yaml";
    run(&format!("/opt/prometheus/promtool test rules {CASES}"));
    let (alerts, cases, manual) = (read(ALERTS), read(CASES), read("docs/monitoring.md"));
    for name in alerts.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(
            cases.contains(name) && manual.contains(name),
            "{name} lacks a case or a row in the manual"
        );
    }
}

#[test]
fn the_manual_lists_every_metric() {
    let _lab = Lab::shared();
    let look = || webhook::metrics(&webhook::leader());
    let text = until("the leader has counted the jobs", look, |text| {
        text.contains("slurm_injector_jobs")
    });
    let (manual, text) = (read("docs/monitoring.md"), text + &agent::metrics());
    for line in text
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE slurm_injector_"))
    {
        let name = line.split(' ').next().unwrap();
        assert!(
            manual.contains(&format!("| `{name}")),
            "docs/monitoring.md lacks {name}"
        );
    }
}
