//! Lays a checkpoint of the host out as Linux lays out an x86-64 core file.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rewarp_trace::host::{Checkpoint, Mapping, Occasion, Thread};
use rewarp_trace::{ChunkId, Data, Span, SpanSet, Trace, page};

use crate::Result;

const PAGE: u64 = 4096;
const ADDRESS_LIMIT: u64 = 1 << 57;
/// Fewer zeros than this between two pieces are a hole in the file, which saves a segment.
const HOLE: u64 = 256 << 10;
const HEADER_LEN: u64 = 64;
const SEGMENT_HEADER_LEN: u64 = 56;
const SECTION_HEADER_LEN: u64 = 64;
/// With this many segments or more, a section's header gives their number.
const PN_XNUM: u64 = 0xffff;
const PT_LOAD: u64 = 1;
const PT_NOTE: u64 = 4;
const NT_PRSTATUS: u64 = 1;
const NT_PRFPREG: u64 = 2;
const NT_PRPSINFO: u64 = 3;
const NT_AUXV: u64 = 6;
const NT_SIGINFO: u64 = 0x5349_4749;
const NT_FILE: u64 = 0x4649_4c45;
const AT_PHDR: u64 = 3;

/// Appends numbers, each with its size in bytes.
fn put(out: &mut Vec<u8>, fields: &[(u64, usize)]) {
    for &(value, size) in fields {
        out.extend(value.to_le_bytes().into_iter().chain(std::iter::repeat(0)).take(size));
    }
}

fn put_text(out: &mut Vec<u8>, text: &[u8], size: usize) {
    out.extend(text.iter().take(size - 1).copied().chain(std::iter::repeat(0)).take(size));
}

fn put_note(out: &mut Vec<u8>, kind: u64, body: &[u8]) {
    put(out, &[(5, 4), (body.len() as u64, 4), (kind, 4)]);
    put_text(out, b"CORE", 8);
    out.extend(body);
    out.resize(out.len().next_multiple_of(4), 0);
}

/// The path of the executable.
pub fn program(checkpoint: &Checkpoint) -> Option<&[u8]> {
    let words: Vec<_> =
        checkpoint.auxiliary_vector.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
    let &[_, headers] = words.as_chunks().0.iter().find(|[key, _]| *key == AT_PHDR)?;
    Some(&checkpoint.mappings.iter().find(|mapping| mapping.span.contains(headers))?.file.as_ref()?.0)
}

fn notes(trace: &Trace, checkpoint: &Checkpoint, unknown: &SpanSet) -> Vec<u8> {
    let (mut notes, recorded) = (Vec::new(), trace.catalog().program.as_ref());
    let signal = if let Occasion::Signal(signal) = checkpoint.occasion { Some(signal) } else { None };
    let (number, code, address) =
        signal.map_or((0, 0, 0), |it| (it.number as u64, it.code as u64, it.address));

    let mut process = Vec::new();
    put(&mut process, &[(0, 24), (recorded.map_or(0, |it| it.pid.into()), 16)]);
    let name = program(checkpoint).and_then(|path| path.rsplit(|&byte| byte == b'/').next());
    put_text(&mut process, name.unwrap_or_default(), 16);
    // A debugger prints this as it is.
    put_text(
        &mut process,
        crate::output::text::plain(&recorded.map_or(String::new(), |it| it.command.join(" "))).as_bytes(),
        80,
    );
    put_note(&mut notes, NT_PRPSINFO, &process);

    for (index, Thread { id, registers, float_registers }) in checkpoint.threads.iter().enumerate() {
        let (mut status, has_floats) = (Vec::new(), float_registers.len() == 512);
        put(&mut status, &[(number, 12), (number, 20), ((*id).into(), 80)]);
        status.extend(registers.map(u64::to_le_bytes).as_flattened());
        put(&mut status, &[(has_floats.into(), 8)]);
        put_note(&mut notes, NT_PRSTATUS, &status);
        if index == 0 && signal.is_some() {
            let mut info = Vec::new();
            put(&mut info, &[(number, 8), (code & 0xffff_ffff, 8), (address, 112)]);
            put_note(&mut notes, NT_SIGINFO, &info);
        }
        if has_floats {
            put_note(&mut notes, NT_PRFPREG, float_registers);
        }
    }
    put_note(&mut notes, NT_AUXV, &checkpoint.auxiliary_vector);

    let (mut places, mut paths, mut count) = (Vec::new(), Vec::new(), 0);
    for Mapping { span, file, .. } in &checkpoint.mappings {
        let Some((path, offset)) = file else { continue };
        // A debugger reads what the core lacks from the file, so the file must not stand for what is not known.
        for part in unknown.missing(*span) {
            put(
                &mut places,
                &[(part.start, 8), (part.end(), 8), (offset / PAGE + (part.start - span.start) / PAGE, 8)],
            );
            paths.extend(path.iter().filter(|&&byte| byte != 0).chain(&[0]));
            count += 1;
        }
    }
    let mut files = Vec::new();
    put(&mut files, &[(count, 8), (PAGE, 8)]);
    put_note(&mut notes, NT_FILE, &[files, places, paths].concat());
    notes
}

