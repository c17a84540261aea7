//! Decides what becomes of a signal that the keeper has recorded. No I/O and no clock.

use std::time::Duration;

use common::slurm::keeper::{PASSED_SIGNALS, SUBSTITUTE_SIGNAL};
use common::units::signal;

/// A signal that came while no agent ran is dropped at this age.
const OLDEST: Duration = Duration::from_secs(60);
/// What an app gets to install its handler, before a warning that came ahead of its start.
const APP_START: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    Send(u8),
    Wait,
    Drop,
}

/// `warning` is the signal of the key `signal`, and `app_age` for how long the app has run.
pub fn delivery(name: &str, age: Duration, warning: Option<u8>, app_age: Option<Duration>) -> Delivery {
    let is_passed = |number: &u8| signal::name(*number).is_some_and(|name| PASSED_SIGNALS.contains(&name));
    let number = match name {
        SUBSTITUTE_SIGNAL => warning.filter(|number| !is_passed(number)),
        _ => signal::number(name).filter(is_passed),
    };
    match (number.filter(|_| age < OLDEST), app_age) {
        (Some(number), Some(app_age)) if app_age >= age => Delivery::Send(number),
        // It would kill an app that has no handler yet. But the time limit is still near, so a warning is kept.
        (Some(number), Some(app_age)) if warning == Some(number) && app_age >= APP_START => Delivery::Send(number),
        (Some(number), _) if warning == Some(number) => Delivery::Wait,
        _ => Delivery::Drop,
    }
}

#[cfg(test)]
mod tests {
    use super::Delivery::*;
    use super::*;

    fn of(name: &str, age: u64, warning: Option<u8>, app_age: Option<u64>) -> Delivery {
        delivery(
            name,
            Duration::from_secs(age),
            warning,
            app_age.map(Duration::from_secs),
        )
    }

    #[test]
    fn a_signal_from_before_the_apps_start_is_dropped_unless_it_is_the_warning() {
        assert_eq!(
            [None, Some(1), Some(6), Some(20)].map(|app| of("USR1", 10, None, app)),
            [Drop, Drop, Drop, Send(10)]
        );
        assert_eq!(
            [None, Some(1), Some(6)].map(|app| of("USR1", 10, Some(10), app)),
            [Wait, Wait, Send(10)]
        );
        assert_eq!(of("USR1", 60, Some(10), Some(600)), Drop);
    }

    #[test]
    fn the_substitute_stands_only_for_a_warning_that_the_keeper_cannot_take() {
        let sent = [Some(15), Some(10), None].map(|warning| of("WINCH", 0, warning, Some(9)));
        assert_eq!(sent, [Send(15), Drop, Drop]);
    }
}
