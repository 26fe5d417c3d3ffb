//! The trace file, and the histories that are saved in it.

use std::path::Path;

use rewarp_trace::happens_before::HappensBefore;
use rewarp_trace::{Dim3, Error, Event, KernelId, Trace, Writer};
use tempfile::NamedTempFile;

use crate::frames::{seal, unseal};
use crate::{debugging, fixture};

/// Most questions cost a pass over the events, so only so many of each kind are asked.
const QUESTIONS: usize = 4;

pub fn run(input: &[u8]) -> bool {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, seal(input)).unwrap();
    let trace = Trace::open(file.path()).unwrap();
    let outcomes = [read_events(&trace), read_hash_points(&trace), seek(&trace), read_rest(&trace)];
    read_catalog(&trace);
    if trace.saved_captures() > 0 {
        debugging::look_around(file.path());
    }
    trace.damage().is_none() && outcomes.iter().all(Result::is_ok)
}

fn read_events(trace: &Trace) -> Result<(), Error> {
    let mut happens_before = HappensBefore::default();
    for item in trace.events(0) {
        let (_, mut event) = item?;
        happens_before.follow(&event);
        match &event {
            Event::Launch(launch) => _ = trace.catalog().kernel(launch.kernel),
            Event::Write { to, .. } | Event::Copy { to, .. } | Event::Fill { to, .. } => {
                let _ = (to.bounds(), to.contiguous(), to.rows().take(QUESTIONS).last());
            }
            Event::Conditional { steps, stream } => {
                for event in steps.iter().filter_map(|step| step.work(*stream)) {
                    if let Event::Launch(launch) = event {
                        trace.catalog().kernel(launch.kernel);
                    }
                }
            }
            _ => {}
        }
        event.data_mut().map(|data| trace.bytes(data)).transpose()?;
    }
    Ok(())
}

fn read_catalog(trace: &Trace) {
    let catalog = trace.catalog();
    for (id, kernel) in (0..).map(KernelId).zip(&catalog.kernels) {
        catalog.module(kernel.module);
        rewarp_image::debug::short_name(&kernel.name);
        for (site, _) in catalog.sites.launches_of(id) {
            let site = catalog.sites.site(site);
            for &frame in site.native.iter().chain(&site.python) {
                catalog.sites.frame(frame);
            }
        }
    }
}

fn read_hash_points(trace: &Trace) -> Result<(), Error> {
    trace.event_sizes()?;
    for &hash_point in trace.catalog().hash_points.iter().rev().take(QUESTIONS) {
        trace.checkpoint(hash_point.at)?;
        trace.live_events(hash_point.at)?;
        trace
            .parts_of_hash_point(hash_point)?
            .1
            .into_iter()
            .try_for_each(|id| trace.chunk_size(id).map(drop))?;
    }
    Ok(())
}

fn read_rest(trace: &Trace) -> Result<(), Error> {
    let _ = (trace.pack(), trace.chaos(), trace.host_news());
    for index in 0..trace.host_checkpoints().len().min(QUESTIONS) {
        trace.host_checkpoint(index)?;
    }
    trace.saved_fault().map(drop)
}

fn seek(trace: &Trace) -> Result<(), Error> {
    let end = trace.catalog().end;
    trace.tally(|at, _| at.launch <= end.launch / 2)?;
    trace.lean_events(end.event / 2).next().transpose()?;
    trace.launch(end.launch / 2).map(drop)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let open = |name| Trace::open(&fixture(name)).unwrap();
    let mut seeds = vec![
        written(|path| two_threads(&open("device_assert-optimised"), 3, Dim3::new(2, 0, 0), path)),
        written(|path| two_threads(&open("walk_calls-debug"), 0, Dim3::default(), path)),
        written(|path| tail(&open("ranks-events.rank0"), path)),
    ];
    seeds.extend(
        ["ranks-events.rank0", "ranks-flag.rank1"].map(|name| unseal(&std::fs::read(fixture(name)).unwrap())),
    );
    seeds.push(written(every_event));
    seeds
}

fn written(write: impl FnOnce(&Path) -> Result<Writer, Error>) -> Vec<u8> {
    let file = NamedTempFile::new().unwrap();
    write(file.path()).unwrap().flush().unwrap();
    unseal(&std::fs::read(file.path()).unwrap())
}

/// A saved history, cut down to two threads, as that of a trace's only launch.
fn two_threads(trace: &Trace, number: u64, block: Dim3, path: &Path) -> Result<Writer, Error> {
    let (mut capture, (at, mut launch)) =
        (trace.saved_capture(number, block)?.unwrap(), trace.launch(number)?.unwrap());
    (launch.block, capture.launch, capture.block) = (Dim3::new(2, 1, 1), 0, Dim3::default());
    capture.history.threads.truncate(2);
    capture.memory.truncate(1);
    let mut writer = Writer::create(path)?;
    for item in trace.lean_events(0).take(at.event as usize) {
        if let (_, mut event @ (Event::Map { .. } | Event::Module(_) | Event::Kernel(_))) = item? {
            writer.copy_chunks(trace, event.data_mut().map_or(&[], |data| data.chunks()))?;
            writer.append(&event)?;
        }
    }
    writer.append(&Event::Launch(launch))?;
    writer.save_capture(&capture)?;
    Ok(writer)
}

/// It begins with a summary, and has a directory and a checkpoint.
fn tail(trace: &Trace, path: &Path) -> Result<Writer, Error> {
    let (start, _) = trace.launch(0)?.unwrap();
    let mut writer = Writer::continuing(trace, start, path)?;
    writer.rename(path)?;
    writer.copy_events(trace, start.event + 8)?;
    let pages = (1..=8).map(|byte| writer.store_chunk(&[byte; 64])).collect::<Result<Vec<_>, _>>()?;
    let spans: Vec<_> = (1..=8).map(|page| rewarp_trace::Span::new(page << 16, 64)).collect();
    let at = writer.position();
    writer.append(&Event::Moment)?;
    writer.add_hash_point(at, &spans, &[1; 64], Some(&pages))?;
    Ok(writer)
}

/// The golden encodings, which have each kind of event and a checkpoint of the host, one to a line.
fn every_event(path: &Path) -> Result<Writer, Error> {
    let mut writer = Writer::create(path)?;
    for version in 1..=rewarp_trace::VERSION {
        let golden = rewarp_toolkit::workspace().join(format!("trace-format/tests/format-{version}.hex"));
        for line in std::fs::read_to_string(golden).unwrap().lines() {
            let byte = |at| u8::from_str_radix(line.get(at..at + 2)?, 16).ok();
            let bytes: Vec<_> = (0..).step_by(2).map_while(byte).collect();
            let mut rest = &bytes[..];
            if let (Ok(mut event), []) = (rewarp_trace::codec::decode::<Event>(&mut rest), rest) {
                event.data_mut().into_iter().for_each(|data| *data = rewarp_trace::Data::Inline(vec![7; 8]));
                writer.append(&event)?;
            } else if let Ok(checkpoint) = rewarp_trace::codec::decode(&mut &bytes[..]) {
                writer.add_host_checkpoint(writer.position(), &checkpoint)?;
            }
        }
    }
    Ok(writer)
}
