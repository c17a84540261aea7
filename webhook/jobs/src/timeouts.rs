//! Ends jobs that hold devices for no work, and has refused pods tried again. No I/O and no clock.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use common::Epoch;
use common::api::{Reason, StopReason};
use common::budget::seconds;
use common::k8s::{Pod, PodState, Progress};
use common::slurm::JobState;
use common::units::duration;

use super::step::Step;
use super::stop::{Action, Method, Stop};

/// After so long a run the kubelet forgets a container's crashes, and so do we.
const HEALTHY_RUN: Duration = Duration::from_secs(600);
/// The most that one look counts for. In a longer gap nothing could be done for the pod.
const LONGEST_LOOK: Epoch = 30;
const RETRY_REFUSED_SECONDS: Epoch = 60;

/// The time that each pod has held a running job with no work. A new leader starts from 0.
#[derive(Debug, Default)]
pub struct IdleTimes {
    looked_at: Option<Epoch>,
    by_pod: HashMap<String, (StopReason, Duration)>,
}

impl IdleTimes {
    /// Counts the time since the last look, and stops the pods of each job that is past a timeout. 0 is no timeout.
    pub fn look(
        &mut self,
        pods: &[Arc<Pod>],
        now: Epoch,
        start_timeout: Duration,
        idle_timeout: Duration,
    ) -> Vec<Step> {
        let passed = self
            .looked_at
            .replace(now)
            .map_or(0, |last| (now - last).clamp(0, LONGEST_LOOK));
        let (mut before, mut late) = (std::mem::take(&mut self.by_pod), HashMap::new());
        for pod in pods
            .iter()
            .filter(|pod| pod.is_active() && pod.annotations.state == Some(JobState::Running))
        {
            let before = before.remove(&pod.uid);
            let (reason, timeout) = match pod.progress {
                Progress::Waiting | Progress::Stuck(_) => (StopReason::StartTimeout, start_timeout),
                Progress::Crashed => (StopReason::IdleTimeout, idle_timeout),
                Progress::Running { since } if seconds(now - since) >= idle_timeout.min(HEALTHY_RUN) => continue,
                Progress::Running { .. } | Progress::Preparing => {
                    self.by_pod.extend(before.map(|before| (pod.uid.clone(), before)));
                    continue;
                }
            };
            let so_far = before.filter(|(before, _)| *before == reason);
            let idle = so_far.map_or(Duration::ZERO, |(_, idle)| idle + seconds(passed));
            self.by_pod.insert(pod.uid.clone(), (reason, idle));
            if !timeout.is_zero() && idle >= timeout {
                late.insert(pod.job_key(), Stop::new(reason, describe(pod, timeout)));
            }
        }
        let stop = |pod: &Arc<Pod>| {
            let why = late.get(&pod.job_key())?.clone();
            Some(Step::Stop(pod.clone(), Action::usual(pod, why)))
        };
        pods.iter().filter(|pod| pod.is_active()).filter_map(stop).collect()
    }
}

fn describe(pod: &Pod, timeout: Duration) -> String {
    let (job, name, timeout) = (
        pod.annotations.job.unwrap_or_default(),
        &pod.name,
        duration::display(timeout),
    );
    let why = match (&pod.progress, &pod.annotations.reason) {
        (Progress::Crashed, _) => {
            return format!("Slurm job {job} was released, since pod {name} kept crashing for {timeout}");
        }
        (Progress::Stuck(why), _) | (_, Some(Reason { message: why, .. })) => why,
        _ if !pod.shim_runs => "its shim is not running",
        _ => "its shim cannot start a step in the job, and its log says why",
    };
    format!("Slurm job {job} was released, since pod {name} did not start in {timeout}: {why}")
}

/// Deletes one refused pod of each controller a minute, and all of them once a later pod has had its grant.
pub fn retry_refused(pods: &[Arc<Pod>], now: Epoch) -> Vec<Step> {
    let is_parked = |pod: &&&Arc<Pod>| {
        pod.life == PodState::Live
            && Stop::recorded(pod).is_some_and(|why| Action::usual(pod, why).method == Method::MarkOnly)
    };
    let is_being_replaced =
        |pod: &Pod| pod.life == PodState::Ending && pod.annotations.stopped.is_some() && !pod.annotations.granted;
    let mut by_controller: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for pod in pods
        .iter()
        .filter(|pod| pod.restarts_always && pod.controller.is_some())
    {
        by_controller.entry(&pod.controller).or_default().push(pod);
    }
    let mut steps = Vec::new();
    for mut siblings in by_controller.into_values() {
        siblings.sort_by_key(|pod| pod.created);
        let last_granted = siblings
            .iter()
            .rfind(|pod| pod.annotations.granted && pod.is_active())
            .map(|pod| pod.created);
        let is_due = siblings
            .iter()
            .all(|pod| !is_being_replaced(pod) && now >= pod.created + RETRY_REFUSED_SECONDS);
        let parked = siblings.iter().filter(is_parked).enumerate();
        let retried = parked.filter(|(place, pod)| (*place == 0 && is_due) || last_granted > Some(pod.created));
        steps.extend(retried.map(|(_, pod)| Step::Delete((*pod).clone())));
    }
    steps
}

