//! `origin`, `find`, and the commands about whole buffers.

use rewarp_analysis::buffers::elements::element_named;
use rewarp_debugger::{Located, Stop, ValueLocation};
use rewarp_image::debug::Encoding;
use rewarp_origin::{
    Allocations, Chain, Element, Float, Spot, Statistics, Subject, Tracer, Type, Value, Wanted, changes,
};
use rewarp_races::{Footprint, footprint};
use rewarp_replayer::{LaunchSpec, RunPosition};
use rewarp_trace::history::{End, Space};
use rewarp_trace::{Span, SpanSet};

use super::{Outcome, Prompt, no_arguments, number_of, say};
use crate::output::defects;
use crate::output::origins::{action_text, against, chain_lines, first_lines};
use crate::output::text::count;

const SPANS_SHOWN: usize = 16;

fn element_of((encoding, size): (Encoding, u8)) -> Element {
    let ty = match (encoding, size) {
        (Encoding::BrainFloat, _) => Type::Float(Float::Brain),
        (Encoding::Float, 2) => Type::Float(Float::Half),
        (Encoding::Float, 4) => Type::Float(Float::Single),
        (Encoding::Float, _) => Type::Float(Float::Double),
        (Encoding::Signed, _) => Type::Signed,
        _ => Type::Unsigned,
    };
    Element { ty, size: size.min(8) }
}

fn value_of(located: &Located) -> Option<Value> {
    let ty = located.encoding.map_or(Type::Untyped, |it| element_of(it).ty);
    located.bytes.as_deref().filter(|it| (1..=8).contains(&it.len())).map(|bytes| Value::of_bytes(bytes, ty))
}

/// `/FORMAT`, if the arguments begin with one, and the rest.
fn after_slash(arguments: &str) -> (Option<&str>, &str) {
    let split = arguments.strip_prefix('/').map(|rest| rest.split_once(' ').unwrap_or((rest, "")));
    split.map_or((None, arguments), |(format, rest)| (Some(format), rest.trim()))
}

impl Prompt {
    fn located(&mut self, expression: &str) -> Outcome<Located> {
        self.require_device_frame()?;
        let expression = Some(expression).filter(|it| !it.is_empty()).ok_or("an expression is needed")?;
        Ok(self.debugger.locate(expression)?)
    }

    fn before_launch(&mut self, after: bool) -> Outcome<RunPosition> {
        let launch = self.debugger.capture().launch;
        Ok(self.debugger.session().position(launch, after)?)
    }

    fn show_chain(&mut self, chain: Chain) -> Outcome {
        chain_lines(self.debugger.trace(), &chain).iter().try_for_each(say)?;
        self.links = chain.links;
        Ok(())
    }

    pub(super) fn origin(&mut self, arguments: &str) -> Outcome {
        let limited = arguments.strip_prefix('-').and_then(|rest| rest.split_once(' '));
        let limit = limited.and_then(|(number, rest)| Some((number.parse().ok()?, rest.trim())));
        let expression = limit.map_or(arguments, |(_, rest)| rest);
        let located = self.located(expression)?;
        let value = value_of(&located);
        let subject = match located.location {
            ValueLocation::Memory(space, span) => Subject::Memory(space, span),
            ValueLocation::Registers(registers) => Subject::Registers(registers),
            ValueLocation::Parameters(offset) => {
                let end = rewarp_origin::End::Parameter { number: None, offset: offset as u32 };
                value.map_or(Ok(()), |value| say(format_args!("{expression} = {value}")))?;
                return self.show_chain(Chain { end, ..Chain::default() });
            }
            ValueLocation::Nowhere => {
                return Err(format!(
                    "{expression} is in no register or memory; name a variable, an element or a register"
                )
                .into());
            }
        };
        let (window, step) = self.debugger.window().ok_or("this history cannot be followed")?;
        let hops = limit.map(|(hops, _)| hops);
        let chain = Tracer::new(self.debugger.session()).origin(window, step, subject, value, hops)?;
        value.map_or(Ok(()), |value| say(format_args!("{expression} = {value}")))?;
        self.show_chain(chain)
    }

