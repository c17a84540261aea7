//! Does what the product's shell scripts would, by reading the values and the calls that `Script` wrote into them.

use agent::JobState;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use common::Epoch;
use common::api::Outcome;

use super::commands::{Caller, Printed};
use super::{Job, Keeper, Slurm, State};
use crate::Safeguard;
use crate::timeline::NEVER;

/// The value of the first assignment to a variable.
fn variable(script: &str, name: &str) -> String {
    let value = format!("\n{script}")
        .split_once(&format!("\n{name}="))
        .and_then(|(_, rest)| shlex::Shlex::new(rest).next());
    value.unwrap_or_else(|| panic!("the script does not set {name}"))
}

fn answer(tag: &str, printed: Printed) -> String {
    let (code, text) = printed.map_or_else(|text| (1, text), |text| (0, text));
    text.lines()
        .map(|line| format!("@ksi |{line}\n"))
        .chain([format!("@ksi exit {code} {tag}\n")])
        .collect()
}

impl Slurm {
    /// Runs a `Script::for_stdin`, and returns what it printed.
    pub fn run_script(&mut self, user: &str, script: &str) -> String {
        let caller = Caller {
            user: user.to_owned(),
            pod: None,
        };
        self.run_script_for(&caller, script)
    }

    pub(super) fn run_script_for(&mut self, caller: &Caller, script: &str) -> String {
        let user = caller.user.as_str();
        let (mut output, mut keeper, mut queue) = (String::new(), String::new(), Ok(String::new()));
        let mut has_failed = false;
        // A call ends in a space, and no line of an included file does.
        for part in script.split(" \n").map(|part| format!("\n{part}")) {
            if part.ends_with("\nread_queue") {
                keeper = variable(&part, "KEEPER");
                queue = self.command(caller, &["list_jobs", user]);
            } else if let Some(start) = part.rfind("\nask ") {
                let mut words = shlex::split(&part[start..]).unwrap();
                self.hides_jobs &= words[2] != "list_jobs" || self.hides_until_listed_by != Some(user);
                if self.hides_jobs && words[2] == "list_jobs" && words[3] != user {
                    words.push("no job has this name".into());
                }
                output += &answer(
                    &words[1],
                    self.command(caller, &Vec::from_iter(words[2..].iter().map(String::as_str))),
                );
            } else if part.starts_with("\nsubmit ") {
                let name = part.split(' ').nth(1).unwrap();
                output += &if has_failed {
                    answer(&format!("untried {name}"), Ok(String::new()))
                } else if queue.is_err() {
                    answer(&format!("unreadable {name}"), queue.clone())
                } else if let Some(printed) = self.submit_unless_queued(user, &part, &keeper) {
                    has_failed = printed.contains("@ksi exit 1");
                    printed
                } else {
                    answer(&format!("queued {name}"), Ok(String::new()))
                };
            }
        }
        output
    }

    /// `call` is `submit NAME PODS OPTION...`.
    fn submit_unless_queued(&mut self, user: &str, call: &str, keeper: &str) -> Option<String> {
        let words = shlex::split(call).unwrap();
        if !self.named(&words[1]).is_empty() && !self.lacks(Safeguard::SearchByName) {
            return None;
        }
        let keeper = Keeper {
            pods: words[2].split(' ').map(str::to_owned).collect(),
            lease: variable(keeper, "LEASE").parse().unwrap(),
            first_lease: variable(keeper, "FIRST_LEASE").parse().unwrap(),
            lingers: !variable(keeper, "LINGER").is_empty(),
            ..Keeper::default()
        };
        let options: Vec<_> = words[3..].iter().map(String::as_str).collect();
        let printed = self.submit(user, &options, keeper);
        Some(answer(&format!("sbatch {}", words[1]), printed))
    }
}

/// One run of the session script, and of the tether that it starts.
pub struct Session {
    caller: Caller,
    script: String,
    name: String,
    /// The UID of the pod that it is for.
    pod: String,
    may_submit: bool,
    job: Option<u32>,
    tether: Tether,
}

#[derive(Clone, Copy)]
enum Tether {
    NotStarted,
    /// With how the job was when it last had a signal.
    Attached(u32, Signals),
    Ended,
}

/// Each change sends the job's steps a signal.
#[derive(Clone, Copy, Default, PartialEq)]
struct Signals {
    is_suspended: bool,
    is_preempted: bool,
    is_terminated: bool,
}

impl Session {
    /// From a `Script::as_command`.
    pub fn start(user: &str, command: &str) -> Self {
        let script = String::from_utf8(BASE64.decode(command.rsplit(' ').next().unwrap()).unwrap()).unwrap();
        let pod = variable(&variable(&script, "TETHER"), "PODS");
        Self {
            caller: Caller {
                user: user.to_owned(),
                pod: Some(pod.clone()),
            },
            name: variable(&script, "NAME"),
            pod,
            script,
            may_submit: true,
            job: None,
            tether: Tether::NotStarted,
        }
    }