#[cfg(test)]
mod tests {
    use common::k8s::Annotations;

    use super::*;

    /// The minute at which a pod that goes through these is stopped, with a look every 10 s.
    fn stopped_at(idle_timeout: u64, progress_at: impl Fn(Epoch) -> Progress) -> Option<(Epoch, StopReason)> {
        let mut times = IdleTimes::default();
        (0..7200).step_by(10).find_map(|now| {
            let annotations = Annotations {
                state: Some("RUNNING".into()),
                ..Annotations::default()
            };
            let pod = Pod {
                annotations,
                progress: progress_at(now),
                ..Pod::default()
            };
            match times
                .look(
                    &[pod.into()],
                    now,
                    Duration::from_mins(30),
                    Duration::from_mins(idle_timeout),
                )
                .pop()?
            {
                Step::Stop(_, stop) => Some((now / 60, stop.why.reason)),
                step => panic!("{step:?}"),
            }
        })
    }

    #[test]
    fn the_start_timeout_stands_still_while_an_image_is_pulled() {
        assert_eq!(
            stopped_at(0, |_| Progress::Waiting),
            Some((30, StopReason::StartTimeout))
        );
        assert_eq!(stopped_at(0, |_| Progress::Preparing), None);
        let pulled = |now| match now / 60 {
            10..50 => Progress::Preparing,
            _ => Progress::Stuck(String::new()),
        };
        assert_eq!(stopped_at(0, pulled), Some((70, StopReason::StartTimeout)));
    }

    #[test]
    fn crashes_add_up_only_with_an_idle_timeout_and_until_a_healthy_run() {
        let runs_for = |run: Epoch| {
            move |now: Epoch| match now % (run + 60) {
                age if age < run => Progress::Running { since: now - age },
                _ => Progress::Crashed,
            }
        };
        assert_eq!(stopped_at(0, runs_for(10)), None);
        assert_eq!(stopped_at(5, runs_for(10)), Some((6, StopReason::IdleTimeout)));
        assert_eq!(stopped_at(5, runs_for(400)), None);
    }

    #[test]
    fn by_default_a_crash_loop_ends_and_an_app_that_restarts_now_and_then_does_not() {
        let flags = common::flags::parse::<crate::JobFlags>(&[]).unwrap();
        // The kubelet's back-off doubles from 10 s to 5 minutes.
        let runs_for = |run: Epoch| {
            move |now: Epoch| {
                let (mut since, mut pause) = (0, 10);
                while now >= since + run + pause {
                    (since, pause) = (since + run + pause, (2 * pause).min(300));
                }
                match now < since + run {
                    true => Progress::Running { since },
                    false => Progress::Crashed,
                }
            }
        };
        let minute = |run| Some(stopped_at(flags.idle_timeout.as_secs() / 60, runs_for(run))?.0);
        assert_eq!([1, 60, 620].map(minute), [Some(30), Some(40), None]);
    }

    #[test]
    fn one_refused_pod_is_tried_a_minute_and_all_once_that_works() {
        let pod = |created, granted: bool| {
            let annotations = Annotations {
                granted,
                stopped: (!granted).then(|| "Refused".into()),
                ..Annotations::default()
            };
            Arc::new(Pod {
                created,
                annotations,
                restarts_always: true,
                controller: Some("set".into()),
                ..Pod::default()
            })
        };
        let deleted = |pods: &[Arc<Pod>], now| retry_refused(pods, now).len();
        let parked = [pod(0, true), pod(1, false), pod(2, false)];
        assert_eq!([deleted(&parked, 61), deleted(&parked, 62)], [0, 1]);
        assert_eq!(deleted(&[&parked[..], &[pod(70, true)]].concat(), 71), 2);
    }
}
