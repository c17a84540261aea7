//! A service outlives the time limit of its replicas.

use serde_json::Value;
use slurm_injector_tests::*;

/// The names of the pods that a Service would send requests to.
fn ready(lab: &Lab) -> Vec<String> {
    let is_ready = |pod: &&Value| {
        let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
        pod["metadata"]["deletionTimestamp"].is_null()
            && conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
    };
    let pods = items(&lab.path("api/v1", "pods"));
    pods.iter().filter(is_ready).map(|pod| lab.handle(pod).name).collect()
}

#[test]
#[ignore = "make test-long: it outlasts a time limit"]
fn two_replicas_with_a_budget_have_one_ready_throughout_three_minutes_under_a_limit_of_two() {
    let lab = Lab::shared();
    let why = |pod: &str| run(&format!("kubectl slurm -n {} why {pod}", lab.namespace));
    lab.apply(&pod("server").key("time", "2").deployment(2));
    lab.kubectl("create poddisruptionbudget server --selector app=server --min-available 1");
    let first = until("both replicas are Ready", || ready(&lab), |ready| ready.len() == 2);
    until(
        "`why` tells of the renewal to come",
        || why(&first[0]),
        |told| told.contains("is to be renewed before its time limit"),
    );

    throughout(180, "a replica is Ready", || !ready(&lab).is_empty());

    for pod in &first {
        let told = why(pod);
        assert!(told.contains("was renewed, and is deleted"), "{told}");
    }
    let events = lab.events();
    // A replica is kept for a quarter of its time at least.
    assert!((2..=12).contains(&events.matches("SlurmRenewal: ").count()), "{events}");
    assert!(
        !events.contains("SlurmTimeLimit: ") && !events.contains("SlurmRenewalBlocked"),
        "{events}"
    );
}
