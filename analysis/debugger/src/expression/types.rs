//! Types as C writes them. C's and CUDA's own are known with no debug information.

use std::sync::Arc;

use rewarp_image::debug::{DebugInfo, Encoding, Pointer, ScopeId, Type, Window};

use super::lookup::{integer, name_len, nearest};
use crate::error::{Error, Result};
use crate::values::value::array_of;

const IGNORED_WORDS: [&str; 9] =
    ["const", "volatile", "restrict", "__restrict__", "struct", "class", "union", "enum", "typename"];
const INTEGER_WORDS: [&str; 7] = ["signed", "unsigned", "char", "short", "int", "long", "__int128"];
/// As cuda-gdb has them.
const SPACES: [(&str, Window); 5] = [
    ("@shared", Window::Shared),
    ("@local", Window::Local),
    ("@global", Window::Generic),
    ("@generic", Window::Generic),
    ("@constant", Window::Generic),
];
/// It bounds the recursion over a type.
const MAX_DECLARATORS: usize = 16;

/// The type that the text begins with, and the rest of the text. It is an error if its name may mean several types in
/// these scopes.
pub(crate) fn parse_type<'a>(
    text: &'a str,
    info: &DebugInfo,
    scopes: &[ScopeId],
) -> Option<(Result<Type>, &'a str)> {
    let (mut rest, mut window) = (text.trim_start(), Window::Generic);
    let (mut integer_words, mut named, mut to_const) = (Vec::new(), None, false);
    loop {
        let (word, after) = rest.split_at(with_arguments(rest, name_len(rest)));
        if let Some((after, space)) =
            SPACES.iter().find_map(|(name, space)| Some((rest.strip_prefix(name)?, space)))
        {
            (rest, window) = (after.trim_start(), *space);
            continue;
        }
        match word {
            "" => break,
            _ if IGNORED_WORDS.contains(&word) => to_const |= word == "const",
            _ if named.is_some() => return None,
            _ if INTEGER_WORDS.contains(&word) => integer_words.push(word),
            _ if integer_words.is_empty() => named = Some(find_type(word, info, scopes)?),
            _ => return None,
        }
        rest = after.trim_start();
    }
    let (mut ty, ambiguity) = match named.or_else(|| integer_of(&integer_words).map(Ok))? {
        Ok(ty) => (ty, None),
        Err(error) => (Type::Void, Some(error)),
    };
    let mut point = |target, reference| {
        let (to_const, window) =
            (std::mem::take(&mut to_const), std::mem::replace(&mut window, Window::Generic));
        Type::Pointer(Arc::new(Pointer { target, to_const, reference, window }))
    };
    for _ in 0..MAX_DECLARATORS {
        let Some(after) = rest.strip_prefix(['*', '&']) else { break };
        ty = point(ty, rest.starts_with('&'));
        rest = after.trim_start();
        while let (word, after) = rest.split_at(name_len(rest))
            && IGNORED_WORDS.contains(&word)
        {
            rest = after.trim_start();
        }
    }
    let to_array = rest.strip_prefix("(*)").map(str::trim_start);
    let (mut rest, mut counts) = (to_array.unwrap_or(rest), Vec::new());
    while let Some((count, after)) = rest.strip_prefix('[').and_then(|rest| rest.split_once(']'))
        && counts.len() < MAX_DECLARATORS
    {
        counts.push(integer(count.trim())?);
        rest = after.trim_start();
    }
    let ty = counts.into_iter().rfold(ty, array_of);
    Some((ambiguity.map_or(Ok(if to_array.is_some() { point(ty, false) } else { ty }), Err), rest))
}

/// The length of a name with the template arguments that follow it.
fn with_arguments(text: &str, name_len: usize) -> usize {
    if name_len == 0 || !text[name_len..].starts_with('<') {
        return name_len;
    }
    let mut depth = 0;
    let close = text[name_len..].find(|sign| {
        depth += i32::from(sign == '<') - i32::from(sign == '>');
        depth == 0
    });
    close.map_or(name_len, |close| name_len + close + 1)
}

fn integer_of(words: &[&str]) -> Option<Type> {
    let sizes = [("char", 1), ("short", 2), ("long", 8), ("__int128", 16)];
    let size = sizes.iter().find(|(word, _)| words.contains(word)).map_or(4, |&(_, size)| size);
    let encoding = if words.contains(&"unsigned") { Encoding::Unsigned } else { Encoding::Signed };
    (!words.is_empty()).then(|| Type::scalar(&words.join(" "), encoding, size))
}

