//! Command files and options as people really write them.

use std::fs;

use crate::support::*;

#[test]
fn a_command_file_works_however_it_was_saved() {
    let folder = Folder::new();
    fs::copy(fixture("device_assert-debug"), folder.path("run.rwp")).unwrap();
    let clean =
        "set timeout 30 s\ntbreak check_sorted\ncommands\nprint '#'\nend\nprint blockIdx.x\nprint 6 * 7\n";
    let commented = clean.replace('\n', "  # it's a note\n");
    let wide: Vec<_> = format!("\u{feff}{}", clean.replace('\n', "\r\n"))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let run = |bytes: &[u8], option: &str| {
        fs::write(folder.path("steps"), bytes).unwrap();
        folder.run(&format!("rewarp debug run.rwp {option} steps"), 0)
    };
    let expected = run(clean.as_bytes(), "--batch -x").out;
    assert!(expected.ends_with("$1 = 2\n$2 = 42\n"), "{expected}");
    for text in [clean.replace('\n', "\r"), commented.replace('\n', "\r"), commented] {
        assert_eq!(run(text.as_bytes(), "--batch -x").out, expected, "{text:?}");
        assert_eq!(run(text.as_bytes(), "<").out, expected, "{text:?}");
    }
    assert_eq!(run(&wide, "--batch -x").out, expected);
}

#[test]
fn times_take_units_and_an_ambiguous_one_is_explained() {
    let folder = Folder::new();
    for (value, reading) in [("20m", "is taken as 20 minutes"), ("20M", "is taken as 20 MiB"), ("20min", "")]
    {
        let run = folder.run(&format!("rewarp record --timeout 10min --keep-last {value} {PASS}"), 0);
        assert!(
            run.errors.contains(reading) && run.errors.contains("taken") != reading.is_empty(),
            "{run:#?}"
        );
    }
    folder.run("rewarp replay pass.rwp --timeout 30s && rewarp races pass.rwp --time 2min", 0);
    let run = folder.run("rewarp debug pass.rwp --timeout 1.5h --batch -ex 'show timeout'", 0);
    assert!(run.out.contains("timeout 5400 "), "{run:#?}");
    assert!(folder.run("rewarp record --timeout 50ms sleep 60", 124).errors.contains("killed after 50ms"));
}

#[test]
fn a_missing_temporary_folder_is_named() {
    let line = "rewarp record --device cpu -o run.rwp ./fail; TMPDIR=/no/folder rewarp replay run.rwp";
    let run = Folder::new().run(line, 2);
    assert!(run.errors.contains("/no/folder (TMPDIR)"), "{run:#?}");
}
