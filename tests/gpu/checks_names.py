"""A framework's names for launches and memory: operators, modules, lines, steps and tensors."""

import json
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from harness import Check, require, require_fields, require_in_order

FIRST_LINES = 10
PROFILED_STEP = 2


def place(line: Any) -> str | None:
    return line and f"{line['file'].rsplit('/')[-1]}:{line['line']}"


def marked(check: Check, script: str, mark: str) -> str:
    return f"{script}:{check.line_of(script, mark)}"


def launches(check: Check, *options: str) -> list[Any]:
    return [it for it in check.report("log", *options) if it["kind"] == "launch"]


def explained(check: Check, *command: str) -> tuple[str, list[Any]]:
    """What the program printed, and the milestones."""
    result = check.record(sys.executable, *command, status=1)
    return result.out + result.err, check.report("explain")["milestones"]


def require_cause(milestone: Any, step: int, line: str, kind: str = "line", **names: object) -> None:
    require_fields(milestone["names"], step=step, **names)
    require(place(milestone["names"][kind]) == line, f"expected {line} as the {kind} of {milestone}")


def profiled(check: Check, model: str) -> None:
    script = "torch_profiled.py"
    native = json.loads(check.run(sys.executable, script, model, "profile").out)
    program = json.loads(check.record(sys.executable, script, model).out)["program"]
    require(program == native["program"], "recording has changed the program")
    step = launches(check, "--only", f"@{PROFILED_STEP}")
    require(len(step) == len(native["kernels"]), f"{len(step)} launches, against {len(native['kernels'])}")
    pairs = [
        (it["names"]["operator"], theirs) for it, (_, theirs) in zip(step, native["kernels"], strict=True)
    ]
    wrong = [pair for pair in pairs if pair[0] and pair[0] != pair[1]]
    agreeing = sum(own == theirs for own, theirs in pairs)
    require(not wrong and agreeing >= 0.99 * len(pairs), f"{agreeing} of {len(pairs)} agree; wrong: {wrong}")
    backward = [it["names"] for it in step if it["names"]["node"] not in (None, "AccumulateGrad")]
    lines = {place(it["forward_line"]) for it in backward}
    require(lines == {marked(check, script, f"# {model.upper()}")}, f"gradients are of {lines}")
    modules = {it["names"]["module"]["path"] for it in step if it["names"]["module"]}
    require(len(modules) > 30 and modules <= set(program["modules"]), f"the modules are {modules}")
    named = {it["name"]: it for launch in step for it in launch["tensors"] if it["name"]}
    for name, layout in program["parameters"].items():
        require([named[name]["shape"], named[name]["strides"]] == layout, f"{name} is {named[name]}")
        require_fields(named[f"{name}.grad"], role="gradient", dtype="float32")
        require_fields(
            named[f"{name}.{'exp_avg' if model == 'llama' else 'momentum_buffer'}"], role="optimizer_state"
        )
    check.notes.append(f"{agreeing} of {len(pairs)} operators agree")


def scaler(check: Check) -> None:
    script = "torch_scaler_nan.py"
    _, (made, *_, upload) = explained(check, script, "300")
    require_cause(made, 300, marked(check, script, "# CAUSE"), operator="aten::div")
    require_fields(made["element"], dtype="float32", shape="16, 64", index="5, *")
    require_fields(upload["element"], shape="16, 64", index="5, *")
    first = "\n".join(check.rewarp("explain", check.trace).out.splitlines()[:FIRST_LINES])
    require_in_order(
        first, "step 300", "aten::div", marked(check, script, "# CAUSE"), "[5, ", "float32[16, 64]"
    )


def scatter(check: Check) -> None:
    script = "torch_scatter_nan.py"
    printed, milestones = explained(check, script)
    truth = re.search(r"truth: step (\d+) nodes (.*)", printed)
    assert truth
    cause = [it for it in milestones if it["role"] == "made"][-1]
    line = marked(check, script, "has no feature left.")
    require_cause(cause, int(truth[1]), line, "forward_line", operator="aten::div", node="SqrtBackward0")
    require_fields(cause["element"], dtype="float32", shape="5000")
    require(cause["element"]["index"][0] in json.loads(truth[2]), f"it blames {cause['element']}")


