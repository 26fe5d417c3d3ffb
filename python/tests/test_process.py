"""Living in someone else's process: signals, threads, forks, files and progress."""

import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import recording, run

import rewarp
from rewarp import _progress


def children():
    return [pid for task in Path("/proc/self/task").glob("*/children") for pid in task.read_text().split()]


def calls_after(trace, launch):
    return trace.launch(launch).after.read("calls", "int32").array[0]


def test_ctrl_c_stops_a_call_that_shows_progress_and_the_trace_goes_on(trace, monkeypatch, capsys):
    assert calls_after(trace, 5) == 6
    # A stopped worker makes the call last until it is interrupted.
    (worker,) = children()
    os.kill(int(worker), signal.SIGSTOP)
    monkeypatch.setattr(_progress, "IN_A_LOG", (0.0, 0.0))
    state, write = trace.launch(2000).after, sys.stderr.write

    def write_and_interrupt(text):
        write(text)
        if text.startswith("rewarp: read: 1 s"):
            os.kill(os.getpid(), signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sys.stderr, "write", write_and_interrupt)
        state.read("calls")
    signal.signal(signal.SIGINT, handler)
    assert "rewarp: read: 0 s\n" in capsys.readouterr().err
    assert calls_after(trace, 2000) == 2001 and worker not in children()


def test_any_thread_may_use_it(trace):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda it: calls_after(trace, it), range(0, 40, 5))) == list(range(1, 41, 5))
        pool.submit(trace.close).result()
    assert not children()
    with pytest.raises(rewarp.Error, match="has been closed"):
        trace.launch(0)


def test_a_launch_keeps_its_trace_open_and_no_longer():
    launch = rewarp.open(recording("typed_buffers")).launch(1)
    assert launch.after.read("calls").array[0] == 2 and children()
    del launch
    assert not children()


def test_a_fork_is_told_and_an_exit_leaves_no_files(tmp_path):
    script = """if True:
        import os, sys, rewarp
        state = rewarp.open(sys.argv[1]).launch(1).after
        state.read("calls")
        if os.fork() == 0:
            try:
                state.read("calls")
            except rewarp.Error as error:
                sys.exit(print(error))
        os.wait()
        print(state.read("calls").array[0], len(os.listdir(os.environ["TMPDIR"])))
    """
    printed = run(sys.executable, "-c", script, recording("typed_buffers"), TMPDIR=str(tmp_path)).stdout
    assert printed == "the trace was opened before a fork; open it again in this process\n2 1\n"
    assert not list(tmp_path.iterdir())


def test_it_keeps_its_file_when_another_takes_the_name(tmp_path):
    path = shutil.copy(recording("typed_buffers"), tmp_path / "run.rwp")
    with rewarp.open(path) as trace:
        os.remove(path)
        shutil.copy(recording("short_memcpy", status=1), path)
        assert calls_after(trace, 7) == 8 and trace.check(0).findings == 0


def test_bad_files_and_settings_say_why(tmp_path):
    whole, path = recording("typed_buffers").read_bytes(), tmp_path / "run.rwp"
    with pytest.raises(rewarp.TraceError, match="cannot open .*run.rwp"):
        rewarp.open(path)
    path.write_text("some text that is long enough to be a header")
    with pytest.raises(rewarp.TraceError, match="not a rewarp trace"):
        rewarp.open(path)
    path.write_bytes(whole[:-3])
    with pytest.warns(rewarp.RewarpWarning, match="using the part before|incomplete"):
        rewarp.open(path).close()
    for settings in [{"device": "tpu"}, {"timeout": -1}, {"timeout": float("nan")}]:
        with pytest.raises(ValueError, match="not"):
            rewarp.open(path, **settings)
    with rewarp.open(recording("typed_buffers"), device="gpu") as trace, pytest.raises(rewarp.ReplayError):
        calls_after(trace, 0)
