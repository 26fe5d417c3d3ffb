//! The part of a trace that is packed. Where streams overlapped it is a stretch of the order in which the GPU ran
//! the events, so it may not be one of the calls.

use std::ops::{Range, RangeInclusive};

use rewarp_trace::history::{Fault, Fidelity};
use rewarp_trace::{Concurrency, Event, SpanSet, Trace};

use super::{Session, weaker};
use crate::RunPosition;
use crate::engine::order::{Choices, Plan};
use crate::recording::{checkpoint_before, checkpoints, has_succeeded};
use crate::{Error, Finish};

pub struct Stretch {
    pub launches: Range<u64>,
    /// As replay counts them.
    pub places: Range<RunPosition>,
    /// The launch that does not complete, or else the one that ran last.
    pub last: u64,
    pub finish: Finish,
    pub fault: Option<Fault>,
    pub fidelity: Fidelity,
    pub starts_recorded: bool,
    /// Float sums at its start and end that are replay's own.
    pub sums: SpanSet,
    /// What is in force at its start.
    pub setup: Vec<Event>,
    /// Those so far of a graph that it begins in the middle of. Its own refer to them.
    pub earlier_nodes: Vec<Event>,
    /// Its events did not run in the order of their calls.
    pub is_reordered: bool,
    calls: Range<u64>,
    choices: Choices,
}

/// Events in the order of their calls, each at the place where it ran, and with the bytes that it delivered.
fn placed<'a>(
    trace: &'a Trace,
    choices: &Choices,
    first: u64,
) -> impl Iterator<Item = Result<(u64, RunPosition, Event), Error>> + use<'a> {
    let mut plan = Plan::new(choices.clone());
    trace.lean_events(first).map(move |item| {
        let (called, mut event) = item?;
        let at = plan.place_of(trace, called)?;
        if let (Event::Write { data, .. }, Some(delivered)) = (&mut event, plan.delivered(called)) {
            data.clone_from(delivered);
        }
        Ok((called.event, at, event))
    })
}

/// It tells of the next call, whenever that ran.
fn is_about_call(event: &Event) -> bool {
    matches!(
        event,
        Event::Caller(_) | Event::Concurrency(Concurrency::Node { .. } | Concurrency::Queued { .. })
    )
}

impl Stretch {
    pub fn failure(&self) -> Option<(u64, Finish)> {
        (self.finish != Finish::Completed).then_some((self.last, self.finish))
    }

    /// In the order of their calls.
    pub fn events<'a>(
        &self,
        trace: &'a Trace,
    ) -> impl Iterator<Item = Result<(RunPosition, Event), Error>> + use<'a> {
        let ranks = self.places.start.rank..self.places.end.rank;
        let all =
            placed(trace, &self.choices, self.calls.start).take((self.calls.end - self.calls.start) as usize);
        let own = all.map(|item| item.map(|(_, at, event)| (at, event)));
        own.filter(move |item| {
            item.iter().all(|(at, event)| ranks.contains(&at.rank) || is_about_call(event))
        })
    }

    /// What is in force at its start, and then its own events, which have places.
    pub fn all_events<'a>(
        &'a self,
        trace: &'a Trace,
    ) -> impl Iterator<Item = Result<(Option<RunPosition>, Event), Error>> {
        let own = self.events(trace).map(|item| item.map(|(at, event)| (Some(at), event)));
        self.setup.iter().map(|event| Ok((None, event.clone()))).chain(own)
    }

    /// With every launch that ran between two of `launches`. It has not been judged yet.
    fn of(trace: &Trace, choices: Choices, mut launches: Range<u64>) -> Result<Stretch, Error> {
        let (places, last, calls, is_reordered) = loop {
            let (places, last) = places_of(trace, &choices, &launches)?;
            let from = checkpoint_before(trace, places.start.rank).rank;
            let (mut wider, mut calls, mut is_reordered) = (launches.clone(), None::<Range<u64>>, false);
            let (mut unseen, mut latest) = (places.end.rank - places.start.rank, 0);
            for item in placed(trace, &choices, from) {
                let (number, at, event) = item?;
                if !(places.start.rank..places.end.rank).contains(&at.rank) {
                    continue;
                }
                if let Event::Launch(_) = event {
                    wider = wider.start.min(at.launch)..wider.end.max(at.launch + 1);
                }
                calls.get_or_insert(number..number).end = number + 1;
                is_reordered |= at.rank < std::mem::replace(&mut latest, at.rank);
                unseen -= 1;
                if unseen == 0 {
                    break;
                }
            }
            if wider == launches {
                break (places, last, calls.unwrap_or_default(), is_reordered);
            }
            launches = wider;
        };

        let (checkpoint, mut earlier_nodes, mut failure) =
            (checkpoint_before(trace, places.start.rank), Vec::new(), None);
        let all = placed(trace, &choices, checkpoint.rank)
            .map_while(|item| item.map_err(|it| failure = Some(it)).ok());
        let (mut unseen, calls_start) = (places.start.rank - checkpoint.rank, calls.start);
        let earlier = all.map_while(|(number, at, event)| {
            let has_run = at.rank < places.start.rank;
            let is_earlier = if is_about_call(&event) { number < calls_start } else { has_run };
            let goes_on = unseen > 0 || number < calls_start;
            unseen -= u64::from(has_run);
            goes_on.then(|| is_earlier.then_some(event))
        });
        let earlier = earlier.flatten().inspect(|event| match event {
            Event::Concurrency(Concurrency::Node { .. }) => earlier_nodes.push(event.clone()),
            Event::Concurrency(Concurrency::GraphEnd(_)) => earlier_nodes.clear(),
            _ => {}
        });
        let setup = trace.live_events_after(checkpoint.in_trace(), earlier)?;
        failure.map_or(Ok(()), Err)?;
        Ok(Stretch {
            launches,
            places,
            last,
            finish: Finish::Completed,
            fault: None,
            fidelity: Fidelity::Verified,
            starts_recorded: false,
            sums: SpanSet::default(),
            setup,
            earlier_nodes,
            is_reordered,
            calls,
            choices,
        })
    }
}

