//! A fake API server: get, list, watch, create, replace, merge patch and delete for any resource, and TokenReviews.
//!
//! It validates nothing, and takes a strategic merge patch for a plain one.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use common::api::NAME;
use common::clock::timestamp;
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::http::request::Parts;
use hyper::{Method, Request, Response};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde_json::{Value, json};

use crate::{NAMESPACE, up_to};

type Chunk = Result<Frame<Bytes>, Infallible>;
type Answer = Response<StreamBody<UnboundedReceiver<Chunk>>>;
/// The plural, the namespace and the name.
type Key = [String; 3];

#[derive(Clone, Default)]
pub struct ApiServer(Arc<Mutex<Store>>);

#[derive(Debug, Default)]
pub struct ApiFaults {
    /// The share of writes that fail.
    pub refused_writes: f64,
    /// So many of the next patches of pods fail.
    pub failing_patches: u32,
    /// No annotation of a pod can be written, as when they are at their size limit.
    pub full_annotations: bool,
    /// The longest time that an answer takes.
    pub latency: Duration,
    /// For how long a patch has been stored, and shown to watches, before it is answered.
    pub patch_answer_delay: Duration,
}

#[derive(Default)]
struct Store {
    objects: BTreeMap<Key, Arc<Value>>,
    /// Every change. Its place, from 1, is its resource version.
    changes: Vec<(&'static str, Key, Arc<Value>)>,
    watches: Vec<(Query, UnboundedSender<Chunk>)>,
    faults: ApiFaults,
    is_down: bool,
}

/// What a request's URL names. A part of the key that is empty stands for any.
struct Query {
    key: Key,
    parameters: BTreeMap<String, String>,
}

impl Query {
    fn parse(uri: &hyper::Uri) -> Self {
        let group_and_version = if uri.path().starts_with("/apis/") { 4 } else { 3 };
        let parts: Vec<_> = uri.path().split('/').skip(group_and_version).collect();
        let (namespace, rest) = match parts.as_slice() {
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
            rest => ("", rest),
        };
        let parameters: BTreeMap<_, _> = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes())
            .into_owned()
            .collect();
        Self {
            key: [rest[0], namespace, rest.get(1).unwrap_or(&"")].map(str::to_owned),
            parameters,
        }
    }

    fn selects(&self, key: &Key, object: &Value) -> bool {
        let has_label = |selector: &String| match selector.split_once('=') {
            Some((label, value)) => object["metadata"]["labels"][label] == value,
            None => !object["metadata"]["labels"][selector].is_null(),
        };
        self.key
            .iter()
            .zip(key)
            .all(|(wanted, part)| wanted.is_empty() || wanted == part)
            && self.parameters.get("labelSelector").is_none_or(has_label)
            && self
                .parameters
                .get("fieldSelector")
                .is_none_or(|fields| match fields.as_str() {
                    "spec.nodeName!=" => !object["spec"]["nodeName"].is_null(),
                    fields => fields.strip_prefix("metadata.name=") == Some(&key[2]),
                })
    }
}

fn chunk(value: &Value) -> Chunk {
    Ok(Frame::data(serde_json::to_vec(value).unwrap().into()))
}

fn event(kind: &str, object: &Value) -> Chunk {
    let object = serde_json::to_string(object).unwrap();
    Ok(Frame::data(
        format!("{{\"type\":\"{kind}\",\"object\":{object}}}\n").into(),
    ))
}

fn failure(code: u16, reason: &str) -> (u16, Arc<Value>) {
    let status = json!({ "kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": reason });
    (code, status.into())
}

fn pod_key(name: &str) -> Key {
    ["pods", NAMESPACE, name].map(str::to_owned)
}

impl Store {
    fn record(&mut self, kind: &'static str, key: &Key, mut object: Value) -> Arc<Value> {
        object["metadata"]["resourceVersion"] = (self.changes.len() + 1).to_string().into();
        let object = Arc::new(object);
        match kind {
            "DELETED" => self.objects.remove(key),
            _ => self.objects.insert(key.clone(), object.clone()),
        };
        self.changes.push((kind, key.clone(), object.clone()));
        self.watches.retain(|(query, watch)| {
            !query.selects(key, &object) || watch.unbounded_send(event(kind, &object)).is_ok()
        });
        object
    }

    fn create(&mut self, plural: &str, mut object: Value) -> Arc<Value> {
        object["metadata"]["uid"] = format!("uid-{}", self.changes.len()).into();
        object["metadata"]["creationTimestamp"] = timestamp(common::now()).into();
        let part = |field: &str| object["metadata"][field].as_str().unwrap_or_default().to_owned();
        self.record("ADDED", &[plural.to_owned(), part("namespace"), part("name")], object)
    }

