//! What kernels did wrong, and launches that were refused, in words and in JSON.

use rewarp_analysis::names::Element;
use rewarp_analysis::refusals::Refusal;
use rewarp_image::debug::short_name;
use rewarp_origin::{Allocation, Array, Defect, Misuse, TensorMisuse};
use rewarp_replayer::describe_code;
use rewarp_trace::api_log::CallSite;
use rewarp_trace::history::{AccessKind, Space};
use rewarp_trace::{MAX_BLOCK_THREADS, Span, Trace};
use serde_json::{Value, json};

use super::line::Line;
use super::names::{element_at, element_json, names_of, phrase, tensor_json};
use super::origins::{
    against, allocation_json, chain_json, code_text, hex, line_text, place_json, place_text, space_name,
};
use super::sites;
use super::text::count;

/// Its name in JSON, and what the launch did.
pub fn names(misuse: &Misuse) -> (&'static str, String) {
    match misuse {
        Misuse::Stray { span, nearest: Some(it), .. }
            if it.freed_before.is_some() && it.span.contains(span.start) =>
        {
            ("use_after_free", "used memory that had been freed".into())
        }
        Misuse::Stray { .. } => ("out_of_bounds", "went outside an allocation".into()),
        Misuse::Overrun { array, space, .. } => {
            let kind = if *space == Space::Shared { "shared_overrun" } else { "local_overrun" };
            (kind, format!("went outside the {} array {}", space_name(*space), array_name(array)))
        }
        Misuse::Unwritten { space, .. } => {
            ("unwritten_read", format!("read {} memory that nothing had written", space_name(*space)))
        }
        Misuse::AbsentLane { .. } => ("absent_lane", "shuffled from a lane that was absent".into()),
        Misuse::Barriers { .. } => {
            ("divergent_barrier", "had threads of a block wait at different barriers".into())
        }
        Misuse::Tensor { misuse, .. } => match **misuse {
            TensorMisuse::Freed(_) => ("use_after_free", "used a tensor that had been freed".into()),
            _ => ("tensor_overrun", "went outside a tensor".into()),
        },
    }
}

fn array_name(array: &Array) -> String {
    let name = short_name(&array.symbol);
    name.rsplit("::").next().unwrap_or(&name).to_owned()
}

fn accessed(access: AccessKind, span: Span) -> String {
    let verb = match access {
        AccessKind::Load => "loaded",
        AccessKind::Store => "stored",
        AccessKind::Atomic => "updated",
    };
    format!("It {verb} {}", count(span.len, "byte"))
}

/// Where an access lies, seen from the tensors around it.
fn among_tensors(span: Span, misuse: &TensorMisuse) -> String {
    let within = |tensor| {
        Element::of(tensor, span.start)
            .map_or_else(|| format!("in the memory of {tensor}"), |it| it.to_string())
    };
    match misuse {
        TensorMisuse::Overrun { meant, hit } => {
            let own = meant.span();
            let side = match span.start.checked_sub(own.end()) {
                Some(past) => format!("{} past the end of", count(past, "byte")),
                None if span.start < own.start => format!("{} before", count(own.start - span.start, "byte")),
                None => "across the end of".into(),
            };
            format!(
                "{side} {meant}{}",
                hit.as_ref().map_or(String::new(), |it| format!(". That is {}", within(it)))
            )
        }
        TensorMisuse::Freed(tensor) => format!("which was {}", within(tensor)),
        TensorMisuse::Outside => "which is in the allocator's pool but in no tensor".into(),
    }
}

pub fn called(trace: &Trace, event: Option<u64>) -> Option<String> {
    sites::call_place(trace.catalog(), trace.call_site(event?).ok()?)
}

/// Where on the host it was made and freed.
pub fn allocation_calls(trace: &Trace, allocation: &Allocation) -> impl Iterator<Item = Line> {
    let made = called(trace, allocation.made_by).map(|it| format!("That allocation was made at {it}."));
    let freed = called(trace, allocation.freed_by).map(|it| format!("It was freed at {it}."));
    made.into_iter().chain(freed).map(Line::from)
}

