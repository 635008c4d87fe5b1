"""torch.compile(backend="glassrt") against eager PyTorch."""

import copy
import ctypes
import functools
import gc

import pytest
import torch
from torch import nn

import glassrt
from glassrt.api.pytorch.backend import compile_graph, engines

thorough = pytest.mark.thorough


def compiled(model, **keywords):
    return torch.compile(model, backend=compile_graph, **keywords)


def frozen(model, **keywords):
    return compiled(model, options={"freeze": True}, **keywords)


def same(got, wanted, **keywords):
    torch.testing.assert_close(got, wanted, **{"rtol": 1e-4, "atol": 1e-5} | keywords)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU())

    def forward(self, x):
        return self.layers(x)


def test_one_engine_takes_every_later_batch_size_and_names_its_modules(device):
    model = Block().eval()
    fast = torch.compile(model, backend="glassrt", options={"opt_level": 0})
    inputs = [torch.randn(rows, 8) for rows in (2, 5, 9, 5)]
    results = list(map(fast, inputs))  # each has its own memory
    same(results, list(map(model, inputs)))
    fixed, dynamic = engines()
    assert fixed.inputs[-1].shape == (2, 8)
    description = dynamic.describe()
    assert description["inputs"][-1]["opt"] == [5, 8]
    assert any("layers.0/linear" in step["nodes"] for step in description["steps"])
    assert "layers.0.weight" in [spec.name for spec in dynamic.inputs]


def test_a_write_through_a_kept_address_takes_effect(device):
    model, x = Block().eval(), torch.randn(2, 8)
    weight, fast = model.layers[0].weight, compiled(model, options={"opt_level": 0})
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            weight.zero_()
        write = graph.replay
    else:
        write = functools.partial(ctypes.memset, weight.data_ptr(), 0, weight.nbytes)
    before = [fast(x) for _ in range(6)][-1]
    write()
    same(fast(x), model(x))
    assert not torch.equal(before, model(x))


def test_packed_weights_have_to_be_frozen():
    with pytest.raises(Exception, match=r"weight_precision .* needs freeze=True"):
        compiled(Block().eval(), options={"weight_precision": "int8"})(torch.randn(2, 8))


def test_a_frozen_engine_uses_new_weights_however_they_arrive(device):
    model, other, x = Block().eval(), Block().eval(), torch.randn(3, 8)
    linear, norm = model.layers[:2]
    fast, first = frozen(model), linear.weight.data
    changes = [
        lambda: model.load_state_dict(Block().state_dict()),
        lambda: linear.weight.mul_(2),
        lambda: linear.weight.data.add_(1),  # which leaves the version counter as it is
        lambda: norm.running_mean.fill_(0.5),
        lambda: setattr(linear.weight, "data", torch.randn(16, 8)),
        lambda: setattr(linear.weight, "data", first),
        lambda: setattr(linear, "bias", nn.Parameter(torch.randn(16))),
        lambda: linear.weight.fill_(torch.nan),
        lambda: model.load_state_dict(Block().state_dict(), assign=True),
    ]
    for change in changes:
        for _ in range(9):
            fast(x)
        change()
        same(fast(x), model(x), equal_nan=True)
    (engine,) = engines()
    assert [spec.name for spec in engine.inputs] == ["x"]

    same(frozen(other)(x), other(x))  # Dynamo gives it the same graph
    same(fast(x), model(x))
    assert len(engines()) == 2
    del other
    gc.collect()
    assert len(engines()) == 1

    for _ in range(4):  # a weight that keeps changing becomes an input
        linear.bias.add_(1)
        same(fast(x), model(x))
    assert {spec.name for spec in engines()[0].inputs} == {"x", "layers.0.bias"}


@thorough
def test_every_graph_sees_a_write_to_a_weight_that_they_share(device):
    with torch.inference_mode():  # such tensors have no version counter
        model = Block().eval()
        fast = frozen(model, dynamic=False)
        for _ in range(2):
            for x in torch.randn(2, 8), torch.randn(3, 8):
                same(fast(x), model(x))
            model.layers[0].weight.mul_(3)


@thorough
def test_weights_that_numpy_can_change_are_inputs():
    model, x = Block().eval(), torch.randn(2, 8)
    array, fast = model.layers[0].weight.detach().numpy(), frozen(model)
    fast(x)
    array *= 2
    same(fast(x), model(x))


def test_weights_that_an_optimizer_may_change_unseen_are_inputs():
    model, x = Block().eval(), torch.randn(2, 8)
    weight = model.layers[0].weight
    weight.grad = torch.ones_like(weight)
    address, fast = weight.data_ptr(), frozen(model)
    fast(x)
    ctypes.memset(address, 0, weight.nbytes)  # as the replay of a captured step writes
    same(fast(x), model(x))


@thorough
def test_parameters_as_arguments_and_unfrozen_weights_need_one_engine(device):
    fast, x = frozen(lambda x, w: x @ w), torch.randn(2, 8)
    weights = [nn.Parameter(torch.randn(8, 3)) for _ in range(3)]
    same([fast(x, w) for w in weights], [x @ w for w in weights])
    for model in Block().eval(), Block().eval():
        same(compiled(model)(x), model(x))
    assert [len(engine.inputs) for engine in engines()] == [2, 7]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=thorough)])
