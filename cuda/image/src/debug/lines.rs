//! Line tables, with NVIDIA's extension for inlined calls.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use gimli::{AttributeValue, DebugLine, DebugLineOffset, LineInstruction, LineRow, Reader as _};

use super::sections::{Reader, Sections};
use super::{CodeContext, Error, InlinedCall};

/// Its operands: the row of the call, counting from 1 in the sequence (0 for none), and the callee's name.
const INLINED_CALL: gimli::DwLne = gimli::DwLne(0x90);
const FUNCTION_NAME: gimli::DwLne = gimli::DwLne(0x91);
const MAX_INLINING: usize = 256;
pub(super) const EMBEDDED_TEXT: &str = ".nv_debug_ptx_txt";
/// How nvcc's labels of basic blocks begin.
pub(super) const BLOCK_LABEL: &str = "$L__BB";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceFile {
    pub path: String,
    /// In bytes, when it was compiled.
    pub size: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Line {
    /// Index into [`super::DebugInfo::files`].
    pub file: usize,
    /// From 1.
    pub number: u32,
}

impl SourceFile {
    pub fn name(&self) -> &str {
        self.path.rsplit(['/', '\\']).next().unwrap_or_default()
    }

    /// Whether it is a header of CUDA, of Kokkos or of the system. Only the path can tell: the toolkit that built the
    /// image need not be on this machine.
    pub fn is_toolkit(&self) -> bool {
        const ROOTS: [&str; 4] = ["/bin/..", "/bin/../", "-linux", "/usr"];
        const HEADERS: [&str; 17] = [
            "cccl/",
            "cooperative_groups",
            "crt/",
            "cub/",
            "cuda/",
            "cuda_awbarrier",
            "cuda_bf16.",
            "cuda_fp",
            "cuda_pipeline",
            "device_atomic_functions.",
            "sm_20_",
            "sm_3",
            "sm_6",
            "surface_",
            "texture_",
            "thrust/",
            "vector_functions.",
        ];
        let under_include = self.path.split_once("/include/").is_some_and(|(root, header)| {
            ROOTS.iter().any(|end| root.ends_with(end))
                || HEADERS.iter().any(|start| header.starts_with(start))
        });
        under_include || is_kokkos(&self.path) || self.name().starts_with("__nv_")
    }
}

/// Whether it is a file of Kokkos's own, or of a library that Kokkos brings.
pub fn is_kokkos(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    ["Kokkos_", "KokkosExp_"].iter().any(|start| name.starts_with(start))
        || ["/desul/", "/experimental/__p"].iter().any(|folder| path.contains(folder))
}

#[derive(Debug, Default)]
pub(super) struct Lines {
    pub files: Vec<SourceFile>,
    file_indices: HashMap<String, usize>,
    /// By the offset of a line program, what its file numbers stand for.
    numbering: HashMap<(usize, u64), usize>,
    sites: Vec<Site>,
    rows: HashMap<String, Vec<Row>>,
    /// By container, the offsets from which [`super::DebugInfo::is_line_inherited`] does or does not hold.
    pub inherited: HashMap<String, BTreeMap<u32, bool>>,
}

/// A line, and the inlined call that it is part of.
#[derive(Debug)]
struct Site {
    line: Line,
    call: Option<Call>,
}

/// The callee, and the earlier site that calls it.
type Call = (Arc<str>, usize);

/// It holds up to the next row.
#[derive(Clone, Copy, Debug)]
pub(super) struct Row {
    pub offset: u32,
    pub site: Option<usize>,
}

impl Lines {
    pub fn read(sections: &Sections, ptx_lines: &PtxLines) -> Result<Self, Error> {
        let mut lines = Lines { inherited: ptx_lines.inherited(sections), ..Lines::default() };
        for_each_program(sections.reader(".debug_line"), |program| lines.read_program(sections, program))?;
        // A function that ptxas supplies follows the kernel's last row without a row of its own.
        for (container, offset) in sections.inner_functions.iter().filter_map(|&entry| sections.locate(entry))
        {
            if let Some(rows) = lines.rows.get_mut(container)
                && let Err(index) = rows.binary_search_by_key(&offset, |row| row.offset)
            {
                rows.insert(index, Row { offset, site: None });
            }
        }
        Ok(lines)
    }

    fn read_program(&mut self, sections: &Sections, program: Program) -> Result<(), Error> {
        let header = program.header().clone();
        for (number, SourceFile { path, size }) in (1..).zip(files_of(&header)) {
            self.declare_file(header.offset().0, number, path, size);
        }
        let names_start = names_start(sections.reader(".debug_line"), &header).unwrap_or(0);
        let (mut sequence, mut caller, mut callee) = (Vec::new(), 0, Arc::<str>::from(""));
        for_each_event(program, |event| {
            match event {
                Event::Extension(code @ (INLINED_CALL | FUNCTION_NAME), mut operands) => {
                    if code == INLINED_CALL {
                        caller = operands.read_uleb128()? as usize;
                    }
                    let name = sections.string(operands.read_uleb128()?.saturating_add(names_start));
                    callee = name.unwrap_or_default().into();
                }
                Event::Extension(..) => {}
                Event::Row(row) if row.end_sequence() => (sequence, caller) = (Vec::new(), 0),
                Event::Row(row) => {
                    let call = caller.checked_sub(1).and_then(|index| *sequence.get(index)?);
                    let line =
                        self.line(header.offset().0, row.file_index(), row.line().map_or(0, u64::from));
                    let site = sections.locate(row.address()).zip(line).map(|((container, offset), line)| {
                        self.push(container, offset, line, call.map(|site| (callee.clone(), site)))
                    });
                    sequence.push(site);
                }
            }
            Ok(())
        })
    }

    pub fn declare_file(&mut self, program: usize, number: u64, path: String, size: Option<u64>) {
        let index = *self.file_indices.entry(path.clone()).or_insert(self.files.len());
        if index == self.files.len() {
            self.files.push(SourceFile { path, size });
        }
        self.numbering.insert((program, number), index);
    }

    /// `None` for line 0, which marks code that belongs to no line; such code joins the line before it.
    pub fn line(&self, program: usize, file: u64, number: u64) -> Option<Line> {
        let number = u32::try_from(number).ok().filter(|&number| number > 0)?;
        Some(Line { file: *self.numbering.get(&(program, file))?, number })
    }

    /// Adds a row, which replaces one at the same offset, and returns its site.
    pub fn push(&mut self, container: &str, offset: u32, line: Line, call: Option<Call>) -> usize {
        let site = self.sites.len();
        self.sites.push(Site { line, call });
        let rows = self.rows.entry(container.to_owned()).or_default();
        let row = Row { offset, site: Some(site) };
        match rows.binary_search_by_key(&offset, |row| row.offset) {
            Ok(index) => rows[index] = row,
            Err(index) => rows.insert(index, row),
        }
        site
    }

    pub fn all(&self) -> impl Iterator<Item = Line> {
        self.sites.iter().map(|site| site.line)
    }

    pub fn starts(&self) -> impl Iterator<Item = (&str, u32)> {
        self.rows.iter().flat_map(|(container, rows)| rows.iter().map(|row| (container.as_str(), row.offset)))
    }

    pub fn rows(&self, container: &str) -> &[Row] {
        self.rows.get(container).map_or(&[], Vec::as_slice)
    }

    /// Where the row that holds this offset begins, and its site.
    fn row(&self, container: &str, offset: u32) -> Option<(u32, &Site)> {
        let rows = self.rows(container);
        let row = rows[..rows.partition_point(|row| row.offset <= offset)].last()?;
        Some((row.offset, &self.sites[row.site?]))
    }

    /// Where the row just before this offset begins, and its line.
    pub fn row_before(&self, container: &str, offset: u32) -> Option<(u32, Line)> {
        self.row(container, offset.checked_sub(1)?).map(|(start, site)| (start, site.line))
    }

    pub fn places(&self, container: &str, offset: u32) -> Vec<CodeContext> {
        let Some((_, innermost)) = self.row(container, offset) else { return vec![CodeContext::default()] };
        let sites = std::iter::successors(Some(innermost), |site| Some(&self.sites[site.call.as_ref()?.1]));
        let places = sites.take(MAX_INLINING).map(|site| CodeContext {
            inlined: site.call.as_ref().map(|(function, caller)| InlinedCall {
                function: function.clone(),
                at: Some(self.sites[*caller].line),
                scope: None,
            }),
            line: Some(site.line),
            scopes: Vec::new(),
        });
        let mut places: Vec<_> = places.collect();
        places.reverse();
        places
    }
}

/// From machine code to the PTX that the cubin carries.
#[derive(Default)]
pub(super) struct PtxLines {
    /// By container, the offsets at which its code moves to another line of the text.
    pub rows: HashMap<String, Vec<(u32, u32)>>,
    /// By container, the section that has its text. A linked cubin has several.
    texts: HashMap<String, String>,
}

impl PtxLines {
    pub fn read(sections: &Sections) -> Result<Self, Error> {
        let mut all = PtxLines::default();
        for_each_program(sections.reader(".nv_debug_line_sass"), |program| {
            let file = program.header().file_names().first().map(|file| inline_text(Some(file.path_name())));
            let text = file.unwrap_or(EMBEDDED_TEXT.to_owned());
            for_each_event(program, |event| {
                if let Event::Row(row) = event
                    && !row.end_sequence()
                    && let Some(((container, offset), line)) = sections.locate(row.address()).zip(row.line())
                {
                    let rows = all.rows.entry(container.to_owned()).or_insert_with(|| {
                        all.texts.insert(container.to_owned(), text.clone());
                        Vec::new()
                    });
                    rows.push((offset, line.get() as u32));
                }
                Ok(())
            })
        })?;
        Ok(all)
    }

    fn inherited(&self, sections: &Sections) -> HashMap<String, BTreeMap<u32, bool>> {
        let mut by_text = HashMap::new();
        let containers = self.texts.iter().filter(|_| !sections.reader(".debug_info").is_empty());
        let changes = containers.map(|(container, text)| {
            let flags: &Vec<_> = by_text
                .entry(text)
                .or_insert_with(|| inheriting_lines(&sections.reader(text).to_string_lossy()));
            let inherits = |&(offset, line): &(u32, u32)| (offset, flags.get(line as usize) == Some(&true));
            (container.clone(), self.rows[container].iter().map(inherits).collect())
        });
        changes.collect()
    }

    pub fn line(&self, container: &str, offset: u32) -> Option<u32> {
        let rows = self.rows.get(container)?;
        rows[..rows.partition_point(|&(start, _)| start <= offset)].last().map(|&(_, line)| line)
    }
}

/// By line of an embedded text, from 1. Each `.loc` left a blank line, so a block's label with none after it
/// had no `.loc`. The head of a loop has none either, but there the line above is really its own.
fn inheriting_lines(text: &str) -> Vec<bool> {
    let lines = || text.split(['\0', '\n']);
    let (mut defined, mut loop_heads) = (HashSet::new(), HashSet::new());
    for line in lines() {
        defined.extend(line.strip_suffix(':'));
        let target = line.strip_suffix(';').and_then(|line| line.rsplit(['\t', ' ']).next());
        loop_heads.extend(target.filter(|target| defined.contains(target)));
    }
    let flags = lines().scan(false, |inherits, line| {
        *inherits = match line.strip_suffix(':').filter(|label| label.starts_with(BLOCK_LABEL)) {
            Some(label) => !loop_heads.contains(label),
            None => *inherits && !line.is_empty(),
        };
        Some(*inherits)
    });
    [false].into_iter().chain(flags).collect()
}

/// Those of every program in `.debug_line`.
pub(super) fn files(section: Reader) -> Result<Vec<SourceFile>, Error> {
    let mut files = Vec::new();
    for_each_program(section, |program| {
        files.extend(files_of(program.header()));
        Ok(())
    })?;
    Ok(files)
}

fn files_of(header: &gimli::LineProgramHeader<Reader>) -> impl Iterator<Item = SourceFile> {
    header.file_names().iter().map(|file| {
        let (folder, name) = (inline_text(file.directory(header)), inline_text(Some(file.path_name())));
        SourceFile { path: path_of(&folder, &name), size: Some(file.size()).filter(|&size| size > 0) }
    })
}

/// ptxas keeps the escapes that PTX has for bytes beyond ASCII, and takes their backslashes for separators. So a
/// name with such a letter is split inside its last one.
fn path_of(folder: &str, name: &str) -> String {
    let joined = |separator: &str| {
        let text =
            if folder.is_empty() || name.starts_with('/') { name } else { &[folder, name].join(separator) };
        let (mut rest, mut bytes) = (text.as_bytes(), Vec::new());
        while let Some(&first) = rest.first() {
            let (byte, len) = crate::ptx::escape(rest).unwrap_or((first, 1));
            bytes.push(byte);
            rest = &rest[len..];
        }
        String::from_utf8(bytes)
    };
    let path = joined("/").or_else(|error| joined("\\").or(Err(error)));
    path.unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned())
}

