//! Reads scopes, variables and types from `.debug_info`.
#![allow(non_upper_case_globals, reason = "gimli spells its constants as DWARF does")]

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use gimli::constants::*;
use gimli::{AttributeValue, Reader as _};

use super::lines::Lines;
use super::location::{self, class};
use super::names::{self, short_name};
use super::scopes::{Scope, Scopes};
use super::sections::{Reader, Sections};
use super::{
    Encoding, Enumeration, Error, InlinedCall, Location, Member, Pointer, Record, RecordId, Scalar, ScopeId,
    Type, Variable, Window,
};

/// It bounds the recursion over types, here and in every user of them.
const MAX_TYPE_DEPTH: u32 = 64;
const NAMED_TYPES: [DwTag; 6] = [
    DW_TAG_base_type,
    DW_TAG_class_type,
    DW_TAG_enumeration_type,
    DW_TAG_structure_type,
    DW_TAG_typedef,
    DW_TAG_union_type,
];

type Entry<'a> = gimli::DebuggingInformationEntry<Reader<'a>>;

/// The container of an entry's code, and its offsets there.
type Code<'a> = (&'a str, Vec<Range<u32>>);

pub(super) fn read(sections: &Sections, lines: &Lines) -> Result<Scopes, Error> {
    let dwarf = gimli::Dwarf::load(|id| Ok::<_, Error>(sections.reader(id.name())))?;
    let mut scopes = Scopes::default();
    let mut headers = dwarf.units();
    while let Some(header) = headers.next()? {
        // `gimli::Unit` would insist on a line program, which PTX does not have.
        let abbreviations = dwarf.abbreviations(&header)?;
        let mut cursor = header.entries(&abbreviations);
        let mut tree = Tree { sections, entries: Vec::new(), children: Vec::new(), parents: Vec::new() };
        let mut path = Vec::new();
        while let Some(entry) = cursor.next_dfs()? {
            path.truncate(entry.depth().max(0) as usize);
            path.push(tree.push(entry.clone(), path.last().copied()));
        }
        let mut unit =
            Unit { tree: &tree, lines, scopes: &mut scopes, types: HashMap::new(), unread: Vec::new() };
        unit.read()?;
    }
    scopes.adopt_leading_calls(lines);
    Ok(scopes)
}

/// The entries of a unit, in order; an entry is known by its index.
struct Tree<'a> {
    sections: &'a Sections,
    entries: Vec<Entry<'a>>,
    children: Vec<Vec<usize>>,
    parents: Vec<Option<usize>>,
}

impl<'a> Tree<'a> {
    fn push(&mut self, entry: Entry<'a>, parent: Option<usize>) -> usize {
        let index = self.entries.len();
        self.entries.push(entry);
        self.children.push(Vec::new());
        self.parents.push(parent);
        parent.into_iter().for_each(|parent| self.children[parent].push(index));
        index
    }

    fn tag(&self, entry: usize) -> DwTag {
        self.entries[entry].tag()
    }

    fn children(&self, entry: usize, tag: DwTag) -> impl Iterator<Item = usize> {
        self.children[entry].iter().copied().filter(move |&child| self.tag(child) == tag)
    }

