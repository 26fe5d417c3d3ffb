//! `explain FOLDER`, on emulated ranks.

use serde_json::{Value, json};

use crate::support::*;

const SOURCE: &str = include_str!("../../../tests/programs/job.cu");

fn line_of(mark: &str) -> usize {
    1 + SOURCE.lines().position(|it| it.ends_with(mark)).unwrap()
}

/// Started as mpirun would.
fn job(ranks: u32, arguments: &str) -> Folder {
    let folder = Folder::new();
    std::os::unix::fs::symlink(shared("job.cu", &[OPTIMISED, &["-g"]].concat()), folder.path("job")).unwrap();
    let script =
        format!("for r in $(seq 0 {}); do OMPI_COMM_WORLD_RANK=$r ./job {arguments} & done; wait", ranks - 1);
    let options = if ranks > 4 { "--no-host-memory" } else { "" };
    folder
        .run(&format!("OMPI_COMM_WORLD_SIZE={ranks} rewarp record {options} -o run.rwp sh -c '{script}'"), 0);
    folder
}

fn explained(folder: &Folder) -> Value {
    folder.run("rewarp explain . --json", 0).json()
}

#[track_caller]
fn assert_made_in_rank_2(found: &Value, way: &str) {
    let hops = found["hops"].as_array().unwrap().iter().map(|it| json!([it["rank"], it["way"]["kind"]]));
    assert_eq!(Value::from_iter(hops), json!([[1, way], [2, way]]), "{found:#}");
    let (place, first) = (&found["made_in"]["place"], &found["failed_first"]["rank"]);
    assert_eq!(
        json!([first, found["made_in"]["rank"], place["label"], place["thread"], place["line"]]),
        json!([0, 2, "react#3", [37, 0, 0], line_of("MAKES IT")])
    );
}

#[test]
fn a_nan_is_followed_into_the_rank_that_made_it() {
    for (mode, way) in
        [("pageable", "message"), ("pinned", "message"), ("shared", "shared"), ("collective", "collective")]
    {
        assert_made_in_rank_2(&explained(&job(4, &format!("{mode} 2"))), way);
    }
}

#[test]
fn of_64_ranks_only_those_on_the_way_are_searched() {
    let folder = job(64, "pageable 2");
    let found = explained(&folder);
    assert_made_in_rank_2(&found, "message");
    assert_eq!(json!([found["searched"], found["replayed"]]), json!([[1, 2], [1, 2]]));
    assert_in_order(
        &folder.run("rewarp explain .", 0).out,
        &[
            "rank 0 (run.rank0.rwp) failed first",
            "the NaN was made in rank 2, at",
            &format!("job.cu:{}", line_of("MAKES IT")),
            "In rank 0:",
            "It is inferred to come from rank 1: it copied the same 128 bytes to its host",
        ],
    );
}

#[test]
fn a_nan_of_the_failing_ranks_own_leads_to_no_other() {
    let found = explained(&job(2, "pageable 0"));
    assert_eq!(json!([found["hops"], found["explanation"]["made"]]), json!([[], true]), "{found:#}");
}

#[test]
fn a_rank_that_skips_a_collective_is_named() {
    let found = explained(&job(4, "skipping 2"));
    let skipped = json!([{ "place": format!("job.cu:{}", line_of("REDUCES")), "fewest": 13, "most": 14 }]);
    let collective = &found["collectives"][0];
    assert_eq!(
        json!([
            collective["label"],
            collective["entered"],
            collective["never_entered"],
            collective["skipped"]
        ]),
        json!(["ncclDevKernel_AllReduce#13", [0, 1, 3], [2], skipped]),
        "{found:#}"
    );
    let waiting =
        json!({ "call": "MPI_Barrier", "place": format!("job.cu:{}", line_of("WAITS")), "ranks": [0, 1, 3] });
    assert_eq!(found["mpi_calls"], json!([waiting, { "call": null, "place": null, "ranks": [2] }]));
}
