//! Lays a checkpoint of the host out as Linux lays out an x86-64 core file.

use std::fs::File;
use std::os::unix::fs::FileExt;

use object::elf::{self, FileHeader64, Ident, ProgramHeader64, SectionHeader64};
use object::{LittleEndian as LE, U16, U32, U64, bytes_of};
use rewarp_trace::host::{Checkpoint, Mapping, Occasion, Thread};
use rewarp_trace::{ChunkId, Data, Span, SpanSet, Trace, page};

use crate::{Error, Result};

const PAGE: u64 = 4096;
const ADDRESS_LIMIT: u64 = 1 << 57;
/// Fewer zeros than this between two pieces are a hole in the file, which saves a segment.
const HOLE: u64 = 256 << 10;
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

fn put_note(out: &mut Vec<u8>, kind: elf::NoteType, body: &[u8]) {
    put(out, &[(5, 4), (body.len() as u64, 4), (kind.0.into(), 4)]);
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

fn notes(trace: &Trace, checkpoint: &Checkpoint, command: &str, unknown: &SpanSet) -> Vec<u8> {
    let (mut notes, recorded) = (Vec::new(), trace.catalog().program.as_ref());
    let signal = if let Occasion::Signal(signal) = checkpoint.occasion { Some(signal) } else { None };
    let (number, code, address) =
        signal.map_or((0, 0, 0), |it| (it.number as u64, it.code as u64, it.address));

    let mut process = Vec::new();
    put(&mut process, &[(0, 24), (recorded.map_or(0, |it| it.pid.into()), 16)]);
    let name = program(checkpoint).and_then(|path| path.rsplit(|&byte| byte == b'/').next());
    put_text(&mut process, name.unwrap_or_default(), 16);
    put_text(&mut process, command.as_bytes(), 80);
    put_note(&mut notes, elf::NT_PRPSINFO, &process);

    for (index, Thread { id, registers, float_registers }) in checkpoint.threads.iter().enumerate() {
        let (mut status, has_floats) = (Vec::new(), float_registers.len() == 512);
        put(&mut status, &[(number, 12), (number, 20), ((*id).into(), 80)]);
        status.extend(registers.map(u64::to_le_bytes).as_flattened());
        put(&mut status, &[(has_floats.into(), 8)]);
        put_note(&mut notes, elf::NT_PRSTATUS, &status);
        if index == 0 && signal.is_some() {
            let mut info = Vec::new();
            put(&mut info, &[(number, 8), (code & 0xffff_ffff, 8), (address, 112)]);
            put_note(&mut notes, elf::NT_SIGINFO, &info);
        }
        if has_floats {
            put_note(&mut notes, elf::NT_PRFPREG, float_registers);
        }
    }
    put_note(&mut notes, elf::NT_AUXV, &checkpoint.auxiliary_vector);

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
    put_note(&mut notes, elf::NT_FILE, &[files, places, paths].concat());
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

fn file_header(segments: u64, section_at: Option<u64>) -> FileHeader64<LE> {
    let size = |bytes: usize| U16::new(LE, bytes as u16);
    FileHeader64 {
        e_ident: Ident {
            magic: elf::ELFMAG,
            class: elf::ELFCLASS64,
            data: elf::ELFDATA2LSB,
            version: elf::EV_CURRENT,
            os_abi: elf::ELFOSABI_NONE,
            abi_version: 0,
            padding: [0; 7],
        },
        e_type: U16::new(LE, elf::ET_CORE),
        e_machine: U16::new(LE, elf::EM_X86_64),
        e_version: U32::new(LE, elf::EV_CURRENT.0.into()),
        e_entry: U64::default(),
        e_phoff: U64::new(LE, size_of::<FileHeader64<LE>>() as u64),
        e_shoff: U64::new(LE, section_at.unwrap_or(0)),
        e_flags: U32::default(),
        e_ehsize: size(size_of::<FileHeader64<LE>>()),
        e_phentsize: size(size_of::<ProgramHeader64<LE>>()),
        e_phnum: U16::new(LE, segments.min(elf::PN_XNUM.into()) as u16),
        e_shentsize: size(section_at.map_or(0, |_| size_of::<SectionHeader64<LE>>())),
        e_shnum: U16::new(LE, section_at.is_some().into()),
        e_shstrndx: U16::default(),
    }
}

/// `stored` is its place in the file.
fn segment_header(
    kind: elf::ProgramType,
    permissions: u8,
    stored: Span,
    memory: Span,
    align: u64,
) -> ProgramHeader64<LE> {
    ProgramHeader64 {
        p_type: U32::new(LE, kind),
        p_flags: U32::new(LE, elf::ProgramFlags(permissions.into())),
        p_offset: U64::new(LE, stored.start),
        p_vaddr: U64::new(LE, memory.start),
        p_paddr: U64::default(),
        p_filesz: U64::new(LE, stored.len),
        p_memsz: U64::new(LE, memory.len),
        p_align: U64::new(LE, align),
    }
}

/// Where the file's header has no room for the number of segments, that of an empty section gives it.
fn counting_section(segments: u32) -> SectionHeader64<LE> {
    SectionHeader64 {
        sh_name: U32::default(),
        sh_type: U32::new(LE, elf::SHT_NULL),
        sh_flags: U64::default(),
        sh_addr: U64::default(),
        sh_offset: U64::default(),
        sh_size: U64::new(LE, 1),
        sh_link: U32::default(),
        sh_info: U32::new(LE, segments),
        sh_addralign: U64::default(),
        sh_entsize: U64::default(),
    }
}

/// A debugger prints `command` as it is.
pub fn write(trace: &Trace, checkpoint: &Checkpoint, command: &str, file: &File) -> Result<()> {
    if !(are_in_order(checkpoint.mappings.iter().map(|mapping| mapping.span), ADDRESS_LIMIT)
        && are_in_order(checkpoint.pieces.iter().map(|(span, _)| *span), page::SIZE)
        && are_in_order(checkpoint.unknown.iter().copied(), ADDRESS_LIMIT))
    {
        return Err(Error::DamagedCheckpoint);
    }
    let unknown: SpanSet = checkpoint.unknown.iter().copied().collect();
    let (notes, segments) = (notes(trace, checkpoint, command, &unknown), segments(checkpoint, &unknown));
    let count = segments.len() as u64 + 1;
    let section_at =
        (size_of::<FileHeader64<LE>>() + count as usize * size_of::<ProgramHeader64<LE>>()) as u64;
    let section = (count >= elf::PN_XNUM.into()).then(|| counting_section(count as u32));
    let notes_at = section_at + section.as_ref().map_or(0, size_of_val) as u64;

    let mut front = bytes_of(&file_header(count, section.map(|_| section_at))).to_vec();
    let stored = Span::new(notes_at, notes.len() as u64);
    front.extend(bytes_of(&segment_header(elf::PT_NOTE, 0, stored, Span::new(0, 0), 4)));
    let mut offset = stored.end().next_multiple_of(PAGE);
    for segment @ &Segment { span, permissions, pieces } in &segments {
        let stored = Span::new(offset, segment.stored_len());
        front.extend(bytes_of(&segment_header(elf::PT_LOAD, permissions, stored, span, PAGE)));
        for &(piece, id) in pieces {
            let bytes = trace.bytes(&Data::Chunks { len: piece.len, chunks: vec![id] })?;
            file.write_all_at(&bytes, offset + (piece.start - span.start))?;
        }
        offset += segment.stored_len();
    }
    front.extend(section.iter().flat_map(bytes_of));
    front.extend(notes);
    file.write_all_at(&front, 0)?;
    Ok(file.set_len(offset)?)
}
