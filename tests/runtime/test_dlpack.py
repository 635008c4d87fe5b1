"""Arrays come and go through DLPack, in every type that it has."""

import ml_dtypes
import numpy as np
import pytest

import glassrt
from glassrt.runtime.device_arrays import view_in
from glassrt.runtime.dlpack import tensor_in
from tests.support.gpu_arrays import gpu_copy
from tests.support.models import model, normal

RELU = model("(float[n,4] x) => (y) { y = Relu(x) }")
# With their codes in dlpack.h.
TYPES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e4m3fnuz": 11, "float8_e5m2": 12}
VALUES = np.float32([[0.5, -1, 2, 0], [3, -0.25, 1.5, 8]])


def widening(name, target):
    onnx_name = name.replace("_", "")
    proto = model(f"({onnx_name}[2,4] x) => (y) {{ y = Cast<to=1>(x) }}", opset=19)
    return glassrt.build(proto, target=target, opt_level=0)


class HostTensor:
    """As a PyTorch tensor on the CPU, of a type that NumPy lacks."""

    def __init__(self, array, code):
        self._bits, self._code, self.dtype = array.view(f"u{array.itemsize}"), code, "its own"

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Got unsupported ScalarType")

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self):
        capsule = self._bits.__dlpack__()
        tensor_in(capsule).code = self._code
        return capsule


@pytest.mark.parametrize("name", TYPES)
def test_host_tensors_of_types_that_numpy_lacks(name):
    x = np.asfortranarray(VALUES).astype(getattr(ml_dtypes, name))
    y = widening(name, "cpu").run({"x": HostTensor(x, TYPES[name])})["y"]
    np.testing.assert_array_equal(y, VALUES)


@pytest.mark.parametrize("name", TYPES)
def test_such_tensors_as_expected_outputs(name):
    engine = glassrt.build(RELU, target="cpu")
    for expected, passed in ((np.maximum(VALUES, 0), True), (VALUES, False)):
        y = HostTensor(expected.astype(getattr(ml_dtypes, name)), TYPES[name])
        assert glassrt.compare(engine, {"x": VALUES}, {"y": y}).passed == passed


def test_a_type_that_no_engine_takes_is_named():
    with pytest.raises(glassrt.InputError, match=r'"x".*code 17'):
        widening("bfloat16", "cpu").run({"x": HostTensor(np.zeros((2, 4), np.uint8), 17)})


@pytest.mark.parametrize("name", TYPES)
def test_gpu_arrays_of_types_that_numpy_lacks(any_gpu, name):
    x = gpu_copy(VALUES.astype(getattr(ml_dtypes, name)))
    capsule = x.__dlpack__()
    assert tensor_in(capsule).code == TYPES[name]
    np.testing.assert_array_equal(widening(name, "cuda").run({"x": x})["y"].numpy(), VALUES)


def test_a_type_that_dlpack_packs_is_not_given_as_bytes(any_gpu):
    with pytest.raises(BufferError, match="int4"):
        gpu_copy(np.array([-1, 2], ml_dtypes.int4)).__dlpack__()


@pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
def test_a_copy_is_made_when_it_is_asked_for(any_gpu, axes):
    from glassrt.runtime.cuda.arrays import to_host

    x = gpu_copy(VALUES).transpose(axes)
    for copy in (None, False, True):
        view = view_in(x.__dlpack__(copy=copy, max_version=(1, 0), dl_device=(2, 0), stream=1))
        assert (view.address != x.address) == bool(copy)
        np.testing.assert_array_equal(to_host(view, 0), VALUES.transpose(axes))
    np.testing.assert_array_equal(np.from_dlpack(x, device="cpu"), VALUES.transpose(axes))
    for refused in ({"dl_device": (1, 0), "copy": False}, {"dl_device": (2, 1)}):
        with pytest.raises(BufferError, match="cannot be given"):
            x.__dlpack__(**refused)


def test_an_array_that_always_wants_ordering_can_be_bound(any_gpu):
    class Ordered:
        def __init__(self, array):
            self._array, self.__dlpack_device__ = array, array.__dlpack_device__

        def __dlpack__(self, stream=None):
            if stream == -1:
                raise RuntimeError("CUDA_ERROR_INVALID_HANDLE")
            return self._array.__dlpack__()

    context, y = glassrt.build(RELU, target="cuda", opt_level=0).context(), gpu_copy(0 * VALUES)
    context.enqueue({"x": Ordered(gpu_copy(VALUES))}, {"y": y})
    np.testing.assert_array_equal(y.numpy(), np.maximum(VALUES, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_pytorch(name):
    torch = pytest.importorskip("torch")
    engine, x = widening(name, "cuda"), torch.from_numpy(VALUES).to(getattr(torch, name))
    np.testing.assert_array_equal(engine.run({"x": x})["y"], VALUES)
    np.testing.assert_array_equal(engine.run({"x": x.cuda()})["y"].numpy(), VALUES)
    ours = gpu_copy(VALUES.astype(getattr(ml_dtypes, name)))
    for copy in (None, True):
        theirs = torch.from_dlpack(ours, copy=copy)
        assert theirs.dtype == x.dtype and (theirs.data_ptr() != ours.address) == bool(copy)
        np.testing.assert_array_equal(theirs.float().cpu().numpy(), VALUES)


@pytest.mark.gpu
def test_jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp = pytest.importorskip("jax.numpy")
    engine, x = glassrt.build(RELU, target="cuda", opt_level=0), normal(5, 4)
    context, y = engine.context(), gpu_copy(0 * x)
    context.enqueue({"x": -jnp.asarray(x)}, {"y": y})
    np.testing.assert_array_equal(y.numpy(), np.maximum(-x, 0))
    result = jnp.from_dlpack(engine.run({"x": jnp.asarray(x)})["y"])
    np.testing.assert_array_equal(result, np.maximum(x, 0))
