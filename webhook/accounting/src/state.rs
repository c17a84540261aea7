//! Where a resource stands, and what is to be done for it.

use super::resources::Ownership;
use super::writes::Write;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    Synced,
    Syncing,
    SyncFailed,
    Rewritten,
    Conflict,
    AlreadyExists,
    NotAllowed,
    NoClient,
    AccountNotReady,
    DeleteFailed,
    Deleted,
    Orphaned,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SyncState {
    pub reason: Reason,
    pub message: String,
}

/// What to do for one resource. Its writes do not depend on each other: what must follow comes in a later plan.
#[derive(Debug)]
pub struct SyncPlan {
    pub state: SyncState,
    pub writes: Vec<Write>,
    pub ownership: Option<Ownership>,
    pub cluster: Option<String>,
}

impl Reason {
    pub fn because(self, message: impl Into<String>) -> SyncState {
        SyncState {
            reason: self,
            message: message.into(),
        }
    }

    /// Whether the resource may go.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Deleted | Self::Orphaned)
    }
}