    fn patch(&mut self, key: &Key, patch: &Value) -> Option<Arc<Value>> {
        let before = self.objects.get(key)?.clone();
        let mut object = Value::clone(&before);
        json_patch::merge(&mut object, patch);
        Some(if object == *before {
            before
        } else {
            self.record("MODIFIED", key, object)
        })
    }

    /// A pod that a kubelet runs is only marked, and the kubelet removes it. A second deletion can only shorten its time.
    fn delete(&mut self, key: &Key, grace: &Value) -> Option<Arc<Value>> {
        let object = self.objects.get(key)?.clone();
        if object["spec"]["nodeName"].is_null() || crate::pod::has_finished(&object) || grace == 0 {
            return Some(self.record("DELETED", key, Value::clone(&object)));
        }
        let asked = grace
            .as_u64()
            .or(object["spec"]["terminationGracePeriodSeconds"].as_u64());
        let grace = asked
            .into_iter()
            .chain(object["metadata"]["deletionGracePeriodSeconds"].as_u64())
            .min();
        self.patch(key, &json!({ "metadata": { "deletionTimestamp": timestamp(common::now()), "deletionGracePeriodSeconds": grace } }))
    }

    fn watch(&mut self, query: Query, watch: UnboundedSender<Chunk>) {
        let missed = self
            .changes
            .iter()
            .skip(query.parameters["resourceVersion"].parse().unwrap());
        for (kind, _, object) in missed.filter(|(_, key, object)| query.selects(key, object)) {
            watch.unbounded_send(event(kind, object)).ok();
        }
        self.watches.push((query, watch));
    }

    /// A later page may be newer than the list's version. The watch then repeats those changes.
    fn list(&self, query: &Query) -> Value {
        let (version, after): (usize, Key) = match query.parameters.get("continue") {
            Some(token) => serde_json::from_str(token).unwrap(),
            None => (self.changes.len(), Key::default()),
        };
        let limit = query
            .parameters
            .get("limit")
            .map_or(usize::MAX, |it| it.parse().unwrap());
        let rest = self.objects.range((Bound::Excluded(after), Bound::Unbounded));
        let selected = rest.filter(|(key, object)| query.selects(key, object));
        let (keys, items): (Vec<_>, Vec<_>) = selected.take(limit).unzip();
        let token = keys.get(limit - 1).map(|last| json!([version, last]).to_string());
        json!({ "metadata": { "resourceVersion": version.to_string(), "continue": token }, "items": items })
    }

    fn answer(&mut self, method: &Method, query: &Query, mut body: Value) -> (u16, Arc<Value>) {
        let key @ [plural, namespace, name] = &query.key;
        let stored = self.objects.get(key).cloned();
        let differs = |given: &Value, field| {
            stored
                .as_ref()
                .is_some_and(|it| !given[field].is_null() && given[field] != it["metadata"][field])
        };
        let found = match *method {
            Method::GET if name.is_empty() => Some(self.list(query).into()),
            Method::GET => stored,
            _ if plural == "tokenreviews" => Some(self.review_token(body).into()),
            _ if fastrand::f64() < self.faults.refused_writes => return failure(500, "InternalError"),
            Method::PATCH if plural == "pods" && self.faults.failing_patches > 0 => {
                self.faults.failing_patches -= 1;
                return failure(500, "InternalError");
            }
            Method::PATCH if self.faults.full_annotations && !body["metadata"]["annotations"].is_null() => {
                return failure(422, "Invalid");
            }
            _ if differs(&body["metadata"], "uid")
                || differs(&body["metadata"], "resourceVersion")
                || differs(&body["preconditions"], "uid") =>
            {
                return failure(409, "Conflict");
            }
            Method::POST => {
                let name = body["metadata"]["name"].as_str().unwrap();
                if self.objects.contains_key(&[plural, namespace, name].map(str::to_owned)) {
                    return failure(409, "AlreadyExists");
                }
                body["metadata"]["namespace"] = namespace.as_str().into();
                Some(self.create(plural, body))
            }
            Method::PUT => stored.map(|_| self.record("MODIFIED", key, body)),
            Method::PATCH => self.patch(key, &body),
            Method::DELETE => self.delete(key, &body["gracePeriodSeconds"]),
            _ => return failure(405, "MethodNotAllowed"),
        };
        found.map_or_else(|| failure(404, "NotFound"), |object| (200, object))
    }

    /// A pod's token is its name.
    fn review_token(&self, mut review: Value) -> Value {
        let name = review["spec"]["token"].as_str().unwrap();
        let pod = self.objects.get(&pod_key(name));
        let user = json!({
            "username": format!("system:serviceaccount:{NAMESPACE}:default"),
            "extra": {
                "authentication.kubernetes.io/pod-name": [name],
                "authentication.kubernetes.io/pod-uid": Vec::from_iter(pod.map(|pod| &pod["metadata"]["uid"])),
            },
        });
        review["status"] =
            json!({ "authenticated": pod.is_some(), "audiences": review["spec"]["audiences"], "user": user });
        review
    }
}

