//! Decides when a pod is signalled and killed. No I/O and no clock.

use std::time::Duration;

use common::api::agent::{GrantedJob, News};
use common::budget::Budget;
use tokio::time::Instant;

/// For how long a gang's job may have no process on one of its nodes. Its keepers are started again in that time.
const KEEPER_RESTART: Duration = Duration::from_secs(10);
/// A job that started this long before the end was seen may still have been given the pod's GPUs.
const SUCCESSOR_LEAD: Duration = Duration::from_secs(5);

/// What the node shows of the job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JobState {
    /// It has no keeper here, and may yet be running.
    Unsure,
    Running,
    /// Its keeper has known for this long that it is over.
    Ending(Duration),
    /// Its keeper has exited, or it has no process here.
    Gone,
}

#[derive(Debug, Clone, Copy)]
pub struct Facts {
    pub job: JobState,
    /// At the last look. Slurm kills such a job outright, and nothing could start its keeper again.
    pub was_suspended: bool,
    /// Another job has started on its GPUs.
    pub has_successor: bool,
    pub apps_run: bool,
    /// Any of the user's other containers: init, sidecar or ephemeral.
    pub others_run: bool,
    /// A container runs that the shim lets start only once it has found the keeper.
    pub has_passed_gate: bool,
    pub shim_listens: bool,
    /// The app may run without our seeing it, so the kubelet must stop it.
    pub is_opaque: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    TerminateApps,
    TerminateOthers,
    /// All of the user's containers.
    Kill,
    /// The shim and the sandbox too.
    KillPod,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Nothing shows that the job has run here.
    Waiting,
    Running,
    Missing {
        since: Instant,
    },
    /// The app has had SIGTERM, and the job still runs.
    Saving {
        last_told: Action,
    },
    Stopping {
        ended: Instant,
        last_told: Action,
    },
    Stopped {
        ended: Instant,
        idle_since: Instant,
        news: News,
    },
    Killed {
        news: News,
    },
}

#[derive(Debug)]
pub struct Lifecycle {
    phase: Phase,
    grace: Duration,
    /// As much of it as is left after the job's end.
    grace_after_end: Duration,
    /// When the pod was asked to stop, if that was before its job's end.
    asked_at: Option<Instant>,
    /// After the end, when nothing of the pod may be left.
    last_moment: Duration,
    keeper_restart: Duration,
}

impl Lifecycle {
    pub fn new(job: &GrantedJob) -> Self {
        let budget = Budget {
            kill_wait: job.kill_wait_seconds.try_into().unwrap_or(0),
        };
        let capped = Duration::from_secs(job.capped_grace_seconds.unwrap_or(job.grace_seconds));
        Self {
            phase: Phase::Waiting,
            grace: Duration::from_secs(job.grace_seconds),
            grace_after_end: budget.agent_kills_app(capped),
            asked_at: None,
            last_moment: budget.agent_kills_pod(),
            keeper_restart: if job.has_several_nodes {
                KEEPER_RESTART
            } else {
                Duration::ZERO
            },
        }
    }

    pub fn is_running(&self) -> bool {
        self.phase == Phase::Running && self.asked_at.is_none()
    }

    /// The app is to have its SIGTERM now, and its whole grace period for as long as the job runs.
    pub fn stop_early(&mut self, now: Instant) {
        if !self.is_over() {
            self.asked_at.get_or_insert(now);
        }
    }

    pub fn is_over(&self) -> bool {
        self.end_news().is_some()
    }

    /// The pod is being stopped, or has been asked to.
    pub fn is_ending(&self) -> bool {
        self.is_over() || self.asked_at.is_some()
    }

    /// For the shim, once the pod is being stopped.
    pub fn end_news(&self) -> Option<News> {
        match self.phase {
            Phase::Waiting | Phase::Running | Phase::Missing { .. } => None,
            Phase::Saving { .. } | Phase::Stopping { .. } => Some(News::Stopping),
            Phase::Stopped { news, .. } | Phase::Killed { news } => Some(news),
        }
    }

