fn main() {
    // The shim exports the same names, and `cuGetProcAddress` must give this library's own functions.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic,-soname,libcuda.so.1");
}
