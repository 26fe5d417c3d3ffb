//! Compares the memory of two replays.

use rewarp_origin::Element;
use rewarp_replayer::{Error as ReplayError, RunPosition, Session};
use rewarp_trace::{Launch, Position, Span};
use rustc_hash::FxHashMap;

use super::numbers::{Measure, Rule};
use super::pairing::Pairing;
use super::regions::{Layout, Piece, at_or_past, pages_of};
use super::{Both, Run, Values};
use crate::Result;
use crate::buffers::elements::element_named;

/// Of the pages that differ at one place, no more than this many are read.
const MAX_PAGES: usize = 4096;
/// Rounding noise is in nearly all of them.
const MAX_NOISY_PAGES: usize = 256;
/// Going back before a launch costs a copy of all memory, so ever more pages are read on each side of it.
const BATCHES: [usize; 3] = [4, 64, 512];
/// Pointers are looked for in so many bytes after each of a launch's first so many.
const TABLE: u64 = 512;
const MAX_TABLES: usize = 32;

pub struct Runs<'a> {
    pub sessions: Both<&'a mut Session>,
    pub pairing: &'a Pairing,
    /// The last whose replay has failed.
    pub failed: Option<Run>,
    /// Some pages that differ were not read.
    pub has_sampled: bool,
    /// By region of A.
    elements: FxHashMap<usize, Option<Element>>,
}

/// A pair of launches, and the memory that they have in common.
pub struct Pair {
    pub numbers: Both<u64>,
    pub launch: Both<Launch>,
    pub before: Both<RunPosition>,
    pub after: Both<RunPosition>,
    pub layout: Layout,
    /// The paired regions. But where the launch is given other places in each run, the memory from each pointer on.
    pub pieces: Vec<Piece>,
}

impl Pair {
    pub fn has_same_parameter_places(&self) -> bool {
        self.launch.a.parameters.len() == self.launch.b.parameters.len()
    }

    fn follow_pointers(&mut self, words: &[Both<u64>]) {
        let regions = |start: Both<u64>| {
            Both::of(|run| at_or_past(&self.layout.live[run], start[run]).copied()).if_both()
        };
        let pointers = Vec::from_iter(words.iter().filter_map(|&start| Some((start, regions(start)?))));
        let moved = pointers.iter().filter(|it| self.layout.corresponds(it.0) != Some(true));
        let moved = Vec::from_iter(moved.map(|it| it.1.map(|(span, _)| span)));
        let has_moved =
            |start: Both<u64>| moved.iter().any(|it| it.a.contains(start.a) || it.b.contains(start.b));
        self.pieces.retain(|it| !has_moved(it.start));
        for &(start, regions) in pointers.iter().filter(|it| has_moved(it.0)) {
            let room = Both::of(|run| {
                let later = pointers.iter().map(|it| it.0[run]).filter(|&it| it > start[run]);
                later.fold(regions[run].0.end(), u64::min) - start[run]
            });
            let piece = Piece { start, len: room.a.min(room.b), region: regions.a.1 };
            self.pieces.extend((!self.pieces.contains(&piece)).then_some(piece));
        }
    }
}

impl<'a> Runs<'a> {
    pub fn new(sessions: Both<&'a mut Session>, pairing: &'a Pairing) -> Self {
        Runs { sessions, pairing, failed: None, has_sampled: false, elements: FxHashMap::default() }
    }

    pub fn each<T>(
        &mut self,
        mut ask: impl FnMut(Run, &mut Session) -> Result<T, ReplayError>,
    ) -> Result<Both<T>> {
        Ok(Both::try_of(|run| ask(run, self.sessions[run]).inspect_err(|_| self.failed = Some(run)))?)
    }

    /// The places of a pair's calls.
    pub fn called(&mut self, pair: u64) -> Result<Both<Position>> {
        let numbers = self.pairing.launches.of(pair);
        self.each(|run, it| {
            Ok(it.trace().launch(numbers[run])?.map_or(it.trace().catalog().end, |(at, _)| at))
        })
    }

