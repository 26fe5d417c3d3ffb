//! Moves between registers, and between the addresses of state spaces.

use rewarp_image::ptx::{Operand, Space};
use rewarp_trace::Span;

use super::decoder::Decoder;
use super::types::{Class, Type};
use crate::layout::{GRID_WORKSPACE, LOCAL_WINDOW, SHARED_WINDOW};
use crate::run::{Source, Target, Window};

/// The elements of a vector operand, or a scalar one by itself.
pub fn elements<'o, 'a>(operand: &'o Operand<'a>) -> &'o [Operand<'a>] {
    if let Operand::Vector(elements) = operand { elements } else { std::slice::from_ref(operand) }
}

impl Decoder<'_> {
    /// The words that hold these values side by side, first value lowest.
    pub fn pack(&mut self, values: &[Operand], ty: Type) -> Option<Vec<u32>> {
        let mut words = Vec::new();
        for sharing in values.chunks((32 / ty.width()).max(1) as usize) {
            if ty.width() == 128 {
                let (first, _) = self.register(&sharing[0]).filter(|&(_, rows)| rows == 4)?;
                words.extend(first..first + 4);
                continue;
            }
            let mut word = self.source_of(&sharing[0], ty)?;
            for (value, shift) in sharing[1..].iter().zip((1..).map(|index| index * ty.width())) {
                let (value, joined) = (self.source_of(value, ty)?, self.scratch());
                self.words(joined, [word, value], move |[low, high]| {
                    low & !u32::MAX.wrapping_shl(shift) | high.wrapping_shl(shift)
                });
                word = joined.into();
            }
            words.extend([word.low, word.high].iter().take(ty.width().div_ceil(32) as usize));
        }
        Some(words)
    }

    /// The reverse of [`Decoder::pack`]. `fill` emits what writes the words, given their rows; each
    /// value is then extended to its register's width.
    pub fn unpack(
        &mut self,
        registers: &[Operand],
        ty: Type,
        fill: impl FnOnce(&mut Self, &[u32]) -> Option<()>,
    ) -> Option<()> {
        let (mut words, mut extensions) = (Vec::new(), Vec::new());
        let (sharing, needed) = ((32 / ty.width()).max(1), ty.width().div_ceil(32));
        for sharing in registers.chunks(sharing as usize) {
            let exact = |(_, rows): (u32, u32)| {
                rows == needed && (ty.width() >= 32 || registers.len() == 1 && !ty.is_signed())
            };
            if sharing[0] == Operand::Sink && ty.width() >= 32 {
                words.extend((0..needed).map(|_| Target::DISCARD));
            } else if self.register(&sharing[0]).is_some_and(exact) {
                let (first, rows) = self.written(&sharing[0])?;
                words.extend(first..first + rows);
            } else {
                let word = Some(self.scratch()).filter(|_| needed == 1)?;
                words.push(word.low);
                for (register, shift) in sharing.iter().zip((0..).map(|index| index * ty.width())) {
                    extensions.push((self.target_of(register)?, word, shift));
                }
            }
        }
        fill(self, &words)?;
        for (target, word, shift) in extensions {
            let moved = self.scratch();
            self.words(moved, [word.into()], move |[word]| word.wrapping_shr(shift));
            self.extend_into(target, moved.into(), Type { bits: ty.width(), count: 1, ..ty });
        }
        Some(())
    }
}

pub fn copy(d: &mut Decoder) -> Option<()> {
    let (vector, ty) = (d.one_of(&["v2", "v4"]).is_some(), d.take_type()?);
    let [to, from] = d.operands() else { return None };
    let (to, from) = (elements(to), elements(from));
    if to.len() == 1 && from.len() == 1 && ty.bits <= 64 {
        let (target, source) = (d.target_of(&to[0])?, d.source_of(&from[0], ty)?);
        d.copy(target, source);
        return Some(());
    }
    let element = |count: usize| {
        let bits = if vector { ty.width() } else { ty.width().checked_div(count as u32)? };
        (bits >= 8 && bits.is_power_of_two()).then_some(Type::new(Class::Bits, bits))
    };
    let words = d.pack(from, element(from.len())?)?;
    d.unpack(to, element(to.len())?, |d, rows| {
        // Going through scratch rows lets a move swap registers.
        let held: Vec<_> = words.iter().map(|_| d.scratch()).collect();
        held.iter().zip(&words).for_each(|(&held, &word)| d.copy(held, Source::row(word)));
        rows.iter().zip(&held).for_each(|(&row, &held)| d.copy(Target::row(row), held.into()));
        (rows.len() == words.len()).then_some(())
    })
}

pub fn between_spaces(d: &mut Decoder) -> Option<()> {
    let (to_space, window) = (d.flag("to"), d.take_window());
    let start = match window {
        Window::Shared => SHARED_WINDOW,
        Window::Local => LOCAL_WINDOW,
        Window::Global | Window::Param => 0,
        Window::Generic => return None,
    };
    if d.opcode() == "cvta" {
        let (ty, target) = (d.take_integer()?, d.target()?);
        let (sources, change) = (d.sources(ty)?, (start >> 32) as u32);
        let change = if to_space { change.wrapping_neg() } else { change };
        d.halves(target, sources, move |[[low, high]]| [low, high.wrapping_add(change)]);
        return Some(());
    }
    if d.instruction.modifiers.contains(&"const") {
        let constants = d.scope.module.variables_in_memory().filter(|(it, _)| it.space == Space::Const);
        let spans: Vec<_> = constants.map(|(variable, start)| Span::new(start, variable.size)).collect();
        return d.compute([Type::B64], move |[address]| spans.iter().any(|it| it.contains(address)).into());
    }
    d.compute([Type::B64], move |[address]| {
        u64::from(match (window, address >> 32 << 32) {
            (Window::Global, high) => high != SHARED_WINDOW && high != LOCAL_WINDOW,
            (Window::Param, high) => high == GRID_WORKSPACE,
            (_, high) => high == start,
        })
    })
}
