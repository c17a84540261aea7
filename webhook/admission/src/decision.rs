//! What admission answers.

use crate::diff::Patch;

/// Why an object is refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub enum Denial {
    /// The object is wrong wherever it runs.
    Invalid(String),
    /// Slurm, as we last saw it, cannot serve the request.
    Unservable(String),
    /// A PodRule or the guard does not allow it.
    Forbidden(String),
}

#[derive(Debug)]
pub struct Decision {
    pub result: Result<Patch, Denial>,
    pub warnings: Vec<String>,
}
