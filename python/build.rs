fn main() {
    // The interpreter has its own functions, so they stay undefined even where the wheel's build forbids that.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,undefs");
    println!("cargo::rerun-if-changed=build.rs");
}
