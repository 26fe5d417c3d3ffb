"""A framework's names and tensors, with a mock of PyTorch. The GPU check `python-tensors` has the real one."""

import sys

import numpy
import pytest
from conftest import CHECKOUT, FOLDER, REWARP, run

import rewarp


@pytest.fixture(scope="module")
def training():
    path, script = FOLDER / "training.rwp", CHECKOUT / "tests/programs/mock_training.py"
    record = [REWARP, "record", "--device", "cpu", "-o", path, "--"]
    run(*record, sys.executable, script, FOLDER / "mock_torch", "train", status=1)
    with rewarp.open(path) as trace:
        yield trace


def test_launches_have_names_and_are_chosen_by_them(training):
    step = training.launches.filter(step=3)
    assert [(it.number, it.step, it.operator) for it in step] == [
        (it, 3, "aten::div") for it in range(21, 28)
    ]
    assert [it.module for it in step] == [None, "first", "second", "second", "first", None, None]
    (backward,) = step.filter(operator="DivBackward0", module="first")
    assert (backward.number, backward.node, backward.place) == (25, "DivBackward0", step[1].place)
    assert len(step.filter(module="Scale")) == 4 and not step.filter(operator="first")
    assert training.launch("second@3") == step[2]


def test_a_tensor_has_its_own_shape(training):
    def makes_nan(launch):
        return any(numpy.isnan(launch.after.read(it)).any() for it in launch.tensors)

    first = training.launches.bisect(makes_nan)
    assert (first.step, first.number) == (5, training.explain().launch)
    (rows,) = (it for it in first.tensors if numpy.isnan(first.after.read(it)).any())
    values = first.after.read(rows).array
    assert (values.dtype, values.shape) == ("float32", (3, 4))
    assert numpy.argwhere(numpy.isnan(values)).tolist() == [[1, 2]]
    assert first.after.read(rows, "int32").array.shape == (12,)


def test_a_tensor_is_found_by_name_and_only_while_it_lives(training):
    update = training.launches.filter(step=3)[-1]
    assert [it.name for it in update.tensors] == ["second.gain.velocity", "second.gain", "second.gain.grad"]
    assert update.before.read("second.gain").array.tolist() == [2.0]
    with pytest.raises(rewarp.AddressError, match="the nearest are .'second.gain'"):
        update.before.read("second.gian")
    with pytest.raises(rewarp.AddressError, match="not alive before launch 0"):
        training.launches[0].before.read(update.tensors[2])
