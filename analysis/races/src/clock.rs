//! Vector clocks for a whole grid. They share structure, so that copying one is free and joining two costs only as
//! much as they differ: in a chain of blocks that each wait for the last, a flat clock would cost the square.

use std::rc::Rc;

/// A block's 32 warps, and then its bulk copies, told apart by their mbarriers.
pub const AGENTS: usize = 64;
const FAN: u32 = 8;

pub type Times = [u32; AGENTS];

/// For each agent of each block, the time up to which its events are known to have happened.
#[derive(Clone, Default)]
pub struct Clock(Option<Rc<Node>>);

/// A block's digits, low ones first, are the way to its node.
#[derive(Clone, Default)]
struct Node {
    times: Option<Rc<Times>>,
    children: [Clock; FAN as usize],
}

fn is_same<T>(a: &Option<Rc<T>>, b: &Option<Rc<T>>) -> bool {
    a.as_ref().map(Rc::as_ptr) == b.as_ref().map(Rc::as_ptr)
}

impl Clock {
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn time(&self, mut block: u32, agent: usize) -> u32 {
        let mut clock = self;
        while let Some(node) = &clock.0 {
            if block == 0 {
                return node.times.as_ref().map_or(0, |times| times[agent]);
            }
            (clock, block) = (&node.children[(block % FAN) as usize], block / FAN);
        }
        0
    }

    /// Each agent comes with a time.
    pub fn advance(&mut self, block: u32, agents: impl IntoIterator<Item = (usize, u32)>) {
        let node = Rc::make_mut(self.0.get_or_insert_default());
        if block != 0 {
            return node.children[(block % FAN) as usize].advance(block / FAN, agents);
        }
        let times = Rc::make_mut(node.times.get_or_insert_with(|| Rc::new([0; AGENTS])));
        agents.into_iter().for_each(|(agent, time)| times[agent] = times[agent].max(time));
    }

    pub fn join(&mut self, other: &Clock) {
        let (own, theirs) = match (&self.0, &other.0) {
            (Some(own), Some(theirs)) if !Rc::ptr_eq(own, theirs) => (own, theirs),
            (None, _) => return self.clone_from(other),
            _ => return,
        };
        let mut joined = Node::clone(own);
        joined.children.iter_mut().zip(&theirs.children).for_each(|(own, theirs)| own.join(theirs));
        let covers = |a: &Times, b: &Times| a.iter().zip(b).all(|(a, b)| a >= b);
        joined.times = match (&own.times, &theirs.times) {
            (Some(a), Some(b)) if Rc::ptr_eq(a, b) || covers(b, a) => Some(b.clone()),
            (Some(a), Some(b)) if !covers(a, b) => Some(Rc::new(std::array::from_fn(|it| a[it].max(b[it])))),
            (a, b) => a.clone().or_else(|| b.clone()),
        };
        let is_like = |node: &Node| {
            is_same(&node.times, &joined.times)
                && node.children.iter().zip(&joined.children).all(|(a, b)| is_same(&a.0, &b.0))
        };
        if is_like(theirs) {
            self.clone_from(other);
        } else if !is_like(own) {
            self.0 = Some(Rc::new(joined));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_join_has_the_later_of_each_time_and_changes_no_copy() {
        let (mut a, mut b) = (Clock::default(), Clock::default());
        for block in [0, 1, 8, 9, 64, u32::MAX] {
            a.advance(block, [(0, 5), (1, 1)]);
            b.advance(block ^ 8, [(1, 7)]);
        }
        let before = a.clone();
        a.join(&b);
        let times = |clock: &Clock, block| [0, 1].map(|agent| clock.time(block, agent));
        assert_eq!([0, 9, 64, 72, 2].map(|block| times(&a, block)), [[5, 7], [5, 7], [5, 1], [0, 7], [0, 0]]);
        assert_eq!(times(&before, 9), [5, 1]);
    }
}
