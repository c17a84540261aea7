//! The leader's loop: read the pods, read the queue, plan, act. One `squeue` serves any number of pods.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use common::k8s::{Pod, PodState};
use common::slurm::{ClusterInfo, JobPhase};
use kube::Api;
use kube::runtime::watcher;
use tokio::time::{Instant, sleep};

use crate::context::Context;
use crate::inputs::PlanInputs;
use crate::poll::{FAST_POLLING, PollRate, WAITING_PERIOD, WATCHING_PERIOD, shortest_pause, steady_period};
use crate::queue::{Periods, Queue};
use crate::submit::OtherPod;
use crate::tasks::Tasks;
use crate::timeouts::IdleTimes;
use crate::users::{RecentOwners, Submitters, periods, submitters};
use crate::{Reconciler, dispatch, plan, reaper, timeouts};
use runtime::k8s::NodeMap;
use runtime::metrics::METRICS;

pub async fn run(context: Arc<Context>) {
    let reconciler = Arc::new(Reconciler::new(context.clone()));
    let config = watcher::Config::default().labels(Pod::SELECTOR);
    let keep = |pod| Pod::read_own(pod, context.namespace());
    let api = Api::all(context.client.clone());
    let bound = watcher::Config::default().fields("spec.nodeName!=");
    tokio::join!(
        reconciler.pods.follow(api.clone(), config, keep),
        reconciler.others.follow(api, bound.labels(Pod::OTHERS), OtherPod::read),
        dispatch::run(&reconciler),
        rounds(&reconciler)
    );
}

async fn rounds(reconciler: &Arc<Reconciler>) {
    let context = &*reconciler.context;
    let (mut tasks, mut queue) = (Tasks::new(reconciler.clone()), Queue::default());
    let (mut changes, mut changed_at, mut idle_times) =
        (reconciler.pods.changes(), Instant::now(), IdleTimes::default());
    tokio::join!(
        reconciler.pods.filled(),
        context.nodes.filled(),
        context.quotas.filled(),
        context.slurm.logins.filled(),
        context.state.mirror.filled()
    );
    let mut recent = RecentOwners::recall(context, common::now());
    loop {
        tasks.collect();
        changes.mark_unchanged();
        let pods: Vec<_> = reconciler.pods.filled().await.values().cloned().collect();
        let users = submitters(context, &pods);
        recent.update(&pods, &queue, common::now());
        let periods = periods(reconciler, &pods, &users, &recent, &queue);
        let began = Instant::now();
        queue = read_queue(context, queue, &periods).await;
        let poll_rate = act(reconciler, &mut tasks, &mut idle_times, &pods, &users, &queue);
        publish_metrics(&pods, &queue);
        let rest = shortest_pause(&pods);
        drop(pods);

        // A controller that is slow to answer is asked less often.
        sleep(began.elapsed().clamp(rest, Duration::from_secs(2))).await;
        let pause = match poll_rate {
            PollRate::Imminent if changed_at.elapsed() < FAST_POLLING => Duration::ZERO,
            PollRate::Imminent | PollRate::Waiting => WAITING_PERIOD.saturating_sub(rest),
            PollRate::Watching => WATCHING_PERIOD.saturating_sub(rest),
            PollRate::Steady => steady_period(changed_at.elapsed(), context.slurm.budget()).saturating_sub(rest),
        };
        tokio::select! {
            _ = changes.changed() => changed_at = Instant::now(),
            () = reconciler.submitted.notified() => changed_at = Instant::now(),
            () = sleep(pause) => {}
        }
    }
}

async fn read_queue(context: &Context, last: Queue, periods: &Periods) -> Queue {
    let site_user = context.slurm.logins.site_user();
    let before = last.error_for(site_user).cloned();
    let queue = last.read(context, periods).await;
    match queue.error_for(site_user) {
        None => _ = METRICS.queue_read.set(common::now()),
        Some(why) if before.as_ref() != Some(why) => tracing::warn!("Cannot read Slurm's queue: {why}"),
        Some(_) => {}
    }
    queue
}

fn act(
    reconciler: &Reconciler,
    tasks: &mut Tasks,
    idle_times: &mut IdleTimes,
    pods: &[Arc<Pod>],
    users: &Submitters,
    queue: &Queue,
) -> PollRate {
    let (context, flags, now) = (&*reconciler.context, &reconciler.context.flags, common::now());
    let (nodes, snapshot) = (context.nodes.now().unwrap_or_default(), context.slurm.cache.last());
    let without_room = reconciler.checks.lock().without_room();
    let owners = reconciler.owners.lock().clone();
    let blank = ClusterInfo::default();
    let info = snapshot.as_ref().map_or(&blank, |it| &it.info);
    let plan = plan::plan(&PlanInputs {
        now,
        pods,
        queue,
        users,
        nodes: &NodeMap::new(&nodes, info),
        info,
        config: snapshot.as_ref().map(|it| &it.config),
        without_room: &without_room,
        owners: &owners,
        used: &reconciler.occupants(pods).taken_now(),
        on_suspend: flags.on_suspend,
        placement_seconds: flags.placement_timeout.as_secs().try_into().unwrap_or(i32::MAX.into()),
    });
    let mut steps = timeouts::retry_refused(pods, now);
    // While Slurm cannot be asked, it is the outage that keeps pods from starting.
    if queue.error_for(context.slurm.logins.site_user()).is_none() {
        steps.extend(idle_times.look(pods, now, flags.start_timeout, flags.idle_timeout));
    }
    steps.extend(plan.steps);
    let quota_rate = tasks.enforce_quotas(&mut steps, pods, queue);
    tasks.apply(steps, pods, queue.live().count());
    let owners = &context.slurm.owners;
    // A job that waits has no keeper to end it.
    let waiting = queue.live().filter(|job| job.phase() == JobPhase::Waiting);
    waiting.for_each(|job| owners.keep_connection(&job.user));
    let mut orphans = reaper::orphans(pods, queue);
    orphans.retain(|orphan| !owners.is_shut_out(&orphan.job.user));
    let reaping_rate = if orphans.is_empty() {
        PollRate::Steady
    } else {
        PollRate::Waiting
    };
    orphans.retain(|orphan| !queue.is_stale(&orphan.job.user));
    tasks.reap(orphans, pods);
    plan.poll_rate.max(reaping_rate).max(quota_rate)
}

fn publish_metrics(pods: &[Arc<Pod>], queue: &Queue) {
    let (mut jobs, mut held) = (
        HashMap::from([("PENDING", 0), ("RUNNING", 0)]),
        <[HashMap<_, _>; 2]>::default(),
    );
    for job in queue.live() {
        *jobs.entry(job.state.as_ref()).or_default() += 1;
    }
    for pod in pods
        .iter()
        .filter(|pod| pod.annotations.granted && pod.life != PodState::Finished)
    {
        for (held, count) in held
            .iter_mut()
            .zip([pod.request.gpu_count(), pod.request.shard_count()])
        {
            *held.entry(pod.namespace.as_str()).or_default() += i64::try_from(count).unwrap_or(0);
        }
    }
    METRICS.set_leader_gauges(jobs, held);
}