impl ApiServer {
    /// For the webhook's namespace.
    pub(crate) fn client(&self) -> kube::Client {
        let server = self.clone();
        kube::Client::new(tower::service_fn(move |request| server.clone().handle(request)), NAME)
    }

    async fn handle(self, request: Request<kube::client::Body>) -> std::io::Result<Answer> {
        let (head, body) = request.into_parts();
        let body = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap_or_default();
        let latency = self.faults().latency;
        tokio::time::sleep(Duration::from_millis(2) + up_to(latency)).await;
        let response = self.respond(&head, body);
        let delay = self.faults().patch_answer_delay;
        if head.method == Method::PATCH && !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        response
    }

    fn respond(&self, head: &Parts, body: Value) -> std::io::Result<Answer> {
        let (mut store, query, (sender, chunks)) = (self.0.lock(), Query::parse(&head.uri), unbounded());
        if store.is_down {
            return Err(std::io::ErrorKind::ConnectionRefused.into());
        }
        let mut response = Response::builder();
        if query.parameters.contains_key("watch") {
            store.watch(query, sender);
        } else {
            let (status, answer) = store.answer(&head.method, &query, body);
            let wants_metadata = head
                .headers
                .get("accept")
                .is_some_and(|kind| kind.to_str().unwrap().contains("as=PartialObjectMetadata;"));
            let metadata = (wants_metadata && status == 200).then(|| json!({ "metadata": answer["metadata"] }));
            sender
                .unbounded_send(chunk(metadata.as_ref().unwrap_or(&answer)))
                .unwrap();
            response = response.status(status);
        }
        Ok(response.body(StreamBody::new(chunks)).unwrap())
    }

    pub fn faults(&self) -> MappedMutexGuard<'_, ApiFaults> {
        MutexGuard::map(self.0.lock(), |store| &mut store.faults)
    }

    pub fn set_up(&self, is_up: bool) {
        let mut store = self.0.lock();
        store.is_down = !is_up;
        store.watches.retain(|_| is_up);
    }

    pub(crate) fn is_up(&self) -> bool {
        !self.0.lock().is_down
    }

    // Tests and the other fakes use the rest, which no fault touches.

    pub(crate) fn create(&self, plural: &str, object: Value) -> Arc<Value> {
        self.0.lock().create(plural, object)
    }

    pub fn pod_names(&self) -> Vec<String> {
        let store = self.0.lock();
        let ours = store
            .objects
            .keys()
            .filter(|key| key[0] == "pods" && key[1] == NAMESPACE);
        ours.map(|key| key[2].clone()).collect()
    }

    /// The messages of the Events about a pod.
    pub fn events_of(&self, pod: &str) -> Vec<String> {
        let store = self.0.lock();
        let events = store.objects.iter().filter(|(key, _)| key[0] == "events");
        let its = events.filter(|(_, event)| event["involvedObject"]["name"] == pod);
        its.map(|(_, event)| event["message"].as_str().unwrap().to_owned())
            .collect()
    }

    /// Makes or changes the pod of a node's agent.
    pub(crate) fn set_agent(&self, node: usize, is_ready: bool) {
        let node = crate::slurm::node_name(node);
        let pod = json!({
            "metadata": { "namespace": NAME, "name": node, "labels": { "app": common::api::agent::NAME } },
            "spec": { "nodeName": node, "containers": [] },
            "status": { "conditions": [{ "type": "Ready", "status": if is_ready { "True" } else { "False" } }] },
        });
        let mut store = self.0.lock();
        if store.patch(&["pods", NAME, &node].map(str::to_owned), &pod).is_none() {
            store.create("pods", pod);
        }
    }

    pub fn add_node(&self, name: &str) {
        let ready = json!({
            "conditions": [{ "type": "Ready", "status": "True" }],
            "allocatable": { "cpu": "64", "memory": "64Gi", "pods": "10000" },
        });
        let labels = json!({ crate::pod::HOSTNAME: name });
        self.create(
            "nodes",
            json!({ "metadata": { "name": name, "labels": labels }, "status": ready }),
        );
    }

    pub fn patch_node(&self, name: &str, patch: &Value) {
        self.0
            .lock()
            .patch(&["nodes", "", name].map(str::to_owned), patch)
            .unwrap();
    }

    pub(crate) fn pod(&self, name: &str) -> Option<Arc<Value>> {
        self.0.lock().objects.get(&pod_key(name)).cloned()
    }

    pub(crate) fn patch_pod(&self, name: &str, patch: &Value) {
        self.0.lock().patch(&pod_key(name), patch);
    }

    pub(crate) fn delete_pod(&self, name: &str) {
        self.0.lock().delete(&pod_key(name), &Value::Null);
    }

    pub(crate) fn force_delete_pod(&self, name: &str) {
        self.0.lock().delete(&pod_key(name), &0.into());
    }
}
