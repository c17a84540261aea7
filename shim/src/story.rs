//! The shim's log, which is all that most users see of us.

use crate::pod::Marks;

/// Says each thing once, however often it is retried.
#[derive(Debug, Default)]
pub struct Story {
    troubles: Vec<String>,
}

impl Story {
    pub fn trouble(&mut self, what: &str) {
        if !self.troubles.iter().any(|told| told == what) {
            tracing::warn!("{}. Trying again.", capitalised(what.trim_end_matches('.')));
            self.troubles.truncate(7);
            self.troubles.insert(0, what.to_owned());
        }
    }

    pub fn recovered(&mut self) {
        if !std::mem::take(&mut self.troubles).is_empty() {
            tracing::info!("Slurm answers again.");
        }
    }
}

fn capitalised(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

/// Why the pod waits, if it does.
pub fn waiting(marks: &Marks) -> Option<String> {
    if marks.granted.is_some() || marks.stopped || marks.reason.is_empty() {
        return None;
    }
    let estimate = match marks.start.as_str() {
        start if start.is_empty() || marks.state != "PENDING" => String::new(),
        start => format!(" Slurm expects it to start at {start}."),
    };
    Some(format!("Waiting: {}.{estimate}", marks.reason))
}
