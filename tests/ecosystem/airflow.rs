//! Airflow's `KubernetesPodOperator`. Airflow runs on the login host.

use serde_json::json;
use slurm_injector_tests::*;

use crate::manual::*;
use crate::members::*;

/// Runs the recipe's DAG once with this pod template, while the test does something. Gives Airflow's log.
fn run_dag(lab: &Lab, template: &str, meanwhile: impl FnOnce()) -> Result<String, String> {
    let dags = state_dir().join(&lab.namespace);
    std::fs::create_dir(&dags).unwrap();
    std::fs::write(dags.join("gpu-pod.yaml"), template).unwrap();
    std::fs::write(dags.join("train.py"), block("Airflow", "python")).unwrap();
    let namespace = &lab.namespace;
    let connection = json!({ "conn_type": "kubernetes", "extra": { "namespace": namespace, "in_cluster": false } });
    let script = format!(
        "export AIRFLOW_HOME=/tmp/airflow AIRFLOW__CORE__LOAD_EXAMPLES=false AIRFLOW__CORE__DAGS_FOLDER=/lab/{namespace}
        export AIRFLOW_CONN_KUBERNETES_DEFAULT='{connection}'
        airflow() {{ timeout 300 /lab/ecosystem/python/bin/python -m airflow \"$@\" 2>&1; }}
        [ -e /tmp/airflow/airflow.db ] || airflow db migrate
        airflow dags test train"
    );
    std::thread::scope(|scope| {
        let airflow = scope.spawn(in_this_lab(|| try_run(&script)));
        meanwhile();
        airflow.join().unwrap()
    })
}

/// The recipe's template, with a task that works until it is stopped.
fn lasting_template() -> String {
    let mut pod = recipe("Airflow");
    pod["spec"]["containers"][0]["command"] = json!(["app"]);
    pod.to_string()
}

#[test]
fn the_recipe_as_written_waits_for_a_gpu_and_succeeds() {
    let lab = Lab::both_nodes();
    let batch = ["node1", "node2"].map(|node| lab.occupy(node, 4));
    let mut job = 0;
    let log = run_dag(&lab, &block("Airflow", "yaml"), || {
        job = await_queued(&lab);
        scancel(batch[0]);
    });
    let log = log.unwrap();
    assert!(log.contains("GPU 0"), "{log}");
    assert_eq!(final_state(job), "COMPLETED");
}

#[test]
fn the_task_fails_on_scancel() {
    let lab = Lab::both_nodes();
    let log = run_dag(&lab, &lasting_template(), || scancel(await_members(&lab, 1)[0].job)).unwrap_err();
    assert!(log.contains("returned a failure"), "{log}");
    await_members(&lab, 0);
}

#[test]
fn the_task_fails_when_its_pod_is_deleted() {
    let lab = Lab::both_nodes();
    let log = run_dag(&lab, &lasting_template(), || await_members(&lab, 1)[0].pod.delete()).unwrap_err();
    assert!(log.contains("state=failed"), "{log}");
    await_members(&lab, 0);
}
