//! Runs the steps that tell when jobs' Prologs are over.

use common::slurm::reply::Answer;

use crate::Reconciler;
use crate::prolog::Batch;

/// Only a job's owner can run a step in it.
pub async fn await_prologs(reconciler: &Reconciler, user: &str, batch: Batch) -> anyhow::Result<()> {
    let slurm = &reconciler.context.slurm;
    let script = slurm
        .script()
        .await_prologs(batch.iter().map(|((id, _), nodes)| (*id, *nodes)));
    let answers = match user == slurm.logins.site_user() {
        // It takes its time, so it leaves the connection for urgent work alone.
        true => slurm.site_pool()?.run(script).await.map_err(Into::into),
        false => reconciler.ask_as(user, script).await,
    };
    let mut has_failed = false;
    for (run @ (id, _), _) in batch {
        let code = match &answers {
            Ok(answers) => answers.find(&format!("prolog {id}")).map(|Answer { code, .. }| *code),
            Err(_) => Some(1),
        };
        if let Some(code) = code.or(answers.iter().all(|it| it.0.is_empty()).then_some(1)) {
            has_failed |= code != 0;
            reconciler.prologs.lock().record(run, code, common::now());
        }
    }
    match has_failed {
        true => tokio::time::sleep(std::time::Duration::from_secs(1)).await,
        false => reconciler.submitted.notify_one(),
    }
    answers.map(drop)
}
