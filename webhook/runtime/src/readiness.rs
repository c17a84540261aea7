//! What a replica waits for before it is ready.

use std::collections::BTreeMap;

use parking_lot::Mutex;

/// What the replica waits for, by subject.
#[derive(Debug)]
pub struct Readiness(Mutex<BTreeMap<&'static str, String>>);

impl Default for Readiness {
    fn default() -> Self {
        Self(Mutex::new([(Self::START, Self::UNCHECKED.to_owned())].into()))
    }
}

impl Readiness {
    pub const START: &str = "kubernetes";
    const UNCHECKED: &str = "not checked yet";

    pub fn expect(&self, subjects: &[&'static str]) {
        self.0
            .lock()
            .extend(subjects.iter().map(|subject| (*subject, Self::UNCHECKED.to_owned())));
    }

    /// Logs each change, since a probe's body is easy to miss.
    pub fn set(&self, subject: &'static str, state: Result<(), String>) {
        let mut waits = self.0.lock();
        match state {
            Ok(()) if waits.remove(subject).is_some() && waits.is_empty() => tracing::info!("Ready"),
            Err(why) if waits.get(subject) != Some(&why) => {
                tracing::warn!("Not ready: {why}");
                waits.insert(subject, why);
            }
            _ => {}
        }
    }

    pub fn waits(&self) -> Vec<String> {
        self.0
            .lock()
            .iter()
            .map(|(subject, why)| format!("{subject}: {why}"))
            .collect()
    }
}