    /// What it prints for one line of input.
    pub fn obey(&mut self, slurm: &mut Slurm, line: &str) -> String {
        match (line, self.tether, self.job) {
            ("beat", Tether::NotStarted, _) => "@ksi beat\n".to_owned(),
            ("beat", Tether::Attached(id, _), _) => {
                slurm.beat(id, &self.pod);
                "@ksi beat\n".to_owned()
            }
            (_, Tether::Attached(id, _), _) if let Some(outcome) = Outcome::from_line(line) => {
                let written = slurm.record_outcome(id, &self.pod, outcome).then(String::new);
                answer("outcome", written.ok_or("No space left on device".into()))
            }
            ("submit", ..) => self.submit(slurm) + &self.query(slurm),
            ("query", ..) => self.query(slurm),
            ("attach", Tether::NotStarted, Some(id)) => self.attach(slurm, id),
            ("release", ..) => answer("release", self.release(slurm)),
            _ => String::new(),
        }
    }

    /// What the tether prints for the signals that Slurm has sent since the last call.
    pub fn signals(&mut self, slurm: &Slurm) -> &'static str {
        let Tether::Attached(id, before) = self.tether else {
            return "";
        };
        // The tether of a suspended job is killed with it.
        let was_killed = |job: &&Job| job.ending.is_some() && job.suspended_at.is_some();
        let Some(job) = slurm.jobs.get(&id).filter(|job| !was_killed(job)) else {
            self.tether = Tether::Ended;
            return "@ksi detached\n";
        };
        let now = Signals {
            is_suspended: job.state == State::Suspended,
            is_preempted: job.preempted_at.is_some(),
            is_terminated: job.ending.is_some(),
        };
        match slurm.seen_from_node(id).0 {
            _ if slurm.lacks(Safeguard::Tether) && now.is_terminated => "",
            JobState::Running if now == before => "",
            JobState::Running => {
                self.tether = Tether::Attached(id, now);
                "@ksi signalled\n"
            }
            _ => {
                self.tether = Tether::Ended;
                "@ksi signalled\n@ksi ended\n@ksi detached\n"
            }
        }
    }

    /// Records the loss of a tether that had not seen its job's end.
    pub(super) fn close(&self, slurm: &mut Slurm) {
        if matches!(self.tether, Tether::Attached(..)) {
            slurm.timeline.edit_pod(&self.pod, |life, now| {
                let open = life.tethered.iter_mut().find(|span| span.end == NEVER);
                open.into_iter().for_each(|span| span.end = now);
            });
        }
    }

    pub(super) fn submit(&mut self, slurm: &mut Slurm) -> String {
        let in_time = common::now() < variable(&self.script, "SUBMIT_UNTIL").parse::<Epoch>().unwrap();
        if !std::mem::take(&mut self.may_submit) || !in_time || self.list(slurm).is_err() {
            return String::new();
        }
        let [call, keeper] = ["SUBMIT", "KEEPER"].map(|name| variable(&self.script, name));
        let printed = slurm.submit_unless_queued(&self.caller.user, &call, &keeper);
        printed.unwrap_or_default()
    }

    fn list(&self, slurm: &mut Slurm) -> Printed {
        slurm.command(&self.caller, &["list_jobs", &self.caller.user, &self.name])
    }

    fn query(&mut self, slurm: &mut Slurm) -> String {
        let listed = self.list(slurm).inspect(|_| self.keep_lowest(slurm));
        answer("jobs", listed)
    }

    fn keep_lowest(&mut self, slurm: &mut Slurm) {
        let named = slurm.named(&self.name);
        self.job = named.first().copied();
        for id in named
            .into_iter()
            .skip(1)
            .filter(|_| self.may_cancel(slurm))
            .collect::<Vec<_>>()
        {
            if slurm.job(id).state == State::Pending {
                slurm.command(&self.caller, &["scancel", &id.to_string()]).ok();
            }
        }
    }

    fn may_cancel(&self, slurm: &Slurm) -> bool {
        !variable(&self.script, "MAY_CANCEL").is_empty() || slurm.lacks(Safeguard::CancelRight)
    }

    fn attach(&mut self, slurm: &mut Slurm, id: u32) -> String {
        let runs = slurm.jobs.get(&id).is_some_and(|job| job.state == State::Running);
        if !runs || !slurm.controller_is_up || slurm.blocks_steps || slurm.seen_from_node(id).0 != JobState::Running {
            self.tether = Tether::Ended;
            return "@ksi detached\n".to_owned();
        }
        slurm.beat(id, &self.pod);
        slurm
            .timeline
            .edit_pod(&self.pod, |life, now| life.tethered.push(now..NEVER));
        let signals = Signals {
            is_preempted: slurm.job(id).preempted_at.is_some(),
            ..Signals::default()
        };
        self.tether = Tether::Attached(id, signals);
        "@ksi attached\n".to_owned()
    }

    fn release(&mut self, slurm: &mut Slurm) -> Printed {
        if !self.may_cancel(slurm) || slurm.lacks(Safeguard::Release) {
            return Ok(String::new());
        }
        if self.job.is_none() {
            self.list(slurm)?;
            self.keep_lowest(slurm);
        }
        let cancel = |id: u32| slurm.command(&self.caller, &["scancel", &id.to_string()]);
        self.job.map_or(Ok(String::new()), cancel)
    }
}