/// Its bytes in the file end with its last piece. The rest is zeros.
struct Segment<'a> {
    span: Span,
    permissions: u8,
    pieces: &'a [(Span, ChunkId)],
}

impl Segment<'_> {
    fn stored_len(&self) -> u64 {
        self.pieces.last().map_or(0, |(last, _)| last.end() - self.span.start)
    }
}

fn segments<'a>(checkpoint: &'a Checkpoint, unknown: &SpanSet) -> Vec<Segment<'a>> {
    let (mut segments, all) = (Vec::new(), &checkpoint.pieces);
    for &Mapping { span, permissions, ref file } in &checkpoint.mappings {
        for part in unknown.missing(span) {
            let inside = &all[all.partition_point(|it| it.0.start < part.start)..];
            let inside = &inside[..inside.partition_point(|it| it.0.end() <= part.end())];
            let (gap, mut next) = (if file.is_some() { 0 } else { HOLE }, part.start);
            let mut add = |span: Span, pieces: &'a [_]| {
                if span.len > 0 && (file.is_none() || !pieces.is_empty()) {
                    segments.push(Segment { span, permissions, pieces });
                }
            };
            for run in inside.chunk_by(|one, other| other.0.start - one.0.end() <= gap) {
                let span = Span::between(run[0].0.start, run[run.len() - 1].0.end());
                add(Span::between(next, span.start), &[]);
                add(span, run);
                next = span.end();
            }
            add(Span::between(next, part.end()), &[]);
        }
    }
    segments
}

fn are_in_order(spans: impl Iterator<Item = Span>, longest: u64) -> bool {
    let is_sound = |span: &Span| span.start < ADDRESS_LIMIT && (1..=longest).contains(&span.len);
    { spans }.try_fold(0, |end, span| (is_sound(&span) && span.start >= end).then(|| span.end())).is_some()
}

pub fn write(trace: &Trace, checkpoint: &Checkpoint, file: &File) -> Result<()> {
    if !(are_in_order(checkpoint.mappings.iter().map(|mapping| mapping.span), ADDRESS_LIMIT)
        && are_in_order(checkpoint.pieces.iter().map(|(span, _)| *span), page::SIZE)
        && are_in_order(checkpoint.unknown.iter().copied(), ADDRESS_LIMIT))
    {
        return Err("the checkpoint of the host is damaged: its memory is out of order".into());
    }
    let unknown: SpanSet = checkpoint.unknown.iter().copied().collect();
    let (notes, segments) = (notes(trace, checkpoint, &unknown), segments(checkpoint, &unknown));
    let count = segments.len() as u64 + 1;
    let (section, sections) = (HEADER_LEN + count * SEGMENT_HEADER_LEN, u64::from(count >= PN_XNUM));
    let notes_at = section + sections * SECTION_HEADER_LEN;

    // 64 bits, little-endian, version 1; a core, for x86-64.
    let mut front = b"\x7fELF\x02\x01\x01".to_vec();
    put(
        &mut front,
        &[(0, 9), (4, 2), (62, 2), (1, 12), (HEADER_LEN, 8), (sections * section, 12), (HEADER_LEN, 2)],
    );
    put(
        &mut front,
        &[
            (SEGMENT_HEADER_LEN, 2),
            (count.min(PN_XNUM), 2),
            (sections * SECTION_HEADER_LEN, 2),
            (sections, 4),
        ],
    );
    put(&mut front, &[(PT_NOTE, 8), (notes_at, 24), (notes.len() as u64, 16), (4, 8)]);
    let mut offset = (notes_at + notes.len() as u64).next_multiple_of(PAGE);
    for segment @ &Segment { span, permissions, pieces } in &segments {
        put(&mut front, &[(PT_LOAD, 4), (permissions.into(), 4), (offset, 8), (span.start, 16)]);
        put(&mut front, &[(segment.stored_len(), 8), (span.len, 8), (PAGE, 8)]);
        for &(piece, id) in pieces {
            let bytes = trace.bytes(&Data::Chunks { len: piece.len, chunks: vec![id] })?;
            file.write_all_at(&bytes, offset + (piece.start - span.start))?;
        }
        offset += segment.stored_len();
    }
    if sections > 0 {
        put(&mut front, &[(0, 32), (1, 12), (count, 20)]);
    }
    front.extend(notes);
    file.write_all_at(&front, 0)?;
    Ok(file.set_len(offset)?)
}
