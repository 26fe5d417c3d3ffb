import json

import pytest
from conftest import REWARP, recording, run

import rewarp


def test_explain_is_the_commands_answer():
    path = recording("growth", "launches", "3", status=1)
    with rewarp.open(path) as trace:
        why = trace.explain()
        assert f"{why}\n" == run(REWARP, "explain", path).stdout
        assert why.report == json.loads(run(REWARP, "explain", path, "--json").stdout)
        assert (why.failure, why.launch, why.place.label, why.caution) == (
            "illegal_access",
            4,
            "use_index#0",
            None,
        )
        store = next(it for it in why.chain if it.action == "stores")
        assert (store.value, store.address) == ("2000000000 (0x77359400)", trace.launch(0).pointers[0])
        assert trace.debug().where().reason == "fault"
        assert trace.debug(store.place).where().label == "set_index#0"


def test_check_finds_an_unwritten_read():
    path = recording("short_memcpy", status=1)
    with rewarp.open(path) as trace:
        checked = trace.check()
        assert f"{checked}\n" == run(REWARP, "check", path, status=1).stdout
        (defect,) = checked.defects
        assert (checked.findings, defect.kind, defect.place.thread) == (1, "unwritten_read", (64, 0, 0))
        assert defect.address == trace.launch(0).pointers[1] + 512
        assert trace.debug(defect.place).evaluate("i").number == 64
        assert trace.explain(318.75).chain[0].value == "318.75"
        with pytest.raises(rewarp.Error, match="12345 is in none"):
            trace.explain(12345)
        with pytest.raises(ValueError, match="not a number"):
            trace.explain("many")


def test_a_good_run_has_no_failure(trace):
    why, checked = trace.explain(), trace.check("square#0")
    assert (why.failure, why.place, why.chain) == (None, None, ())
    assert (checked.findings, checked.examined) == (0, 1) and "not looked for" in str(checked)


def test_diff_is_the_commands_answer():
    paths = [recording("growth", "launches", count, status=1) for count in "35"]
    with rewarp.open(paths[0]) as short, rewarp.open(paths[1]) as long:
        found = short.diff(long)
        assert f"{found}\n" == run(REWARP, "diff", *paths).stdout
        assert found.parting is None and found.report["unpaired_calls"] == {"a": 0, "b": 2}
        with pytest.raises(ValueError, match="tolerance"):
            short.diff(long, tolerance=-1)


def test_diff_leads_to_the_step_that_differs():
    paths = [recording("two_runs", "simulate", *options) for options in [(), ("moved", "byte")]]
    with rewarp.open(paths[0]) as a, rewarp.open(paths[1]) as b:
        assert a.diff(a).parting is None
        parting = a.diff(b).parting
        assert (parting.reason, parting.launches) == ("input", (15, 15))
        assert [it.value for it in parting.steps] == ["5", "5.5"]
        assert b.debug(parting.steps[1].place).where().thread == (77, 0, 0)
