//! What the recording itself says of a failure, so that replay's failures can be told from the run's.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use rewarp_image::Variation;
use rewarp_trace::history::Offender;
use rewarp_trace::host::Host;
use rewarp_trace::{Dim3, Event, KernelId, Results, Sketch, Trace};

use crate::recording::{first_unfinished, last_hash_point};
use crate::{Error, recorded_fault};

/// Of the output since the last hash point, no more than this is searched for failed assertions.
const MAX_OUTPUT: usize = 4 << 20;

#[derive(Clone, Debug, Default)]
pub struct Evidence {
    /// The launch that failed or hung, if one did, is among these.
    pub suspects: Range<u64>,
    pub is_one_stream: bool,
    /// The block and thread of each failed assertion that was printed.
    pub asserted: Vec<(Dim3, Dim3)>,
    /// The first of those, as `FILE:LINE` and the condition.
    pub assertion: Option<(String, String)>,
}

/// The driver prints `FILE:LINE: FUNCTION: block: [X,Y,Z], thread: [X,Y,Z] Assertion ...`.
fn asserting_thread(line: &str) -> Option<(Dim3, Dim3)> {
    let index = |text: &str| {
        let parts = text.split(',').map(|part| part.trim().parse().ok()).collect::<Option<Vec<_>>>()?;
        <[u32; 3]>::try_from(parts).ok().map(|[x, y, z]| Dim3 { x, y, z })
    };
    let (block, rest) = line.split_once(": block: [")?.1.split_once("], thread: [")?;
    index(block).zip(index(rest.split_once("] Assertion")?.0))
}

fn assertion(line: &str) -> Option<(String, String)> {
    let (place, condition) =
        (line.split_once(": ")?.0, line.split_once("] Assertion `")?.1.rsplit_once('`')?.0);
    asserting_thread(line).map(|_| (place.rsplit('/').next().unwrap_or(place).into(), condition.into()))
}

impl Evidence {
    pub fn of(trace: &Trace) -> Result<Self, Error> {
        let catalog = trace.catalog();
        let end = recorded_fault(catalog).map_or(catalog.end.launch, |(_, reported)| reported.launch);
        let mut suspects = first_unfinished(trace)?.unwrap_or(end)..end;
        if trace.pack()?.is_some() {
            return Ok(Evidence { suspects: 0..u64::MAX, ..Evidence::default() });
        }
        let (mut streams, mut output) = (Vec::new(), Vec::new());
        for item in trace.lean_events(last_hash_point(trace).rank) {
            match item? {
                (at, Event::Launch(launch))
                    if suspects.contains(&at.launch) && !streams.contains(&launch.stream) =>
                {
                    streams.push(launch.stream)
                }
                (at, Event::Host(Host::Output { bytes, .. }))
                    if at.launch >= suspects.start && output.len() < MAX_OUTPUT =>
                {
                    output.extend(bytes)
                }
                _ => {}
            }
        }
        let is_one_stream = streams.len() == 1;
        // The copying of results tells how far its own stream had got, and nothing of the others.
        if let Some((_, state)) = trace.last_state()?.filter(|_| is_one_stream) {
            suspects.start = suspects.start.max(state.progress.ended.map_or(0, |ended| ended + 1));
            suspects.end = suspects.end.min(state.progress.unended.map_or(u64::MAX, |unended| unended + 1));
        }
        let output = String::from_utf8_lossy(&output);
        Ok(Evidence {
            suspects,
            is_one_stream,
            asserted: output.lines().filter_map(asserting_thread).collect(),
            assertion: output.lines().find_map(assertion),
        })
    }

    /// Puts the threads that the program printed first. False if it printed others, and so not this fault.
    pub fn agrees_with(&self, offenders: &mut [Offender], count: u64) -> bool {
        let printed: HashSet<_> = self.asserted.iter().collect();
        let is_printed = |offender: &Offender| printed.contains(&(offender.block, offender.thread));
        offenders.sort_by_key(|offender| !is_printed(offender));
        let is_list_whole = !offenders.is_empty() && offenders.len() as u64 == count;
        printed.is_empty() || !is_list_whole || is_printed(&offenders[0])
    }
}

/// The first of these launches that may not repeat, and whose results the trace has neither whole nor a sketch for.
pub fn first_without_results(trace: &Trace, launches: Range<u64>) -> Result<Option<u64>, Error> {
    const WINDOW: u64 = 4096;
    let Some((first, _)) = trace.launch(launches.start)? else { return Ok(None) };
    let (mut variations, mut results, mut loaded) = (HashMap::new(), BTreeMap::<_, Results>::new(), 0..0);
    for item in trace.lean_events(first.event) {
        let (at, Event::Launch(launch)) = item? else { continue };
        if at.launch >= launches.end {
            break;
        }
        if *variations.entry(launch.kernel).or_insert_with(|| variation_of(trace, launch.kernel))
            == Variation::None
        {
            continue;
        }
        if !loaded.contains(&at.launch) {
            // A graph's results are at its last launch.
            loaded = at.launch..at.launch + WINDOW;
            results = trace.results(at.launch..at.launch + 2 * WINDOW)?;
        }
        let next = results.range(at.launch..).next();
        if !next.is_some_and(|(_, results)| results.first <= at.launch && results.is_whole)
            && Sketch::from_source(&results, at.launch).is_none()
        {
            return Ok(Some(at.launch));
        }
    }
    Ok(None)
}

/// What ran of a kernel's image in the recording.
pub(super) fn with_code<T>(
    trace: &Trace,
    kernel: KernelId,
    read: impl FnOnce(&rewarp_image::Code<'_>, &str) -> Option<T>,
) -> Option<T> {
    let (kernel, device) = (trace.catalog().kernel(kernel), trace.catalog().device.as_ref()?);
    let image = trace.bytes(&trace.catalog().module(kernel.module).image).ok()?;
    let ptx = device.emulated.then(|| rewarp_image::ptx_for(&image, device.sm).ok()).flatten().flatten();
    let code = ptx.map(rewarp_image::Code::Ptx).or_else(|| rewarp_image::code_for(&image, device.sm).ok())?;
    read(&code, &kernel.name)
}

pub(super) fn variation_of(trace: &Trace, kernel: KernelId) -> Variation {
    with_code(trace, kernel, |code, name| code.variation(name).ok()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_assertions_thread_is_read_from_its_message() {
        let line = "a.cu:17: void f(int *): block: [12,0,1], thread: [255,3,0] Assertion `i[0] < n` failed.";
        assert_eq!(asserting_thread(line), Some((Dim3::new(12, 0, 1), Dim3::new(255, 3, 0))));
        assert_eq!(asserting_thread("block: [1,2], thread: [3] Assertion"), None);
    }
}
