"""The card, its contexts, and the handles of all that a process holds."""

import collections
import itertools
import threading

from cuda.bindings import driver as cu

_PRIMARY = 0xC0
# What belongs to a context, and goes with it.
_OWNED = ("stream", "event", "module", "executable graph", "allocation", "witness", "pinned")
# KiB of shared memory that one block may ask for.
SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


class Failure(Exception):
    """Becomes the status of the call."""


def require(holds, error="INVALID_VALUE"):
    if not holds:
        raise Failure(error)


class Card:
    def __init__(self, architecture=90, memory_bytes=256 << 20, version=13000, name="Mock GPU"):
        self.architecture, self.version, self.name = architecture, version, name
        self.memory_bytes = memory_bytes
        self._held = collections.defaultdict(dict)  # kind -> handle or address -> object
        self._numbers = itertools.count(16)
        self._thread = threading.local()
        self._dead = False
        self._context_ids = {}  # of those that are alive, by handle
        self._owners = {}  # (kind, handle) -> the handle of its context
        self.crashes = []  # calls that a real driver may not survive

    def holdings(self):
        """How many of each resource the process has, to compare before and after."""
        return {kind: len(held) for kind, held in self._held.items() if held and kind != "witness"}

    def _new(self, kind, thing):
        return self._keep(kind, next(self._numbers), thing)

    def _keep(self, kind, handle, thing):
        self._held[kind][handle] = thing
        if kind in _OWNED:
            self._need_context()
            self._owners[kind, handle] = self._contexts[-1]
        return handle

    def _require_valid(self, holds, what):
        """A handle is a pointer, which the driver follows."""
        if not holds:
            self.crashes.append(f"a destroyed {what} was used")
            raise Failure("INVALID_HANDLE")

    def _get(self, kind, handle):
        self._require_valid(int(handle) in self._held[kind], kind)
        return self._held[kind][int(handle)]

    def _drop(self, kind, handle):
        self._get(kind, handle)
        del self._held[kind][int(handle)]

    def cuInit(self, flags):
        pass

    def cuDriverGetVersion(self):
        return self.version

    def cuDeviceGetCount(self):
        return 1

    def cuDeviceGet(self, number):
        require(number == 0, "INVALID_DEVICE")
        return cu.CUdevice(0)

    def cuDeviceGetName(self, length, device):
        return self.name.encode().ljust(length, b"\0")

    def cuDeviceTotalMem(self, device):
        return self.memory_bytes

    def cuDeviceGetAttribute(self, attribute, device):
        return {
            "COMPUTE_CAPABILITY_MAJOR": self.architecture // 10,
            "COMPUTE_CAPABILITY_MINOR": self.architecture % 10,
            "MULTIPROCESSOR_COUNT": 1,  # which gives large tiles, the fastest to interpret
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self._shared_bytes,
            "L2_CACHE_SIZE": 1 << 16,
            "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED": 1,
        }.get(attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_"), 0)

    @property
    def _shared_bytes(self):
        return SHARED_KIB.get(self.architecture, 48) << 10

    @property
    def _contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    def _need_context(self):
        require(self._contexts, "INVALID_CONTEXT")
        require(self._contexts[-1] in self._context_ids, "CONTEXT_IS_DESTROYED")
        require(not self._dead, "ILLEGAL_ADDRESS")

    def _end_context(self, handle):
        del self._context_ids[handle]
        for (kind, held), owner in list(self._owners.items()):
            if owner == handle:
                self._held[kind].pop(held, None)
                del self._owners[kind, held]

    def _context(self, context):
        """Only the primary one's handle outlasts it."""
        self._require_valid(int(context) in (_PRIMARY, *self._context_ids), "context")
        return int(context)

    def cuDevicePrimaryCtxRetain(self, device):
        self._context_ids.setdefault(_PRIMARY, next(self._numbers))
        return cu.CUcontext(_PRIMARY)

    def cuDevicePrimaryCtxGetState(self, device):
        return 0, int(_PRIMARY in self._context_ids)

    def cuDevicePrimaryCtxReset(self, device):
        self._end_context(_PRIMARY)

    def cuCtxCreate(self, parameters, flags, device):
        """A destroyed context's handle is used again."""
        handle = next(h for h in itertools.count(_PRIMARY + 1) if h not in self._context_ids)
        self._context_ids[handle] = next(self._numbers)
        self._contexts.append(handle)
        return cu.CUcontext(handle)

    def cuCtxDestroy(self, context):
        self._end_context(self._context(context))
        if self._contexts[-1:] == [int(context)]:
            self._contexts.pop()

    def cuCtxGetId(self, context):
        if not int(context):
            require(self._contexts, "INVALID_CONTEXT")
            context = self._contexts[-1]
        require(self._context(context) in self._context_ids, "CONTEXT_IS_DESTROYED")
        return self._context_ids[int(context)]

    def cuCtxGetCurrent(self):
        return cu.CUcontext(self._contexts[-1] if self._contexts else 0)

    def cuCtxSetCurrent(self, context):
        self._contexts[-1:] = [self._context(context)]

    def cuCtxGetDevice(self):
        self._need_context()
        return cu.CUdevice(0)

    def cuCtxPushCurrent(self, context):
        self._contexts.append(self._context(context))

    def cuCtxPopCurrent(self):
        require(self._contexts, "INVALID_CONTEXT")
        return cu.CUcontext(self._contexts.pop())
