fn main() {
    // The libraries built from facade.c depend on this one by that name.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,librewarp_standin_runtime.so");
}
