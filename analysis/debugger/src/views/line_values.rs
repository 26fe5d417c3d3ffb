//! Every value that a line produced for one thread.

use rewarp_image::debug::{DebugInfo, Member, Type, Variable};
use rewarp_trace::history::{Access, AccessKind, Space};

use crate::breakpoints::breakpoint::Breakpoints;
use crate::breakpoints::matcher::{BreakpointMatcher, Report};
use crate::breakpoints::target::Spots;
use crate::error::Result;
use crate::expression::{Environment, Evaluator};
use crate::history::timeline::{Point, Timeline};
use crate::motion::{Direction, Motion};
use crate::movement::stepping::Movement;
use crate::unknown::Unknown;
use crate::values::source::View;
use crate::values::value::{Content, Value, array_of, integer_type};
use crate::{Debugger, Format, Target};

const MAX_PASSES: usize = 1000;
/// Of one pass.
const MAX_VALUES: usize = 32;

/// Each name with the text of its value.
type NamedValues = Vec<(String, String)>;

pub struct LineValues {
    pub target: Target,
    /// In order of time. Of too many, they are those around the present.
    pub passes: Vec<Pass>,
    /// How many passes the history has before those, and after them.
    pub earlier: usize,
    pub later: usize,
    /// The thread is long, and the history is only a window of it.
    pub is_window: bool,
}

pub struct Pass {
    /// As [`crate::Position::step`] counts, where the pass begins.
    pub step: u64,
    pub is_current: bool,
    /// The variables that it assigned, or else the registers; then the memory that it stored to.
    pub values: NamedValues,
}

impl Debugger {
    /// For a location as [`Self::find_target`] takes it.
    pub fn line_values(&mut self, location: &str, format: Format) -> Result<LineValues> {
        let (target, block) = (self.find_target(location)?, self.focus.block.clone());
        let (spots, timeline, now) =
            (Spots::of(&target, &block), block.thread(self.focus.rank), self.focus.top.step);
        let beginning = |step| Some(Point { step, level: spots.levels(timeline, step).next()? });
        let starts: Vec<_> = (timeline.first()..timeline.len()).filter_map(beginning).collect();
        let around = starts.partition_point(|start| start.step <= now).saturating_sub(MAX_PASSES / 2);
        let earlier = around.min(starts.len().saturating_sub(MAX_PASSES));

        let motion =
            if let Target::Instruction { .. } = target { Motion::NextInstruction } else { Motion::Next };
        let mut passes = Vec::new();
        for &start in starts.iter().skip(earlier).take(MAX_PASSES) {
            self.recording.check_interrupt()?;
            let (none, report) = (&mut Breakpoints::default(), &mut Report::default());
            let mut outside = self.recording.around(&block);
            let mut matcher = BreakpointMatcher::new(&block, none, (&mut outside, &self.values), report);
            let mut movement = Movement::new(timeline, (start, start), motion, Direction::Forward);
            let end = movement.walk(timeline, start.step, &mut matcher)?;
            let end = end.map_or(timeline.last(), |(point, _)| point.step);
            let end = timeline.return_from(start.step).map_or(end, |after| end.min(after - 1));
            let values = self.produced(timeline, start, end, format);
            let is_current = (start.step..end).contains(&now);
            passes.push(Pass { step: block.history.absolute(start.step), is_current, values });
        }
        let is_window =
            [Direction::Forward, Direction::Reverse].iter().any(|&it| block.goes_on(timeline.rank, it));
        Ok(LineValues { target, later: starts.len() - earlier - passes.len(), passes, earlier, is_window })
    }

