"""glassrt.build of a Module or an ExportedProgram."""

from collections import namedtuple

import pytest
import torch
from torch import nn

import glassrt
from tests.api.pytorch.test_compile import Block, Odd, same

thorough = pytest.mark.thorough
Pair = namedtuple("Pair", ["total", "rows"])


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 16)

    def forward(self, x, past, scale=1.0, mask=None):
        y = self.fc(x) * scale
        return {"y": y, "past": [Pair(past[0]["k"] + y, x.shape[0]), None], "again": (y, x)}


def test_nested_arguments_and_results_keep_their_structure(target):
    model = Nested().to("cuda" if target == "cuda" else "cpu")

    def arguments(rows):
        x, k = (torch.randn(rows, n).to(model.fc.weight.device) for n in (8, 16))
        return x, [{"k": k}], 2.0

    shapes = {"x": "1x8:4x8:9x8", "past.*": "1x16:4x16:9x16"}
    engine = glassrt.build(model, "fp32", shapes, target, example_inputs=arguments(1), opt_level=0)
    assert [spec.name for spec in engine.inputs] == ["x", "past.0.k"]
    assert "fc/linear" in engine.describe()["steps"][0]["nodes"]
    for each in engine, glassrt.load(engine.serialize(), target):
        for rows in 1, 9:
            x, past, scale = arguments(rows)
            got, wanted = each(x, scale=scale, past=past), model(x, past, scale)
            assert got["past"][0]._fields == Pair._fields
            same(got, wanted)
    with pytest.raises(glassrt.InputError, match=r'built for "scale" = 2.0, not 3.0'):
        engine(x, past, 3.0)
    with pytest.raises(glassrt.InputError, match='unknown input "mask"'):
        engine(x, past, mask=x)
    with pytest.raises(glassrt.InputError, match=r'"x" is torch.float16'):
        engine(x.half(), past)


@thorough
def test_an_exported_program_keeps_its_dynamic_dims():
    model, x = Block().eval(), torch.randn(4, 8)
    for dim, high in (torch.export.Dim("rows", max=16), (16, 8)), (torch.export.Dim.AUTO, None):
        program = torch.export.export(model, (x,), dynamic_shapes=[{0: dim}])
        engine = glassrt.build(program, target="cpu")
        assert engine.inputs[0].high == high
        same(engine(x=x[:1]), model(x[:1]))
        same(torch.from_numpy(engine.run({"x": x})["output"]), model(x))


@thorough
def test_an_engine_has_its_own_weights_and_can_take_new_ones():
    model, other, x = Block().eval(), Block().eval(), torch.randn(4, 8)
    engine, wanted = glassrt.build(model, target="cpu", example_inputs=x), model(x)
    model.layers[0].weight.zero_()
    same(engine(x), wanted)
    engine.refit({name: x for name, x in other.state_dict().items() if name in engine.weights})
    same(engine(x), other(x))


class Branching(nn.Module):
    def __init__(self, condition):
        super().__init__()
        self.condition = condition

    def forward(self, x):
        return x + 1 if self.condition(x) else x - 1


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (Branching(lambda x: x.shape[0] != 6), r"holds only if .*input.shape\[0\] = 6"),
        pytest.param(Branching(lambda x: x.shape[0] < 7), "holds only if", marks=thorough),
        pytest.param(Branching(lambda x: x.shape[0] > 1), r"shape\[0\] = 1", marks=thorough),
        pytest.param(Branching(lambda x: len(x) > 1), "only with 4 for axis 0", marks=thorough),
        (Branching(lambda x: x.sum() > 0), r'module "1" \(Branching\) at .*test_build.py'),
        pytest.param(Odd(), r'mystery.* in the module "1" \(Odd\)', marks=thorough),
        pytest.param(nn.BatchNorm1d(8), r'changes its own "1.running_mean"', marks=thorough),
    ],
)
def test_what_one_engine_cannot_do_is_refused(layer, message):
    model, shapes = nn.Sequential(nn.ReLU(), layer), {"input": "1x8:4x8:9x8"}
    with pytest.raises(glassrt.GlassError, match=message):
        glassrt.build(model, shapes=shapes, target="cpu", example_inputs=(torch.ones(4, 8),))


@thorough
def test_a_shortcut_for_one_row_is_accepted_if_it_changes_nothing():
    class Mean(nn.Module):
        def forward(self, x):
            return x.mean(0) if x.shape[0] > 1 else x[0]

    x, shapes = torch.randn(4, 8), {"x": "1x8:4x8:9x8"}
    engine = glassrt.build(Mean(), shapes=shapes, target="cpu", example_inputs=x)
    same([engine(x[:1]), engine(x)], [x[0], x.mean(0)])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "needs example_inputs"),
        ({"example_inputs": {"y": torch.ones(1)}}, "do not fit the module's forward"),
        ({"example_inputs": torch.ones(1, 8), "shapes": {"y": "1x8"}}, r"inputs are \['x'\]"),
    ],
)
def test_bad_examples_are_named(keywords, message):
    with pytest.raises(glassrt.BuildError, match=message):
        glassrt.build(Block(), target="cpu", **keywords)
