//! The fields that we use of NRI's and ttrpc's messages, by their numbers.

use std::collections::HashMap;

use bytes::Bytes;
use prost::Message;

/// Values of `Event`.
pub const CREATE_CONTAINER: i32 = 4;
pub const POST_CREATE_CONTAINER: i32 = 5;
pub const START_CONTAINER: i32 = 6;

#[derive(Message)]
pub struct Request {
    #[prost(string, tag = 1)]
    pub service: String,
    #[prost(string, tag = 2)]
    pub method: String,
    #[prost(bytes = "bytes", tag = 3)]
    pub payload: Bytes,
}

#[derive(Message)]
pub struct Response {
    #[prost(message, tag = 1)]
    pub status: Option<RpcStatus>,
    #[prost(bytes = "vec", tag = 2)]
    pub payload: Vec<u8>,
}

#[derive(Message)]
pub struct RpcStatus {
    #[prost(int32, tag = 1)]
    pub code: i32,
    #[prost(string, tag = 2)]
    pub message: String,
}

#[derive(Message)]
pub struct RegisterPluginRequest {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, tag = 2)]
    pub index: String,
}

#[derive(Message)]
pub struct ConfigureRequest {
    #[prost(string, tag = 2)]
    pub runtime_name: String,
    #[prost(string, tag = 3)]
    pub runtime_version: String,
}

#[derive(Message)]
pub struct ConfigureResponse {
    #[prost(int32, tag = 2)]
    pub events: i32,
}

#[derive(Message)]
pub struct SynchronizeRequest {
    #[prost(message, repeated, tag = 1)]
    pub pods: Vec<Sandbox>,
    #[prost(message, repeated, tag = 2)]
    pub containers: Vec<ListedContainer>,
    #[prost(bool, tag = 3)]
    pub more: bool,
}

#[derive(Message)]
pub struct SynchronizeResponse {
    #[prost(bool, tag = 2)]
    pub more: bool,
}

#[derive(Message)]
pub struct CreateContainerRequest {
    #[prost(message, required, tag = 1)]
    pub pod: Sandbox,
    #[prost(message, required, tag = 2)]
    pub container: Container,
}

/// Of `PostCreateContainer` and of `StartContainer`.
#[derive(Message)]
pub struct ContainerRequest {
    #[prost(message, required, tag = 1)]
    pub pod: Sandbox,
    #[prost(message, required, tag = 2)]
    pub container: ListedContainer,
}

#[derive(Message)]
pub struct StateChangeEvent {
    #[prost(int32, tag = 1)]
    pub event: i32,
    #[prost(message, required, tag = 2)]
    pub pod: Sandbox,
    #[prost(message, required, tag = 3)]
    pub container: ListedContainer,
}

#[derive(Message)]
pub struct CreateContainerResponse {
    #[prost(message, tag = 1)]
    pub adjust: Option<Adjustment>,
}

#[derive(Message)]
pub struct Adjustment {
    #[prost(message, repeated, tag = 4)]
    pub env: Vec<KeyValue>,
    #[prost(message, repeated, tag = 8)]
    pub cdi_devices: Vec<CdiDevice>,
}

#[derive(Message)]
pub struct KeyValue {
    #[prost(string, tag = 1)]
    pub key: String,
    #[prost(string, tag = 2)]
    pub value: String,
}

/// More of a `CreateContainerRequest`. It is apart so that the runtime's list of all pods is read without it.
#[derive(Message)]
pub struct MetadataRequest {
    #[prost(message, required, tag = 1)]
    pub pod: PodMetadata,
}

#[derive(Message)]
pub struct PodMetadata {
    #[prost(map = "string, string", tag = 5)]
    pub labels: HashMap<String, String>,
    #[prost(map = "string, string", tag = 6)]
    pub annotations: HashMap<String, String>,
}

#[derive(Message)]
pub struct CdiDevice {
    #[prost(string, tag = 1)]
    pub name: String,
}

#[derive(Clone, Message)]
pub struct Sandbox {
    #[prost(string, tag = 1)]
    pub id: String,
    #[prost(string, tag = 2)]
    pub name: String,
    #[prost(string, tag = 3)]
    pub uid: String,
    #[prost(string, tag = 4)]
    pub namespace: String,
    #[prost(message, required, tag = 8)]
    pub linux: LinuxSandbox,
}

#[derive(Clone, Message)]
pub struct LinuxSandbox {
    #[prost(string, tag = 3)]
    pub cgroup_parent: String,
}

/// One that is about to be created.
#[derive(Message)]
pub struct Container {
    #[prost(string, tag = 3)]
    pub name: String,
    /// Parts of the message, and no copies.
    #[prost(bytes = "bytes", repeated, tag = 8)]
    pub env: Vec<Bytes>,
    #[prost(message, required, tag = 11)]
    pub linux: LinuxContainer,
}

/// The same message without its env, which can have megabytes.
#[derive(Message)]
pub struct ListedContainer {
    #[prost(string, tag = 2)]
    pub sandbox_id: String,
    #[prost(string, tag = 3)]
    pub name: String,
    #[prost(message, required, tag = 11)]
    pub linux: LinuxContainer,
}

#[derive(Message)]
pub struct LinuxContainer {
    #[prost(message, repeated, tag = 2)]
    pub devices: Vec<LinuxDevice>,
    #[prost(message, required, tag = 3)]
    pub resources: LinuxResources,
    #[prost(string, tag = 5)]
    pub cgroups_path: String,
}

#[derive(Message)]
pub struct LinuxDevice {
    #[prost(string, tag = 1)]
    pub path: String,
}

#[derive(Message)]
pub struct LinuxResources {
    #[prost(message, required, tag = 2)]
    pub cpu: LinuxCpu,
    #[prost(message, repeated, tag = 7)]
    pub devices: Vec<DeviceRule>,
}

#[derive(Message)]
pub struct DeviceRule {
    #[prost(bool, tag = 1)]
    pub allow: bool,
    #[prost(string, tag = 2)]
    pub kind: String,
}

impl LinuxContainer {
    /// Only then may it open every device.
    pub fn is_privileged(&self) -> bool {
        let mut rules = self.resources.devices.iter();
        rules.any(|rule| rule.allow && ["", "a"].contains(&rule.kind.as_str()))
    }
}

#[derive(Message)]
pub struct LinuxCpu {
    #[prost(string, tag = 6)]
    pub cpus: String,
}
