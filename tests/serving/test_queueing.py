"""Where requests wait, and for how long."""

import numpy as np
import pytest

import glassrt
from glassrt.serving.independence import prove_independent
from glassrt.serving.shared_memory import PINNED_BYTES, Arena, arena_file
from glassrt.serving.standalone.batch_queue import BatchQueue, Job
from glassrt.serving.standalone.wire import Infer
from tests.serving.models import LOOKUP

WAIT = 10


@pytest.fixture(scope="module")
def rule():
    return prove_independent(glassrt.build(LOOKUP, target="cpu"), 4)


@pytest.mark.parametrize(
    ("shapes", "clients", "idle", "now", "taken"),
    [
        ([(1, 2)], 30, True, 0, [0]),  # a lone request
        ([(1, 2)] * 2, 2, True, 0, [0, 1]),  # nobody else is expected
        ([(1, 2)] * 2, 3, True, 0, []),
        ([(1, 2)] * 2, 3, True, WAIT, [0, 1]),
        ([(1, 2)], 1, False, 0, []),  # behind a run, waiting costs nothing
        ([(1, 2)] * 5, 30, False, 0, [0, 1, 2, 3]),
        ([(2, 2), (1, 3), (3, 2), (1, 2)], 30, False, 0, [0, 3]),
        ([(1, 2), (1, 2), (1, 3)], 30, True, 0, [0, 1]),
        ([(9, 2), (1, 2)], 30, False, 0, [0]),
    ],
)
def test_when_a_batch_starts(rule, shapes, clients, idle, now, taken):
    queue = BatchQueue(rule, WAIT)
    queue.answering(clients)
    for number, shape in enumerate(shapes):
        inputs = {"ids": np.zeros(shape, np.int64)}
        queue.jobs.append(Job(None, Infer(number, {}, [], None, 0), inputs, rule))
    assert [job.message.id for job in queue.take(now, idle)] == taken
    left = [number for number in range(len(shapes)) if number not in taken]
    assert [job.message.id for job in queue.jobs] == left


@pytest.fixture
def arena():
    file = arena_file(1 << 20)
    yield Arena(file)
    file.close()


def test_blocks_never_overlap_and_all_come_back(arena):
    random, held, refused = np.random.default_rng(0), [], 0
    for _ in range(2000):
        if held and random.random() < 0.4:
            held.pop(random.integers(len(held))).release()
        elif block := arena.take(int(2 ** random.uniform(0, 25.5))):
            end = block.offset + len(block.view)
            assert all(end <= x.offset or x.offset + len(x.view) <= block.offset for x in held)
            assert end <= PINNED_BYTES or block.offset >= PINNED_BYTES
            held.append(block)
        else:
            refused += 1
    assert refused
    for block in held:
        block.release()
    offsets = [arena.take(PINNED_BYTES // 2).offset for _ in range(2)]
    assert [*offsets, arena.take(256 << 20).offset] == [0, PINNED_BYTES // 2, PINNED_BYTES]


def test_a_body_is_read_in_place_and_kept_while_the_engine_has_it(arena):
    bodies = pytest.importorskip("glassrt.serving.frontend.bodies")
    headers = {b"content-length": b"19", b"inference-header-content-length": b"3"}
    upload = bodies.Upload(headers, arena, 100)
    assert upload.feed(memoryview(b"{ }")) == 3
    tensor = np.frombuffer(upload.room, np.uint8)  # what the socket is given to write into
    assert (len(tensor), arena.offset_of(tensor)) == (16, 64)
    block = upload.block.hold()
    upload.close()
    assert arena.take(1).offset > 0
    block.release()
    assert arena.take(1).offset == 0
