import json

import pytest
from conftest import REWARP, line_marked, run

import rewarp


def test_they_are_those_of_the_log(trace):
    entries = json.loads(run(REWARP, "log", trace.path, "--json").stdout)
    logged = [it for it in entries if it["kind"] == "launch"]
    assert len(logged) == len(trace.launches) == 3002
    for launch, entry in zip(trace.launches, logged, strict=True):
        assert (launch.number, [*launch.grid], [*launch.block]) == (
            entry["launch"],
            entry["grid"],
            entry["block"],
        )
        for name in ("kernel", "nth", "symbol", "shared_bytes", "stream", "place"):
            assert getattr(launch, name) == entry[name]
    assert list(reversed(trace.launches)) == list(trace.launches)[::-1]


def test_filters_and_slices_combine(trace):
    square = trace.launch("square#0")
    assert (square.number, square.label, square.grid) == (3000, "square#0", (2, 1, 1))
    for tests in [
        {"kernel": "long long*"},
        {"stream": square.stream},
        {"place": f".cu:{line_marked('LAUNCH')}"},
    ]:
        assert list(trace.launches.filter(**tests)) == [square]
    assert not trace.launches.filter(kernel="count").filter(kernel="square")
    assert not trace.launches.filter(nvtx="")
    late = trace.launches[2990:].filter(kernel="count")
    assert [it.nth for it in late[-2:]] == [2998, 2999] and late[0].number == 2990 and not late[10:]
    assert trace.launches[-1] == trace.launch("last") == trace.launch(3001)


def test_bisection_finds_the_first_with_few_questions(trace):
    counts = trace.launches.filter(kernel="count")
    for wanted in [1, 2, 1777, 3000, 3001]:
        asked = []

        def is_reached(launch, wanted=wanted, asked=asked):
            asked.append(launch)
            return launch.after.read("calls", "int32").array[0] >= wanted

        found = counts.bisect(is_reached)
        assert found == (counts[wanted - 1] if wanted <= 3000 else None) and len(asked) <= 12
    assert counts[:0].bisect(bool) is None


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (3002, "launches 0 to 3001"),
        (-1, "names no launch"),
        ("cube#0", "no kernel named"),
        ("fault", "faults"),
    ],
)
def test_a_wrong_name_says_why(trace, name, message):
    with pytest.raises(rewarp.LaunchError, match=message):
        trace.launch(name)


def test_a_launch_of_another_trace_is_not_taken_for_its_number(trace):
    with rewarp.open(trace.path) as other, pytest.raises(rewarp.LaunchError, match="another"):
        trace.debug(other.launches[0])
