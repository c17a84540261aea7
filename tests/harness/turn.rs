//! Which lab a test gets, and which tests may run together there.
//!
//! The first half of the labs take the tests that can share one, and go over to the others when none of those waits.
//! The tests that need a lab alone are served in their order.

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::{Condvar, LazyLock, Mutex};

const NODES: [&str; 2] = ["node1", "node2"];
/// More pods than so many tests make at once would starve a small machine: in all labs together, and in each.
const AT_ONCE: usize = 7;
const AT_ONCE_IN_A_LAB: usize = 5;

/// `LAB`, and then the `MORE_LABS` that `tests/run.sh` has booted.
pub(crate) static LABS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let first = std::env::var_os("LAB").unwrap_or_else(|| "/var/tmp/k8s-slurm-injector-lab".into());
    let more = std::env::var_os("MORE_LABS").unwrap_or_default();
    let more = std::env::split_paths(&more).filter(|path| !path.as_os_str().is_empty());
    [first.into()].into_iter().chain(more).collect()
});
static FLOORS: LazyLock<Mutex<Floors>> = LazyLock::new(|| Mutex::new(Floors::new(LABS.len())));
static CHANGED: Condvar = Condvar::new();

thread_local! {
    /// The lab of this thread's turn.
    static LAB: Cell<Option<usize>> = const { Cell::new(None) };
}

/// What the hosts of this test's lab see as `/lab`. A test that takes no turn has the first lab.
pub fn state_dir() -> PathBuf {
    let is_a_test = || std::thread::current().name().is_some();
    assert!(
        LAB.get().is_some() || LABS.len() == 1 || is_a_test(),
        "this thread does not know its lab: wrap its closure in `in_this_lab`"
    );
    LABS[LAB.get().unwrap_or(0)].clone()
}

/// Has work on another thread go to this thread's lab.
pub fn in_this_lab<T>(work: impl FnOnce() -> T) -> impl FnOnce() -> T {
    let lab = LAB.get().unwrap_or(0);
    move || {
        LAB.set(Some(lab));
        work()
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Need {
    Nothing,
    OneNode,
    FirstNode,
    BothNodes,
    Everything,
}

/// One lab's use.
#[derive(Clone, Default)]
struct Floor {
    running: usize,
    taken: [bool; 2],
    closed: bool,
}

impl Floor {
    /// The nodes that a test would get.
    fn offer(&self, need: Need) -> Option<[bool; 2]> {
        match (need, self.taken) {
            _ if self.closed => None,
            (Need::Nothing, _) => Some([false, false]),
            (Need::OneNode, [_, false]) => Some([false, true]),
            (Need::OneNode | Need::FirstNode, [false, _]) => Some([true, false]),
            (Need::BothNodes, [false, false]) => Some([true, true]),
            (Need::Everything, _) if self.running == 0 => Some([true, true]),
            _ => None,
        }
    }
}

struct Floors {
    labs: Vec<Floor>,
    /// With their tickets, in the order in which they came.
    waiting: Vec<(usize, Need)>,
    tickets: usize,
}

impl Floors {
    fn new(labs: usize) -> Self {
        Self {
            labs: vec![Floor::default(); labs],
            waiting: Vec::new(),
            tickets: 0,
        }
    }

    fn line_up(&mut self, need: Need) -> usize {
        self.tickets += 1;
        self.waiting.push((self.tickets, need));
        self.tickets
    }

    fn offer(&self, ticket: usize, need: Need) -> Option<(usize, [bool; 2])> {
        let (all, for_sharing) = (self.labs.len(), (self.labs.len() / 2).max(1));
        let offer = |lab: usize| Some((lab, self.labs[lab].offer(need)?));
        if need == Need::Everything {
            let first = self.waiting.iter().find(|(_, other)| *other == need);
            first.filter(|(first, _)| *first == ticket)?;
            let sharers_wait = self.waiting.iter().any(|(_, other)| *other != need);
            return (if sharers_wait { for_sharing } else { 0 }..all).rev().find_map(offer);
        }
        let sharers: usize = self.labs.iter().filter(|lab| !lab.closed).map(|lab| lab.running).sum();
        let has_room = need != Need::Nothing || sharers < AT_ONCE.min(AT_ONCE_IN_A_LAB * for_sharing);
        let offers = (0..for_sharing).filter(|_| has_room).filter_map(offer);
        offers.min_by_key(|(lab, _)| self.labs[*lab].running)
    }

    fn seat(&mut self, ticket: usize, need: Need, (lab, nodes): (usize, [bool; 2])) {
        self.waiting.retain(|(other, _)| *other != ticket);
        let floor = &mut self.labs[lab];
        floor.taken = [floor.taken[0] || nodes[0], floor.taken[1] || nodes[1]];
        floor.running += 1;
        floor.closed |= need == Need::Everything;
    }
}

pub struct Turn {
    pub need: Need,
    pub lab: usize,
    nodes: [bool; 2],
    is_the_tests_first: bool,
}

impl Turn {
    pub fn take(need: Need) -> Self {
        let outer = LAB.get();
        assert!(outer.is_none() || need == Need::Nothing, "a second turn must be shared");
        let mut floors = FLOORS.lock().unwrap();
        let ticket = floors.line_up(need);
        let offer = |floors: &Floors| {
            outer
                .map(|lab| (lab, [false; 2]))
                .or_else(|| floors.offer(ticket, need))
        };
        let mut floors = CHANGED.wait_while(floors, |floors| offer(floors).is_none()).unwrap();
        let (lab, nodes) = offer(&floors).unwrap();
        floors.seat(ticket, need, (lab, nodes));
        CHANGED.notify_all();
        LAB.set(Some(lab));
        Self {
            need,
            lab,
            nodes,
            is_the_tests_first: outer.is_none(),
        }
    }

    pub fn node(&self) -> &'static str {
        NODES[usize::from(self.nodes == [false, true])]
    }

    pub fn is_alone(&self) -> bool {
        self.need == Need::Everything
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let floor = &mut FLOORS.lock().unwrap().labs[self.lab];
        floor.taken = [floor.taken[0] && !self.nodes[0], floor.taken[1] && !self.nodes[1]];
        floor.running -= 1;
        floor.closed &= !self.is_alone();
        if self.is_the_tests_first {
            LAB.set(None);
        }
        CHANGED.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::Need::*;
    use super::*;

    /// The lab that each gets, if all line up before the first is seated and none leaves.
    fn seats<const N: usize>(labs: usize, needs: [Need; N]) -> [Option<usize>; N] {
        let mut floors = Floors::new(labs);
        needs.map(|need| (floors.line_up(need), need)).map(|(ticket, need)| {
            let seat = floors.offer(ticket, need)?;
            floors.seat(ticket, need, seat);
            Some(seat.0)
        })
    }

    #[test]
    fn in_one_lab_those_that_need_it_alone_go_last() {
        assert_eq!(seats(1, [Everything, Nothing, Everything]), [None, Some(0), None]);
        assert_eq!(seats(1, [Everything, Everything]), [Some(0), None]);
    }

    #[test]
    fn half_of_the_labs_are_kept_for_sharing_only_while_a_sharer_waits() {
        assert_eq!(
            seats(4, [Everything, Everything, Everything, BothNodes, FirstNode, BothNodes]),
            [Some(3), Some(2), None, Some(0), Some(1), None]
        );
        assert_eq!(seats(2, [Everything; 3]), [Some(1), Some(0), None]);
    }

    #[test]
    fn more_labs_do_not_multiply_the_tests_that_share() {
        assert_eq!(seats(8, [Nothing; 20]).iter().flatten().count(), AT_ONCE);
    }
}
