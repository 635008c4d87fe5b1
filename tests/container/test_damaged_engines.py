"""The engine reader gives the engine or an EngineFileError, whatever the file holds."""

import copy
import io
import json
import random
import struct
import zipfile

import numpy as np
import pytest

import glassrt
from glassrt.compiler.frontend.model_file import read_model
from glassrt.container import engine_archive, engine_file
from glassrt.plan.options import BuildOptions
from glassrt.support import scratch
from glassrt.targets import compile_program, resolve_target
from tests.support.marks import thorough
from tests.support.models import allocating_at_most, model, normal

MODEL = model(
    """(float[n, 20] x, bool c) => (y) {
        h = MatMul(x, w)  g = MatMul(x, v)  s = Add(h, g)  wide = Concat<axis=0>(s, s)
        y = If<then_branch = t() => (a) { a = Slice(wide, one, end, zero, two) },
               else_branch = e() => (b) { b = Tanh(s) }>(c) }""",
    **{"w": normal(20, 8), "v": normal(20, 8, seed=1)},
    **{"zero": [0], "one": [1], "two": [2], "end": [1 << 40]},
)
ODD_VALUES = [None, True, -1, 0, 1, 99, 1 << 70, 0.5, "", "x", "object", [], [[]], {}, {"x": 1}]


@pytest.fixture(scope="module")
def whole():
    """A GPU engine but for its cubins, which the reader does not look into."""
    source, options = read_model(MODEL), BuildOptions.parse(shapes={"x": "1x20:4x20:9x20"})
    plan = compile_program(source, options, resolve_target("emulator")).plan
    return engine_file.to_bytes(engine_file.Contents(source, options, "sm_90", plan, {"a": 1}))


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members, method=zipfile.ZIP_STORED):
    """With correct checksums."""
    with zipfile.ZipFile(data := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def edited(data, member, change):
    members = members_of(data)
    tree = json.loads(members[member])
    change(tree)
    return zipped(members | {member: json.dumps(tree)})


def assert_refused(data, words):
    with allocating_at_most(32 << 20), pytest.raises(glassrt.EngineFileError, match=words):
        glassrt.load(data, "stored")


def test_an_engine_cut_anywhere(whole):
    rng = random.Random(0)
    for length in [*range(40), *range(len(whole) - 40, len(whole)), *rng.sample(range(9999), 99)]:
        with pytest.raises(glassrt.EngineFileError, match=r"truncated|not a GlassRT engine"):
            engine_file.from_bytes(whole[:length])


@pytest.mark.parametrize("flips", [400, thorough(10_000)])
def test_a_flipped_bit_is_refused_or_changes_nothing(whole, flips):
    rng, refused = random.Random(0), 0
    directory = whole.index(b"PK\x01\x02")
    for _ in range(flips):
        damaged = bytearray(whole)
        damaged[rng.randrange(rng.choice([0, directory]), len(whole))] ^= 1 << rng.randrange(8)
        try:
            contents = engine_file.from_bytes(bytes(damaged))
        except glassrt.EngineFileError:
            refused += 1
        else:
            assert engine_file.to_bytes(contents) == whole
    assert refused > flips // 2


def test_damage_in_a_large_engine_is_found_without_holding_its_weights(whole, monkeypatch):
    monkeypatch.setattr(scratch, "HELD_BYTES", 0)
    monkeypatch.setattr(engine_archive, "CHUNK_BYTES", 1 << 16)
    contents = engine_file.from_bytes(whole)
    contents.source.weights["large"] = np.append(np.zeros(8 << 20, np.uint8), np.uint8([*b"end!"]))
    large = engine_file.to_bytes(contents)
    assert engine_file.to_bytes(engine_file.from_bytes(large)) == large
    damaged = large.replace(b"\0end!", b"\0end?")
    with allocating_at_most(2 << 20), pytest.raises(glassrt.EngineFileError, match="Bad CRC-32"):
        engine_file.from_bytes(damaged)


def slots(tree):
    """Each container in a JSON tree, with each of its keys."""
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    for key in keys:
        yield tree, key
        yield from slots(tree[key])


@pytest.mark.filterwarnings("ignore::glassrt.GlassWarning")
@pytest.mark.parametrize("edits", [250, thorough(5000)])
@pytest.mark.parametrize("member", ["manifest.json", "plan.json"])
def test_well_checksummed_nonsense_is_refused_or_usable(whole, member, edits):
    rng, refused = random.Random(0), 0

    def mutate(tree):
        places = list(slots(tree))
        (container, key), (other, other_key) = rng.sample(places, 2)
        if (choice := rng.random()) < 0.2:
            del container[key]
        else:
            value = other[other_key] if choice < 0.4 else rng.choice(ODD_VALUES)
            container[key] = copy.deepcopy(value)

    for _ in range(edits):
        data = edited(whole, member, mutate)
        try:
            engine = glassrt.load(data, "stored", rebuild=False)
            json.dumps(engine.describe())
            engine.serialize()
            assert engine.weights
            if member == "manifest.json":
                glassrt.load(data, "cpu")
        except glassrt.GlassError:
            refused += 1
    assert edits // 2 < refused < edits


def first(tree, tag):
    return next(container[key] for container, key in slots(tree) if key == tag)


def pad_to_terabytes(stored):
    recipes = first(stored, "Plan")["weights"]
    inner = recipes[0]
    settings = {"dict": {"before": [0, 0], "after": [1 << 20, 1 << 20], "fill": 0}}
    fields = {"action": "pad", "settings": settings, "operands": {"tuple": [inner]}}
    recipes[0] = {"Recipe": inner["Recipe"] | fields}


def square_a_dim_again_and_again(stored):
    for _ in range(60):
        last = {"dim": [[1, *[len(stored["atoms"]) - 1] * 2]]}
        stored["atoms"].append(["max", last, last])


def shrink_a_weights_buffer(stored):
    buffers = (entry["Buffer"] for entry in first(stored, "buffers"))
    next(buffer for buffer in buffers if buffer["place"] == {"place": "weight"})["count"] = 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (pad_to_terabytes, "would make an array of shape"),
        (square_a_dim_again_and_again, "formulas of its dims are too long"),
        (shrink_a_weights_buffer, "bytes, its buffer 4"),
        (lambda stored: first(stored, "BufferArgument").update(buffer=-1), "buffer -1"),
        (lambda stored: first(stored, "KernelLaunch").update(kernel=99), "kernel 99"),
        (lambda stored: first(stored, "Kernel").update(warps="4"), "Expected `int`.*warps"),
        (lambda stored: first(stored, "Plan").update(architecture=80), "its plan for sm_80"),
    ],
)
def test_a_plan_that_lies(whole, change, words):
    assert_refused(edited(whole, "plan.json", change), words)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"shape": [1 << 40]}, "invalid shape"),
        ({"shape": [-1]}, "Expected `int` >= 0"),
        ({"data_offsets": [0, 1 << 40]}, "offset for tensor"),
        ({"data_offsets": [640, 1280]}, "invalid offset"),
        ({"dtype": "F16", "shape": [40, 8]}, "is float16, not float32"),
        (None, "header too large"),
    ],
)
def test_a_safetensors_header_that_lies(whole, entry, words):
    members = members_of(whole)
    shard = members["weights-0.safetensors"]
    end = 8 + int.from_bytes(shard[:8], "little")
    header = json.loads(shard[8:end])
    header["0"] |= entry or {}
    text = json.dumps(header).encode()
    lying = struct.pack("<Q", len(text) if entry else 1 << 60) + text + shard[end:]
    assert_refused(zipped(members | {"weights-0.safetensors": lying}), words)


