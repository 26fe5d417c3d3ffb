//! Follows two values that differ, each in a run of its own, back to the first step at which they do.

use std::collections::HashSet;
use std::rc::Rc;

use rewarp_image::debug::Line;
use rewarp_isa::dataflow::{Kind, Operand};
use rewarp_trace::{Dim3, Span, SpanSet, Trace};

use crate::block::{At, Block};
use crate::flow::{From, Input, Node, Part};
use crate::{Chain, End, Link, Result, Tracer, Value};

const MAX_STEPS: usize = 1 << 18;

/// What each run has, the first run's first.
type Two<T> = [T; 2];

pub struct Contrast {
    /// The first step that differs. A run has none if no thread of it stores the value.
    pub links: Two<Option<Link>>,
    pub fork: Fork,
    /// The parameters that the first run's block reads: by number, or with none by offset into all of them.
    pub parameters_read: Vec<(Option<u32>, SpanSet)>,
}

/// Why that step differs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fork {
    /// It loads global memory that its block has not written.
    Memory(Two<Span>),
    /// As in [`End::Parameter`], with the first run's value as its user takes it.
    Parameter { number: Option<u32>, offset: u32, value: Option<Value> },
    /// The histories show no input that differs.
    Unknown,
}

struct Walk<'a> {
    blocks: Two<Rc<Block>>,
    is_same_code: bool,
    /// Memory of the first run, each with what to add to get the second run's address.
    shifts: &'a [(Span, u64)],
    /// An address is being followed, which machine code computes in halves.
    is_in_address: bool,
}

/// What differs in two launches.
#[derive(Clone, Copy)]
pub enum Outcome {
    /// Each leaves a value of its own in this memory.
    Value(Two<Span>),
    /// This thread faults in the run with this index, and not in the other.
    Fault { run: usize, block: Dim3, thread: Dim3 },
}

/// Each run comes with its launch. `None` if neither has a thread that is seen to have the outcome.
pub fn contrast(
    mut runs: Two<(Tracer<'_>, u64)>,
    outcome: Outcome,
    shifts: &[(Span, u64)],
    is_same_code: bool,
) -> Result<Option<Contrast>> {
    let mut ends = [None, None];
    for (index, (tracer, launch)) in runs.iter_mut().enumerate() {
        ends[index] = match outcome {
            Outcome::Value(spans) => tracer.last_store(*launch, spans[index])?,
            Outcome::Fault { run, block, thread } if run == index => {
                tracer.last_of(*launch, block, thread)?
            }
            Outcome::Fault { .. } => None,
        };
    }
    let Some((known, node)) = ends.iter().flatten().next().cloned() else { return Ok(None) };
    let links = ends.each_ref().map(|it| it.as_ref().and_then(|(block, node)| link(block, *node, None)));
    let mut found = Contrast { links, fork: Fork::Unknown, parameters_read: known.parameters_read() };
    // Which thread's atomic comes last is chance. Otherwise the same thread of the other run tells why it has no such step.
    let is_atomic = matches!(known.decoded(node.at).kind, Kind::Atomic { .. }) && node.part != Part::Address;
    let (block, thread) = (known.capture.block, known.launch.block.index_of(node.at.rank.into()));
    let mut part = None;
    for ((tracer, launch), end) in runs.iter_mut().zip(&mut ends).filter(|_| is_same_code) {
        let own = tracer.session.launch(*launch)?;
        if end.as_ref().is_some_and(|(it, end)| (it.capture.block, end.at.rank) == (block, node.at.rank)) {
            continue;
        } else if is_atomic && end.is_some() || own.block != known.launch.block || !own.grid.contains(block) {
            return Ok(Some(found));
        }
        *end = tracer.last_of(*launch, block, thread)?;
        if let Some((block, last)) = end
            && node.at <= last.at
            && block.index(node.at) == known.index(node.at)
        {
            (last.at, part) =
                (node.at, Some(if block.ran(node.at) { Part::Address } else { Part::Condition }));
        }
    }
    let [Some((a, from_a)), Some((b, from_b))] = ends else { return Ok(Some(found)) };
    let [from_a, from_b] = [from_a, from_b].map(|it| Node { part: part.unwrap_or(it.part), ..it });
    let mut walk = Walk { blocks: [a, b], is_same_code, shifts, is_in_address: part == Some(Part::Address) };
    walk.run([from_a, from_b], &mut found);
    if !is_same_code && found.fork == Fork::Unknown {
        walk.find_changed_line(
            runs.each_ref().map(|it| it.0.session.trace()),
            [from_a.at, from_b.at],
            &mut found,
        );
    }
    Ok(Some(found))
}

impl Tracer<'_> {
    fn last_store(&mut self, launch: u64, span: Span) -> Result<Option<(Rc<Block>, Node)>> {
        let after = self.session.position(launch, true)?;
        let (value, notes) = (self.session.read_at(after, span)?, &mut Chain::default());
        let hits = self.stores_in(launch, &[span], notes)?;
        Ok(self.store_among(launch, &hits, span, Some(&value), notes)?.map(|it| (it.block, it.node)))
    }

    fn last_of(&mut self, launch: u64, block: Dim3, thread: Dim3) -> Result<Option<(Rc<Block>, Node)>> {
        let block = self.block(launch, block, thread)?;
        let last = block.last_step(block.launch.block.rank_of(thread) as u32);
        Ok(last.map(|at| (block, Node { at, part: Part::Address })))
    }
}