    pub fn pair(&mut self, pair: u64) -> Result<Pair> {
        let (numbers, layout) =
            (self.pairing.launches.of(pair), Layout::at(&self.pairing.regions, self.called(pair)?));
        let mut pair = Pair {
            numbers,
            launch: self.each(|run, it| it.launch(numbers[run]))?,
            before: self.each(|run, it| it.position(numbers[run], false))?,
            after: self.each(|run, it| it.position(numbers[run], true))?,
            pieces: layout.pairs.clone(),
            layout,
        };
        if self.pairing.is_rearranged && pair.has_same_parameter_places() {
            let pointers = self.pointers_of(&pair)?;
            pair.follow_pointers(&pointers);
        }
        Ok(pair)
    }

    /// Those among its parameters, and those at the start of what these lead to.
    fn pointers_of(&mut self, pair: &Pair) -> Result<Vec<Both<u64>>> {
        let known = &self.pairing.pointers;
        let among = |bytes: Both<&Vec<u8>>| {
            let words = bytes.map(|it| it.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)));
            let words = words.a.zip(words.b).map(|(a, b)| Both { a, b });
            Vec::from_iter(words.filter(|it| Run::BOTH.iter().all(|&run| known.is_mapped(run, it[run]))))
        };
        let mut pointers = among(pair.launch.as_ref().map(|it| &it.parameters));
        for index in 0..MAX_TABLES {
            let Some(&start) = pointers.get(index) else { break };
            let table = Both::of(|run| {
                pair.layout.live[run].span_at(start[run])?.intersection(Span::new(start[run], TABLE))
            });
            let Some(table) = table.if_both() else { continue };
            for pointer in among(self.read(pair.before, table)?.as_ref()) {
                pointers.extend((!pointers.contains(&pointer)).then_some(pointer));
            }
        }
        Ok(pointers)
    }

    pub fn hashes(&mut self, at: Both<RunPosition>, pages: &[Piece]) -> Result<Vec<Both<u64>>> {
        let Both { a, b } = &mut self.sessions;
        let spans = |run| pages.iter().map(|it| it.span(run)).collect();
        let mut in_a = Some(b.seek_while(at.b, || a.hashes_at(at.a, spans(Run::A))));
        let hashes =
            self.each(|run, it| Ok(in_a.take().unwrap_or_else(|| it.hashes_at(at[run], spans(run)))?.0))?;
        Ok(hashes.a.into_iter().zip(hashes.b).map(|(a, b)| Both { a, b }).collect())
    }

    /// Empty where it is not mapped, as when its launch has overtaken the call that frees it.
    pub fn read(&mut self, at: Both<RunPosition>, spans: Both<Span>) -> Result<Both<Vec<u8>>> {
        self.each(|run, it| match it.read_at(at[run], spans[run]) {
            Err(ReplayError::Unmapped(_) | ReplayError::LeftOut(_)) => Ok(Vec::new()),
            bytes => bytes,
        })
    }

    pub fn read_page(&mut self, at: Both<RunPosition>, page: Piece) -> Result<Both<Vec<u8>>> {
        self.read(at, Both::of(|run| page.span(run)))
    }

    /// As many as are read, evenly spread.
    pub fn sample<T>(&mut self, pages: Vec<T>, tolerance: Option<f64>) -> Vec<T> {
        let step = pages.len().div_ceil(if tolerance.is_some() { MAX_NOISY_PAGES } else { MAX_PAGES }).max(1);
        self.has_sampled |= step > 1;
        pages.into_iter().step_by(step).collect()
    }

    /// `launch` is one of A's that is near.
    pub fn rule<'r>(
        &mut self,
        page: Piece,
        launch: u64,
        layout: &'r Layout,
        tolerance: Option<f64>,
    ) -> Result<Rule<'r>>
    where
        'a: 'r,
    {
        let region = &self.pairing.regions.a.all[page.region];
        if !region.is_divided && !self.elements.contains_key(&page.region) {
            let number = self.sessions.a.numbers_in(launch, &[region.span])?.pop().flatten();
            self.elements.insert(page.region, number.and_then(|it| Some(element_named(&it.name()).ok()?.0)));
        }
        Ok(Rule {
            pointers: &self.pairing.pointers,
            layout: (!self.pairing.is_rearranged).then_some(layout),
            tolerance,
            element: self.elements.get(&page.region).copied().flatten(),
        })
    }

    /// The first value that one of these launches changes, and that differs after them.
    pub fn result_of(&mut self, pair: &Pair, tolerance: Option<f64>) -> Result<Option<Values>> {
        let pages = pages_of(&pair.pieces);
        let (before, after) = (self.hashes(pair.before, &pages)?, self.hashes(pair.after, &pages)?);
        let suspects = (0..pages.len()).filter(|&it| after[it].differ() && before[it] != after[it]);
        let suspects = self.sample(suspects.map(|it| pages[it]).collect(), tolerance);
        let (mut rest, mut sizes) = (&suspects[..], BATCHES.into_iter().chain(std::iter::repeat(BATCHES[2])));
        while let Some(batch) =
            sizes.next().and_then(|size| rest.split_off(..size.min(rest.len()))).filter(|it| !it.is_empty())
        {
            let old =
                batch.iter().map(|&page| self.read_page(pair.before, page)).collect::<Result<Vec<_>>>()?;
            for (&page, old) in batch.iter().zip(old) {
                let new = self.read_page(pair.after, page)?;
                let rule = self.rule(page, pair.numbers.a, &pair.layout, tolerance)?;
                if let first @ Some(_) = rule.measure_since(page.start, &new, Some(&old)).first {
                    return Ok(first);
                }
            }
        }
        Ok(None)
    }

    /// All that differs before these launches. Pages just above one of their pointers come first.
    pub fn inputs_of(&mut self, pair: &Pair, tolerance: Option<f64>) -> Result<Vec<(Piece, Measure)>> {
        let pages = pages_of(&pair.pieces);
        let hashes = self.hashes(pair.before, &pages)?;
        let mut pages =
            Vec::from_iter(pages.into_iter().zip(hashes).filter(|it| it.1.differ()).map(|it| it.0));
        pages.sort_by_cached_key(|page| {
            let region = self.pairing.regions.a.all[page.region].span;
            let below =
                pair.launch.a.words().filter(|&it| region.contains(it) && it < page.span(Run::A).end());
            below.map(|it| page.start.a.saturating_sub(it)).min().unwrap_or(u64::MAX)
        });
        let mut inputs = Vec::new();
        for page in pages.into_iter().take(MAX_NOISY_PAGES) {
            let bytes = self.read_page(pair.before, page)?;
            let rule = self.rule(page, pair.numbers.a, &pair.layout, tolerance)?;
            inputs.push((page, rule.measure_since(page.start, &bytes, None)));
        }
        Ok(inputs)
    }

    /// What differs in these bytes before the launches, with the type of the values around them.
    pub fn input_at(&mut self, pair: &Pair, spans: Both<Span>, tolerance: Option<f64>) -> Result<Measure> {
        let is_there =
            |it: &&Piece| it.span(Run::A).contains(spans.a.start) && it.span(Run::B).contains(spans.b.start);
        let page = pair
            .pieces
            .iter()
            .find(is_there)
            .and_then(|it| it.pages().find(|it| it.span(Run::A).contains(spans.a.start)));
        let Some(page) = page else { return Ok(Measure::default()) };
        let (bytes, rule) =
            (self.read_page(pair.before, page)?, self.rule(page, pair.numbers.a, &pair.layout, tolerance)?);
        Ok(rule.measure(page.start, bytes.as_ref().map(|it| &it[..]), |offset| {
            spans.a.contains(page.start.a + offset as u64)
        }))
    }
}

impl Rule<'_> {
    /// Bytes that both runs still have as in `earlier` do not count.
    pub fn measure_since(
        &self,
        start: Both<u64>,
        bytes: &Both<Vec<u8>>,
        earlier: Option<&Both<Vec<u8>>>,
    ) -> Measure {
        let is_new = |offset| {
            earlier
                .is_none_or(|old| Run::BOTH.iter().any(|&run| old[run].get(offset) != bytes[run].get(offset)))
        };
        self.measure(start, bytes.as_ref().map(|it| &it[..]), is_new)
    }
}
