//! Signals, and the value of `sbatch --signal`.

use serde::{Deserialize, Serialize};

/// By Linux's numbers on x86 and Arm, from 1.
const NAMES: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE", "ALRM", "TERM",
    "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO",
    "PWR", "SYS",
];
const DEFAULT_SECONDS: u16 = 60;

/// Of `USR1`, `SIGUSR1` or `10`.
pub fn number(signal: &str) -> Option<u8> {
    let upper = signal.to_ascii_uppercase();
    let wanted = upper.strip_prefix("SIG").unwrap_or(&upper);
    (1..)
        .zip(NAMES)
        .find(|(number, name)| *name == wanted || signal.parse() == Ok(*number))
        .map(|(number, _)| number)
}

pub fn name(number: u8) -> Option<&'static str> {
    NAMES.get(usize::from(number).checked_sub(1)?).copied()
}

/// A signal that Slurm sends ahead of the job's time limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WarningSignal {
    pub number: u8,
    pub seconds: u16,
    /// `R:`, which lets the job overlap a reservation that has a `MaxStartDelay`.
    pub overlaps_reservations: bool,
}

impl WarningSignal {
    /// `B:` is read and dropped: a pod has no batch shell apart from its app.
    pub fn parse(text: &str) -> Option<Self> {
        let (flags, rest) = text.split_once(':').unwrap_or(("B", text));
        let flags = Some(flags.to_ascii_uppercase()).filter(|flags| ["B", "R", "BR", "RB"].contains(&&**flags))?;
        let (signal, seconds) = match rest.split_once('@') {
            Some((signal, seconds)) => (signal, seconds.parse().ok()?),
            None => (rest, DEFAULT_SECONDS),
        };
        Some(Self {
            number: number(signal)?,
            seconds,
            overlaps_reservations: flags.contains('R'),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_what_sbatch_does() {
        let read = |text| WarningSignal::parse(text).map(|it| (it.number, it.seconds, it.overlaps_reservations));
        assert_eq!(read("USR1"), Some((10, 60, false)));
        assert_eq!(read("B:sigusr2@300"), Some((12, 300, false)));
        assert_eq!(read("RB:15@0"), Some((15, 0, true)));
        for wrong in [
            "",
            "0",
            "32",
            "USR3",
            "X:USR1",
            ":USR1",
            "USR1@",
            "USR1@65536",
            "USR1@1m",
            "SIG10",
        ] {
            assert_eq!(read(wrong), None, "{wrong}");
        }
    }
}