pub fn defect_lines(trace: &Trace, Defect { place, misuse, .. }: &Defect) -> Vec<Line> {
    let mut lines = vec![
        format!("Launch {} {} {}.", place.launch, place.label, names(misuse).1).into(),
        Line::Place(place_text(place)),
        Line::code(code_text(trace, place)),
    ];
    lines.extend(names_of(trace, place.launch).map(|it| format!("It was launched{}.", phrase(&it)).into()));
    match misuse {
        Misuse::Tensor { access, span, misuse } => lines.push(
            format!("{} at {:#x}, {}.", accessed(*access, *span), span.start, among_tensors(*span, misuse))
                .into(),
        ),
        Misuse::Unwritten { space: Space::Global, span, .. }
            if let Some(element) = element_at(trace, place.launch, span.start) =>
        {
            lines.push(
                format!("{} at {:#x}, {element}.", accessed(AccessKind::Load, *span), span.start).into(),
            )
        }
        Misuse::Stray { access, span, nearest } => {
            let place = nearest.as_ref().map_or(String::new(), |it| format!(", {}", against(span.start, it)));
            lines.push(format!("{} at {:#x}{place}.", accessed(*access, *span), span.start).into());
            lines.extend(nearest.iter().flat_map(|it| allocation_calls(trace, it)));
        }
        Misuse::Overrun { access, span, array, neighbour, .. } => {
            let element = |array: &Array| {
                let offset = span.start.wrapping_sub(array.span.start).cast_signed();
                format!("{}[{}]", array_name(array), offset.div_euclid(span.len.max(1).cast_signed()))
            };
            let (own, size) = (element(array), array.span.len / span.len.max(1));
            let other = neighbour.as_ref().map_or(String::new(), |it| format!(" That is {}.", element(it)));
            lines.push(
                format!(
                    "{} at {own}, of {} of that size.{other}",
                    accessed(*access, *span),
                    count(size, "element")
                )
                .into(),
            );
        }
        Misuse::Unwritten { space, span, allocation, filled } => {
            let place =
                allocation.as_ref().map_or(String::new(), |it| format!(", {}", against(span.start, it)));
            lines.push(
                format!(
                    "{} at {} {:#x}{place}.",
                    accessed(AccessKind::Load, *span),
                    space_name(*space),
                    span.start
                )
                .into(),
            );
            if let Some(((part, event), whole)) = filled.zip(allocation.as_ref()) {
                let call = called(trace, Some(event)).map_or(String::new(), |it| format!(", at {it},"));
                let rows = || format!("{} of {}", count(part.height, "row"), count(part.width, "byte"));
                let size = part.contiguous().map_or_else(rows, |it| count(it.len, "byte"));
                let offset = part.start.saturating_sub(whole.span.start);
                lines.push(
                    format!("The last copy or memset to it{call} wrote only {size}, from byte {offset}.")
                        .into(),
                );
            }
            lines.extend(allocation.iter().flat_map(|it| allocation_calls(trace, it)));
        }
        Misuse::AbsentLane { lane, left } => {
            let why = left.as_ref().map_or("which the block does not have".into(), |it| {
                format!("thread {}, whose last branch was at {}", it.thread, line_text(it))
            });
            lines.push(format!("It read lane {lane}, {why}. The value is undefined.").into());
        }
        Misuse::Barriers { other } => lines.extend([
            format!(
                "It passed fewer barriers, and waited here while thread {} waited at {}:",
                other.thread,
                line_text(other)
            )
            .into(),
            Line::code(code_text(trace, other)),
        ]),
    }
    lines
}