    /// How young a job must be to count as a successor, while one would matter. A job's owner can make it name any
    /// GPUs, so it counts only against a job that is over or has no process here.
    /// Slurm starts none on a node while it waits for one.
    pub fn successor_age(&self, now: Instant) -> Option<Duration> {
        match self.phase {
            Phase::Missing { since } | Phase::Stopping { ended: since, .. } => Some(now - since + SUCCESSOR_LEAD),
            _ => None,
        }
    }

    pub fn step(&mut self, facts: Facts, now: Instant) -> Option<Action> {
        let users_run = facts.apps_run || facts.others_run;
        match (self.phase, facts.job) {
            (Phase::Stopping { ended, last_told }, _) => {
                return self.go_on_stopping(facts, Some(ended), last_told, now);
            }
            (Phase::Saving { last_told }, job) => {
                let ended = match job {
                    JobState::Running => None,
                    JobState::Ending(age) => Some(now.checked_sub(age).unwrap_or(now)),
                    JobState::Unsure | JobState::Gone => Some(now),
                };
                return self.go_on_stopping(facts, ended, last_told, now);
            }
            // It was created while the runtime could not ask us.
            (Phase::Stopped { .. } | Phase::Killed { .. }, _) if users_run => return Some(Action::Kill),
            (
                Phase::Stopped {
                    ended,
                    idle_since,
                    news,
                },
                job,
            ) => {
                let is_busy = facts.shim_listens || (facts.is_opaque && matches!(job, JobState::Ending(_)));
                let idle_since = if is_busy { now } else { idle_since };
                let is_late = matches!(job, JobState::Ending(_)) && now - ended >= self.last_moment;
                if is_late || now - idle_since >= Budget::CLEANUP_TIME {
                    self.phase = Phase::Killed { news };
                    return Some(Action::KillPod);
                }
                self.phase = Phase::Stopped {
                    ended,
                    idle_since,
                    news,
                };
            }
            (Phase::Killed { .. }, _) => {}
            (_, JobState::Running) if self.asked_at.is_some() => return self.end(facts, None, now),
            (_, JobState::Running) => self.phase = Phase::Running,
            (_, JobState::Ending(age)) => return self.end(facts, Some(now.checked_sub(age).unwrap_or(now)), now),
            (_, JobState::Unsure | JobState::Gone) if facts.was_suspended => return self.end(facts, Some(now), now),
            // The grant can come before the batch script.
            (Phase::Waiting, JobState::Gone) if !facts.has_passed_gate => {}
            (Phase::Waiting, JobState::Unsure) => {}
            (Phase::Missing { since }, JobState::Gone) => {
                if facts.has_successor || now - since >= self.keeper_restart {
                    return self.end(facts, Some(since), now);
                }
            }
            (_, JobState::Gone) if self.keeper_restart.is_zero() => return self.end(facts, Some(now), now),
            (Phase::Waiting | Phase::Running | Phase::Missing { .. }, _) => self.phase = Phase::Missing { since: now },
        }
        None
    }

    /// `ended` is when the job did, if it has.
    fn end(&mut self, facts: Facts, ended: Option<Instant>, now: Instant) -> Option<Action> {
        match facts {
            Facts { apps_run: true, .. } => self.tell(Action::TerminateApps, ended),
            Facts { others_run: true, .. } => self.tell(Action::TerminateOthers, ended),
            _ => self.finish(News::Ended, ended, now),
        }
    }

    /// Sidecars get their SIGTERM after the apps have gone, as from the kubelet.
    fn go_on_stopping(
        &mut self,
        facts: Facts,
        ended: Option<Instant>,
        last_told: Action,
        now: Instant,
    ) -> Option<Action> {
        let slurm_waits = matches!(facts.job, JobState::Ending(_) | JobState::Running) && !facts.has_successor;
        let is_out_of_time = ended.is_some_and(|ended| !slurm_waits || now - ended >= self.grace_after_end)
            || self.asked_at.is_some_and(|asked| now - asked >= self.grace);
        match (facts.apps_run, facts.others_run) {
            (false, false) => self.finish(News::Stopped, ended, now),
            _ if is_out_of_time || last_told == Action::Kill => self.tell(Action::Kill, ended),
            (false, true) if last_told == Action::TerminateApps => self.tell(Action::TerminateOthers, ended),
            _ => self.tell(last_told, ended).and(None),
        }
    }

