//! What goes wrong, and what is said about it. `tests/conformance` checks the error codes against a GPU.

use rewarp_emulator::{Ending, Error, Launch, Options, Probe};
use rewarp_trace::history::{Cause, End, Offender};

use crate::rig::{OUT, Rig, index, last_text, line, probing};

pub fn fault(ending: Ending) -> (u32, Vec<Offender>) {
    let Ending::Faulted { code, offenders, .. } = ending else { panic!("{ending:?} is no fault") };
    (code, offenders)
}

#[test]
fn every_failed_assertion_is_reported() {
    for rig in Rig::each_build("language.cu") {
        let (report, text) = rig.listen("asserting", [3, 64], probing(1));
        let (code, offenders) = fault(report.ending);
        let places: Vec<_> = offenders.iter().map(|offender| (offender.block.x, offender.thread.x)).collect();
        assert_eq!((code, places), (710, vec![(0, 7), (0, 57), (1, 43), (2, 29)]));
        let words =
            "void asserting(int *): block: [1,0,0], thread: [43,0,0] Assertion `RANK % 50 != 7` failed.";
        assert!(text.lines().count() == 4 && text.lines().nth(2).unwrap().ends_with(words), "{text}");

        let history = report.history.unwrap();
        let [offender, held, blocked] = [43, 44, 0].map(|rank| &history.threads[rank]);
        assert_eq!(
            [&offender.end, &held.end, &blocked.end],
            [&End::Faulted(Cause::Assert), &End::Killed, &End::Killed]
        );
        assert!(last_text(&history, offender).contains("__assertfail"));
        assert!(last_text(&history, blocked).starts_with("bar"));
    }
}

#[test]
fn waiting_for_an_offender_does_not_hang() {
    for rig in Rig::each_build("cooperation.cu") {
        let (code, offenders) =
            fault(rig.launch("waiting_for_an_offender", [2, 32], &[OUT], probing(0)).ending);
        assert_eq!((code, offenders.len(), offenders[0].thread), (700, 1, index(3)));
    }
}

#[test]
fn endless_recursion_faults() {
    for rig in Rig::each_build("language.cu") {
        let (code, offenders) = fault(rig.launch("overflowing", [1, 1], &[OUT], Options::default()).ending);
        assert_eq!((code, &offenders[0].cause), (700, &Cause::Other("stack overflow".into())));
    }
}

#[test]
fn the_list_of_offenders_is_bounded() {
    let rig = Rig::from_text(".entry k() { trap; }");
    let Ending::Faulted { offenders, offender_count, .. } =
        rig.launch("k", [100, 256], &[], Options::default()).ending
    else {
        panic!("it must trap")
    };
    assert_eq!((offenders.len(), offender_count, offenders[4095].block), (4096, 25_600, index(15)));
}

#[test]
fn an_unknown_instruction_fails_only_when_reached() {
    let rig = Rig::from_text(
        ".entry k(.param .u32 reach) { .reg .b32 r; .reg .pred p; ld.param.u32 r, [reach]; setp.ne.u32 p, r, 0;
         @p wgmma.fence.sync.aligned; }",
    );
    let run = |reach: u32| {
        let launch = Launch {
            grid: line(1),
            block: line(1),
            shared_bytes: 0,
            parameters: &reach.to_le_bytes(),
            cooperative: false,
        };
        rig.kernel("k").run(&launch, &Options::default())
    };
    assert_eq!(run(0).unwrap().ending, Ending::Finished);
    assert_eq!(
        run(1).unwrap_err().to_string(),
        "kernel \"k\" reached \"@p wgmma.fence.sync.aligned\" at PTX line 5, which the emulator cannot run"
    );
}

#[test]
fn launches_that_a_gpu_refuses_are_refused() {
    let kernel = Rig::from_text(".entry k(.param .u32 a) .maxntid 64 { }").kernel("k");
    let good =
        Launch { grid: line(1), block: line(64), shared_bytes: 0, parameters: &[0; 4], cooperative: false };
    assert!(kernel.check(&good).is_ok());
    for bad in [
        Launch { grid: line(0), ..good },
        Launch { block: line(65), ..good },
        Launch { shared_bytes: 1 << 20, ..good },
        Launch { parameters: &[], ..good },
    ] {
        assert!(matches!(kernel.run(&bad, &Options::default()), Err(Error::InvalidLaunch { .. })), "{bad:?}");
    }
    assert!(matches!(kernel.run(&good, &probing(1)), Err(Error::InvalidLaunch { .. })));
}

#[test]
fn a_log_keeps_to_its_budget() {
    let [rig, _] = Rig::each_build("cooperation.cu");
    let threads = |warp, budget| {
        let options = Options { probe: Some(Probe { block: index(0), warp, budget }), ..Options::default() };
        rig.launch("racing", [1, 64], &[OUT], options).history.unwrap().threads
    };
    let (whole, cut, one_warp) = (threads(None, 1 << 30), threads(None, 100_000), threads(Some(1), 1 << 30));
    assert!(
        cut.iter()
            .zip(&whole)
            .all(|(cut, whole)| cut.end == End::LogFull && whole.steps.starts_with(&cut.steps))
    );
    assert!(
        (50_000..110_000).contains(&cut.iter().map(|t| 4 * (t.steps.len() + t.values.len())).sum::<usize>())
    );
    assert!(one_warp[..32].iter().all(|thread| thread.steps.is_empty()) && one_warp[32..] == whole[32..]);
}
