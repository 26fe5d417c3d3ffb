//! Numbers the places that launches come from, and logs each change of place.

use rewarp_trace::{Caller, Event, Frame, FrameId, NvtxRange, Site, SiteId};
use rustc_hash::FxHashMap;

use super::Recording;
use super::log::Log;
use crate::caller::python::Interpreter;
use crate::caller::stacks::Stacks;
use crate::caller::{nvtx, unwind};

// These bound the shim's memory. A launch that needs one more frame or site gets no site.
const MAX_FRAMES: usize = 1 << 16;
const MAX_SITES: usize = 1 << 15;
const MAX_DEPTH: usize = 128;
/// Stands for a frame that there was no room for.
const UNNUMBERED: FrameId = FrameId(u32::MAX);

#[derive(Default)]
pub struct Sites {
    frames: Frames,
    numbers: FxHashMap<Site, SiteId>,
    /// What [`unwind::examine`] said of each address, since `objects_unloaded` last changed.
    addresses: FxHashMap<u64, (Option<FrameId>, Option<unwind::Rule>)>,
    objects_unloaded: u64,
    stacks: Stacks,
    python_frames: FxHashMap<u64, FrameId>,
    /// Kept for its buffers.
    seen: Site,
    logged_site: Option<SiteId>,
    logged_ranges: Vec<NvtxRange>,
    logged_revision: u64,
}

#[derive(Default)]
struct Frames(FxHashMap<Frame, FrameId>);

impl Frames {
    fn number(&mut self, frame: Frame, log: &mut Log) -> FrameId {
        let next = FrameId(self.0.len() as u32);
        if self.0.len() == MAX_FRAMES {
            return self.0.get(&frame).copied().unwrap_or(UNNUMBERED);
        }
        *self.0.entry(frame).or_insert_with_key(|frame| {
            log.event(Event::Caller(Caller::Frame(frame.clone())));
            next
        })
    }
}

impl Sites {
    /// What the trace now says of where launches come from.
    pub fn in_force(&self) -> Vec<Caller> {
        vec![Caller::At(self.logged_site), Caller::Inside(self.logged_ranges.clone())]
    }

    /// There is one copy of it, so equal stack pointers mean equal innermost frames.
    #[inline(never)]
    fn look(&mut self, python: Option<&Interpreter>, log: &mut Log) {
        let unloaded = unwind::objects_unloaded();
        if unloaded != self.objects_unloaded
            || self.addresses.len() + self.python_frames.len() > 2 * MAX_FRAMES
        {
            self.objects_unloaded = unloaded;
            self.addresses.clear();
            self.python_frames.clear();
            self.stacks = Stacks::default();
        }
        match unwind::Top::here() {
            Some(top) => self.stacks.find(&top, &mut self.seen.native, |address, native| {
                let &mut (frame, rule) = self.addresses.entry(address).or_insert_with(|| {
                    let (frame, rule) = unwind::examine(address);
                    (frame.map(|frame| self.frames.number(frame, log)), rule)
                });
                native.extend(frame);
                rule.filter(|_| native.len() < MAX_DEPTH)
            }),
            None => self.seen.native.clear(),
        }
        self.seen.python.clear();
        let Some(python) = python else { return };
        python.walk(MAX_DEPTH, |running| {
            let number = || self.frames.number(Frame::Python(running.source()), log);
            self.seen.python.push(*self.python_frames.entry(running.fingerprint()).or_insert_with(number));
        });
    }

    fn number_seen(&mut self, log: &mut Log) -> Option<SiteId> {
        if let Some(&known) = self.numbers.get(&self.seen) {
            return Some(known);
        }
        let Site { native, python } = &self.seen;
        if self.numbers.len() == MAX_SITES || native.contains(&UNNUMBERED) || python.contains(&UNNUMBERED) {
            return None;
        }
        let next = SiteId(self.numbers.len() as u32);
        self.numbers.insert(self.seen.clone(), next);
        log.event(Event::Caller(Caller::Site(self.seen.clone())));
        Some(next)
    }
}

impl Recording {
    /// Says that the launches that follow come from where the calling thread is.
    pub fn note_caller(&mut self, python: Option<&Interpreter>) {
        let Recording { sites, log, .. } = self;
        sites.look(python, log);
        let site = sites.number_seen(log);
        if std::mem::replace(&mut sites.logged_site, site) != site {
            log.event(Event::Caller(Caller::At(site)));
        }
        let revision = nvtx::revision();
        if std::mem::replace(&mut sites.logged_revision, revision) != revision {
            let ranges = nvtx::ranges();
            if ranges != sites.logged_ranges {
                sites.logged_ranges.clone_from(&ranges);
                log.event(Event::Caller(Caller::Inside(ranges)));
            }
        }
    }
}