def with_claimed_sizes(data, packed=None, unpacked=None):
    """For the last member, in the zip's directory."""
    data, entry = bytearray(data), data.rindex(b"PK\x01\x02")
    for offset, size in {20: packed, 24: unpacked}.items():
        if size is not None:
            struct.pack_into("<I", data, entry + offset, size)
    return bytes(data)


def test_a_zip_that_lies(whole):
    bomb = zipped(members_of(whole) | {"manifest.json": bytes(40 << 20)}, zipfile.ZIP_DEFLATED)
    assert_refused(bomb, "claim to unpack to")
    assert_refused(with_claimed_sizes(bomb, unpacked=100), "Bad CRC-32")
    plain = zipped(members_of(whole))
    assert_refused(with_claimed_sizes(plain, packed=3 << 30), "larger than the whole file")
    assert_refused(with_claimed_sizes(plain, unpacked=3 << 30), "claim to unpack to")
    assert_refused(zipped(members_of(whole), zipfile.ZIP_BZIP2), "not with deflate")


def test_an_engine_that_was_zipped_again_opens(whole):
    contents = engine_file.from_bytes(zipped(members_of(whole), zipfile.ZIP_DEFLATED))
    assert engine_file.to_bytes(contents) == whole


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "HTML"),
        (zipped({"archive/data.pkl": b""}), "not an engine: it lacks 'manifest.json'"),
        (zipped({"manifest.json": "[" * 100_000}), "damaged"),
        (zipped({"manifest.json": '{"format": 2}'}), "from a newer GlassRT"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file(data, words):
    assert_refused(data, words)


@pytest.mark.filterwarnings("ignore::glassrt.GlassWarning")
def test_a_model_inside_that_does_not_fit(whole):
    members = members_of(whole)
    with pytest.raises(glassrt.ModelError, match="the engine's model is truncated"):
        glassrt.load(zipped(members | {"graph.onnx": members["graph.onnx"][:50]}), "cpu")
    contents = engine_file.from_bytes(whole)
    contents.plan, contents.source.weights["w"] = None, np.zeros((20, 9), np.float32)
    with pytest.raises(glassrt.ModelError, match=r'"w" is float32\[20, 9\]'):
        glassrt.load(engine_file.to_bytes(contents), "cpu")
