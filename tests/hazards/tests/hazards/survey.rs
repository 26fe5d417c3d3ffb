//! The program, on a library built from the sample.

use std::path::Path;
use std::process::Command;

use rewarp_toolkit::{build, program};

use crate::SOURCE;

/// Its exit status, and all that it prints.
fn survey(results: &Path, arguments: &[&Path]) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rewarp-hazards"));
    let output = command.arg("--results").arg(results).args(arguments).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn a_survey_counts_each_kernel_once_and_goes_on_where_it_stopped() {
    let folder = tempfile::tempdir().unwrap();
    let [results, first, second] = ["results", "first.so", "second.so"].map(|name| folder.path().join(name));
    let library = build(&program(SOURCE), &["-shared", "-Xcompiler=-fPIC", "-arch=sm_80"]);
    for copy in [&first, &second] {
        std::fs::copy(&library, copy).unwrap();
    }
    let (status, totals) = survey(&results, &[&first, &second]);
    assert_eq!((status, totals.matches("       6 passed\n").count()), (0, 2), "{totals}");
    assert!(totals.contains("first.so, sm_80: 6 kernels in 1 cubins; 6 have new code"), "{totals}");
    assert!(totals.contains("second.so, sm_80: 6 kernels in 1 cubins; 0 have new code"), "{totals}");

    let lines = std::fs::read_to_string(&results).unwrap();
    std::fs::write(&results, lines.split_inclusive('\n').take(2).collect::<String>()).unwrap();
    assert!(survey(&results, &[]).1.contains("2 kernels"));
    assert_eq!(survey(&results, &[&first, &second]), (0, totals));

    let (status, message) = survey(&results, &[Path::new("--sm=75"), &first]);
    assert!(status == 2 && message.contains("first.so: it has no machine code for sm_75"), "{message}");
}
