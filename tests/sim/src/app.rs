//! One run of a pod's app, which only takes time, and takes none while it is frozen.

use std::time::Duration;

use tokio::time::Instant;

use crate::pod::App;

#[derive(Clone, Copy)]
pub(crate) struct Process {
    app: App,
    started_at: Instant,
    /// When it exits, and with which code.
    exit: Option<(Instant, u8)>,
    is_cut_short: bool,
    frozen_at: Option<Instant>,
    pub(crate) has_pending_sigterm: bool,
}

impl Process {
    pub(crate) fn start(app: App) -> Self {
        Self {
            app,
            started_at: Instant::now(),
            exit: Instant::now().checked_add(app.runs_for).map(|at| (at, app.exit_code)),
            is_cut_short: false,
            frozen_at: None,
            has_pending_sigterm: false,
        }
    }

    /// Its exit code and whether it did its work, once it has exited.
    pub(crate) fn result(&self) -> Option<(u8, bool)> {
        let (at, code) = self.exit?;
        (self.frozen_at.is_none() && Instant::now() >= at).then_some((code, !self.is_cut_short))
    }

    pub(crate) fn runs_beyond(&self, time: Duration) -> bool {
        self.exit.is_none_or(|(at, _)| at > Instant::now() + time)
    }

    pub(crate) fn terminate(&mut self) {
        self.has_pending_sigterm = self.frozen_at.is_some();
        if !self.has_pending_sigterm
            && let Some(at) = Instant::now().checked_add(self.app.stops_in)
            && self.exit.is_none_or(|(own, _)| at < own)
        {
            (self.exit, self.is_cut_short) = (Some((at, self.app.code_on_sigterm)), true);
        }
    }

    /// Does nothing to one that is younger. Tells whether that changed anything.
    pub(crate) fn freeze_from(&mut self, age: Duration) -> bool {
        let is_due = self.frozen_at.is_none() && self.started_at.elapsed() >= age;
        self.frozen_at = self.frozen_at.or(is_due.then(Instant::now));
        is_due
    }

    /// Tells whether it was frozen.
    pub(crate) fn thaw(&mut self) -> bool {
        let Some(since) = self.frozen_at.take() else {
            return false;
        };
        self.exit = self.exit.map(|(at, code)| (at + since.elapsed(), code));
        if self.has_pending_sigterm {
            self.terminate();
        }
        true
    }
}
