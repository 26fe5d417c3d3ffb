//! Follows the pointers among a call's arguments.

/// Reads an argument, or a result that the driver has stored.
pub unsafe fn read<T: Copy>(pointer: *const T) -> T {
    pointer.read_unaligned()
}

/// Stores a result in the driver's place, if the program asked for it.
pub unsafe fn answer<T>(pointer: *mut T, value: T) {
    if !pointer.is_null() {
        pointer.write_unaligned(value)
    }
}

pub unsafe fn slice<'a, T>(first: *const T, len: usize) -> &'a [T] {
    if first.is_null() { &[] } else { std::slice::from_raw_parts(first, len) }
}

pub unsafe fn c_str<'a>(text: *const std::ffi::c_char) -> &'a std::ffi::CStr {
    std::ffi::CStr::from_ptr(text)
}

/// A result that the program may not have asked for.
pub unsafe fn stored<T: Copy + Default>(pointer: *const T) -> T {
    if pointer.is_null() { T::default() } else { read(pointer) }
}