fn find_type(name: &str, info: &DebugInfo, scopes: &[ScopeId]) -> Option<Result<Type>> {
    // nvcc gives most records no namespace, so the frame's own variables tell best which is meant.
    let mut own =
        scopes.iter().flat_map(|&scope| info.variables(scope)).map(|variable| core_of(&variable.ty));
    let is_named = |ty: &&Type| matches!(ty, Type::Record { name: known, .. } if **known == *name);
    if let Some(first) = own.find(is_named)
        && own.filter(is_named).all(|other| is_like(first, other, info))
    {
        return Some(Ok(first.clone()));
    }
    let wanted = name.replace(' ', "");
    let spelled = info.named_types().iter().map(|(known, ty)| (known.replace(' ', ""), ty));
    let found = nearest(&wanted, (info, scopes), spelled, |ty| ty.size() > 0, |a, b| is_like(a, b, info));
    let built_in = built_in(name.trim_start_matches("std::")).map(Ok);
    match found {
        Ok(Some(ty)) => Some(Ok(ty.clone())),
        Ok(None) => built_in,
        Err(error) => built_in.or(Some(Err(error))),
    }
}

/// What a type points at or holds, in the end.
fn core_of(mut ty: &Type) -> &Type {
    loop {
        ty = match ty {
            Type::Pointer(pointer) => &pointer.target,
            Type::Array { element, .. } => element,
            _ => return ty,
        };
    }
}

/// Each unit of a linked image has records of its own.
fn is_like(one: &Type, other: &Type, info: &DebugInfo) -> bool {
    match (one, other) {
        (Type::Scalar(one), Type::Scalar(other)) => (one.encoding, one.size) == (other.encoding, other.size),
        _ => one == other || one.size() == other.size() && definition(one, info) == definition(other, info),
    }
}

fn built_in(name: &str) -> Option<Type> {
    let (encoding, size) = match name {
        "void" => return Some(Type::Void),
        "dim3" | "uint3" => return Some(Type::uint3()),
        "bool" => (Encoding::Boolean, 1),
        "half" | "__half" | "c10::Half" => (Encoding::Float, 2),
        "bf16" | "nv_bfloat16" | "__nv_bfloat16" | "c10::BFloat16" => (Encoding::BrainFloat, 2),
        "float" => (Encoding::Float, 4),
        "double" => (Encoding::Float, 8),
        "int8_t" | "char" => (Encoding::Signed, 1),
        "int16_t" | "short" => (Encoding::Signed, 2),
        "int32_t" | "int" => (Encoding::Signed, 4),
        "int64_t" | "intptr_t" | "ptrdiff_t" | "long" | "longlong" => (Encoding::Signed, 8),
        "uint8_t" | "uchar" => (Encoding::Unsigned, 1),
        "uint16_t" | "ushort" => (Encoding::Unsigned, 2),
        "uint32_t" | "uint" => (Encoding::Unsigned, 4),
        "uint64_t" | "uintptr_t" | "size_t" | "ulong" | "ulonglong" => (Encoding::Unsigned, 8),
        _ => {
            let element = name.strip_suffix(['1', '2', '3', '4'])?;
            let is_scalar = !element.ends_with(['1', '2', '3', '4']);
            let count = name[element.len()..].parse().ok().filter(|_| is_scalar)?;
            return Some(array_of(built_in(element)?, count));
        }
    };
    Some(Type::scalar(name, encoding, size))
}

/// A record means something only in the image that describes it. This is its namesake in another.
pub(super) fn translate(ty: &Type, info: &DebugInfo) -> Result<Type> {
    Ok(match ty {
        Type::Record { name, size, .. } if *ty != Type::uint3() => {
            let mut all = info.named_types().iter();
            let same = all.find(|(known, ty)| **known == **name && ty.size() == *size);
            same.ok_or_else(|| Error::NoSuchType(name.to_string()))?.1.clone()
        }
        Type::Array { element, count } => array_of(translate(element, info)?, *count),
        Type::Pointer(pointer) => Type::Pointer(Arc::new(Pointer {
            target: translate(&pointer.target, info).unwrap_or(Type::Void),
            ..**pointer
        })),
        _ => ty.clone(),
    })
}

/// The lines of a type's name, with the members or enumerators of what it is, points at or holds.
pub(crate) fn definition(ty: &Type, info: &DebugInfo) -> Vec<String> {
    let core = core_of(ty);
    let (whole, name) = (ty.to_string(), core.to_string());
    let (before, after) = whole.split_once(&name).unwrap_or_default();
    match core {
        Type::Enumeration(enumeration) => {
            let all: Vec<_> =
                enumeration.enumerators.iter().map(|(name, value)| format!("{name} = {value}")).collect();
            vec![format!("{before}enum {name} {{{}}}{after}", all.join(", "))]
        }
        Type::Record { id, .. } => {
            let record = info.record(*id);
            let (bases, own): (Vec<_>, Vec<_>) = record.members.iter().partition(|it| it.name.is_none());
            let bases: Vec<_> = bases.iter().map(|base| base.ty.to_string()).collect();
            let bases = if bases.is_empty() { String::new() } else { format!(" : {}", bases.join(", ")) };
            let members = own.iter().map(|member| match member.bits {
                Some((_, width)) => format!("    {} : {width};", member.declaration()),
                None => format!("    {};", member.declaration()),
            });
            let head =
                format!("{before}{} {name}{bases} {{", if record.is_union { "union" } else { "struct" });
            [head].into_iter().chain(members).chain([format!("}}{after}")]).collect()
        }
        _ => vec![whole],
    }
}