/// From the first of the launches to run to the last, which it also gives. A conditional node counts as part of the
/// launch before it.
fn places_of(
    trace: &Trace,
    choices: &Choices,
    launches: &Range<u64>,
) -> Result<(Range<RunPosition>, u64), Error> {
    let missing = || crate::launches::no_such_number(trace, launches.start);
    let (first, _) = trace.launch(launches.start)?.ok_or_else(missing)?;
    let (mut start, mut end, mut last) = (None::<RunPosition>, 0, launches.start);
    for item in placed(trace, choices, first.event) {
        let (_, at, event) = item?;
        let launch = match event {
            Event::Launch(_) if at.launch == launches.end => break,
            Event::Launch(_) => at.launch,
            Event::Conditional { .. } => at.launch - 1,
            _ => continue,
        };
        start = start.filter(|start| start.rank < at.rank).or(Some(at));
        (end, last) = (end, last).max((at.rank + 1, launch));
    }
    Ok((start.ok_or_else(missing)?..RunPosition { rank: end, launch: launches.end }, last))
}

impl Session {
    pub(super) fn stretch(&mut self, launches: RangeInclusive<u64>) -> Result<Stretch, Error> {
        let (first, mut last) = launches.into_inner();
        self.launch(first).and(self.launch(last))?;
        if first > last {
            return Err(Error::NoSuchLaunch(format!("launch {first} comes after launch {last}")));
        }
        let succeeded = has_succeeded(&self.trace, last);
        let fault = if succeeded { None } else { self.fault()? };
        if let Some(faulty) = fault.as_ref().map(|it| it.launch).filter(|it| (first..last).contains(it)) {
            self.workers.warn(&format!("launch {faulty} faults, so those after it are left out"));
            last = faulty;
        }
        // Judging may find another order of the streams' work, which changes the stretch.
        let stretch = loop {
            let choices = self.ordering.plan.borrow().choices.clone();
            let mut stretch = Stretch::of(&self.trace, choices, first..last + 1)?;
            stretch.fault = fault.clone().filter(|fault| stretch.launches.contains(&fault.launch));
            self.verify(&mut stretch, succeeded)?;
            if stretch.choices == self.ordering.plan.borrow().choices {
                break stretch;
            }
        };
        if stretch.launches != (first..last + 1) {
            let (first, last) = (stretch.launches.start, stretch.launches.end - 1);
            let warning =
                format!("other streams' launches ran in between, so launches {first} to {last} are taken");
            self.workers.warn(&warning);
        }
        Ok(stretch)
    }

    fn verify(&mut self, stretch: &mut Stretch, succeeded: bool) -> Result<(), Error> {
        stretch.last = stretch.fault.as_ref().map_or(stretch.last, |fault| fault.launch);
        let (Range { start: first, end }, last) = (stretch.launches.clone(), stretch.last);
        // Nothing need run, so a pack is cut again where its kernels cannot.
        if let Some(pack) = self.trace.pack()?.filter(|_| succeeded || stretch.fault.is_some()) {
            stretch.finish = stretch.fault.as_ref().map_or(Finish::Completed, |it| Finish::Faulted(it.code));
            stretch.starts_recorded = pack.starts_recorded && first == self.trace.start().launch;
            stretch.fidelity = pack.fidelity;
            return Ok(());
        }
        // Replay starts again at each checkpoint, so each part is judged by its last launch.
        let checkpoints = checkpoints(&self.trace).map(|at| at.launch);
        let parts: Vec<_> =
            checkpoints.filter(|next| (first + 1..end).contains(next)).map(|next| next - 1).collect();
        for launch in parts.into_iter().chain([last]) {
            stretch.fidelity =
                weaker(stretch.fidelity.clone(), self.examine(launch)?.report.fidelity.clone());
        }
        let plain = self.examine(last)?;
        if let (Finish::Faulted(code), None) = (plain.finish, &stretch.fault) {
            stretch.fault = Some(self.blame(last, code)?);
        }
        let failure = plain.report.failure.filter(|&(launch, _)| launch == last);
        stretch.finish = failure.map_or(Finish::Completed, |(_, finish)| finish);
        stretch.starts_recorded = plain.starts_recorded && first == last;
        if plain.report.repairs.sketches > 0 || plain.report.unverified.all().iter().next().is_some() {
            stretch.sums = plain.report.unverified.all();
            self.examine(first)?.report.unverified.all().iter().for_each(|span| stretch.sums.insert(span));
        }
        Ok(())
    }
}
