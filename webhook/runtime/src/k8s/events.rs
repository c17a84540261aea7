//! Events, sent in the background: no decision waits for one.

use common::text::one_line;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use tokio::sync::mpsc;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EventType {
    Normal,
    Warning,
}

#[derive(Clone)]
pub struct Events(mpsc::Sender<Box<Event>>);

impl Events {
    pub fn new(client: Client) -> Self {
        let (sender, mut queue) = mpsc::channel::<Box<Event>>(2048);
        tokio::spawn(async move {
            while let Some(event) = queue.recv().await {
                let api =
                    Api::<Event>::namespaced(client.clone(), event.metadata.namespace.as_deref().unwrap_or("default"));
                if let Err(error) = api.create(&PostParams::default(), &event).await {
                    tracing::debug!("Cannot publish an Event: {error}");
                }
            }
        });
        Self(sender)
    }

    pub fn publish(&self, object: ObjectReference, event_type: EventType, reason: &str, message: &str) {
        // Normal Events must leave room for warnings.
        if event_type == EventType::Normal && self.0.capacity() < self.0.max_capacity() / 2 {
            return;
        }
        let now = Some(Time(jiff::Timestamp::now()));
        let stem: String = object.name.iter().flat_map(|name| name.chars()).take(200).collect();
        let name = format!("{}.{:016x}", stem.trim_end_matches(['.', '-']), fastrand::u64(..));
        let event = Event {
            metadata: ObjectMeta {
                name: Some(name),
                namespace: object.namespace.clone(),
                ..ObjectMeta::default()
            },
            involved_object: object,
            type_: Some(format!("{event_type:?}")),
            reason: Some(reason.to_owned()),
            message: Some(one_line(message)),
            source: Some(EventSource {
                component: Some(common::api::NAME.to_owned()),
                host: None,
            }),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Event::default()
        };
        self.0.try_send(Box::new(event)).ok();
    }
}
