use super::*;

const OPENED: Input = Input::Opened {
    may_submit: true,
    stop_on_suspend: true,
};
const LIMIT: Epoch = 1000;

fn answer(tag: &str, code: i32, text: &str) -> Input {
    Input::Heard(Message::Answer(Answer {
        tag: tag.into(),
        code,
        text: text.into(),
    }))
}

fn listed(state: &str) -> Input {
    answer(
        "jobs",
        0,
        &format!("x\n42x|{state}|k8s|1|{LIMIT}|N/A|node1|a.k8s-i.uid|None|"),
    )
}

fn granted() -> Input {
    Input::Tick(Annotations {
        job: Some(42),
        granted: Some("2 GPUs".into()),
        ..Annotations::default()
    })
}

fn holding() -> JobTracker {
    let mut tracker = JobTracker::new(Record::default(), false, 0);
    assert_eq!(tracker.step(OPENED, 0), [Action::Send(SessionCommand::Submit)]);
    assert!(!tracker.step(listed("RUNNING"), 0).contains(&Action::OpenGate));
    assert_eq!(tracker.step(granted(), 0), [Action::Send(SessionCommand::Attach)]);
    assert!(
        tracker
            .step(Input::Heard(Message::Attached { blind: false }), 0)
            .contains(&Action::OpenGate)
    );
    tracker
}

fn ending(actions: &[Action]) -> Option<&str> {
    actions.iter().find_map(|action| match action {
        Action::Log(line) => line.strip_suffix(". Stopping the pod."),
        _ => None,
    })
}

#[test]
fn a_shim_with_a_job_on_record_never_submits() {
    let mut restarted = JobTracker::new(holding().record, false, 0);
    assert_eq!(restarted.step(OPENED, 0), [Action::Send(SessionCommand::Query)]);
    assert_eq!(
        ending(&restarted.step(answer("jobs", 0, "x\n"), 0)),
        Some("Slurm job 42 is no longer known to Slurm")
    );
}

#[test]
fn could_not_ask_is_not_gone() {
    let mut tracker = holding();
    tracker.step(Input::Heard(Message::Detached), 1);
    let actions = tracker.step(answer("jobs", 1, "Unable to contact slurm controller"), 2);
    assert!(matches!(actions[..], [Action::Reopen(_)]));
    tracker.step(Input::Closed, 2);
    assert_eq!(tracker.step(granted(), LIMIT - 1), []);
}

#[test]
fn a_signal_ends_the_pod_only_if_slurm_agrees() {
    let mut tracker = holding();
    assert_eq!(
        tracker.step(Input::Heard(Message::Signalled), 1),
        [Action::Send(SessionCommand::Query)]
    );
    assert_eq!(tracker.step(listed("RUNNING"), 1), []);
    assert_eq!(tracker.step(granted(), 2), [Action::Send(SessionCommand::Query)]);
    assert_eq!(
        ending(&tracker.step(listed("PREEMPTED"), 2)),
        Some("Slurm job 42 was preempted")
    );
}

#[test]
fn the_time_limit_holds_without_slurm_but_slurm_may_allow_more() {
    let mut tracker = holding();
    tracker.step(listed("RUNNING"), LIMIT + 4);
    assert_eq!(ending(&tracker.step(granted(), LIMIT + 8)), None);
    tracker.step(Input::Closed, LIMIT + 8);
    assert!(
        ending(&tracker.step(granted(), LIMIT + 10))
            .unwrap()
            .contains("time limit")
    );
}

#[test]
fn past_the_time_limit_a_live_tether_is_enough_and_costs_slurm_nothing() {
    let mut tracker = holding();
    for now in (LIMIT..LIMIT + 60).step_by(2) {
        assert_eq!(tracker.step(granted(), now), [Action::Send(SessionCommand::Beat)]);
        tracker.step(Input::Heard(Message::Beat), now);
    }
    assert!(ending(&tracker.step(Input::Heard(Message::Ended), LIMIT + 60)).is_some());
}

#[test]
fn over_time_limit_counts_while_slurm_cannot_be_asked_also_after_a_restart() {
    let mut tracker = holding();
    tracker.step(Input::Closed, 1);
    let [Action::Save(record)] = tracker.step(Input::OverTime(600), 1)[..] else {
        panic!("it is not saved")
    };
    let tick = || {
        Input::Tick(Annotations {
            job: Some(42),
            granted: Some("2 GPUs".into()),
            end: Some(LIMIT),
            ..Annotations::default()
        })
    };
    for mut tracker in [tracker, JobTracker::new(record, false, 2)] {
        assert_eq!(tracker.step(tick(), LIMIT + 599), []);
        assert!(ending(&tracker.step(tick(), LIMIT + 606)).is_some());
    }
}

#[test]
fn a_shim_that_starts_after_the_release_fails_the_pod() {
    let mut tracker = JobTracker::new(
        Record {
            released: true,
            ..holding().record
        },
        false,
        0,
    );
    assert_eq!(tracker.step(granted(), 0), []);
    assert_eq!(tracker.step(OPENED, 0), [Action::Send(SessionCommand::Release)]);
    assert!(ending(&tracker.step(answer("release", 0, ""), 0)).is_some());
}

