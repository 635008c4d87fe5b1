"""The loader refuses what Python refuses, and never crashes. It runs under ASan and UBSan."""

import copy
import json
import os
import random
import re
import subprocess
import zipfile

import pytest

from tests.container import test_damaged_engines as python
from tests.container.test_damaged_engines import edited, members_of, whole, zipped  # noqa: F401
from tests.native import building, recipe_engines
from tests.support.command_line import ROOT
from tests.support.marks import thorough

OK, FILE, NEEDS_PYTHON, INTERNAL = 0, 1, 2, 8
KEPT = {path.stem: path for path in (ROOT / "tests" / "engines").glob("*.engine")}
# Where the two readers differ in their words. The second case is compressed, which C++ never reads.
OTHER_WORDS = {"Expected `int` >= 0": "has the size -1", "Bad CRC-32": "has compressed"}


def outcomes(files):
    """The status and the message of loading and running each."""
    program, driver = building.sanitized_loader()
    done = subprocess.run(
        [program],
        input=b"".join(len(data).to_bytes(8, "little") + data for data in files),
        env=os.environ | {"GLASSRT_CUDA_DRIVER": str(driver)},
        capture_output=True,
        timeout=600,
    )
    lines = [line.decode(errors="replace").split(" ", 1) for line in done.stdout.split(b"\n")[:-1]]
    assert done.returncode == 0, f"file {len(lines)}: {done.stderr.decode(errors='replace')}"
    found = [(int(status), message) for status, message in lines]
    assert len(found) == len(files) and not [x for x in found if x[0] == INTERNAL]
    return found


def cases_of(test):
    return test.pytestmark[0].args[1]


def test_pythons_own_cases(whole, monkeypatch):  # noqa: F811
    refused = []
    monkeypatch.setattr(python, "assert_refused", lambda *case: refused.append(case))
    for test in (python.test_a_plan_that_lies, python.test_a_safetensors_header_that_lies):
        for case in cases_of(test):
            test(whole, *case)
    python.test_a_zip_that_lies(whole)
    refused += cases_of(python.test_another_kind_of_file)
    refused = [case for case in refused if "warps" not in case[1]]  # a field that no run reads
    for (status, message), (_, words) in zip(outcomes([x for x, _ in refused]), refused):
        assert status == (NEEDS_PYTHON if words == "Bad CRC-32" else FILE), words
        assert re.search(OTHER_WORDS.get(words, words), message)
    assert len(refused) > 20


def test_files_that_python_opens_too(whole):  # noqa: F811
    again = zipped(members_of(whole))
    with_a_header = b'\x08\0\0\0{"a": 1}' + whole
    odd = {"a": float("nan"), "b": -float("inf"), "c": '\\"NaN', "d": 1 << 200}
    with_odd_metadata = edited(whole, "manifest.json", lambda tree: tree.update(metadata=odd))
    files = [whole, again, with_a_header, with_odd_metadata]
    *opened, (status, message) = outcomes([*files, zipped(members_of(whole), zipfile.ZIP_DEFLATED)])
    assert opened == [(OK, "")] * len(files)
    assert status == NEEDS_PYTHON and "has compressed" in message


def test_the_kept_files_run_or_say_how_to_rebuild_them():
    for name, (status, message) in zip(KEPT, outcomes([x.read_bytes() for x in KEPT.values()])):
        if name.startswith("plan-3"):
            assert (status, message) == (OK, ""), name
        else:
            assert status == NEEDS_PYTHON and "glassrt.load('old.engine').save(" in message, name


def test_an_engine_cut_anywhere(whole):  # noqa: F811
    lengths = [*range(40), *range(len(whole) - 40, len(whole)), *range(41, len(whole), 397)]
    for status, message in outcomes([whole[:length] for length in lengths]):
        assert status == FILE and re.search("truncated|not a GlassRT engine", message)


@pytest.mark.parametrize("flips", [400, thorough(10_000)])
def test_a_flipped_bit_is_refused_unless_it_is_outside_the_members(whole, flips):  # noqa: F811
    rng, files, places = random.Random(0), [], []
    directory = whole.index(b"PK\x01\x02")
    for _ in range(flips):
        damaged, place = bytearray(whole), rng.randrange(rng.choice([0, directory]), len(whole))
        damaged[place] ^= 1 << rng.randrange(8)
        files.append(bytes(damaged))
        places.append(place)
    starts = {whole.index(data): len(data) for data in members_of(whole).values()}
    for place, (status, _) in zip(places, outcomes(files)):
        is_inside = any(0 <= place - start < size for start, size in starts.items())
        assert status == FILE or (status in (OK, NEEDS_PYTHON) and not is_inside)


def mutants(data, member, count):
    """With correct checksums."""
    rng, members = random.Random(0), members_of(data)
    tree = json.loads(members[member])
    places = list(python.slots(tree))
    numbers = [(holder, key) for holder, key in places if type(holder[key]) is int]
    for _ in range(count):
        choice = rng.random()
        holder, key = rng.choice(numbers if choice < 0.5 else places)
        before = copy.copy(holder)
        if choice < 0.5:
            far = rng.choice([1 << 24, 1 << 31, 1 << 62, (1 << 63) - 1, 1 << 100])
            holder[key] = rng.choice([holder[key] + 1, holder[key] - 1, 0, -1, far, -far])
        elif choice < 0.6:
            del holder[key]
        else:
            other, other_key = rng.choice(places)
            odd = other[other_key] if choice < 0.8 else rng.choice(python.ODD_VALUES)
            holder[key] = copy.deepcopy(odd)
        yield zipped(members | {member: json.dumps(tree)})
        holder.clear()
        holder.update(before) if isinstance(holder, dict) else holder.extend(before)


@pytest.mark.parametrize("count", [100, thorough(1500)])
@pytest.mark.parametrize("seed", ["manifest", "plan", "plan-3-state", "plan-3-steps", "recipes"])
def test_well_checksummed_nonsense_is_refused_or_usable(whole, seed, count):  # noqa: F811
    data = KEPT[seed].read_bytes() if seed in KEPT else whole
    if seed == "recipes":
        data = recipe_engines.engine_of(*recipe_engines.chains(12))
    member = "manifest.json" if seed == "manifest" else "plan.json"
    statuses = [status for status, _ in outcomes(list(mutants(data, member, count)))]
    assert FILE in statuses and OK in statuses


def test_every_action_of_a_recipe():
    files = [recipe_engines.engine_of(*make()) for make in recipe_engines.ALL.values()]
    for status, message in outcomes(files):
        assert status == OK or "needs 4202100 bytes" in message  # more than load_each reads