    pub(super) fn link(&mut self, arguments: &str) -> Outcome {
        let number: usize = number_of(arguments, 0)?;
        let link = self.links.get(number).cloned().ok_or_else(|| match self.links.len() {
            0 => "there are no links; `origin` and `find` make them".to_owned(),
            len => format!("there is no link {number}; the chain has links 0 to {}", len - 1),
        })?;
        let arrival = match &link.spot {
            Spot::Thread(place) => {
                self.debugger.go_to_step(place.launch, (place.block, place.thread), place.step)
            }
            Spot::Event { description, launch, .. } => {
                say(format_args!("Link {number} is {description}."))?;
                self.debugger.go_to_launch(&LaunchSpec::Number(*launch))
            }
        };
        self.report(arrival.map(|()| Stop::Arrived), false)?;
        link.place().map_or(Ok(()), |_| say(format_args!("Its next instruction {}.", action_text(&link))))
    }

    pub(super) fn find(&mut self, arguments: &str) -> Outcome {
        let wanted = match arguments.to_lowercase().as_str() {
            "nan" => Wanted::Nan,
            "inf" | "-inf" | "+inf" | "infinity" => Wanted::Infinity,
            "" => return Err("say what to find: nan, inf or an expression".into()),
            _ => value_of(&self.located(arguments)?)
                .ok_or_else(|| format!("{arguments} is not a known number"))?
                .into(),
        };
        let finding = Tracer::new(self.debugger.session()).find(wanted)?;
        finding.notes.iter().try_for_each(|note| say(format_args!("note: {note}")))?;
        let Some(first) = finding.first else {
            return say(match wanted {
                Wanted::Integer(_) => format!("No launch stored {wanted}."),
                _ => format!("No {wanted} was computed and stored."),
            });
        };
        first_lines(&first, wanted).iter().try_for_each(say)?;
        self.show_chain(first.chain)?;
        self.link("0")
    }

    pub(super) fn info_allocations(&mut self, arguments: &str) -> Outcome {
        let at = self.before_launch(false)?;
        let allocations = Allocations::before(self.debugger.session(), at)?;
        if !arguments.is_empty() {
            let address = value_of(&self.located(arguments)?).ok_or("the address is not known")?.bits;
            let nearest = allocations.nearest(address).ok_or("nothing had been allocated")?;
            say(format_args!("{address:#x} is {}.", against(address, nearest)))?;
            return defects::allocation_calls(self.debugger.session().trace(), nearest).try_for_each(say);
        }
        let (launch, overall) = (self.debugger.capture().launch, self.debugger.capture().fidelity.clone());
        let spans: Vec<_> = allocations.live().map(|it| it.span).collect();
        // With a saved history there may be no device to ask.
        let trusts = self.debugger.session().trust(launch, false, &spans);
        let trusts = trusts.unwrap_or_else(|_| vec![overall.clone().into(); spans.len()]);
        say(format_args!(
            "{:<18} {:>12}  {:<8}  {:<18} {:<8}  Name",
            "Address", "Bytes", "Kind", "Made before launch", "State"
        ))?;
        let trace = self.debugger.session().trace();
        allocations.live().zip(trusts).try_for_each(|(it, trust)| {
            let (state, detail) = crate::output::text::fidelity(&trust.fidelity);
            let detail =
                detail.filter(|_| trust.fidelity != overall).map_or(String::new(), |it| format!(" ({it})"));
            let made = it.made_before.map_or("?".into(), |launch| launch.to_string());
            let name = it.name.as_deref().map(rewarp_image::debug::short_name).unwrap_or_default();
            let site = defects::called(trace, it.made_by).filter(|_| name.is_empty());
            let name = site.map_or(name, |site| format!("made at {site}"));
            let line = format!(
                "{:<#18x} {:>12}  {:<8}  {made:<18} {state:<8}  {name}{detail}",
                it.span.start,
                it.span.len,
                it.kind_name()
            );
            say(line.trim_end())
        })
    }

    pub(super) fn info_changes(&mut self, arguments: &str) -> Outcome {
        no_arguments(arguments)?;
        let launch = self.debugger.capture().launch;
        let changes = changes(self.debugger.session(), launch)?;
        say(format_args!(
            "Launch {launch} changed {}.",
            count(changes.iter().map(|it| it.bytes).sum(), "byte")
        ))?;
        changes.iter().try_for_each(|change| {
            let (bytes, bounds) = (count(change.bytes, "byte"), change.bounds);
            say(match &change.allocation {
                Some(it) => {
                    let first = bounds.start - it.span.start;
                    format!("{bytes} at offsets {first} to {} of {it}", first + bounds.len - 1)
                }
                None => format!(
                    "{bytes} at {:#x} to {:#x}, outside every allocation",
                    bounds.start,
                    bounds.end() - 1
                ),
            })
        })
    }