#[test]
fn a_job_that_was_made_counts_whatever_sbatch_said() {
    let mut tracker = JobTracker::new(Record::default(), false, 0);
    tracker.step(OPENED, 0);
    tracker.step(
        answer("sbatch a", 1, "Batch job submission failed: Invalid something"),
        0,
    );
    assert!(
        tracker
            .step(listed("PENDING"), 0)
            .contains(&Action::Log("The job is 42.".into()))
    );
}

#[test]
fn a_long_wait_for_the_grant_keeps_no_session() {
    let mut tracker = JobTracker::new(Record::default(), false, 0);
    let queued = || {
        Input::Tick(Annotations {
            job: Some(42),
            ..Annotations::default()
        })
    };
    tracker.step(OPENED, 0);
    tracker.step(listed("PENDING"), 0);
    assert_eq!(tracker.step(queued(), 29), []);
    assert_eq!(tracker.step(queued(), 30), [Action::HangUp]);
    assert_eq!(tracker.step(queued(), 500), []);
    assert_eq!(tracker.step(granted(), 501), [Action::Dial]);
    assert_eq!(tracker.step(OPENED, 501), [Action::Send(SessionCommand::Query)]);
    assert_eq!(
        tracker.step(listed("RUNNING"), 501),
        [Action::Send(SessionCommand::Attach)]
    );
}

#[test]
fn the_session_stays_and_asks_again_while_the_leader_does_not_see_the_job() {
    let mut tracker = JobTracker::new(Record::default(), false, 0);
    tracker.step(OPENED, 0);
    tracker.step(listed("PENDING"), 0);
    assert_eq!(
        tracker.step(Input::Tick(Annotations::default()), 30),
        [
            Action::Report(Report::Unseen { job: 42 }),
            Action::Send(SessionCommand::Query)
        ]
    );
}

#[test]
fn a_reason_is_told_once() {
    let mut tracker = JobTracker::new(Record::default(), false, 0);
    let waiting = || {
        Input::Tick(Annotations {
            state: "PENDING".into(),
            reason: "Resources".into(),
            ..Annotations::default()
        })
    };
    assert_eq!(tracker.step(waiting(), 0), [Action::Log("Waiting: Resources.".into())]);
    assert_eq!(tracker.step(waiting(), 1), []);
}

fn agent(news: News) -> Input {
    Input::Agent(Some(news))
}

/// The sidecar tells of an agent before it tells of the grant.
fn waiting_for_the_agent() -> JobTracker {
    let mut tracker = JobTracker::new(Record::default(), false, 0);
    tracker.step(OPENED, 0);
    tracker.step(listed("RUNNING"), 0);
    tracker.step(agent(News::Waiting), 0);
    assert_eq!(tracker.step(granted(), 0), []);
    tracker
}

fn beside_the_agent() -> JobTracker {
    let mut tracker = waiting_for_the_agent();
    let actions = tracker.step(agent(News::Attached), 0);
    assert!(actions.contains(&Action::OpenGate) && actions.contains(&Action::HangUp));
    tracker
}

#[test]
fn the_tether_stands_in_for_an_agent_that_has_gone_until_it_is_back() {
    let mut tracker = beside_the_agent();
    assert_eq!(tracker.step(granted(), 100), []);
    assert!(tracker.step(Input::Agent(None), 100).contains(&Action::Dial));
    tracker.step(OPENED, 100);
    assert_eq!(
        tracker.step(listed("RUNNING"), 100),
        [Action::Send(SessionCommand::Attach)]
    );
    tracker.step(Input::Heard(Message::Attached { blind: false }), 100);
    assert_eq!(tracker.step(agent(News::Waiting), 200), []);
    assert!(tracker.step(agent(News::Attached), 200).contains(&Action::HangUp));
}

#[test]
fn an_agent_that_finds_no_keeper_does_not_keep_the_tether_back() {
    let mut tracker = waiting_for_the_agent();
    assert_eq!(tracker.step(agent(News::Waiting), 2), []);
    assert_eq!(
        tracker.step(agent(News::Waiting), 3),
        [Action::Send(SessionCommand::Attach)]
    );
}

#[test]
fn beside_the_agent_a_signal_is_worth_a_session_for_a_moment() {
    let mut tracker = beside_the_agent();
    assert_eq!(tracker.step(agent(News::Signalled), 10), [Action::Dial]);
    tracker.step(OPENED, 10);
    assert_eq!(tracker.step(listed("RUNNING"), 10), []);
    let actions: Vec<_> = (11..15).flat_map(|now| tracker.step(granted(), now)).collect();
    assert_eq!(actions.last(), Some(&Action::HangUp));

    tracker.step(agent(News::Signalled), 20);
    tracker.step(OPENED, 20);
    assert!(
        ending(&tracker.step(listed("SUSPENDED"), 20))
            .unwrap()
            .contains("suspended")
    );
}