def llama_overflow(check: Check) -> None:
    _, milestones = explained(check, "torch_llama.py", "cudnn", "40", "512", "overflow")
    cause = [it for it in milestones if it["role"] == "made"][-1]
    require(place(cause["names"]["line"]) == marked(check, "torch_llama.py", "# CAUSE"), f"it blames {cause}")
    require_fields(cause["names"], operator="aten::copy_", outer_operator="aten::to", step="[12]?")
    require_fields(cause["names"]["module"], path="model.layers.2.post_attention_layernorm")
    require_fields(cause["element"], dtype="float16", shape="4, 512, 768")


def llama_label(check: Check) -> None:
    # After a fault, PyTorch may abort while it exits.
    check.record(sys.executable, "torch_llama.py", "cudnn", "8", "512", "label", status=None)
    failed, upload = check.report("explain")["milestones"]
    require_fields(failed["names"], step=4, operator="aten::nll_loss_forward")
    require_cause(upload, 4, marked(check, "torch_llama.py", ").loss"))
    require_fields(upload, value=32005)
    require_fields(upload["element"], dtype="int64", shape="4, 512", index="2, 77")


def layers(check: Check, mode: str) -> None:
    script = "torch_layers.py"
    _, milestones = explained(check, script, mode)
    cause = [it for it in milestones if it["role"] == "made"][-1]
    if mode == "compiled":
        forward = marked(check, script, "# FORWARD")
        require_cause(
            cause, 12, forward, "forward_line", operator="fused(*div*)", is_compiled=True, in_graph=True
        )
        require_fields(cause["read"], dtype="float32", shape="16", index="5")
        require(cause["names"]["line"] is None, f"a generated line is taken for the user's: {cause}")
        return
    line = marked(check, script, "# CAUSE")
    require_cause(cause, 12, line, "forward_line", node="SqrtBackward0", in_graph=mode == "graph")
    require_fields(cause["names"]["module"], path="1.1", **{"class": "Length"})
    require_fields(cause["element"], dtype="float32", shape="16", index="5")
    session = check.debug(["info tensors", "info tensors gain"], "--launch", "SqrtBackward0@12#1")
    require_in_order(
        session, f"State before launch {cause['launch']}", "aten::div", "float32[16]", "1.1.gain"
    )


def overruns(check: Check) -> None:
    script = "torch_overruns.py"
    check.record(sys.executable, script)
    defects = check.report("check", status=1)["defects"]
    found = {place(it["names"]["line"]): it for it in defects}
    neighbour, padding, freed = (
        found[marked(check, script, f"# {it}")] for it in ("NEIGHBOUR", "PADDING", "FREED")
    )
    require(len(defects) == 3, f"it finds {defects}")
    require_fields(neighbour, kind="tensor_overrun")
    require_fields(neighbour["tensor"], shape="128")
    require_fields(neighbour["memory"]["element"], shape="8, 16", index="0, 0")
    require_fields(padding, kind="tensor_overrun", neighbour=None)
    require_fields(padding["tensor"], shape="100")
    require_fields(freed, kind="use_after_free")
    require_fields(freed["tensor"], shape="3, 7")


def no_false_alarm(check: Check, model: str) -> None:
    check.record(sys.executable, "torch_profiled.py", model)
    report = check.report("check", "--time", "20s")
    check.notes.append(f"{report['examined']} launches examined")


def users_line(check: Check, framework: str) -> None:
    check.record(sys.executable, "frameworks.py", framework)
    names = [it["names"] for it in launches(check)]
    functions = {it["line"] and it["line"]["function"] for it in names}
    require(functions == {f"run_{framework.replace('-', '_')}"}, f"launches come from {functions}")


CHECKS: dict[str, Callable[[Check], None]] = {
    "names-scaler": scaler,
    "names-scatter": scatter,
    "names-overflow": llama_overflow,
    "names-label": llama_label,
    "names-overruns": overruns,
    **{f"names-{it}": partial(layers, mode=it) for it in ("eager", "graph", "compiled")},
    **{f"names-profiler-{it}": partial(profiled, model=it) for it in ("llama", "resnet")},
    **{f"names-clean-{it}": partial(no_false_alarm, model=it) for it in ("llama", "resnet")},
    **{f"names-line-{it}": partial(users_line, framework=it) for it in ("cupy", "triton", "torch-graph")},
}
FAULTING = ["names-label"]