fn inline_text(value: Option<AttributeValue<Reader>>) -> String {
    match value {
        Some(AttributeValue::String(text)) => text.to_string_lossy().into_owned(),
        _ => String::new(),
    }
}

type Program<'a> = gimli::IncompleteLineProgram<Reader<'a>>;

enum Event<'a> {
    Row(LineRow),
    Extension(gimli::DwLne, Reader<'a>),
}

/// `-lineinfo` builds have no units that would point at the programs.
fn for_each_program<'a>(
    section: Reader<'a>,
    mut visit: impl FnMut(Program<'a>) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut offset = 0;
    while offset < section.len() {
        let program = DebugLine::from(section).program(DebugLineOffset(offset), 8, None, None)?;
        offset +=
            usize::from(program.header().format().initial_length_size()) + program.header().unit_length();
        visit(program)?;
    }
    Ok(())
}

fn for_each_event<'a>(
    mut program: Program<'a>,
    mut visit: impl FnMut(Event<'a>) -> Result<(), Error>,
) -> Result<(), Error> {
    let (mut instructions, mut row) = (program.header().instructions(), LineRow::new(program.header()));
    while let Some(instruction) = instructions.next_instruction(program.header())? {
        if let LineInstruction::UnknownExtended(code, operands) = instruction {
            visit(Event::Extension(code, operands))?;
        } else if row.execute(instruction, &mut program)? {
            visit(Event::Row(row))?;
            row.reset(program.header());
        }
    }
    Ok(())
}

/// A header with inlined calls ends in an extra word: where in `.debug_str` its names count from.
fn names_start(section: Reader, header: &gimli::LineProgramHeader<Reader>) -> Option<u64> {
    let AttributeValue::String(last_name) = header.file_names().last()?.path_name() else { return None };
    let mut rest =
        section.range(last_name.offset_from(section)..header.raw_program_buf().offset_from(section));
    rest.read_null_terminated_slice().ok()?;
    // The file's folder, time and size, then the zero that ends the list.
    (0..4).try_for_each(|_| rest.read_uleb128().map(drop)).ok()?;
    rest.read_u32().ok().map(u64::from)
}