    fn own(&self, entry: usize, name: DwAt) -> Option<AttributeValue<Reader<'a>>> {
        self.entries[entry].attr_value_raw(name)
    }

    /// An attribute of the entry, or of the declaration that it completes.
    fn attribute(&self, entry: usize, name: DwAt) -> Option<AttributeValue<Reader<'a>>> {
        let origins = std::iter::successors(Some(entry), |&entry| {
            self.target(self.own(entry, DW_AT_abstract_origin).or(self.own(entry, DW_AT_specification))?)
        });
        origins.take(4).find_map(|entry| self.own(entry, name))
    }

    fn target(&self, reference: AttributeValue<Reader<'a>>) -> Option<usize> {
        let AttributeValue::UnitRef(offset) = reference else { return None };
        self.entries.binary_search_by_key(&offset, Entry::offset).ok()
    }

    fn type_entry(&self, entry: usize) -> Option<usize> {
        self.target(self.attribute(entry, DW_AT_type)?)
    }

    fn number(&self, entry: usize, name: DwAt) -> Option<u64> {
        let value = self.attribute(entry, name)?;
        value.udata_value().or(value.offset_value().map(|offset| offset as u64))
    }

    fn constant(&self, entry: usize) -> Option<i128> {
        match self.attribute(entry, DW_AT_const_value)? {
            AttributeValue::Block(bytes) if bytes.len() <= 16 => {
                Some(bytes.iter().rfold(0, |high, &byte| high << 8 | i128::from(byte)))
            }
            value => value.udata_value().map(i128::from).or(value.sdata_value().map(i128::from)),
        }
    }

    fn text(&self, entry: usize, name: DwAt) -> Option<String> {
        match self.attribute(entry, name)? {
            AttributeValue::String(text) => Some(text.to_string_lossy().into_owned()),
            AttributeValue::DebugStrRef(offset) => self.sections.string(offset.0 as u64),
            _ => None,
        }
    }

    fn symbol(&self, entry: usize) -> String {
        let names = [DW_AT_MIPS_linkage_name, DW_AT_linkage_name, DW_AT_name];
        names.into_iter().find_map(|name| self.text(entry, name)).unwrap_or_default()
    }

    fn code(&self, entry: usize) -> Result<Option<Code<'a>>, Error> {
        let mut pairs = Vec::new();
        if let Some(AttributeValue::Addr(low)) = self.own(entry, DW_AT_low_pc) {
            pairs.extend(match self.own(entry, DW_AT_high_pc) {
                Some(AttributeValue::Addr(high)) => Some((low, high)),
                size => size.and_then(|size| size.udata_value()).map(|size| (low, low.wrapping_add(size))),
            });
        } else if let Some(offset) = self.number(entry, DW_AT_ranges) {
            let mut list = self.list(".debug_ranges", offset)?;
            while let Some(pair) = address_pair(&mut list)? {
                pairs.push(pair);
            }
        }
        let container = pairs.first().and_then(|&(low, _)| self.sections.locate(low));
        let ranges = pairs.into_iter().map(|(low, high)| low as u32..high as u32);
        Ok(container.map(|(container, _)| (container, ranges.collect())))
    }

    fn list(&self, section: &str, offset: u64) -> Result<Reader<'a>, Error> {
        let mut list = self.sections.reader(section);
        list.skip(offset as usize)?;
        Ok(list)
    }
}

/// The next pair of a DWARF 2 list. NVIDIA's are absolute, with no base address.
fn address_pair(list: &mut Reader) -> Result<Option<(u64, u64)>, Error> {
    Ok(Some((list.read_u64()?, list.read_u64()?)).filter(|&pair| pair != (0, 0)))
}

struct Unit<'a> {
    tree: &'a Tree<'a>,
    lines: &'a Lines,
    scopes: &'a mut Scopes,
    /// By entry, each with how deeply it nests.
    types: HashMap<usize, (Type, u32)>,
    /// Records whose members are still to be read. Putting that off is what ends cycles of pointers.
    unread: Vec<(usize, RecordId)>,
}