fn link(block: &Block, node: Node, seen: Option<Value>) -> Option<Link> {
    block.link(&block.step(node, seen), true)
}

/// From 0 to 2, and small for floats that differ by rounding.
fn distance(a: Value, b: Value) -> f64 {
    let relative = |(a, b): (f64, f64)| (a - b).abs() / a.abs().max(b.abs()).max(f64::MIN_POSITIVE);
    a.lanes().zip(b.lanes()).map(relative).reduce(f64::max).filter(|it| it.is_finite()).unwrap_or(1.0)
}

impl Walk<'_> {
    fn each<T>(&self, nodes: Two<Node>, ask: impl Fn(&Block, Node) -> T) -> Two<T> {
        [0, 1].map(|run| ask(&self.blocks[run], nodes[run]))
    }

    fn run(&mut self, mut nodes: Two<Node>, found: &mut Contrast) {
        let (mut seen, mut shown) = ([None; 2], None);
        for _ in 0..MAX_STEPS {
            let names = self.each(nodes, |block, node| block.decoded(node.at).name.clone());
            let [here, there] = self.each(nodes, |block, node| block.index(node.at));
            let moves = self.each(nodes, Block::passes_on);
            if self.is_same_code && nodes[0].at.rank != nodes[1].at.rank {
                break;
            } else if self.is_same_code && here != there {
                let Some(at) = self.parting_of_ways(nodes) else { break };
                nodes = [Node { at, part: Part::Condition }; 2];
                (seen, shown) = ([None; 2], Some((nodes, [None; 2])));
                continue;
            }
            let inputs = self.inputs(nodes, seen);
            if names[0] != names[1] && moves != [false; 2] {
                // One build has moves that the other lacks.
                let mut sole = (0..2).filter(|&run| moves[run] && inputs[run].len() == 1);
                if let Some((run, node)) = sole.find_map(|run| Some((run, inputs[run][0].node()?))) {
                    nodes[run] = node;
                    continue;
                }
            }
            if moves != [true; 2] {
                shown = Some((nodes, seen));
            }
            let Some([a, b]) = self.most_different(inputs) else { break };
            match (a.from, b.from) {
                (From::Node(_), From::Node(_)) if names[0] != names[1] => break,
                (From::Node(next_a), From::Node(next_b)) => {
                    (nodes, seen) = ([next_a, next_b], [a.value, b.value]);
                }
                (From::Outside(a), From::Outside(b)) if self.is_same_address(a.start, b.start) => {
                    (found.fork, shown) = (Fork::Memory([a, b]), Some((nodes, seen)));
                    break;
                }
                (From::Outside(_), From::Outside(_)) if nodes[0].part != Part::Address => {
                    shown = Some((nodes, seen));
                    nodes = nodes.map(|it| Node { part: Part::Address, ..it });
                    (seen, self.is_in_address) = ([None; 2], true);
                }
                (From::End(End::Parameter { number, offset }), From::End(End::Parameter { .. })) => {
                    let value = seen[0].filter(|_| moves[0]).or(a.value);
                    found.fork = Fork::Parameter { number, offset, value };
                    break;
                }
                _ => break,
            }
        }
        if let Some((nodes, seen)) = shown {
            found.links = [0, 1].map(|run| link(&self.blocks[run], nodes[run], seen[run]));
        }
    }

    /// Builds that are optimised otherwise differ at every step. Where the walk has ended at a line that both have, the
    /// first one that a thread has run before its store, and that the other's source lacks, says more.
    fn find_changed_line(&self, traces: Two<&Trace>, stores: Two<At>, found: &mut Contrast) -> Option<()> {
        let paths = found.links.each_ref().map(|it| Some(it.as_ref()?.place()?.line.clone()?.path));
        let source =
            |run: usize| traces[run].bytes(traces[run].catalog().sources.get(paths[run].as_ref()?)?).ok();
        let sources = [source(0)?, source(1)?];
        let lines = sources
            .each_ref()
            .map(|it| Vec::from_iter(it.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii)));
        let known = lines.each_ref().map(HashSet::<_>::from_iter);
        let is_changed = |run: usize, number: u32| {
            lines[run].get((number as usize).wrapping_sub(1)).is_some_and(|it| !known[1 - run].contains(it))
        };
        let changed = |run: usize| {
            let (block, store) = (&self.blocks[run], stores[run]);
            let is_own =
                |line: &Line| Some(&block.program.info.files()[line.file].path) == paths[run].as_ref();
            let steps = (block.lead..store.step)
                .map(|step| Node { at: At { step, ..store }, part: Part::Result { slot: 0, count: 1 } });
            let computing = steps.filter(|&it| !block.passes_on(it) && block.own_value(it).is_some());
            let lined = computing.filter_map(|it| Some((it, block.line(it.at).filter(is_own)?.number)));
            let mut rest = lined.skip_while(|it| !is_changed(run, it.1)).peekable();
            let number = rest.peek()?.1;
            link(block, rest.take_while(|it| it.1 == number).last()?.0, None)
        };
        let ends_there =
            |run: usize| Some(is_changed(run, found.links[run].as_ref()?.place()?.line.as_ref()?.number));
        if !ends_there(0)? && !ends_there(1)? {
            found.links = Some([0, 1].map(changed)).filter(|it| it.iter().any(Option::is_some))?;
        }
        Some(())
    }

    /// Of two selections that choose otherwise, the conditions.
    fn inputs(&self, nodes: Two<Node>, seen: Two<Option<Value>>) -> Two<Vec<Input>> {
        let conditions = self.each(nodes, |block, Node { at, .. }| {
            let condition = block.decoded(at).condition.filter(|_| block.decoded(at).kind == Kind::Select)?;
            Some((block.holds(at, condition)?, block.predicate(at, condition)))
        });
        match conditions {
            [Some((here, a)), Some((there, b))] if here != there => [a, b],
            _ => [0, 1].map(|run| self.blocks[run].inputs(nodes[run], seen[run])),
        }
    }

    /// The step at which one thread of the same code takes another way in each run, by a branch or by a guard.
    fn parting_of_ways(&self, [a, b]: Two<Node>) -> Option<At> {
        let rank = a.at.rank;
        let [here, there] = self.blocks.each_ref().map(|it| &it.thread(rank).steps);
        let common = here.iter().zip(there).take_while(|(here, there)| here == there).count() as u32;
        let latest = At { rank, step: a.at.step.max(b.at.step) };
        let is_guarded = |at: &At| self.blocks[0].ran(*at) != self.blocks[1].ran(*at);
        if latest.step < common {
            return [a.at, b.at].into_iter().filter(is_guarded).max();
        }
        self.blocks[0].last_decision(At { rank, step: common.checked_sub(1)? }).map(|it| it.at)
    }

    fn is_same_address(&self, a: u64, b: u64) -> bool {
        let holds = |span: Span| (span.start..=span.end()).contains(&a);
        self.shifts.iter().any(|&(span, shift)| holds(span) && a.wrapping_add(shift) == b)
    }

    fn is_same(&self, a: Value, b: Value) -> bool {
        let is_half = |&(span, shift): &(Span, u64)| {
            (a.bits as u32).wrapping_add(shift as u32) == b.bits as u32
                || [a.bits, b.bits] == [span.start, span.start.wrapping_add(shift)].map(|it| it >> 32)
        };
        a.bits == b.bits
            || a.size == 8 && self.is_same_address(a.bits, b.bits)
            || a.size == 4 && self.is_in_address && self.shifts.iter().any(is_half)
    }

    /// An input whose value is not known comes last.
    fn most_different(&self, mut inputs: Two<Vec<Input>>) -> Option<Two<Input>> {
        if !self.is_same_code {
            // Another build may have the operands in another order.
            let values = inputs.each_ref().map(|all| Vec::from_iter(all.iter().filter_map(|it| it.value)));
            inputs[0].retain(|it| !it.value.is_some_and(|a| values[1].iter().any(|&b| self.is_same(a, b))));
            inputs[1].retain(|it| !it.value.is_some_and(|b| values[0].iter().any(|&a| self.is_same(a, b))));
        }
        let weigh = |pair: Two<Input>| {
            let parts = pair[0].node().zip(pair[1].node()).map(|it| self.each(it.into(), Block::own_value));
            let weight = match (pair[0].value.zip(pair[1].value), parts) {
                (Some((a, b)), _) if self.is_same(a, b) => return None,
                (_, Some([Some(a), Some(b)])) if self.is_same(a, b) => return None,
                (Some((a, b)), _) | (_, Some([Some(a), Some(b)])) => distance(a, b),
                _ if matches!(pair[0].from, From::End(_)) => return None,
                _ => -1.0,
            };
            Some((weight, pair))
        };
        let [a, b] = inputs;
        let weighed = a.into_iter().zip(b).map(Two::from).filter_map(weigh);
        weighed.min_by(|one, other| other.0.total_cmp(&one.0)).map(|it| it.1)
    }
}

impl Block {
    fn parameters_read(&self) -> Vec<(Option<u32>, SpanSet)> {
        let mut has_run = vec![false; self.code().instructions.len()];
        self.threads().iter().flat_map(|it| &it.steps).for_each(|&index| has_run[index as usize] = true);
        let mut read = std::collections::BTreeMap::<_, SpanSet>::new();
        let mut note =
            |number, offset: u32, len| read.entry(number).or_default().insert(Span::new(offset.into(), len));
        for (index, decoded) in
            self.program.decoded_instructions.iter().enumerate().filter(|it| has_run[it.0])
        {
            for source in decoded.sources.iter().chain(&decoded.address) {
                if let Operand::Parameter(offset) = source.operand {
                    note(None, offset, source.size.into());
                }
            }
            if let Some((number, offset)) = decoded.parameter {
                let writes = self.code().instructions[index].writes.iter();
                let bits: u64 = writes.map(|&it| u64::from(self.code().registers[it as usize].bits)).sum();
                note(Some(number), offset, bits / 8);
            }
        }
        read.into_iter().collect()
    }
}
