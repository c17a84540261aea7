//! The connections of one port, and which of them must go when the port is full.
//!
//! Any pod can reach our ports, and nothing tells its calls from the API server's or the kubelet's. So no newcomer is
//! turned away. Room is made at the cost of the address that has held the most for the longest.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::time::Instant;

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub connections: usize,
    /// Of requests and answers, over all connections.
    pub bytes: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallerId(u64);

#[derive(Debug)]
struct Caller<T> {
    address: IpAddr,
    /// When it connected, or began its last request.
    since: Instant,
    has_asked: bool,
    bytes: usize,
    handle: T,
}

/// `T` is what closes a connection.
#[derive(Debug)]
pub struct Callers<T> {
    limits: Limits,
    open: BTreeMap<CallerId, Caller<T>>,
    bytes: usize,
    next_id: u64,
}

impl<T> Callers<T> {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            open: BTreeMap::new(),
            bytes: 0,
            next_id: 0,
        }
    }

    /// Adds a connection. Returns its id, and the connection that must close to make room.
    pub fn admit(&mut self, address: IpAddr, handle: T, now: Instant) -> (CallerId, Option<T>) {
        let is_full = self.open.len() >= self.limits.connections;
        let evicted = is_full.then(|| self.evict_connection(now)).flatten();
        let id = CallerId(self.next_id);
        self.next_id = self.next_id.wrapping_add(1);
        let caller = Caller {
            address,
            since: now,
            has_asked: false,
            bytes: 0,
            handle,
        };
        self.open.insert(id, caller);
        (id, evicted)
    }

    pub fn begin_request(&mut self, id: CallerId, now: Instant) {
        if let Some(caller) = self.open.get_mut(&id) {
            (caller.since, caller.has_asked) = (now, true);
        }
    }

    /// Counts bytes that a connection is about to hold. Returns the connections that must close, which may include it.
    pub fn charge(&mut self, id: CallerId, bytes: usize, now: Instant) -> Vec<T> {
        if let Some(caller) = self.open.get_mut(&id) {
            caller.bytes += bytes;
            self.bytes += bytes;
        }
        let mut evicted = Vec::new();
        // One answer alone may be larger than the limit, or it could never be given.
        while self.bytes > self.limits.bytes && self.open.values().filter(|caller| caller.bytes > 0).count() > 1 {
            let costliest = self.costliest(now, |caller| caller.bytes);
            evicted.extend(costliest.and_then(|id| self.remove(id)));
        }
        evicted
    }

    pub fn refund(&mut self, id: CallerId, bytes: usize) {
        if let Some(caller) = self.open.get_mut(&id) {
            let bytes = bytes.min(caller.bytes);
            caller.bytes -= bytes;
            self.bytes -= bytes;
        }
    }

    pub fn contains(&self, id: CallerId) -> bool {
        self.open.contains_key(&id)
    }

    pub fn remove(&mut self, id: CallerId) -> Option<T> {
        let caller = self.open.remove(&id)?;
        self.bytes -= caller.bytes;
        Some(caller.handle)
    }

    /// Takes from the connections that have made a request or from those that have not, whichever are more. Silent
    /// ones then cannot push out the API server's pool, nor used ones its new connections, even from its own address.
    fn evict_connection(&mut self, now: Instant) -> Option<T> {
        let mostly_asked = 2 * self.open.values().filter(|caller| caller.has_asked).count() > self.open.len();
        let costliest = self.costliest(now, |caller| (caller.has_asked == mostly_asked).into())?;
        self.remove(costliest)
    }

    /// The costliest connection of the costliest address, where cost is what it holds times how long it has.
    fn costliest(&self, now: Instant, held: impl Fn(&Caller<T>) -> usize) -> Option<CallerId> {
        let mut by_address = HashMap::<IpAddr, (u128, (u128, CallerId))>::new();
        for (id, caller) in self.open.iter().filter(|(_, caller)| held(caller) > 0) {
            let cost = held(caller) as u128 * (now.saturating_duration_since(caller.since).as_micros() + 1);
            let (total, worst) = by_address.entry(caller.address).or_insert((0, (cost, *id)));
            *total += cost;
            if cost > worst.0 {
                *worst = (cost, *id);
            }
        }
        by_address.into_values().max().map(|(_, (_, id))| id)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const API_SERVER: u8 = 0;
    const LIMITS: Limits = Limits {
        connections: 64,
        bytes: 1000,
    };

    /// Each step takes a millisecond.
    struct Port(Callers<()>, Instant);

    impl Port {
        fn new() -> Self {
            Self(Callers::new(LIMITS), Instant::now())
        }

        fn connect(&mut self, host: u8) -> CallerId {
            self.1 += Duration::from_millis(1);
            self.0.admit([10, 0, 0, host].into(), (), self.1).0
        }

        fn send(&mut self, host: u8, bytes: usize) -> CallerId {
            let id = self.connect(host);
            self.0.begin_request(id, self.1);
            self.0.charge(id, bytes, self.1);
            id
        }
    }

    /// One pod, many pods, and a pod behind the API server's address.
    const FLOODS: [fn(usize) -> u8; 3] = [|_| 1, |number| 1 + (number % 200) as u8, |_| API_SERVER];

    #[test]
    fn silent_connections_close_none_that_is_in_use() {
        for host in FLOODS {
            let mut port = Port::new();
            let pool = Vec::from_iter((0..25).map(|_| port.send(API_SERVER, 0)));
            (0..2048).for_each(|number| _ = port.connect(host(number)));
            assert!(pool.iter().all(|id| port.0.contains(*id)));
            assert_eq!(port.0.open.len(), LIMITS.connections);
        }
    }

    #[test]
    fn a_new_connection_has_time_to_ask_in_a_port_full_of_used_ones() {
        for host in FLOODS {
            let mut port = Port::new();
            (0..2048).for_each(|number| _ = port.send(host(number), 0));
            let new = port.connect(API_SERVER);
            (0..25).for_each(|number| _ = port.connect(host(number)));
            assert!(port.0.contains(new));
        }
    }

    #[test]
    fn a_flood_from_another_address_closes_only_its_own_connections() {
        let mut port = Port::new();
        let ours = port.send(API_SERVER, 0);
        (0..500).for_each(|_| _ = port.send(1, 0));
        assert!(port.0.contains(ours));
    }

    #[test]
    fn slow_bodies_of_any_size_make_way_for_a_prompt_one() {
        for (host, slow, prompt) in FLOODS.into_iter().flat_map(|host| [(host, 250, 10), (host, 25, 400)]) {
            let mut port = Port::new();
            (0..40).for_each(|number| _ = port.send(host(number), slow));
            port.1 += Duration::from_secs(1);
            let review = port.send(API_SERVER, prompt);
            (0..3).for_each(|number| _ = port.send(host(number), slow));
            assert!(port.0.contains(review) && port.0.bytes <= LIMITS.bytes);
        }
    }

    #[test]
    fn one_answer_may_exceed_the_limit_until_another_needs_room() {
        let mut port = Port::new();
        let large = port.send(1, 5000);
        assert!(port.0.contains(large));
        let small = port.send(2, 10);
        assert!(!port.0.contains(large));
        port.0.refund(large, 5000);
        assert_eq!(port.0.bytes, 10);
        port.0.refund(small, 10);
        assert_eq!(port.0.bytes, 0);
    }
}
