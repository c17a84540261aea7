//! What admission answers.

use crate::diff::Patch;

/// Why an object is refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    /// The object is wrong wherever it runs.
    #[error("{0}")]
    Invalid(String),
    /// Slurm, as we last saw it, cannot serve the request.
    #[error("{0}")]
    Unservable(String),
    /// A PodRule or the guard does not allow it.
    #[error("{0}")]
    Forbidden(String),
}

#[derive(Debug)]
pub struct Decision {
    pub result: Result<Patch, Denial>,
    pub warnings: Vec<String>,
}
