//! A watched copy of some objects, each cut down to what we use.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use common::backoff::Backoff;
use common::k8s::Items;
use futures::StreamExt;
use kube::api::DynamicObject;
use kube::runtime::watcher::Error::{InitialListFailed, WatchStartFailed};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::Instant;

pub struct Mirror<V> {
    items: watch::Sender<Option<Arc<Items<V>>>>,
    version: watch::Sender<u64>,
}

impl<V> Default for Mirror<V> {
    fn default() -> Self {
        Self {
            items: watch::Sender::new(None),
            version: watch::Sender::new(0),
        }
    }
}

/// In place of kube's, which would be slow to notice that an outage is over.
pub struct WatchBackoff(Backoff);

impl Default for WatchBackoff {
    fn default() -> Self {
        Self(Backoff::up_to(Duration::from_secs(2)))
    }
}

impl Iterator for WatchBackoff {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        Some(self.0.next_delay())
    }
}

impl kube::runtime::utils::Backoff for WatchBackoff {
    fn reset(&mut self) {
        self.0.reset();
    }
}

/// Tells an outage's first failure from its repeats, so that each outage is logged once.
#[derive(Default)]
struct Outage {
    last_failure: Option<Instant>,
}

impl Outage {
    /// Longer than a try to connect. A watch that resumes says nothing until an object changes, so this much time
    /// without a failure also ends an outage.
    const QUIET: Duration = Duration::from_secs(60);

    /// A list that has only begun does not count, since it can fail again at every try.
    fn hear<K>(&mut self, event: &watcher::Result<Event<K>>) {
        if let Ok(Event::InitDone | Event::Apply(_) | Event::Delete(_)) = event {
            self.last_failure = None;
        }
    }

    fn is_new(&mut self, now: Instant) -> bool {
        self.last_failure
            .replace(now)
            .is_none_or(|last| now - last > Self::QUIET)
    }
}

impl<V: PartialEq> Mirror<V> {
    /// The items, once they have been listed.
    pub fn now(&self) -> Option<Arc<Items<V>>> {
        self.items.borrow().clone()
    }

    pub async fn filled(&self) -> Arc<Items<V>> {
        self.changes().wait_for(Option::is_some).await.ok();
        self.now().unwrap_or_default()
    }

    /// Wakes only for changes to what we keep.
    pub fn changes(&self) -> watch::Receiver<Option<Arc<Items<V>>>> {
        self.items.subscribe()
    }

    /// Waits until the mirror shows a write of ours, so that the next decision does not repeat it.
    pub async fn catch_up_with(&self, written: &impl Resource) {
        let mut seen = self.version.subscribe();
        tokio::time::timeout(Duration::from_secs(5), seen.wait_for(|seen| *seen >= version(written)))
            .await
            .ok();
    }

    /// Never returns.
    pub async fn follow<K>(&self, api: Api<K>, config: watcher::Config, keep: impl Fn(K) -> Option<V>)
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        self.watch(api, config, keep, false).await;
    }

    /// Like `follow`, for every object of a kind.
    pub async fn follow_all<K>(&self, client: &Client, keep: impl Fn(K) -> Option<V>)
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let api = Api::all(client.clone());
        self.follow(api, watcher::Config::default(), keep).await;
    }

    /// Like `follow`, for an API that the cluster may lack. Until it appears, there are no items.
    pub async fn follow_if_served(&self, api: Api<DynamicObject>, keep: impl Fn(DynamicObject) -> Option<V>) {
        self.watch(api, watcher::Config::default(), keep, true).await;
    }

    async fn watch<K>(&self, api: Api<K>, config: watcher::Config, keep: impl Fn(K) -> Option<V>, is_optional: bool)
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let what = api.resource_url().to_owned();
        let mut events = watcher::watcher(api, config.page_size(100)).boxed();
        let WatchBackoff(mut backoff) = WatchBackoff::default();
        let (mut listed, mut newest, mut outage) = (Items::new(), 0, Outage::default());
        while let Some(event) = events.next().await {
            if let Ok(Event::InitApply(object) | Event::Apply(object) | Event::Delete(object)) = &event {
                newest = version(object).max(newest);
            }
            outage.hear(&event);
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(object)) => {
                    let key = key(&object);
                    listed.extend(keep(object).map(|kept| (key, Arc::new(kept))));
                }
                Ok(Event::InitDone) => {
                    self.items.send_replace(Some(Arc::new(std::mem::take(&mut listed))));
                    self.version.send_replace(newest);
                }
                Ok(Event::Apply(object)) => self.put(key(&object), keep(object), newest),
                Ok(Event::Delete(object)) => self.put(key(&object), None, newest),
                Err(InitialListFailed(kube::Error::Api(status)) | WatchStartFailed(kube::Error::Api(status)))
                    if is_optional && status.code == 404 =>
                {
                    self.items
                        .send_if_modified(|items| items.replace(Arc::default()).is_none_or(|old| !old.is_empty()));
                    backoff.wait().await;
                }
                Err(error) => {
                    if outage.is_new(Instant::now()) {
                        tracing::warn!("Cannot watch {what}: {error}. Trying again");
                    }
                    backoff.wait().await;
                }
            }
        }
    }

    fn put(&self, key: Arc<str>, value: Option<V>, version: u64) {
        self.items.send_if_modified(|items| {
            let Some(items) = items
                .as_mut()
                .filter(|items| items.get(&key).map(Arc::as_ref) != value.as_ref())
            else {
                return false;
            };
            match value {
                Some(value) => Arc::make_mut(items).insert(key, Arc::new(value)),
                None => Arc::make_mut(items).remove(&key),
            };
            true
        });
        self.version.send_replace(version);
    }
}

fn key(object: &impl Resource) -> Arc<str> {
    object
        .namespace()
        .map_or_else(|| object.name_any(), |ns| format!("{ns}/{}", object.name_any()))
        .into()
}

fn version(object: &impl Resource) -> u64 {
    let version = object.meta().resource_version.as_ref();
    version.and_then(|version| version.parse().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_outage_is_logged_once_even_if_the_watch_resumed_without_a_list() {
        let (mut outage, start) = (Outage::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        assert!(outage.is_new(at(0)));
        outage.hear(&Ok(Event::<()>::Init));
        assert!([2, 34, 66, 98].iter().all(|second| !outage.is_new(at(*second))));
        outage.hear(&Ok(Event::Apply(())));
        assert!(outage.is_new(at(100)) && !outage.is_new(at(102)));
        assert!(outage.is_new(at(200)), "after a watch that resumed in silence");
    }
}
