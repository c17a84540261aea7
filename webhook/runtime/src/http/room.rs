//! Holds a port's connections to its limits. [`Callers`] decides, and this closes.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use common::callers::{CallerId, Callers, Limits};
use parking_lot::Mutex;
use tokio::sync::Notify;

const LOG_PAUSE: Duration = Duration::from_secs(60);

pub(super) struct Room {
    port: u16,
    callers: Mutex<Callers<(IpAddr, Arc<Notify>)>>,
    last_logged: Mutex<Option<Instant>>,
}

impl Room {
    pub(crate) fn new(port: u16, limits: Limits) -> Arc<Self> {
        Arc::new(Self {
            port,
            callers: Mutex::new(Callers::new(limits)),
            last_logged: Mutex::default(),
        })
    }

    pub(crate) fn admit(self: &Arc<Self>, address: IpAddr) -> Arc<Seat> {
        let (room, eviction) = (self.clone(), Arc::new(Notify::new()));
        let handle = (address, eviction.clone());
        let (id, evicted) = self.callers.lock().admit(address, handle, Instant::now());
        self.close(evicted, "connections");
        Arc::new(Seat { room, id, eviction })
    }

    fn close(&self, evicted: impl IntoIterator<Item = (IpAddr, Arc<Notify>)>, excess: &str) {
        for (address, eviction) in evicted {
            eviction.notify_one();
            let mut last_logged = self.last_logged.lock();
            if last_logged.is_none_or(|last| last.elapsed() >= LOG_PAUSE) {
                *last_logged = Some(Instant::now());
                tracing::warn!(
                    "Port {} holds too many {excess}, so connections from {} are closed. If that is a pod, stop it",
                    self.port,
                    address.to_canonical()
                );
            }
        }
    }
}

/// One connection's place in the room. Each request carries it as an extension.
pub struct Seat {
    room: Arc<Room>,
    id: CallerId,
    eviction: Arc<Notify>,
}

impl Seat {
    pub(super) fn begin_request(&self) {
        self.room.callers.lock().begin_request(self.id, Instant::now());
    }

    /// Returns when the connection must close.
    pub(super) async fn evicted(&self) {
        self.eviction.notified().await;
    }

    pub fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        let seat = self.clone();
        let mut charge = Charge { seat, bytes: 0 };
        charge.raise_to(bytes);
        charge
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.room.callers.lock().remove(self.id);
    }
}

/// Memory that counts against a connection until this is dropped.
pub struct Charge {
    seat: Arc<Seat>,
    bytes: usize,
}

impl Charge {
    pub(super) fn raise_to(&mut self, bytes: usize) {
        let (Seat { room, id, .. }, more) = (&*self.seat, bytes.saturating_sub(self.bytes));
        self.bytes += more;
        let evicted = room.callers.lock().charge(*id, more, Instant::now());
        room.close(evicted, "bytes");
    }

    /// Makes the charge last as long as the data.
    pub(super) fn attach(self, data: Bytes) -> Bytes {
        struct Charged {
            data: Bytes,
            _charge: Charge,
        }
        impl AsRef<[u8]> for Charged {
            fn as_ref(&self) -> &[u8] {
                &self.data
            }
        }
        Bytes::from_owner(Charged { data, _charge: self })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.seat.room.callers.lock().refund(self.seat.id, self.bytes);
    }
}
