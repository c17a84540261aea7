//! Decides when to connect to the runtime again. No I/O and no clock.
//!
//! containerd 2.1 can panic as it lists its containers for a plugin. Each connection would then take it down again.

use std::time::Duration;

const SHORTEST: Duration = Duration::from_millis(500);
const LONGEST: Duration = Duration::from_secs(60);

/// How far a connection came.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Attempt {
    /// Nothing listens. Trying costs the runtime nothing.
    NoSocket,
    /// The runtime closed it before it had listed its containers.
    Dropped,
    /// The runtime's process ended then.
    RuntimeDied,
    Served,
}

#[derive(Debug, Default)]
pub struct Redial {
    drops: u32,
    has_died: bool,
}

impl Redial {
    /// The pause before the next attempt. Nothing means to stay away.
    pub fn after(&mut self, attempt: Attempt) -> Option<Duration> {
        match attempt {
            Attempt::NoSocket => Some(SHORTEST),
            Attempt::Served => {
                *self = Self::default();
                Some(SHORTEST)
            }
            Attempt::Dropped => {
                self.drops = self.drops.saturating_add(1);
                Some(SHORTEST.saturating_mul(2u32.saturating_pow(self.drops)).min(LONGEST))
            }
            // The first time may be a restart that had nothing to do with us.
            Attempt::RuntimeDied => (!std::mem::replace(&mut self.has_died, true)).then_some(LONGEST),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Attempt::*;
    use super::*;

    fn pauses<const N: usize>(attempts: [Attempt; N]) -> [Option<u64>; N] {
        let mut redial = Redial::default();
        attempts.map(|attempt| redial.after(attempt).map(|pause| pause.as_secs()))
    }

    #[test]
    fn a_runtime_that_dies_twice_as_we_connect_is_left_alone() {
        assert_eq!(pauses([RuntimeDied, NoSocket, RuntimeDied]), [Some(60), Some(0), None]);
        assert_eq!(
            pauses([RuntimeDied, Served, RuntimeDied]),
            [Some(60), Some(0), Some(60)]
        );
    }

    #[test]
    fn one_that_hangs_up_is_tried_ever_more_seldom() {
        assert_eq!(pauses([Dropped; 8]), [1, 2, 4, 8, 16, 32, 60, 60].map(Some));
    }
}