#[test]
fn past_the_time_limit_the_agents_word_is_enough() {
    let mut tracker = beside_the_agent();
    for now in LIMIT..LIMIT + 60 {
        tracker.step(agent(News::Attached), now);
        assert_eq!(tracker.step(granted(), now), []);
    }
}

#[test]
fn an_agent_opens_no_gate_after_the_release() {
    let released = Record {
        released: true,
        ..holding().record
    };
    let mut tracker = JobTracker::new(released, false, 0);
    tracker.step(granted(), 0);
    assert_eq!(tracker.step(agent(News::Attached), 0), []);
}

#[test]
fn a_stop_that_was_left_to_an_agent_which_then_dies_is_reported() {
    let stopped = || {
        Input::Tick(Annotations {
            stopped: true,
            ..Annotations::default()
        })
    };
    let mut tracker = beside_the_agent();
    assert_eq!(tracker.step(stopped(), 1), []);
    tracker.step(Input::Agent(None), 2);
    let actions = tracker.step(stopped(), 2);
    assert!(actions.contains(&Action::Deliver(Report::Ending { job: 42, reason: None })));
}

#[test]
fn a_shim_that_restarts_during_a_stop_gives_the_agent_a_moment_to_answer() {
    let stopped = || {
        Input::Tick(Annotations {
            stopped: true,
            ..Annotations::default()
        })
    };
    let mut tracker = JobTracker::new(beside_the_agent().record, false, 10);
    tracker.step(agent(News::Waiting), 10);
    tracker.step(OPENED, 10);
    assert_eq!(ending(&tracker.step(listed("COMPLETING"), 10)), None);
    assert_eq!(tracker.step(stopped(), 12), []);
    assert!(ending(&tracker.step(stopped(), 13)).is_some());
}

fn frozen() -> JobTracker {
    let mut tracker = beside_the_agent();
    tracker.step(agent(News::Frozen), 10);
    assert!(tracker.record.frozen);
    tracker
}

/// What a shim does in those seconds, with a session that lists the job so and with no word from an agent.
fn alone(tracker: &mut JobTracker, state: &str, seconds: std::ops::Range<Epoch>) -> Option<String> {
    tracker.step(OPENED, seconds.start);
    let second = |now| [granted(), listed(state)].map(|input| tracker.step(input, now));
    ending(&Vec::from_iter(seconds.flat_map(second).flatten())).map(|why| why.to_string())
}

#[test]
fn a_frozen_pod_outlasts_its_old_time_limit_and_a_restart_of_the_agent() {
    let mut tracker = frozen();
    tracker.step(agent(News::Frozen), LIMIT);
    tracker.step(Input::Agent(None), LIMIT);
    assert_eq!(alone(&mut tracker, "SUSPENDED", LIMIT..LIMIT + 59), None);
    tracker.step(agent(News::Attached), LIMIT + 59);
    assert!(!tracker.record.frozen && tracker.step(granted(), LIMIT + 61).is_empty());
}

#[test]
fn a_pod_that_its_agent_gives_up_is_stopped_with_no_word_from_slurm() {
    let actions = frozen().step(agent(News::GivenUp), 20);
    let reason = Some("Suspended".into());
    assert!(actions.contains(&Action::Deliver(Report::Ending { job: 42, reason })));
}

#[test]
fn a_pod_that_no_agent_will_thaw_is_stopped_even_by_a_shim_that_has_restarted() {
    let mut tracker = JobTracker::new(frozen().record, false, 100);
    assert_eq!(alone(&mut tracker, "RUNNING", 100..160), None);
    assert!(ending(&tracker.step(granted(), 160)).is_some());
}

#[test]
fn a_pod_that_its_agent_thawed_on_leaving_is_stopped_only_if_its_job_stays_suspended() {
    let is_stopped = |state| {
        let mut tracker = frozen();
        tracker.step(agent(News::Thawed), 20);
        tracker.step(Input::Agent(None), 20);
        assert_eq!(alone(&mut tracker, "SUSPENDED", 20..80), None);
        alone(&mut tracker, state, 80..90).is_some()
    };
    assert_eq!(["SUSPENDED", "RUNNING"].map(is_stopped), [true, false]);
}

#[test]
fn the_webhook_is_told_when_it_is_wrong_about_the_agent_and_only_then() {
    let reports = |mut tracker: JobTracker, believed| {
        let tick = || match granted() {
            Input::Tick(annotations) => Input::Tick(Annotations {
                agent: Some(believed),
                ..annotations
            }),
            other => other,
        };
        let told = (1..40).flat_map(|now| tracker.step(tick(), now));
        Vec::from_iter(told.filter(|action| matches!(action, Action::Report(_))))
    };
    let twice = |holds| [(); 2].map(|()| Action::Report(Report::Agent { holds }));
    assert_eq!(reports(beside_the_agent(), false), twice(true));
    assert_eq!(reports(holding(), true), twice(false));
    assert!(reports(beside_the_agent(), true).is_empty() && reports(holding(), false).is_empty());
}
