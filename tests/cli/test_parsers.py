"""Seeded properties of the shape and flag parsers: valid text reads back, and none crashes."""

import random

import onnx
import pytest

from glassrt.cli.build_flags import BuildFlags
from glassrt.plan.options import BuildOptions, parse_shape
from glassrt.support.errors import BuildError
from glassrt.trt.trtexec import flags as trtexec
from tests.support.command_line import glassrt_command as cli
from tests.support.models import model, normal

NAMES = ["x", "input:0", "a=b", "a b", "größe", "/m/Conv_output_0", "1x2", "[x]"]
SCRAPS = [
    *"xX,:=[]()'\"*+-._ \t\n\0\\é\u00d7\u00b2\u0663\udcff",
    *["0", "1", "20", "-1", "1e9", "nan", "inf", "9" * 30, "9" * 5000, "1x20", "x="],
    *["fp16", "INT8", "scalar", "chw", "sm_", "G", "workspace"],
]


def noise(rng):
    return "".join(rng.choices(SCRAPS, k=rng.randrange(7)))


def random_shape(rng):
    return tuple(rng.choice([0, 1, 3, 224, 1 << 33]) for _ in range(rng.randrange(1, 6)))


def spelled(shape, rng):
    inner = rng.choice(["x", "X", ",", ", ", " x ", "\u00d7"]).join(map(str, shape))
    return rng.choice(["{}", "[{}]", "({})", " {} ", "[ {} ]", "({},)"]).format(inner)


def test_every_spelling_of_a_profile_reads_back():
    rng = random.Random(0)
    for _ in range(500):
        name, low = rng.choice(NAMES), random_shape(rng)
        points = [tuple(size + step for size in low) for step in (0, 1, 7)]
        assert parse_shape(spelled(low, rng)) == low
        text = ":".join(spelled(point, rng) for point in points)
        assert BuildFlags(shape=[f"{name}={text}"]).profiles == {name: tuple(points)}


def test_any_text_is_a_profile_or_a_build_error():
    rng, accepted = random.Random(0), 0
    for _ in range(5000):
        try:
            profile = BuildOptions.parse(shapes={"x": noise(rng)}).shapes["x"]
        except BuildError:
            continue
        accepted += 1
        assert all(0 <= low <= opt <= high for low, opt, high in zip(*profile, strict=True))
        assert parse_shape(str(list(profile.opt))) == profile.opt
    assert 100 < accepted < 2500


def test_trtexecs_shapes_read_back():
    rng = random.Random(0)
    for _ in range(500):
        shapes = {name: random_shape(rng) for name in rng.sample(NAMES, rng.randrange(1, 4))}
        quote = rng.choice(["", "'", '"'])
        items = (f"{quote}{n}{quote}:{'x'.join(map(str, shape))}" for n, shape in shapes.items())
        assert trtexec.Options([f"--shapes={','.join(items)}"])["shapes"] == shapes


def test_any_value_of_a_trtexec_flag_is_taken_or_a_usage_error():
    rng = random.Random(0)
    for name in [*trtexec.WORKING, *trtexec.IDLE]:
        for text in [*SCRAPS, *(noise(rng) for _ in range(20))]:
            try:
                options = trtexec.Options([f"--{name}={text}"])
            except trtexec.UsageError as error:
                assert f"--{name}" in str(error)
            else:
                assert name in options.given or name in options.profiles[0]


@pytest.mark.parametrize(
    "flag",
    [
        *("--shape=x=", "--io-dtype=x=", "--io-layout=x=", "--node-precision=y=", "--precision="),
        *("--opt-level=", "--tolerance=", "--calibration=", "--extra-output="),
    ],
)
def test_any_value_of_a_build_flag_builds_or_gives_one_message(flag, tmp_path):
    proto = model("(float[n, m] x) => (y) { y = MatMul(x, w) }", w=normal(20, 4))
    onnx.save(proto, tmp_path / "m.onnx")
    rng, engine = random.Random(flag), tmp_path / "m.engine"
    for _ in range(12):
        done = cli("build", tmp_path / "m.onnx", "-o", engine, "--target=cpu", flag + noise(rng))
        assert engine.exists() == (done.status == 0)
        assert done.status == 0 or (done.status in (1, 2) and "rror: " in done.err)
        engine.unlink(missing_ok=True)