    fn produced(&mut self, timeline: Timeline, start: Point, end: u32, format: Format) -> NamedValues {
        let (block, activation) = (timeline.block, timeline.activation(start.step));
        let own = || (start.step..end).filter(|&step| timeline.activation(step) == activation);
        // A variable that the line declares may have a scope that begins inside it.
        let last = own().next_back().unwrap_or(start.step);
        let mut scopes = timeline.place(start).scopes.clone();
        let later = timeline.places(last).get(start.level).map_or(&[][..], |place| &place.scopes);
        scopes.extend(later.iter().filter(|scope| !timeline.place(start).scopes.contains(scope)));
        let names = Environment::new(block, &scopes, &self.values);
        let outside = &mut self.recording.around(block);

        let (mut values, mut bases) = (Vec::new(), Vec::new());
        for variable in names.locals().chain(block.info.module_variables()) {
            let mut view = View::new(timeline, (end, end), outside);
            let value = Evaluator::new(&mut view, names).variable(variable);
            let is_assigned = own().any(|step| view.inputs.is_assigned(timeline, step));
            let mut evaluator = Evaluator::new(&mut view, names);
            bases.extend(Base::of(variable, &value, false));
            bases.extend(evaluator.target(&value, Ok(0)).and_then(|it| Base::of(variable, &it, true)));
            if is_assigned && matches!(value.content, Content::Bytes(_)) {
                values.push((variable.name.clone(), evaluator.show(value, format).1));
            }
        }
        let mut view = View::new(timeline, (end, end), outside);
        let mut evaluator = Evaluator::new(&mut view, names);
        for step in own().filter(|_| scopes.is_empty()).take(MAX_VALUES) {
            for register in
                timeline.instruction(step).writes.iter().map(|&it| &block.code().registers[it as usize])
            {
                let ty = Type::Scalar(integer_type(register.bits.div_ceil(8).clamp(4, 16) as u8, true));
                let value = Value::from_bits(ty, timeline.result(&register.name, step));
                values.push((register.name.clone(), evaluator.show(value, format).1));
            }
        }
        let stores =
            timeline.accesses(start.step..end).iter().filter(|access| access.kind != AccessKind::Load);
        for (name, value) in
            stores.filter_map(|store| name_store(store, &bases, &block.info)).take(MAX_VALUES)
        {
            values.push((name, evaluator.show(value, format).1));
        }
        values
    }
}

/// Memory that a variable is, or points at.
struct Base {
    name: String,
    ty: Type,
    space: Space,
    address: u64,
    is_pointer: bool,
}

impl Base {
    fn of(variable: &Variable, value: &Value, is_pointer: bool) -> Option<Base> {
        let Content::At(area, address) = value.content else { return None };
        Some(Base {
            name: variable.name.clone(),
            ty: value.ty.clone(),
            space: area.space()?,
            address,
            is_pointer,
        })
    }
}

/// The nearest variable's name for what was stored to, or else its address. Local memory with no name is left out.
fn name_store(store: &Access, bases: &[Base], info: &DebugInfo) -> Option<(String, Value)> {
    let span = store.span.filter(|_| store.space != Space::Parameter)?;
    let named = bases.iter().filter(|base| base.space == store.space).filter_map(|base| {
        let distance = span.start.checked_sub(base.address)?;
        let (mut name, mut ty, mut offset) = (base.name.clone(), &base.ty, distance);
        if base.is_pointer {
            let index = offset
                .checked_div(ty.size())
                .filter(|_| store.space != Space::Local || offset < ty.size())?;
            (name, offset) = (format!("{name}[{index}]"), offset % ty.size());
        }
        while let Type::Array { .. } | Type::Record { .. } = ty
            && (offset > 0 || ty.size() != span.len)
        {
            if let Type::Array { element, count } = ty {
                let index =
                    offset.checked_div(element.size()).filter(|index| index < count || *count == 0)?;
                (name, ty, offset) = (format!("{name}[{index}]"), element, offset % element.size());
            } else if let Type::Record { id, .. } = ty {
                let mut members = info.record(*id).members.iter();
                let is_inside = |it: &&Member| offset.wrapping_sub(it.offset) < it.ty.size();
                let member = members.find(is_inside).filter(|it| it.bits.is_none() && name.len() < 1000)?;
                name += &member.name.as_ref().map_or(" ".to_owned(), |name| format!(".{name}"));
                (ty, offset) = (&member.ty, offset - member.offset);
            }
        }
        (offset == 0 && ty.size() == span.len).then(|| (distance, name.replace(' ', ""), ty.clone()))
    });
    let (name, ty) = match named.min_by_key(|(distance, ..)| *distance) {
        Some((_, name, ty)) => (name, ty),
        None if store.space == Space::Local => return None,
        None => {
            let word = Type::Scalar(integer_type(span.len.clamp(1, 4) as u8, true));
            let ty = if span.len > 4 { array_of(word, span.len.min(16) / 4) } else { word };
            let space = if store.space == Space::Shared { "shared" } else { "global" };
            (format!("{space} {:#x}", span.start), ty)
        }
    };
    Some((name, Value::from_bits(ty, store.value.map(u128::from_le_bytes).ok_or(Unknown::NotLogged))))
}
