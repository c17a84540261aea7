//! Does what the product's shell scripts would, by reading the values and the calls that `Script` wrote into them.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use common::Epoch;
use common::api::Outcome;

use super::commands::Printed;
use super::{Keeper, Slurm, State};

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
        let (mut output, mut keeper, mut queue_was_read) = (String::new(), String::new(), false);
        // A call ends in a space, and no line of an included file does.
        for part in script.split(" \n").map(|part| format!("\n{part}")) {
            if part.ends_with("\nread_queue") {
                keeper = variable(&part, "KEEPER");
                queue_was_read = self.command(&["list_jobs", user]).is_ok();
            } else if let Some(start) = part.rfind("\nask ") {
                let mut words = shlex::split(&part[start..]).unwrap();
                if self.hides_jobs && words[2] == "list_jobs" && words[3] != user {
                    words.push("no job has this name".into());
                }
                output += &answer(
                    &words[1],
                    self.command(&Vec::from_iter(words[2..].iter().map(String::as_str))),
                );
            } else if part.starts_with("\nsubmit ") && queue_was_read {
                let printed = self.submit_unless_queued(user, &part, &keeper);
                queue_was_read = !(script.contains("\nIN_ORDER=yes") && printed.contains("@ksi exit 1"));
                output += &printed;
            }
        }
        output
    }

    /// `call` is `submit NAME PODS OPTION...`.
    fn submit_unless_queued(&mut self, user: &str, call: &str, keeper: &str) -> String {
        let words = shlex::split(call).unwrap();
        if !self.named(&words[1]).is_empty() {
            return String::new();
        }
        let keeper = Keeper {
            pods: words[2].split(' ').map(str::to_owned).collect(),
            lease: variable(keeper, "LEASE").parse().unwrap(),
            first_lease: variable(keeper, "FIRST_LEASE").parse().unwrap(),
            lingers: !variable(keeper, "LINGER").is_empty(),
            last_beat: None,
            is_released: false,
            exit_codes: Vec::new(),
        };
        let options: Vec<_> = words[3..].iter().map(String::as_str).collect();
        answer(
            &format!("sbatch {}", words[1]),
            self.submit(user, &options, Some(keeper)),
        )
    }
}

/// One run of the session script, and of the tether that it starts.
pub struct Session {
    user: String,
    script: String,
    name: String,
    may_submit: bool,
    job: Option<u32>,
    tether: Tether,
}

#[derive(Clone, Copy)]
enum Tether {
    NotStarted,
    /// With the state in which it last saw the job.
    Attached(u32, State),
    Ended,
}

impl Session {
    /// From a `Script::as_command`.
    pub fn start(user: &str, command: &str) -> Self {
        let script = String::from_utf8(BASE64.decode(command.rsplit(' ').next().unwrap()).unwrap()).unwrap();
        Self {
            user: user.to_owned(),
            name: variable(&script, "NAME"),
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
                slurm
                    .jobs
                    .get_mut(&id)
                    .and_then(|job| job.keeper.as_mut())
                    .unwrap()
                    .last_beat = Some(common::now());
                "@ksi beat\n".to_owned()
            }
            (_, Tether::Attached(id, _), _) if let Some(outcome) = Outcome::from_line(line) => {
                let keeper = slurm.jobs.get_mut(&id).and_then(|job| job.keeper.as_mut());
                keeper.unwrap().exit_codes.push(outcome.code);
                answer("outcome", Ok(String::new()))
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
        match slurm.jobs[&id].state {
            now if now == before => "",
            now @ (State::Running | State::Suspended) => {
                self.tether = Tether::Attached(id, now);
                "@ksi signalled\n"
            }
            _ => {
                self.tether = Tether::Ended;
                "@ksi signalled\n@ksi ended\n@ksi detached\n"
            }
        }
    }

    fn submit(&mut self, slurm: &mut Slurm) -> String {
        let in_time = common::now() < variable(&self.script, "SUBMIT_UNTIL").parse::<Epoch>().unwrap();
        if !std::mem::take(&mut self.may_submit) || !in_time || self.list(slurm).is_err() {
            return String::new();
        }
        slurm.submit_unless_queued(
            &self.user,
            &variable(&self.script, "SUBMIT"),
            &variable(&self.script, "KEEPER"),
        )
    }

    fn list(&self, slurm: &mut Slurm) -> Printed {
        slurm.command(&["list_jobs", &self.user, &self.name])
    }

    fn query(&mut self, slurm: &mut Slurm) -> String {
        answer(
            "jobs",
            self.list(slurm)
                .inspect(|_| self.job = slurm.named(&self.name).first().copied()),
        )
    }

    fn attach(&mut self, slurm: &mut Slurm, id: u32) -> String {
        let running = slurm
            .jobs
            .get_mut(&id)
            .filter(|job| job.state == State::Running && slurm.controller_is_up && !slurm.blocks_steps);
        let Some(keeper) = running.and_then(|job| job.keeper.as_mut()) else {
            self.tether = Tether::Ended;
            return "@ksi detached\n".to_owned();
        };
        keeper.pods.push(variable(&variable(&self.script, "TETHER"), "PODS"));
        (keeper.last_beat, self.tether) = (Some(common::now()), Tether::Attached(id, State::Running));
        "@ksi attached\n".to_owned()
    }

    fn release(&self, slurm: &mut Slurm) -> Printed {
        let own = slurm
            .named(&self.name)
            .into_iter()
            .filter(|_| !variable(&self.script, "MAY_CANCEL").is_empty());
        own.map(|id| slurm.command(&["scancel", &id.to_string()])).collect()
    }
}
