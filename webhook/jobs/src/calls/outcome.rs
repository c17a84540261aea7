//! Tells a shim that has had SIGTERM how its pod ended. Only the API server knows that.

use std::time::Duration;

use admission::podspec::operators;
use common::api::{Cause, Outcome};
use common::k8s::Pod;
use tokio::time::{Instant, sleep};

use super::caller::Caller;
use crate::context::Context;
use runtime::http::Rejection;
use runtime::k8s::read_owner;

/// The kubelet reports a container's exit at the same time as it stops the shim, and a busy one takes a while.
const TIMEOUT: Duration = Duration::from_millis(2500);
const PAUSE: Duration = Duration::from_millis(30);

pub async fn find(context: &Context, caller: &Caller, mut pod: Pod) -> Result<Option<Outcome>, Rejection> {
    let start = Instant::now();
    while pod.is_active() && !pod.restarts_always && start.elapsed() < TIMEOUT {
        sleep(PAUSE.max(start.elapsed() / 4)).await;
        pod = caller.pod(context).await?;
    }
    Ok(match &pod.annotations.stopped {
        Some(reason) => Outcome::of_early_stop(reason, common::now()),
        None if pod.outcome.is_some() => pod.outcome,
        None => of_owner(context, &pod).await,
    })
}

/// An MPI worker or a Ray pod never exits. Its operator deletes it once the work has succeeded.
async fn of_owner(context: &Context, pod: &Pod) -> Option<Outcome> {
    let name = pod.request.ends_with.as_ref().filter(|_| !pod.is_active())?;
    let object = read_owner(&context.client, &pod.namespace, name).await.ok()?;
    operators::has_succeeded(&object).then(|| Outcome {
        at: common::now(),
        code: 0,
        cause: Cause::Exited,
    })
}
