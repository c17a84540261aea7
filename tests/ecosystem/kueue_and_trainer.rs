//! A TrainJob in Kueue's queue. Kueue, Trainer, JobSet and we all write to it or to what it makes.

use serde_json::json;
use slurm_injector_tests::*;

use crate::kueue::{evict_and_admit_again, open_queue};
use crate::objects::*;
use crate::trainer::{await_gang, labelled_on_top};

#[test]
fn a_train_job_is_one_gang_before_and_after_an_eviction() {
    let lab = Lab::both_nodes();
    open_queue(&lab, 8, json!({ "nodeLabels": { "kubernetes.io/os": "linux" } }));
    let mut train = labelled_on_top();
    train["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = "research".into();
    submit(&lab, &train);
    let first = await_gang(&lab).1;
    evict_and_admit_again(&lab);
    let (members, second) = await_gang(&lab);
    assert_ne!(second, first);
    members.iter().for_each(|member| member.finish(&lab));
    await_condition(&lab, "trainjob/train", "Complete");
}
