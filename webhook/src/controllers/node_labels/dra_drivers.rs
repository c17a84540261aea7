//! Which nodes have a DRA driver for the classes of `--gpu-device-classes`.

use std::collections::BTreeSet;
use std::time::Duration;

use common::api::keys::node as label;
use common::k8s::Node;
use common::k8s::claims::api;
use common::k8s::json::{list, text};
use kube::api::ListParams;
use kube::{Client, ResourceExt};
use serde_json::Value;
use tokio::sync::watch;

/// A watch would need the API to be served, and would hold every node's devices.
const REFRESH: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Drivers {
    #[default]
    Unread,
    NoClass,
    On(BTreeSet<String>),
}

impl Drivers {
    /// A node keeps its label while its driver restarts, so that admission does not turn to the variable meanwhile.
    pub fn label_of(&self, node: &Node) -> Option<String> {
        let present = node.labels.get(label::DRA_DRIVER);
        match self {
            Self::Unread => present.cloned(),
            Self::NoClass => None,
            Self::On(nodes) if nodes.contains(&node.name) => Some("true".into()),
            Self::On(_) => present.map(|_| "down".into()),
        }
    }
}

pub async fn follow(client: &Client, classes: &[&str], drivers: &watch::Sender<Drivers>) {
    loop {
        match read(client, classes).await {
            Ok(read) => _ = drivers.send_if_modified(|known| std::mem::replace(known, read) != *known),
            Err(error) => tracing::warn!("Cannot tell which nodes have a DRA driver: {error}"),
        }
        tokio::time::sleep(REFRESH).await;
    }
}

async fn read(client: &Client, classes: &[&str]) -> kube::Result<Drivers> {
    let mut drivers = BTreeSet::new();
    for name in classes {
        match api(client, "DeviceClass", None).get(name).await {
            Err(kube::Error::Api(status)) if status.code == 404 => {}
            class => _ = drivers.insert(driver_of(&class?.data["spec"]).unwrap_or(name).to_owned()),
        }
    }
    let mut nodes = BTreeSet::new();
    for driver in &drivers {
        let of_driver = ListParams::default()
            .fields(&format!("spec.driver={driver}"))
            .match_any();
        for slice in api(client, "ResourceSlice", None).list_metadata(&of_driver).await? {
            let owners = slice.owner_references().iter().filter(|owner| owner.kind == "Node");
            nodes.extend(owners.map(|node| node.name.clone()));
        }
    }
    Ok(if drivers.is_empty() {
        Drivers::NoClass
    } else {
        Drivers::On(nodes)
    })
}

/// From a selector such as `device.driver == 'gpu.nvidia.com'`.
fn driver_of(class: &Value) -> Option<&str> {
    list(&class["selectors"]).iter().find_map(|selector| {
        let (_, rest) = text(&selector["cel"]["expression"]).split_once("device.driver")?;
        rest.trim_start().strip_prefix("==")?.split(['\'', '"']).nth(1)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_class_of_the_sites_own_names_its_driver() {
        let of = |expression: &str| json!({ "selectors": [{ "cel": { "expression": expression } }] });
        let class = of("device.driver == \"gpu.nvidia.com\" && device.attributes['gpu.nvidia.com'].type == 'mig'");
        assert_eq!(driver_of(&class), Some("gpu.nvidia.com"));
        assert_eq!(driver_of(&of("device.driver != 'a'")), None);
    }

    #[test]
    fn a_node_that_had_a_driver_keeps_a_label_for_as_long_as_there_is_a_class() {
        let mut node = Node::default();
        let gone = Drivers::On(BTreeSet::new());
        assert_eq!(gone.label_of(&node), None);
        node.labels.insert(label::DRA_DRIVER.into(), "true".into());
        let labels = [Drivers::Unread, gone, Drivers::NoClass].map(|drivers| drivers.label_of(&node));
        assert_eq!(labels, [Some("true".into()), Some("down".into()), None]);
    }
}
