//! Which tests may run together. Those that need the whole lab go last.

use std::sync::{Condvar, Mutex};

const NODES: [&str; 2] = ["node1", "node2"];
/// More pods than these make at once would starve a small machine.
const AT_ONCE: usize = 5;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Need {
    Nothing,
    OneNode,
    FirstNode,
    BothNodes,
    Everything,
}

struct Floor {
    running: usize,
    taken: [bool; 2],
    closed: bool,
    waiting: Vec<Need>,
}

static FLOOR: Mutex<Floor> = Mutex::new(Floor {
    running: 0,
    taken: [false; 2],
    closed: false,
    waiting: Vec::new(),
});
static FREED: Condvar = Condvar::new();

pub struct Turn {
    pub need: Need,
    nodes: [bool; 2],
}

impl Floor {
    fn offer(&self, need: Need) -> Option<[bool; 2]> {
        let open = !self.closed && (self.running < AT_ONCE || need != Need::Nothing);
        match (need, self.taken) {
            _ if !open => None,
            (Need::Nothing, _) => Some([false, false]),
            (Need::OneNode, [_, false]) => Some([false, true]),
            (Need::OneNode | Need::FirstNode, [false, _]) => Some([true, false]),
            (Need::BothNodes, [false, false]) => Some([true, true]),
            (Need::Everything, _) if self.running == 0 && self.waiting.iter().all(|other| *other == need) => {
                Some([true, true])
            }
            _ => None,
        }
    }
}

impl Turn {
    pub fn take(need: Need) -> Self {
        let mut floor = FLOOR.lock().unwrap();
        floor.waiting.push(need);
        let mut floor = FREED.wait_while(floor, |floor| floor.offer(need).is_none()).unwrap();
        let nodes = floor.offer(need).unwrap();
        let place = floor.waiting.iter().position(|other| *other == need).unwrap();
        floor.waiting.remove(place);
        floor.taken = [floor.taken[0] || nodes[0], floor.taken[1] || nodes[1]];
        floor.running += 1;
        floor.closed = need == Need::Everything;
        Self { need, nodes }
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
        let mut floor = FLOOR.lock().unwrap();
        floor.taken = [floor.taken[0] && !self.nodes[0], floor.taken[1] && !self.nodes[1]];
        floor.running -= 1;
        floor.closed = false;
        FREED.notify_all();
    }
}
