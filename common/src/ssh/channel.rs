//! What a transport gives once a host has taken the login.

use async_trait::async_trait;

use super::Error;

/// A host that has taken the login.
#[async_trait]
pub trait Exec: Send + Sync {
    fn is_closed(&self) -> bool;

    async fn exec(&self, variables: &[(&str, &str)], command: &str) -> Result<Box<dyn Channel>, Error>;
}

/// The input and output of one command.
#[async_trait]
pub trait Channel: Send + Sync {
    async fn write(&self, input: &str) -> Result<(), Error>;

    async fn close_input(&mut self) -> Result<(), Error>;

    /// `None` once the channel has closed. Dropping the future must lose nothing.
    async fn read(&mut self) -> Option<Output>;
}

#[derive(Debug)]
pub enum Output {
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    Exit(u32),
}
