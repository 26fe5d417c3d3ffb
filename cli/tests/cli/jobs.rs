//! `info FOLDER` where earlier jobs have left traces.

use serde_json::{Value, json};

use crate::support::*;

/// The first to fail, and the files that are left over.
fn verdict(folder: &Folder) -> (Value, Vec<Value>) {
    let info: Value = serde_json::from_str(&folder.run("rewarp info . --json", 0).out).unwrap();
    let left_over = info["traces"].as_array().unwrap().iter().filter(|it| it["left_over"] == true);
    (info["failed_first"]["file"].clone(), left_over.map(|it| it["file"].clone()).collect())
}

#[test]
fn a_rank_of_an_earlier_larger_job_is_not_blamed() {
    let folder = Folder::new();
    let rank = |rank, of, program| format!("RANK={rank} WORLD_SIZE={of} rewarp record -o run.rwp {program}");
    folder.run(&([rank(0, 3, "./fail"), rank(1, 3, PASS), rank(2, 3, "./fail")].join(" & ") + " & wait"), 0);
    assert!(verdict(&folder).0.is_string() && verdict(&folder).1.is_empty());

    folder.run(&([rank(0, 2, PASS), rank(1, 2, PASS)].join(" & ") + " & wait"), 0);
    assert_eq!(
        verdict(&folder),
        (Value::Null, vec![json!("run.rank0.earlier-1.rwp"), json!("run.rank2.rwp")])
    );
    let text = folder.run("rewarp info .", 0).out;
    assert!(
        text.contains("rank 2 (run.rank2.rwp), left over from an earlier job: 4 launches; it met"),
        "{text}"
    );
    assert!(text.ends_with("none of the latest job is known to have failed\n"), "{text}");
}

#[test]
fn a_rank_that_never_reached_the_gpu_this_time_is_not_blamed() {
    let folder = Folder::new();
    let job = |first, second| {
        format!("WORLD_SIZE=2 rewarp record -o run.rwp sh -c 'RANK=0 {first}; RANK=1 {second}; true'")
    };
    folder.run(&job(PASS, "./fail"), 0);
    assert_eq!(verdict(&folder), (json!("run.rank1.rwp"), vec![]));
    folder.run(&job("./fail", "true"), 0);
    assert_eq!(verdict(&folder), (json!("run.rank0.rwp"), vec![json!("run.rank1.rwp")]));
}
