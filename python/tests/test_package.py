"""The package as a whole: its manual, its types, and where it is installed."""

import doctest
import json
import sys
import zlib
from pathlib import Path

from conftest import CHECKOUT, FOLDER, REWARP, recording, run

import rewarp

MANUAL = CHECKOUT / "docs/reference/python.md"


def test_it_is_the_installed_one():
    assert Path(rewarp.__file__).is_relative_to(sys.prefix)
    assert run(REWARP, "--version").stdout.split() == ["rewarp", rewarp.__version__]


def test_the_manual_runs(tmp_path, monkeypatch):
    (tmp_path / "run.rwp").symlink_to(recording("nan_masked_softmax", status=1))
    monkeypatch.chdir(tmp_path)
    failed, tried = doctest.testfile(str(MANUAL), module_relative=False)
    assert failed == 0 and tried > 10


def test_the_manual_passes_mypy_and_a_mistake_does_not(tmp_path):
    examples = doctest.DocTestParser().get_examples(MANUAL.read_text())
    (tmp_path / "manual.py").write_text("".join(it.source for it in examples))
    (tmp_path / "mistake.py").write_text("import rewarp\nrewarp.open('a').launches[0].number + 'b'\n")
    found = run(sys.executable, "-m", "mypy", "--strict", ".", cwd=tmp_path, status=1).stdout.splitlines()
    assert len(found) == 2 and found[0].startswith("mistake.py:2: error: Unsupported operand"), found


def test_the_stub_agrees_with_the_native_module(tmp_path):
    run(sys.executable, "-m", "mypy.stubtest", "rewarp._native", cwd=tmp_path)


def test_it_finds_its_command_when_installed_in_a_folder(tmp_path):
    install = ["install", "--no-deps", "--no-index", "--find-links", FOLDER, "--target", "there", "rewarp"]
    run(sys.executable, "-m", "pip", *install, cwd=tmp_path)
    script = "import rewarp._program as it; print(it.find())"
    found = run(sys.executable, "-c", script, PYTHONPATH=str(tmp_path / "there")).stdout
    assert found == f"{tmp_path}/there/bin/rewarp\n"


def test_a_snapshot_does_nothing_and_loads_nothing_without_the_recorder():
    script = "import sys, rewarp; print(rewarp.snapshot(), 'numpy' in sys.modules)"
    assert run(sys.executable, "-c", script).stdout == "False False\n"


def test_a_snapshot_keeps_what_would_otherwise_be_lost(tmp_path):
    path, program = tmp_path / "run.rwp", CHECKOUT / "tests/programs/own_snapshot.py"
    record = [REWARP, "record", "--device", "cpu", "-o", path]
    printed = run(*record, "--", sys.executable, program, REWARP_EMULATED_ORDER="7").stdout
    early, kept, digest = printed.split()
    assert (early, kept) == ("False", "True")
    (trigger,) = json.loads(run(REWARP, "info", path, "--json").stdout)["triggers"]
    assert (trigger["cause"], trigger["after_launches"]) == ("snapshot", 40) and trigger["tail"], trigger
    with rewarp.open(path) as trace:
        launch = trace.launch(39)
        sums = launch.before.read(launch.pointers[0])
        assert sums.trust.is_exact and str(zlib.crc32(sums.array)) == digest