    fn tell(&mut self, last_told: Action, ended: Option<Instant>) -> Option<Action> {
        self.phase = ended.map_or(Phase::Saving { last_told }, |ended| Phase::Stopping {
            ended,
            last_told,
        });
        Some(last_told)
    }

    fn finish(&mut self, news: News, ended: Option<Instant>, now: Instant) -> Option<Action> {
        self.phase = Phase::Stopped {
            ended: ended.unwrap_or(now),
            idle_since: now,
            news,
        };
        None
    }
}

#[cfg(test)]
mod tests {
    use super::Action::*;
    use super::JobState::*;
    use super::*;

    const RUNS: Facts = Facts {
        job: Running,
        was_suspended: false,
        has_successor: false,
        apps_run: true,
        others_run: false,
        has_passed_gate: true,
        shim_listens: true,
        is_opaque: false,
    };
    const ENDING: Facts = Facts {
        job: Ending(Duration::ZERO),
        ..RUNS
    };
    const GONE: Facts = Facts { job: Gone, ..RUNS };

    /// The actions for these facts, each at its second, under a `KillWait` of 30 s.
    fn actions(grace_seconds: u64, has_several_nodes: bool, history: &[(u64, Facts)]) -> Vec<(u64, Action)> {
        let job = GrantedJob {
            kill_wait_seconds: 30,
            grace_seconds,
            has_several_nodes,
            ..GrantedJob::default()
        };
        let (mut lifecycle, start) = (Lifecycle::new(&job), Instant::now());
        let step = |(second, facts): &(u64, Facts)| {
            Some((*second, lifecycle.step(*facts, start + Duration::from_secs(*second))?))
        };
        history.iter().filter_map(step).collect()
    }

    #[test]
    fn an_app_gets_one_sigterm_and_its_grace_period_as_far_as_kill_wait_allows() {
        let history = [0, 1, 9, 10, 24, 25].map(|second| (second, ENDING));
        assert_eq!(actions(10, false, &history)[..2], [(0, TerminateApps), (10, Kill)]);
        assert_eq!(actions(3600, false, &history), [(0, TerminateApps), (25, Kill)]);
    }

    #[test]
    fn an_early_stop_gives_the_whole_grace_period_and_one_sigterm_unless_the_job_ends_first() {
        let stopped_early = |history: &[(u64, Facts)]| {
            let job = GrantedJob {
                kill_wait_seconds: 30,
                grace_seconds: 100,
                ..GrantedJob::default()
            };
            let (mut lifecycle, start) = (Lifecycle::new(&job), Instant::now());
            lifecycle.stop_early(start);
            let step = |(second, facts): &(u64, Facts)| {
                Some((*second, lifecycle.step(*facts, start + Duration::from_secs(*second))?))
            };
            Vec::from_iter([(0, RUNS)].iter().chain(history).filter_map(step))
        };
        let killed_at = |second| [(0, TerminateApps), (second, Kill)];
        assert_eq!(stopped_early(&[(99, RUNS), (100, RUNS)]), killed_at(100));
        assert_eq!(
            stopped_early(&[(10, ENDING), (34, ENDING), (35, ENDING)]),
            killed_at(35)
        );
        assert_eq!(
            stopped_early(&[(90, ENDING), (99, ENDING), (100, ENDING)]),
            killed_at(100)
        );
        assert_eq!(stopped_early(&[(10, GONE)]), killed_at(10));
    }

    #[test]
    fn a_new_agent_counts_from_the_end_and_not_from_its_own_start() {
        let late = Facts {
            job: Ending(Duration::from_secs(24)),
            ..RUNS
        };
        assert_eq!(
            actions(30, false, &[(0, late), (1, late)]),
            [(0, TerminateApps), (1, Kill)]
        );
    }

    #[test]
    fn a_sidecar_outlasts_the_app() {
        let both = Facts {
            others_run: true,
            ..ENDING
        };
        let alone = Facts {
            apps_run: false,
            ..both
        };
        let history = [(0, both), (1, both), (2, alone), (3, alone)];
        assert_eq!(actions(20, false, &history), [(0, TerminateApps), (2, TerminateOthers)]);
    }

