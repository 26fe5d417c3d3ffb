//! The `rewarp` command.

fn main() -> std::process::ExitCode {
    rewarp::main()
}