pub fn defect_json(trace: &Trace, defect: &Defect) -> Value {
    let memory =
        |space: &str, span: &Span| json!({ "space": space, "address": hex(span.start), "bytes": span.len });
    let mut json = match &defect.misuse {
        Misuse::Stray { span, nearest, .. } => {
            json!({ "memory": memory("global", span), "allocation": nearest.as_ref().map(allocation_json) })
        }
        Misuse::Overrun { space, span, array, neighbour, .. } => json!({
            "memory": memory(space_name(*space), span), "array": array_name(array), "neighbour": neighbour.as_ref().map(array_name),
        }),
        Misuse::Unwritten { space, span, allocation, .. } => {
            json!({ "memory": memory(space_name(*space), span), "allocation": allocation.as_ref().map(allocation_json) })
        }
        Misuse::AbsentLane { lane, left } => {
            json!({ "lane": lane, "other": left.as_ref().map(|it| place_json(trace, it)) })
        }
        Misuse::Barriers { other } => json!({ "other": place_json(trace, other) }),
        Misuse::Tensor { span, misuse, .. } => {
            let (meant, hit) = match &**misuse {
                TensorMisuse::Overrun { meant, hit } => (Some(meant), hit.as_ref()),
                TensorMisuse::Freed(tensor) => (Some(tensor), None),
                TensorMisuse::Outside => (None, None),
            };
            json!({ "memory": memory("global", span), "tensor": meant.map(tensor_json), "neighbour": hit.map(tensor_json) })
        }
    };
    if let Misuse::Unwritten { space: Space::Global, span, .. } | Misuse::Tensor { span, .. } = defect.misuse
    {
        element_at(trace, defect.place.launch, span.start)
            .inspect(|it| json["memory"]["element"] = element_json(it));
    }
    names_of(trace, defect.place.launch).inspect(|names| json["names"] = json!(names));
    json["kind"] = names(&defect.misuse).0.into();
    json["place"] = place_json(trace, &defect.place);
    json["text"] = defect_lines(trace, defect).iter().map(Line::to_string).collect();
    json["address_origin"] = defect.address.as_ref().map(|chain| chain_json(trace, chain)).into();
    json
}

fn launched(trace: &Trace, call: Option<CallSite>) -> Option<String> {
    sites::call_places(trace.catalog(), call?.site).into_iter().next()
}

pub fn refusal_lines(trace: &Trace, refusal: &Refusal) -> Vec<Line> {
    let Refusal { code, count: number, at, launch, call, shared_limit, .. } = refusal;
    let kernel = launch.as_ref().map(|it| short_name(&trace.catalog().kernel(it.kernel).name));
    let first = if *number == 1 { "It" } else { "The first" };
    let mut text = format!(
        "{first} came {}",
        at.launch.checked_sub(1).map_or("before any launch".into(), |it| format!("after launch {it}"))
    );
    text.extend(kernel.as_ref().map(|it| format!(", of {it}")));
    text.extend(launch.iter().map(|it| format!(" with grid {} and block {}", it.grid, it.block)));
    text.extend(launched(trace, *call).map(|it| format!(", from {it}")));
    let shared = launch.as_ref().zip(*shared_limit).map(|(launch, limit)| {
        format!(
            "It asked for {} bytes of dynamic shared memory, against a limit of {limit}.",
            launch.shared_bytes
        )
    });
    let threads = launch.as_ref().filter(|it| it.block.volume() > MAX_BLOCK_THREADS);
    let threads = threads.map(|_| format!("A block can have at most {MAX_BLOCK_THREADS} threads."));
    let headline = format!("The driver refused {} with {}.", count(*number, "launch"), describe_code(*code));
    [headline, text + "."].into_iter().chain(shared).chain(threads).map(Line::from).collect()
}

pub fn refusal_json(trace: &Trace, refusal: &Refusal) -> Value {
    let kernel = refusal.launch.as_ref().map(|it| short_name(&trace.catalog().kernel(it.kernel).name));
    json!({
        "error": describe_code(refusal.code), "count": refusal.count, "next_launch": refusal.at.launch,
        "place": launched(trace, refusal.call),
        "kernel": kernel, "shared_bytes": refusal.launch.as_ref().map(|it| it.shared_bytes), "shared_limit": refusal.shared_limit,
    })
}