impl Unit<'_> {
    fn read(&mut self) -> Result<(), Error> {
        #[derive(Clone, Copy)]
        enum Owner {
            Module,
            Scope(ScopeId),
            Nothing,
        }
        let tree = self.tree;
        let (mut owners, mut statics) = (Vec::with_capacity(tree.entries.len()), Vec::new());
        for entry in 0..tree.entries.len() {
            let outer = tree.parents[entry].map_or(Owner::Module, |parent| owners[parent]);
            let inner = match (tree.tag(entry), outer) {
                (DW_TAG_compile_unit | DW_TAG_namespace, _) => outer,
                (DW_TAG_subprogram, _) => self.scope(entry, None)?.map_or(Owner::Nothing, Owner::Scope),
                (DW_TAG_lexical_block, Owner::Scope(parent)) => {
                    self.scope(entry, Some(parent))?.map_or(outer, Owner::Scope)
                }
                (DW_TAG_inlined_subroutine, Owner::Scope(parent)) => {
                    self.scope(entry, Some(parent))?.map_or(Owner::Nothing, Owner::Scope)
                }
                (DW_TAG_variable, Owner::Module) => {
                    let (mut variable, symbol) = (self.variable(entry)?, tree.symbol(entry));
                    if let Some(variable) = &mut variable
                        && let Some(function) = names::function_around(&symbol, &variable.name)
                    {
                        statics.push((function, variable.clone()));
                        variable.name = short_name(&symbol);
                    }
                    self.scopes.module_variables.extend(variable);
                    Owner::Nothing
                }
                (DW_TAG_variable | DW_TAG_formal_parameter, Owner::Scope(scope)) => {
                    let variable = self.variable(entry)?;
                    self.scopes.all[scope.0].variables.extend(variable);
                    Owner::Nothing
                }
                _ => Owner::Nothing,
            };
            owners.push(inner);
            if NAMED_TYPES.contains(&tree.tag(entry))
                && tree.own(entry, DW_AT_declaration).is_none()
                && let Some(name) = tree.text(entry, DW_AT_name)
            {
                let ty = self.type_at(entry, 0).0;
                self.scopes.named_types.push((names::type_name(&name), ty));
            }
        }
        // nvcc puts the static and `__shared__` variables of a function that it does not inline outside it.
        for (function, variable) in statics {
            if let Some(scope) = self.scopes.function(&function) {
                self.scopes.all[scope.0].variables.push(variable);
            }
        }
        while let Some((entry, id)) = self.unread.pop() {
            let members = tree.children[entry].iter().filter_map(|&child| self.member(child)).collect();
            self.scopes.records[id.0] = Record { members, is_union: tree.tag(entry) == DW_TAG_union_type };
        }
        Ok(())
    }

    fn scope(&mut self, entry: usize, parent: Option<ScopeId>) -> Result<Option<ScopeId>, Error> {
        let tree = self.tree;
        let Some((container, ranges)) = tree.code(entry)? else { return Ok(None) };
        let id = ScopeId(self.scopes.all.len());
        let inlined = (tree.tag(entry) == DW_TAG_inlined_subroutine).then(|| {
            let program = tree.number(0, DW_AT_stmt_list).unwrap_or(0) as usize;
            let call = tree.number(entry, DW_AT_call_file).zip(tree.number(entry, DW_AT_call_line));
            let at = call.and_then(|(file, line)| self.lines.line(program, file, line));
            InlinedCall { function: tree.symbol(entry).into(), at, scope: Some(id) }
        });
        match parent {
            Some(parent) => self.scopes.all[parent.0].children.push(id),
            None => drop(self.scopes.functions.entry(container.to_owned()).or_insert(id)),
        }
        let returns = self.type_of(entry, 0).0;
        self.scopes.all.push(Scope {
            container: container.to_owned(),
            function: (tree.tag(entry) != DW_TAG_lexical_block).then(|| tree.symbol(entry)),
            ranges,
            inlined,
            variables: Vec::new(),
            returns,
            parent,
            children: Vec::new(),
        });
        Ok(Some(id))
    }

    fn variable(&mut self, entry: usize) -> Result<Option<Variable>, Error> {
        let tree = self.tree;
        let Some(name) = tree.text(entry, DW_AT_name) else { return Ok(None) };
        let class = tree.number(entry, DW_AT_address_class).unwrap_or(0);
        let context = location::Context { sections: tree.sections, class, symbol: &tree.symbol(entry) };
        let mut locations = Vec::new();
        if let Some(expression) =
            tree.attribute(entry, DW_AT_location).and_then(|value| value.exprloc_value())
        {
            let location = context.decode(expression.0);
            if let Location::Parameter(_) = location {
                let start = expression.0.offset_from(tree.sections.reader(".debug_info"));
                self.scopes.parameter_fields.push(start + 1);
            }
            locations.push((0..u32::MAX, location));
        } else if let Some(offset) = tree.number(entry, DW_AT_location) {
            let mut list = tree.list(".debug_loc", offset)?;
            while let Some((low, high)) = address_pair(&mut list)? {
                let len = list.read_u16()?;
                locations.push((low as u32..high as u32, context.decode(list.split(len.into())?)));
            }
        } else if let Some(constant) = tree.constant(entry) {
            locations.push((0..u32::MAX, Location::Constant(constant)));
        }
        let parameter = tree.tag(entry) == DW_TAG_formal_parameter;
        Ok(Some(Variable { name: short_name(&name), ty: self.type_of(entry, 0).0, parameter, locations }))
    }

    fn member(&mut self, entry: usize) -> Option<Member> {
        let tree = self.tree;
        if !matches!(tree.tag(entry), DW_TAG_member | DW_TAG_inheritance)
            || tree.own(entry, DW_AT_declaration).is_some()
        {
            return None;
        }
        let offset = match tree.own(entry, DW_AT_data_member_location) {
            Some(AttributeValue::Block(mut expression)) => {
                expression.read_u8().ok().filter(|&operation| DwOp(operation) == DW_OP_plus_uconst)?;
                expression.read_uleb128().ok()?
            }
            value => value.map_or(Some(0), |value| value.udata_value())?,
        };
        let ty = self.type_of(entry, 0).0;
        let bits = tree.number(entry, DW_AT_bit_size).and_then(|width| {
            // DWARF 2 counts from the most significant bit.
            let storage = tree.number(entry, DW_AT_byte_size).unwrap_or(ty.size()).checked_mul(8)?;
            let lowest = storage.checked_sub(tree.number(entry, DW_AT_bit_offset)?)?.checked_sub(width)?;
            (storage <= 128).then_some((lowest as u32, width as u32))
        });
        // nvcc turns a base class into a member named `__b_` and the class.
        let name = tree.text(entry, DW_AT_name).filter(|name| !name.is_empty() && !name.starts_with("__b_"));
        Some(Member { name, ty, offset, bits })
    }

    /// The type that an entry refers to, and how deeply it nests.
    fn type_of(&mut self, user: usize, depth: u32) -> (Type, u32) {
        let entry = self.tree.type_entry(user).filter(|_| depth < MAX_TYPE_DEPTH);
        entry.map_or((Type::Void, 0), |entry| self.type_at(entry, depth))
    }

    fn type_at(&mut self, entry: usize, depth: u32) -> (Type, u32) {
        if !self.types.contains_key(&entry) {
            let (ty, nesting) = self.read_type(entry, depth + 1);
            self.types.insert(entry, if nesting < MAX_TYPE_DEPTH { (ty, nesting) } else { (Type::Void, 0) });
        }
        self.types[&entry].clone()
    }

    fn read_type(&mut self, entry: usize, depth: u32) -> (Type, u32) {
        let tree = self.tree;
        let name = names::type_name(&tree.text(entry, DW_AT_name).unwrap_or_default());
        let size = tree.number(entry, DW_AT_byte_size).unwrap_or(0);
        let scalar =
            |encoding| Scalar { name: name.as_str().into(), encoding, size: size.clamp(1, 16) as u8 };
        let (inner, mut nesting) = self.type_of(entry, depth);
        let ty = match tree.tag(entry) {
            DW_TAG_base_type if size == 0 => Type::Void,
            DW_TAG_base_type => {
                Type::Scalar(scalar(match DwAte(tree.number(entry, DW_AT_encoding).unwrap_or(0) as u8) {
                    DW_ATE_boolean => Encoding::Boolean,
                    DW_ATE_signed | DW_ATE_signed_char => Encoding::Signed,
                    DW_ATE_float => Encoding::Float,
                    _ => Encoding::Unsigned,
                }))
            }
            DW_TAG_enumeration_type => {
                let read = |it| Some((short_name(&tree.text(it, DW_AT_name)?), tree.constant(it)?));
                let enumerators: Vec<_> = tree.children(entry, DW_TAG_enumerator).filter_map(read).collect();
                let signed = enumerators.iter().any(|&(_, value)| value < 0);
                let scalar = scalar(if signed { Encoding::Signed } else { Encoding::Unsigned });
                let enumeration = Arc::new(Enumeration { scalar, enumerators });
                Type::Enumeration(self.scopes.enumerations.push_mut(enumeration).clone())
            }
            tag @ (DW_TAG_pointer_type | DW_TAG_reference_type | DW_TAG_rvalue_reference_type) => {
                let window = match tree.number(entry, DW_AT_address_class) {
                    Some(class::SHARED) => Window::Shared,
                    Some(class::LOCAL) => Window::Local,
                    _ => Window::Generic,
                };
                let to_const =
                    tree.type_entry(entry).is_some_and(|target| tree.tag(target) == DW_TAG_const_type);
                let reference = tag != DW_TAG_pointer_type;
                nesting += 1;
                Type::Pointer(Arc::new(Pointer { target: inner, to_const, reference, window }))
            }
            DW_TAG_array_type => {
                let bounds: Vec<_> = tree.children(entry, DW_TAG_subrange_type).take(32).collect();
                nesting += bounds.len() as u32;
                bounds.into_iter().rev().fold(inner, |element, bound| {
                    let after_last = tree.number(bound, DW_AT_upper_bound).map(|last| last.wrapping_add(1));
                    let count = tree.number(bound, DW_AT_count).or(after_last).unwrap_or(0);
                    Type::Array { element: Arc::new(element), count }
                })
            }
            DW_TAG_structure_type if name == "__half" && size == 2 => Type::Scalar(scalar(Encoding::Float)),
            DW_TAG_structure_type if name == "__nv_bfloat16" && size == 2 => {
                Type::Scalar(scalar(Encoding::BrainFloat))
            }
            DW_TAG_structure_type | DW_TAG_class_type | DW_TAG_union_type => {
                let id = RecordId(self.scopes.records.len());
                self.scopes.records.push(Record::default());
                self.unread.push((entry, id));
                Type::Record { id, name: name.into(), size }
            }
            DW_TAG_subroutine_type | DW_TAG_ptr_to_member_type => Type::Void,
            _ => inner,
        };
        (ty, nesting)
    }
}
