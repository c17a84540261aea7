//! Whose jobs the leader lists, and how often.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use common::Epoch;
use common::budget::DEFAULT_GRACE_SECONDS;
use common::k8s::{Pod, PodState};

use super::Reconciler;
use super::poll::{STEADY_PERIOD, WAITING_PERIOD, WATCHING_PERIOD};
use super::queue::{Periods, Queue};
use crate::context::Context;

/// How often the jobs of users with no pod are looked for.
const SWEEP: Duration = Duration::from_secs(60);
/// A submission can still arrive this long after its pod has gone.
const LATE_JOB: Epoch = 150;
/// For how long a user whose jobs cannot be listed is tried, since the account may have been deleted.
const LONGEST_SWEEP: Epoch = 3600;
/// A new leader looks for the jobs of the users whom pods have needed in this time.
const LOOK_BACK: Epoch = 31 * 86_400;

/// The users who had a pod or a job, each with the last time that they did, until a later listing has shown none.
#[derive(Debug)]
pub struct RecentOwners(HashMap<String, Epoch>);

impl RecentOwners {
    pub fn recall(context: &Context, now: Epoch) -> Self {
        let users = context.slurm.owners.used_since(now - LOOK_BACK);
        Self(users.into_iter().map(|user| (user, now)).collect())
    }

    pub fn update(&mut self, pods: &[Arc<Pod>], queue: &Queue, now: Epoch) {
        let live = pods.iter().filter(|pod| pod.life != PodState::Finished);
        let mut users: HashSet<_> = live.filter_map(|pod| pod.request.user.as_ref()).collect();
        // The queue forgets a user's jobs at the first listing that fails.
        users.extend(queue.live().map(|job| &job.user));
        self.0.extend(users.into_iter().map(|user| (user.clone(), now)));
        self.0.retain(|user, last| {
            let wait = if queue.error_for(user).is_some() {
                LONGEST_SWEEP
            } else {
                LATE_JOB
            };
            queue.listed_at(user).is_none_or(|at| at < *last + wait)
        });
    }
}

pub type Submitters = HashMap<String, Result<String, String>>;

pub fn submitters(context: &Context, pods: &[Arc<Pod>]) -> Submitters {
    let namespaces: BTreeSet<_> = pods.iter().map(|pod| &pod.namespace).collect();
    let user = |namespace| {
        context
            .slurm
            .submitter(namespace)
            .map(|own| own.user)
            .map_err(|why| format!("{why:#}"))
    };
    namespaces
        .into_iter()
        .map(|namespace| (namespace.clone(), user(namespace)))
        .collect()
}

/// How often each user's jobs are worth a look. A user who had a job at the last look stays, even with no pod or key.
pub fn periods(
    reconciler: &Reconciler,
    pods: &[Arc<Pod>],
    users: &Submitters,
    recent: &RecentOwners,
    last: &Queue,
) -> Periods {
    let (logins, mut periods) = (&reconciler.context.slurm.logins, Periods::new());
    let mut need = |user: &str, period: Duration| {
        let seconds = period.as_secs().cast_signed();
        match periods.get_mut(user) {
            Some(known) => *known = seconds.min(*known),
            None => _ = periods.insert(user.to_owned(), seconds),
        }
    };
    need(logins.site_user(), Duration::ZERO);
    for pod in pods.iter().filter(|pod| pod.life != PodState::Finished) {
        if let Some(user) = pod.slurm_user().or_else(|| users.get(&pod.namespace)?.as_ref().ok()) {
            let may_stop_early = pod.asked_grace_seconds() > DEFAULT_GRACE_SECONDS;
            let period = if may_stop_early { WATCHING_PERIOD } else { STEADY_PERIOD };
            // A little less, so that a round that comes early does not miss it.
            let is_steady = pod.is_active() && pod.annotations.granted;
            need(
                user,
                if is_steady {
                    period - WAITING_PERIOD
                } else {
                    Duration::ZERO
                },
            );
        }
    }
    let owners: HashSet<_> = pods
        .iter()
        .filter(|pod| pod.is_active())
        .filter_map(|pod| pod.job_key())
        .collect();
    for job in last.live().filter(|job| !owners.contains(job.name.owner.as_str())) {
        need(&job.user, Duration::ZERO);
    }
    recent.0.keys().for_each(|user| need(user, SWEEP));
    let (current, mut kept) = (logins.all_own(), reconciler.own_accounts.lock());
    current.iter().for_each(|login| need(&login.user, SWEEP));
    kept.retain(|old| !current.contains(old) && periods.contains_key(&old.user));
    kept.splice(..0, current);
    periods
}

#[cfg(test)]
mod tests {
    use common::slurm::Job;

    use super::*;

    #[test]
    fn a_user_whose_job_outlasts_its_pod_is_kept_until_a_listing_shows_none() {
        let held = Job::parse_list("x\n7x|PENDING|carol|N/A|N/A|N/A||a.k8s-i.uid|JobHeldUser|");
        assert_eq!(held.len(), 1);
        let (mut recent, mut queue) = (RecentOwners([("carol".to_owned(), 0)].into()), Queue::default());
        for (now, list, is_kept) in [
            (1000, Ok(held), true),
            (1200, Err("RPC rate limit exceeded".to_owned()), true),
            (1300, Ok(Vec::new()), false),
        ] {
            queue = queue.next([("carol".to_owned(), list)], now);
            recent.update(&[], &queue, now);
            assert_eq!(recent.0.contains_key("carol"), is_kept, "at {now} s");
        }
    }
}
