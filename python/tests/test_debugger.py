import pytest
from conftest import line_marked

import rewarp


def test_it_steps_both_ways_and_evaluates(trace):
    debugger = trace.debug("square#0")
    start = debugger.focus(block=1, thread=(3, 0))
    number = debugger.break_at(line_marked("PRODUCT"), "left == 27")
    hit = debugger.resume()
    assert (hit.reason, hit.breakpoint, hit.block, hit.thread) == ("breakpoint", number, (1, 0, 0), (3, 0, 0))
    assert [it.function for it in debugger.backtrace()] == ["times", "square"] and hit.trust.is_exact
    assert debugger.evaluate("-left * right").number == -729
    debugger.select_frame(1)
    values = debugger.variables()
    assert (values["i"].number, values["wide"].number) == (27, trace.launch("square#0").pointers[0])
    assert values["is_odd"].number is True and debugger.evaluate("pair.x").number == 0.5
    assert values["pair"].number is None and str(values["pair"]) == "{x = 0.5, y = 1}"

    debugger.delete(number)
    debugger.select_frame(0)
    assert debugger.finish(reverse=True).frame.line == line_marked("STORE")
    assert debugger.next(2, reverse=True).frame.line == line_marked("STORE") - 1
    assert debugger.step().frame.line == line_marked("STORE")
    assert debugger.where().step + 2 == debugger.stepi(2).step
    assert debugger.go_to(start) == start
    assert debugger.evaluate("i").number is None


def test_a_watchpoint_goes_back_to_the_store(trace):
    debugger = trace.debug("square#0")
    number = debugger.watch("calls")
    stop = debugger.resume(reverse=True)
    assert (stop.reason, stop.breakpoint, stop.label) == ("watchpoint", number, "count#2999")
    assert trace.launch(10).after.read("calls", "int32").array[0] == 11
    assert debugger.evaluate("calls").number == 2999


def test_a_mistake_leaves_it_where_it_was(trace):
    debugger = trace.debug(3)
    here = debugger.where()
    for mistake, message in [
        (lambda: debugger.evaluate("nothing"), 'no variable "nothing"'),
        (lambda: debugger.evaluate("1 +"), "syntax error"),
        (lambda: debugger.focus(thread=48), "no thread"),
        (lambda: debugger.focus(block=1), "no block"),
        (lambda: debugger.break_at("absent.cu:3"), "no source file"),
        (lambda: debugger.delete(9), "no breakpoint 9"),
    ]:
        with pytest.raises(rewarp.DebuggerError, match=message):
            mistake()
    assert debugger.where() == here
