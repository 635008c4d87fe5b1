"""Makes a plan's library calls ready to run, or takes out those that cannot."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from glassrt import symbolic as sym
from glassrt.plan.library_calls import LIBRARIES, LibraryCall, library_call
from glassrt.plan.plan import HostCall, KernelStep, Plan, TensorMap, Variant, aligned
from glassrt.runtime.commands import CallHost, HostCode, Placed, Region
from glassrt.runtime.device import Device, KernelFault
from glassrt.runtime.libraries import cublaslt, cudnn
from glassrt.support.errors import LibraryError, notice

_BINDINGS: dict[str, Any] = {"cublaslt": cublaslt, "cudnn": cudnn}
# By CUDA context and shape. Nothing is ever destroyed, since the context may be gone by then.
_ready: dict[Hashable, Callable[[Sequence[int], int], None]] = {}
_lock = threading.Lock()


class LibraryRefusal(LibraryError):
    """The library is missing or has no way to do a call. Nothing has run."""


@contextlib.contextmanager
def _blaming(what: str, kind: type[LibraryError] = LibraryError) -> Iterator[None]:
    try:
        yield
    except KernelFault:
        raise
    except Exception as error:  # each binding has kinds of its own
        raise kind(f"{what}: {type(error).__name__}: {error}") from None


def version_of(library: str) -> str:
    """Loads it. A LibraryError says why that failed."""
    with _lock, _blaming(f"{LIBRARIES[library]} cannot be loaded", LibraryRefusal):
        number = _BINDINGS[library].version()
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def is_installed(library: str) -> bool:
    try:
        version_of(library)
    except LibraryError:
        return False
    return True


def host_code_for(plan: Plan, launch: HostCall, device: Device) -> HostCode:
    """Once this has returned, the call neither plans nor allocates, and so can be captured."""
    from glassrt.runtime.cuda.device import CudaDevice

    call = library_call(launch.code)
    assert call is not None and isinstance(device, CudaDevice)
    if (found := version_of(call.library)) != call.version:
        raise LibraryRefusal(f"{LIBRARIES[call.library]} is {found} here, not {call.version}")
    layouts = tuple(
        _layout(plan, x) if isinstance(x, TensorMap) else None for x in launch.arguments
    )
    key, doing = (device.current, call, layouts), f"{call} failed"
    with _lock:
        if key not in _ready:
            with device.current, _blaming(f"{call} was refused", LibraryRefusal):
                prepared = _BINDINGS[call.library].prepare(device.current, call, layouts)
            with _blaming(doing):
                _warm_up(call, prepared, layouts, device)
            _ready[key] = prepared
        run = _ready[key]

    def code(step: KernelStep, arguments: Sequence[Any], stream: int) -> None:
        with _blaming(doing):
            run([0 if x is None else x.address for x in arguments], int(stream))

    return code


def ready_calls(plan: Plan, device: Device) -> dict[tuple[str, str], HostCode]:
    """By step and code. A variant whose call cannot run leaves the plan, with a notice."""
    found: dict[tuple[str, str], HostCode] = {}
    skipped: dict[str, set[str]] = {}

    def works(step: KernelStep, variant: Variant) -> bool:
        try:
            for launch in variant.launches:
                if isinstance(launch, HostCall):
                    found[step.name, launch.code] = host_code_for(plan, launch, device)
        except LibraryError as error:
            skipped.setdefault(str(error), set()).add(step.name)
            return False
        return True

    for step in plan.steps:
        if isinstance(step, KernelStep) and not step.plugin:
            step.variants = [variant for variant in step.variants if works(step, variant)]
    for cause, steps in skipped.items():
        notice(f"GlassRT's own kernels run {len(steps)} of the steps in a library's place. {cause}")
    return found


def _layout(plan: Plan, x: TensorMap) -> Placed:
    dtype = plan.buffers[x.buffer].dtype
    return Placed(Region(0, 0), dtype, 0, sym.fixed(x.sizes), sym.fixed(x.strides))


def _warm_up(
    call: LibraryCall,
    run: Callable[[Sequence[int], int], None],
    layouts: Sequence[Placed | None],
    device: Device,
) -> None:
    """A first call loads its kernels. Its result is not read, so all operands share memory."""
    *operands, result, workspace = (aligned(_extent(x)) if x else 0 for x in layouts)
    shared = max(operands)
    start = device.allocate(shared + result + workspace)
    try:
        device.fill(Region(start, shared), 0)
        addresses = [start if nbytes else 0 for nbytes in operands]
        addresses += [start + shared, start + shared + result]
        device.execute([CallHost(str(call), lambda stream: run(addresses, stream), True)])
    finally:
        device.free(start)


def _extent(x: Placed) -> int:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.strides))
    return (last + 1) * x.dtype.itemsize
