//! Reads other processes, none of which may keep the agent waiting.
//!
//! `status`, `cgroup`, `mountinfo` and the links in `/proc/PID` take no lock that a process holds while it waits for a
//! file system. `stat`, `cmdline` and `environ` do, and so does any path through a process: those go by [`Patient`].

use std::collections::BTreeSet;
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, io, thread};

use parking_lot::Mutex;
use procfs::process::Process;
use procfs::{Current, Uptime};
use rustix::process::Signal;

const PATIENCE: Duration = Duration::from_millis(250);
const CAP_SYS_ADMIN: u64 = 1 << 21;

/// What is being read on another thread.
static UNANSWERED: Mutex<BTreeSet<Patient>> = Mutex::new(BTreeSet::new());

/// Something that a read may hang on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Patient {
    Process(i32),
    NodesFiles,
}

impl Patient {
    /// Nothing if the read takes too long, or if the last one has yet to return. So one that hangs costs one thread.
    pub fn read<T: Send + 'static>(self, read: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        if !UNANSWERED.lock().insert(self) {
            return None;
        }
        let (sender, answer) = mpsc::sync_channel(1);
        let reader = thread::Builder::new().spawn(move || {
            let result = read();
            UNANSWERED.lock().remove(&self);
            sender.send(result).ok();
        });
        if reader.is_err() {
            UNANSWERED.lock().remove(&self);
        }
        answer.recv_timeout(PATIENCE).ok()
    }
}

/// The text of `/proc/PID/status`. Parsing all of it would cost more than reading it, for every process of the node.
pub struct Status(String);

impl Status {
    pub fn of(pid: i32) -> io::Result<Self> {
        read_text(pid, "status").map(Self)
    }

    /// The first word of that line.
    fn field(&self, name: &str) -> &str {
        let mut lines = self.0.lines();
        let line = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        line.and_then(|line| line.split_whitespace().next()).unwrap_or_default()
    }

    fn mask(&self, name: &str) -> u64 {
        u64::from_str_radix(self.field(name), 16).unwrap_or(0)
    }

    pub fn name(&self) -> &str {
        self.field("Name")
    }

    pub fn parent(&self) -> i32 {
        self.field("PPid").parse().unwrap_or(0)
    }

    pub fn is_of(&self, user_id: u32) -> bool {
        self.field("Uid").parse() == Ok(user_id)
    }

    pub fn is_stopped(&self) -> bool {
        self.field("State") == "T"
    }

    pub fn has_exited(&self) -> bool {
        matches!(self.field("State"), "Z" | "X")
    }

    pub fn has_sys_admin(&self) -> bool {
        self.mask("CapBnd") & CAP_SYS_ADMIN != 0
    }

    pub fn has_pending(&self, signal: Signal) -> bool {
        (self.mask("ShdPnd") | self.mask("SigPnd")) & (1 << (signal.as_raw() - 1)) != 0
    }
}

/// For a file that cannot hang. A process can give itself, its cgroup and its mounts any bytes for a name.
pub fn read_text(pid: i32, file: &str) -> io::Result<String> {
    fs::read(format!("/proc/{pid}/{file}")).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

/// When it started, by the clock that counts from the boot and cannot be set.
pub fn started(pid: i32) -> Option<Duration> {
    let ticks = Patient::Process(pid).read(move || Some(Process::new(pid).ok()?.stat().ok()?.starttime))??;
    Some(Duration::from_millis(ticks * 1000 / procfs::ticks_per_second()))
}

pub fn uptime() -> Duration {
    Uptime::current().map_or(Duration::ZERO, |uptime| uptime.uptime_duration())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_that_hangs_is_given_up_and_not_repeated_until_it_returns() {
        let (hung, (release, held)) = (Patient::Process(-1), mpsc::channel::<()>());
        assert_eq!(hung.read(move || held.recv()), None);
        assert_eq!(hung.read(|| "a second thread"), None);
        while Patient::Process(-2).read(|| ()).is_none() {}
        drop(release);
        while hung.read(|| ()).is_none() {}
    }

    #[test]
    fn a_status_tells_of_its_process() {
        let text = "Name:\tUid: 0\nState:\tT (stopped)\nPPid:\t7\nUid:\t1000\t0\t0\t0\nShdPnd:\t0000000000004000\n";
        let status = Status(text.into());
        assert!(status.is_stopped() && status.parent() == 7 && status.is_of(1000) && !status.is_of(0));
        assert!(status.has_pending(Signal::TERM) && !status.has_pending(Signal::KILL));
    }
}
