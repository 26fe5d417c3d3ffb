fn main() {
    // The address of a hook must be the shim's own, even if the program defines the same name.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
}
