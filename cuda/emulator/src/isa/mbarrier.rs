//! Barriers in shared memory. PTX leaves their 64 bits opaque, and this layout is the emulator's own.

use super::decoder::Decoder;
use super::types::Type;
use crate::run::{Address, Source, Target, lanes};

const FIELD: u64 = (1 << 20) - 1;

#[derive(Clone, Copy)]
struct State {
    pending: u64,
    expected: u64,
    /// Bytes that asynchronous operations have yet to deliver.
    transactions: u64,
    phase: u64,
}

impl State {
    fn from_bits(bits: u64) -> State {
        State {
            pending: bits & FIELD,
            expected: bits >> 20 & FIELD,
            transactions: bits >> 40 & FIELD,
            phase: bits >> 63,
        }
    }

    fn bits(self) -> u64 {
        self.pending & FIELD
            | (self.expected & FIELD) << 20
            | (self.transactions & FIELD) << 40
            | self.phase << 63
    }

    fn advance(self, arrivals: u64, transactions: u64) -> State {
        let (pending, transactions) =
            (self.pending.wrapping_sub(arrivals), self.transactions.wrapping_add(transactions));
        match (pending | transactions) & FIELD {
            0 => State { pending: self.expected, transactions, phase: self.phase ^ 1, ..self },
            _ => State { pending, transactions, ..self },
        }
    }
}

/// `change` and `result` get the state before the instruction, and the operand.
fn emit(
    d: &mut Decoder,
    (target, address, operand): (Target, Address, Source),
    change: impl Fn(State, u64) -> State + Send + Sync + 'static,
    result: fn(State, u64) -> u64,
) {
    d.emit(move |context| {
        let (places, mut values) = (context.locate_atomic(&address, 8)?, context.values(operand));
        for lane in lanes(context.mask) {
            let operand = values[lane];
            let old = context.update(lane, places[lane], 8, |old| {
                change(State::from_bits(old as u64), operand).bits().into()
            });
            values[lane] = result(State::from_bits(old as u64), operand);
        }
        context.set_values(target, &values);
        Ok(())
    });
}

pub fn operation(d: &mut Decoder) -> Option<()> {
    d.take_ordering();
    d.flag("noComplete");
    let (window, _) = (d.take_window(), d.take_type()?);
    if d.flag("pending_count") {
        return d.compute([Type::B64], |[token]| State::from_bits(token).pending);
    }
    let answering = d.one_of(&["arrive", "arrive_drop", "test_wait", "try_wait"]);
    let at = usize::from(answering.is_some());
    let target = if answering.is_some() { d.target()? } else { Target::NONE };
    let operand = if d.operand(at + 1).is_some() { d.source(at + 1, Type::B64)? } else { d.constant(1) };
    let (operands, token) = ((target, d.address(at, window)?, operand), |state: State, _| state.bits());
    match answering.or_else(|| d.one_of(&["init", "inval", "expect_tx", "complete_tx"]))? {
        "init" => {
            let new = |count| State { pending: count, expected: count, transactions: 0, phase: 0 };
            emit(d, operands, move |_, count| new(count), token)
        }
        "inval" => emit(d, operands, |state, _| state, token),
        "expect_tx" => emit(d, operands, |state, bytes| state.advance(0, bytes), token),
        "complete_tx" => deliver(d, operands.1, operand),
        "test_wait" | "try_wait" if d.flag("parity") => {
            emit(d, operands, |state, _| state, |state, parity| state.phase ^ parity & 1)
        }
        "test_wait" | "try_wait" => {
            emit(d, operands, |state, _| state, |state, token| state.phase ^ token >> 63)
        }
        arrival => {
            let (drops, expects) = (u64::from(arrival == "arrive_drop"), d.flag("expect_tx"));
            let arrive = move |state: State, operand: u64| {
                let (arrivals, bytes) = if expects { (1, operand) } else { (operand, 0) };
                State { expected: state.expected.wrapping_sub(drops * arrivals), ..state }
                    .advance(arrivals, bytes)
            };
            emit(d, operands, arrive, token);
        }
    }
    Some(())
}

/// Tells a barrier that so many bytes have come.
pub fn deliver(d: &mut Decoder, barrier: Address, bytes: Source) {
    let operands = (Target::NONE, barrier, bytes);
    emit(d, operands, |state, bytes| state.advance(0, bytes.wrapping_neg()), |_, _| 0);
}

/// `cp.async.mbarrier.arrive`. The copies are already made, so an arrival that it also adds cancels out.
pub fn arrive_after_copies(d: &mut Decoder) -> Option<()> {
    let (window, arrives, _) =
        (d.take_window(), d.flag("noinc"), d.take_type().filter(|_| d.flag("arrive"))?);
    let operands = (Target::NONE, d.address(0, window)?, d.constant(arrives.into()));
    emit(d, operands, |state, arrivals| state.advance(arrivals, 0), |_, _| 0);
    Some(())
}
