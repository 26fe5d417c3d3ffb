//! The values of secret variables reach no file unless the user asks for that.

use std::fs;

use rewarp_trace::{Data, Trace};
use serde_json::{Value, json};

use crate::support::*;

const TOKEN: &str = "QxZ7wKpL2vRt9YbN4mHs8JdF3gCe6AuW5oXi1kTq";
const PASSWORD: &str = "Vh7-rPw_Lk";
const COMMAND: &str = "./secrets password --token=$API_TOKEN";

fn recorded(options: &str) -> Folder {
    let folder = Folder::new();
    fs::copy(shared("secrets.cu", DEBUG), folder.path("secrets")).unwrap();
    fs::write(folder.path("password"), PASSWORD).unwrap();
    let run =
        folder.run(&format!("export API_TOKEN={TOKEN}; rewarp record {options} -o run.rwp {COMMAND}"), 0);
    assert_eq!(run.out, format!("token {TOKEN}, password {PASSWORD}\nit ends in QxZ"));
    folder
}

/// Whether they have the password, or any 15 characters of the token, narrow or wide.
fn leaks(bytes: &[u8]) -> bool {
    let text: String = bytes.iter().filter(|&&byte| byte != 0).map(|&byte| char::from(byte)).collect();
    text.contains(PASSWORD) || (0..=TOKEN.len() - 15).any(|at| text.contains(&TOKEN[at..at + 15]))
}

fn info(folder: &Folder, name: &str) -> Value {
    serde_json::from_str(&folder.run(&format!("rewarp info {name} --json"), 0).out).unwrap()
}

/// All pieces of all checkpoints of the host, in order.
fn host_memory(trace: &Trace) -> Vec<u8> {
    let pieces =
        (0..trace.host_checkpoints().len()).flat_map(|index| trace.host_checkpoint(index).unwrap().pieces);
    pieces
        .flat_map(|(span, id)| trace.bytes(&Data::Chunks { len: span.len, chunks: vec![id] }).unwrap())
        .collect()
}

#[test]
fn secrets_are_blanked_in_memory_output_and_the_command_line() {
    let (folder, stars) = (recorded(""), "*".repeat(TOKEN.len()));
    let memory = host_memory(&Trace::open(&folder.path("run.rwp")).unwrap());
    let whole_blanks = memory.split(|&byte| byte != b'*').filter(|run| run.len() == TOKEN.len()).count();
    assert!(!leaks(&memory) && whole_blanks >= TOKEN.len(), "{whole_blanks} copies are blanked whole");

    let log = folder.run("rewarp log run.rwp --json", 0).out;
    let entries: Vec<Value> = serde_json::from_str(&log).unwrap();
    let printed = entries
        .iter()
        .flat_map(|it| [&it["earlier_output"], &it["output"]])
        .filter_map(Value::as_array)
        .flatten();
    let text = |channel| -> String {
        printed.clone().filter(|it| it["channel"] == channel).map(|it| it["text"].as_str().unwrap()).collect()
    };
    assert_eq!(text("stdout"), format!("token {stars}, password **********\nit ends in QxZ"));
    assert_eq!(text("stderr"), stars);

    let info = info(&folder, "run.rwp");
    assert_eq!(info["program"]["command"][2], format!("--token={stars}"));
    assert!(info["blanked_secrets"].as_array().unwrap().contains(&json!("API_TOKEN")), "{info:#}");

    folder.run("rewarp core run.rwp -o core && rewarp report run.rwp -o page.html", 0);
    assert!(["core", "page.html"].iter().all(|name| !leaks(&fs::read(folder.path(name)).unwrap())));
    let gdb = folder.run("gdb -nx -batch secrets core -ex 'p copy' -ex 'p steps' -ex bt", 0).out;
    assert!(
        gdb.contains("'*' <repeats 40 times>") && gdb.contains("$2 = 1") && gdb.contains(" in main "),
        "{gdb}"
    );
    let again = folder.run(&format!("export API_TOKEN={TOKEN}; rewarp rerun run.rwp -- {COMMAND}"), 0);
    assert!(again.out.contains(TOKEN) && again.errors == TOKEN, "{again:#?}");
}

#[test]
fn secrets_are_kept_on_request() {
    let folder = recorded("--keep-secrets");
    let (info, trace) = (info(&folder, "run.rwp"), Trace::open(&folder.path("run.rwp")).unwrap());
    assert!(info["blanked_secrets"].is_null() && info["program"]["command"][2] == format!("--token={TOKEN}"));
    assert!(leaks(&host_memory(&trace)) && folder.run("rewarp log run.rwp", 0).out.contains(PASSWORD));
}

#[test]
fn save_leaves_host_memory_out_unless_asked() {
    let folder = recorded("--keep-secrets");
    let save = "rewarp debug run.rwp --batch -ex 'save bare.rwp' -ex 'save --with host-memory whole.rwp'";
    assert!(folder.run(save, 0).errors.contains("host memory is left out"));
    folder.run("rewarp core whole.rwp -o core && ! rewarp core bare.rwp -o core", 0);
    let [run, bare] = ["run.rwp", "bare.rwp"].map(|name| Trace::open(&folder.path(name)).unwrap());
    let chunks = run.host_checkpoint(0).unwrap().chunks();
    assert!(!chunks.is_empty() && chunks.iter().all(|&id| bare.chunk_size(id).is_err()));

    assert!(
        bare.saved_captures() == 1 && bare.catalog().hash_points.len() == run.catalog().hash_points.len()
    );
    assert_eq!(replay(&folder.path("bare.rwp")), replay(&folder.path("run.rwp")));
    folder.run(&format!("export API_TOKEN={TOKEN}; rewarp rerun bare.rwp -- {COMMAND}"), 0);
}