    #[test]
    fn where_slurm_does_not_wait_neither_does_the_agent() {
        let succeeded = Facts {
            has_successor: true,
            ..ENDING
        };
        for next in [GONE, succeeded] {
            assert_eq!(
                actions(20, false, &[(0, ENDING), (1, next)]),
                [(0, TerminateApps), (1, Kill)]
            );
        }
        assert_eq!(
            actions(20, false, &[(0, RUNS), (1, GONE), (1, GONE)]),
            [(1, TerminateApps), (1, Kill)]
        );
    }

    #[test]
    fn what_another_job_says_of_its_gpus_does_nothing_to_a_job_that_has_processes() {
        for job in [Running, Unsure] {
            let claimed = Facts {
                job,
                has_successor: true,
                ..RUNS
            };
            assert_eq!(
                actions(20, true, &[(0, RUNS), (1, claimed), (2, claimed), (3, claimed)]),
                []
            );
        }
    }

    #[test]
    fn a_new_agent_stops_an_init_container_whose_job_has_gone() {
        let init = Facts {
            apps_run: false,
            others_run: true,
            ..GONE
        };
        assert_eq!(
            actions(20, false, &[(0, init), (0, init)]),
            [(0, TerminateOthers), (0, Kill)]
        );
    }

    #[test]
    fn a_job_that_cannot_be_seen_or_has_yet_to_start_is_not_gone() {
        let unsure = Facts { job: Unsure, ..RUNS };
        let early = Facts {
            apps_run: false,
            has_passed_gate: false,
            others_run: true,
            ..GONE
        };
        for facts in [unsure, early] {
            assert_eq!(actions(20, false, &[(0, facts), (600, facts)]), []);
        }
        assert_eq!(actions(20, true, &[(0, RUNS), (1, unsure), (600, unsure)]), []);
    }

    #[test]
    fn a_gangs_keeper_may_come_back_unless_the_gpus_are_taken() {
        assert_eq!(
            actions(20, true, &[(0, RUNS), (1, GONE), (9, GONE), (10, RUNS), (11, GONE)]),
            []
        );
        assert_eq!(
            actions(20, true, &[(0, RUNS), (1, GONE), (11, GONE)]),
            [(11, TerminateApps)]
        );
        let taken = Facts {
            has_successor: true,
            ..GONE
        };
        let history = [(0, RUNS), (1, GONE), (2, taken), (2, taken)];
        assert_eq!(actions(20, true, &history), [(2, TerminateApps), (2, Kill)]);
    }

    #[test]
    fn no_keeper_comes_back_to_a_gang_that_was_suspended() {
        let unsure = Facts { job: Unsure, ..RUNS };
        let killed = Facts {
            was_suspended: true,
            ..unsure
        };
        let history = [(0, RUNS), (1, killed), (1, unsure)];
        assert_eq!(actions(20, true, &history), [(1, TerminateApps), (1, Kill)]);
    }

    #[test]
    fn an_app_that_cannot_be_seen_is_left_to_the_kubelet_for_as_long_as_slurm_waits() {
        let unseen = Facts {
            apps_run: false,
            shim_listens: false,
            is_opaque: true,
            ..ENDING
        };
        let history = [0, 10, 27, 28].map(|second| (second, unseen));
        assert_eq!(actions(20, false, &history), [(28, KillPod)]);
    }

    #[test]
    fn the_shim_is_killed_once_after_it_has_reported_or_just_before_kill_wait() {
        let reporting = Facts {
            apps_run: false,
            ..ENDING
        };
        let done = Facts {
            shim_listens: false,
            ..reporting
        };
        let history = [
            (0, reporting),
            (5, reporting),
            (9, done),
            (10, done),
            (11, done),
            (12, ENDING),
        ];
        assert_eq!(actions(20, false, &history), [(10, KillPod), (12, Kill)]);
        assert_eq!(
            actions(20, false, &[0, 27, 28].map(|second| (second, reporting))),
            [(28, KillPod)]
        );
    }
}