    pub(super) fn info_accesses(&mut self, arguments: &str) -> Outcome {
        let (launch, mut sets) = (self.debugger.capture().launch, <[SpanSet; 3]>::default());
        let is_whole = if arguments == "launch" {
            let Footprint { mut loads, stores, atomics, polls, is_complete, .. } =
                footprint(self.debugger.session(), launch)?;
            polls.iter().for_each(|span| loads.insert(span));
            sets = [loads, stores, atomics];
            is_complete
        } else {
            no_arguments(arguments)?;
            let (window, (rank, _)) = self.debugger.window().ok_or("this history has no accesses")?;
            let thread = &window.capture.history.threads[rank as usize];
            let global =
                thread.accesses.iter().filter(|it| it.space == Space::Global && it.step >= window.lead);
            global
                .clone()
                .filter_map(|it| Some((it.kind, it.span?)))
                .for_each(|(kind, span)| sets[kind as usize].insert(span));
            window.first_step == 0 && thread.end != End::LogFull && global.clone().all(|it| it.span.is_some())
        };
        let before = self.before_launch(false)?;
        let allocations = Allocations::before(self.debugger.session(), before)?;
        for (set, verb) in sets.iter().zip(["loads", "stores", "updates"]) {
            for span in set.iter().take(SPANS_SHOWN) {
                let element = crate::output::names::element_at(self.debugger.trace(), launch, span.start);
                let nearest = || allocations.nearest(span.start).map(|it| against(span.start, it));
                let place = element
                    .map(|it| format!("from {it}"))
                    .or_else(nearest)
                    .map_or(String::new(), |it| format!(", {it}"));
                say(format_args!("{verb} {} at {:#x}{place}", count(span.len, "byte"), span.start))?;
            }
            let more = set.iter().skip(SPANS_SHOWN).count() as u64;
            if more > 0 {
                say(format_args!("{verb} {}", count(more, "more range")))?;
            }
        }
        match is_whole {
            false => say("Other accesses may not have been logged."),
            true if sets.iter().all(|set| set.iter().next().is_none()) => {
                say("No global memory is accessed.")
            }
            true => Ok(()),
        }
    }

    /// Of an array, or from a pointer to the end of its allocation.
    pub(super) fn statistics(&mut self, arguments: &str) -> Outcome {
        let (format, expression) = after_slash(arguments);
        let (located, before) = (self.located(expression)?, self.before_launch(false)?);
        let address = value_of(&located)
            .filter(|it| it.size == 8 && !matches!(it.ty, Type::Float(_)))
            .map(|it| it.bits);
        let allocations = Allocations::before(self.debugger.session(), before)?;
        let rest = address.and_then(|it| Some(Span::between(it, allocations.live_at(it)?.span.end())));
        let (span, encoding) = match (rest, &located.location) {
            (Some(rest), _) => (rest, located.pointee),
            (_, &ValueLocation::Memory(Space::Global, span)) if located.pointee.is_none() => {
                (span, located.encoding)
            }
            _ => {
                return Err(format!(
                    "{expression} is no array in global memory, and points into no allocation"
                )
                .into());
            }
        };
        let named = format.map(element_named).transpose()?.map(|(element, _)| element);
        let element =
            named.or(encoding.map(element_of)).ok_or("its elements need a type, as in stats/float")?;
        say(format_args!("{} at {:#x}", count(span.len / u64::from(element.size), "element"), span.start))?;
        let is_complete = self.debugger.fault().is_none() && self.debugger.hang().is_none();
        for (side, after) in
            [("Before", false), ("After", true)].into_iter().take(1 + usize::from(is_complete))
        {
            let at = self.before_launch(after)?;
            let found = Statistics::of(self.debugger.session(), at, span, element)?;
            let extremes = found.least.zip(found.greatest).zip(found.mean());
            let extremes = extremes.map_or(String::new(), |(((least, low), (greatest, high)), mean)| {
                format!(
                    "min {least} at [{low}], max {greatest} at [{high}], mean {}, ",
                    Value::new(mean.to_bits(), 8, Type::Float(Float::Double))
                )
            });
            let first = found.first_nan.map_or(String::new(), |index| format!(" (the first at [{index}])"));
            say(format_args!(
                "{side} launch {}: {extremes}{} zero, {} infinite, {} NaN{first}",
                before.launch, found.zeros, found.infinities, found.nans
            ))?;
        }
        Ok(())
    }
}
