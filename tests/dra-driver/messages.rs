//! The fields that we use of the kubelet's `pluginregistration` and `dra/v1` protocols.

use std::collections::HashMap;

use prost::Message;

#[derive(Message)]
pub(crate) struct PluginInfo {
    #[prost(string, tag = "1")]
    pub kind: String,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub endpoint: String,
    #[prost(string, repeated, tag = "4")]
    pub versions: Vec<String>,
}

#[derive(Message)]
pub(crate) struct RegistrationStatus {
    #[prost(bool, tag = "1")]
    pub is_registered: bool,
    #[prost(string, tag = "2")]
    pub error: String,
}

/// The request to prepare, and the one to unprepare.
#[derive(Message)]
pub(crate) struct Claims {
    #[prost(message, repeated, tag = "1")]
    pub claims: Vec<Claim>,
}

#[derive(Message)]
pub(crate) struct Claim {
    #[prost(string, tag = "1")]
    pub namespace: String,
    #[prost(string, tag = "2")]
    pub uid: String,
    #[prost(string, tag = "3")]
    pub name: String,
}

/// The answer to either request, by the claims' UIDs. An empty outcome reads the same in both.
#[derive(Message)]
pub(crate) struct Outcomes {
    #[prost(map = "string, message", tag = "1")]
    pub claims: HashMap<String, Outcome>,
}

#[derive(PartialEq, Message)]
pub(crate) struct Outcome {
    #[prost(message, repeated, tag = "1")]
    pub devices: Vec<Device>,
    #[prost(string, tag = "2")]
    pub error: String,
}

#[derive(PartialEq, Message)]
pub(crate) struct Device {
    #[prost(string, repeated, tag = "1")]
    pub requests: Vec<String>,
    #[prost(string, tag = "2")]
    pub pool: String,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, repeated, tag = "4")]
    pub cdi_ids: Vec<String>,
}