def test_results_keep_their_strides_and_the_memory_that_they_share(device, dynamic):
    def views(x, cache, n):
        cache[:, 1] = x.sum((1, 2, 3))
        y = x * 2
        return {"y": y, "parts": [y[:, 1:], y.transpose(0, 1)], "x": x[1], "n": x.shape[0] * n}

    fast = compiled(views, dynamic=dynamic)
    for rows, n in [(10, 12), (9, 13)][: 1 + dynamic]:
        x = torch.randn(rows + 1, 3, 4, 5).to(memory_format=torch.channels_last)[1:]
        caches = [torch.zeros(rows, 8)[:, ::2] for _ in range(2)]
        got, wanted = fast(x, caches[0], n), views(x, caches[1], n)
        for result in got, wanted:
            result["y"].add_(1)
        x.mul_(3)
        same(got, wanted, check_stride=True)
        same(*caches)
    assert len(engines()) == 1


@thorough
def test_graph_breaks_with_writes_through_views(device):
    def broken(x):
        row = x[0]
        torch._dynamo.graph_break()
        row.add_(1)
        torch._dynamo.graph_break()
        x.unsqueeze_(0)
        return x * 2 if x.sum() > 0 else x - 1

    x = torch.randn(3, 4)
    a, b = x.clone(), x.clone()
    same(compiled(broken)(a), broken(b))
    same(a, b)


@thorough
def test_a_changed_input_that_overlaps_another_is_refused(device):
    x = torch.randn(6)
    with pytest.raises(glassrt.UnsupportedError, match='changes "a" in place, and reads "b"'):
        compiled(lambda a, b: a.add_(1) * b)(x[:4], x[2:])


@thorough
def test_buffers_are_updated_in_training_mode(device):
    model = Block()
    twin = copy.deepcopy(model)
    fast = compiled(model)
    for x in torch.randn(3, 4, 8):
        same(fast(x), twin(x))
    same(model.state_dict(), twin.state_dict())


def test_backward_is_an_error(device):
    model, x = Block().eval(), torch.randn(3, 8)
    with torch.enable_grad():
        y = compiled(model)(x)
        same(y, model(x))
        with pytest.raises(glassrt.UnsupportedError, match="computes no gradients"):
            (y.relu_().sum() + model.layers[0].bias.sum()).backward()


@thorough
@pytest.mark.parametrize("inside", [False, True])
def test_autocast(device, inside):
    model, x = Block().eval(), torch.randn(3, 8)

    def mixed(x):
        with torch.autocast(device, torch.bfloat16, enabled=True):
            y = model(x)
        with torch.autocast(device, enabled=False):
            return y, x @ x.T

    with torch.autocast(device, torch.bfloat16, enabled=not inside):
        got, wanted = compiled(mixed)(x), mixed(x)
    same(got[0], wanted[0], rtol=2e-2, atol=2e-2)
    same(got[1], wanted[1])


@thorough
def test_every_type_goes_in_and_out(device):
    names = "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32"
    names += " float64 float8_e4m3fn float8_e5m2"
    inputs = [torch.arange(6.0).reshape(2, 3).to(getattr(torch, name)) for name in names.split()]

    def mix(inputs, z):
        return [(x.float() + 1).to(x.dtype) for x in inputs], z * z

    z = torch.randn(2, 3, dtype=torch.complex64)
    got, wanted = compiled(mix)(inputs, z), mix(inputs, z)
    same(got[0], wanted[0], rtol=0, atol=0)
    same(got[1], wanted[1])


@thorough
def test_numbers_that_keep_changing_need_no_more_engines(device):
    def scaled(x, n, factor):
        return x[:2] * factor + torch.arange(4, device=x.device) * n

    fast, x = compiled(scaled), torch.randn(3, 4)
    for n in range(2, 12):
        same(fast(x, n, n / 7), scaled(x, n, n / 7))
    assert len(engines()) == 2
    for n in 0, -3, 1:
        same(fast(x, n, 0.5), scaled(x, n, 0.5))


@thorough
def test_sizes_that_the_data_decides(device):
    def positive(x):
        kept = x[x > 0]
        return kept * 2, kept.shape[0]

    fast = compiled(positive, fullgraph=True)
    for x in torch.randn(2, 9):
        same(fast(x), positive(x))


@thorough
def test_random_numbers_are_new_in_each_call_and_follow_pytorchs_seed(device):
    fast, x = compiled(lambda x: nn.functional.dropout(x, 0.25)), torch.ones(4000)
    torch.manual_seed(3)
    first, second = fast(x), fast(x)
    torch.manual_seed(3)
    assert torch.equal(fast(x), first) and not torch.equal(first, second)
    same(first.unique(), torch.tensor([0, 4 / 3]))
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)


@torch.library.custom_op("glassrt_tests::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x + 1


mystery.register_fake(torch.empty_like)


class Odd(nn.Module):
    def forward(self, x):
        return mystery(x)


def test_an_unknown_operator_is_an_error_that_names_its_module():
    model = Block().eval()
    model.layers.append(Odd())
    with pytest.raises(glassrt.UnsupportedError, match=r'mystery.* in the module "layers.3" \(Odd'):
        compiled(model)(torch.randn(2, 8))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"precison": "fp16"}, "unknown option 'precison'"), ({"shapes": {}}, "is for glassrt.build")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(Exception, match=message):
        compiled(torch.neg, options=options)(torch.ones(2))
