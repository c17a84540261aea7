//! The SSH client of both binaries. Every step has a deadline, and no host is trusted unchecked.

pub mod channel;
mod keys;
mod known_hosts;
mod session;
mod tcp;
mod transport;

use std::fmt;

pub use keys::{CertificateTerms, certify, generate_ecdsa_key, generate_key, parse_private_key};
pub use known_hosts::KnownHosts;
pub use russh::keys::{Certificate, PrivateKey, PublicKey};
use serde::{Deserialize, Serialize};
pub use session::{Connection, Session};
pub use tcp::Tcp;
pub use transport::{Identity, Login, Transport};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
}

/// As `known_hosts` writes it.
impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.port == 22 {
            f.write_str(&self.host)
        } else {
            write!(f, "[{}]:{}", self.host, self.port)
        }
    }
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("cannot reach the login host {endpoint}: {cause}. Check its address, its sshd and the network")]
    Unreachable { endpoint: Endpoint, cause: String },
    #[error("the host key of {endpoint} is not known. If it is right, add this line to known_hosts: {line}")]
    UnknownHost { endpoint: Endpoint, line: String },
    #[error(
        "the host key of {endpoint} has changed or is revoked. If the site confirms {fingerprint}, \
         put it in a known_hosts file in the injector's SSH Secret"
    )]
    HostKeyChanged { endpoint: Endpoint, fingerprint: String },
    #[error("{endpoint} refused the key for user {user}. Put the public key in that user's authorized_keys")]
    KeyRefused { endpoint: Endpoint, user: String },
    #[error(
        "{endpoint} refused the certificate for user {user}. That user's authorized_keys needs the \
         cert-authority line that the webhook logs, and sshd must be able to read the file"
    )]
    CertificateRefused { endpoint: Endpoint, user: String },
    #[error("lost the connection to the login host: {0}")]
    Lost(String),
    #[error("the private key is encrypted. Remove its passphrase with `ssh-keygen -p -N '' -f FILE`")]
    EncryptedKey,
    #[error("cannot use the SSH key: {0}. Give an RSA, ECDSA or Ed25519 private key as ssh-keygen writes it")]
    BadKey(String),
}

impl Error {
    /// Whether the host counts the attempt against our address, as sshd does under `PerSourcePenalties`.
    pub fn is_penalised(&self) -> bool {
        matches!(
            self,
            Self::KeyRefused { .. }
                | Self::CertificateRefused { .. }
                | Self::UnknownHost { .. }
                | Self::HostKeyChanged { .. }
        )
    }
}

impl From<russh::Error> for Error {
    fn from(cause: russh::Error) -> Self {
        Self::Lost(cause.to_string())
    }
}

impl From<russh::keys::ssh_key::Error> for Error {
    fn from(cause: russh::keys::ssh_key::Error) -> Self {
        Self::BadKey(cause.to_string())
    }
}
