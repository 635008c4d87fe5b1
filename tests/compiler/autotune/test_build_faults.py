"""Builds that are interrupted, killed, out of disk space, or not alone. The workers are real."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import onnx
import psutil
import pytest

import glassrt
from glassrt.compiler.autotune import compiler
from glassrt.compiler.autotune.cache import Cache
from glassrt.compiler.autotune.digest import digest_kernel
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.runner.process import Worker
from glassrt.support import dtypes, files
from tests.support.command_line import ROOT, python
from tests.support.models import model

# Each shape makes a kernel of its own.
KERNELS = 8
MODEL = model(
    f"({', '.join(f'float[{n + 2}] x{n}' for n in range(KERNELS))}) => "
    f"({', '.join(f'y{n}' for n in range(KERNELS))}) "
    f"{{ {' '.join(f'y{n} = Neg(x{n})' for n in range(KERNELS))} }}"
)
BUILD = ["build", "m.onnx", "--target", "sm_90", "--cache-dir", "cache", "-o"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    os.mkdir("tmp")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return glassrt.build(MODEL, target="sm_90", cache_dir=tmp_path_factory.mktemp("c")).serialize()


@pytest.fixture
def start(ctrl_c):
    """Starts Python with temporary files of its own, as a terminal's foreground job would be."""
    started = []

    def run(*arguments):
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        variables = {"PYTHONPATH": paths, "TMPDIR": os.path.abspath("tmp"), "GLASSRT_JOBS": "1"}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, *arguments]
        started.append(subprocess.Popen(command, env=os.environ | variables, text=True, **pipes))
        return started[-1]

    yield run
    for process in started:
        with process:
            process.kill()


def wait_until(condition):
    patience = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < patience
        time.sleep(0.005)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def entries():
    """An entry that is written again gets another inode."""
    return {path.name: path.stat().st_ino for path in Path("cache").rglob("*.json")}


def leftovers():
    return [*Path().rglob("*.tmp"), *Path("tmp").iterdir()]


def assert_the_next_build_resumes(undisturbed):
    kept = entries()
    assert glassrt.build("m.onnx", target="sm_90", cache_dir="cache").serialize() == undisturbed
    assert len(entries()) == KERNELS and kept.items() <= entries().items()


@pytest.mark.filterwarnings("error::glassrt.GlassWarning")
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_build_that_is_stopped(number, status, start, undisturbed):
    Path("m.engine").write_bytes(b"old")
    build = start("-m", "glassrt", *BUILD, "m.engine")
    wait_until(entries)
    workers = psutil.Process(build.pid).children(recursive=True)
    build.send_signal(number)
    assert "Traceback" not in build.communicate()[1]
    assert workers and build.returncode == status
    if number == signal.SIGKILL:  # the workers have to notice for themselves
        wait_until(lambda: all(map(is_gone, workers)))
        # As the next worker does: one may have written a file in its last instant.
        files.remove_abandoned(Path("tmp"), "glassrt-worker")
    assert all(map(is_gone, workers)) and not os.listdir("tmp")
    assert Path("m.engine").read_bytes() == b"old" and 0 < len(entries()) < KERNELS
    assert_the_next_build_resumes(undisturbed)
    assert not leftovers()


def test_two_builds_share_a_cache(start, undisturbed):
    builds = {name: start("-m", "glassrt", *BUILD, name) for name in ("a.engine", "b.engine")}
    for name, build in builds.items():
        assert (build.communicate()[1], build.returncode) == ("", 0)
        assert Path(name).read_bytes() == undisturbed
    wait_until(lambda: not leftovers())
    assert len(entries()) == KERNELS


@pytest.mark.filterwarnings("error::glassrt.GlassWarning")
def test_a_full_disk_is_not_blamed_on_the_kernel(start, undisturbed):
    program = """if True:
        import resource, glassrt.cli
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        glassrt.cli.main()
    """
    build = start("-B", "-c", program, *BUILD, "m.engine")
    assert "error: cannot write temporary files in" in build.communicate()[1]
    assert build.returncode == 1 and not Path("m.engine").exists() and not leftovers()
    assert_the_next_build_resumes(undisturbed)


def test_a_full_cache_is_a_notice():
    program = """if True:
        import pathlib, resource
        from glassrt.compiler.autotune.cache import Cache
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        for key, size in {"small": 9, "large": 999}.items():
            Cache(pathlib.Path("cache"), "cubins").put(key, "x" * size)
    """
    done = python("-B", "-c", program)
    assert done.status == 0 and "cannot write to the cache" in done.err
    assert list(entries()) == ["small.json"] and not leftovers()


def test_what_a_killed_writer_left_is_removed_and_a_live_ones_is_not(start):
    program = """if True:
        import pathlib
        from glassrt.support.files import replacing, scratch_folder
        entry, engine = map(pathlib.Path, ["cache/v1/cubins/a.json", "m[1].engine"])
        entry.parent.mkdir(parents=True)
        with replacing(entry), replacing(engine), scratch_folder("glassrt-worker") as folder:
            (folder / "kernel.ptx").touch()
            input("writing\\n")
    """

    def write_beside_it():
        Cache(Path("cache"), "cubins").put("b", 1)
        with files.replacing(Path("m[1].engine")) as file:
            file.write(b"whole")
        files.remove_abandoned(Path("tmp"), "glassrt-worker")

    writer = start("-c", program)
    assert writer.stdout.readline() == "writing\n"
    write_beside_it()
    assert len(set(leftovers())) == 3
    writer.kill()
    writer.wait()
    write_beside_it()
    assert not leftovers() and Path("m[1].engine").read_bytes() == b"whole"


def test_a_temporary_file_that_is_swept_before_its_lock_is_made_again(monkeypatch):
    claim = files._claim

    def sweep_first(*arguments):
        monkeypatch.setattr(files, "_claim", claim)
        files.remove_abandoned(Path())
        return claim(*arguments)

    monkeypatch.setattr(files, "_claim", sweep_first)
    with files.replacing(Path("é" * 120)) as file:
        file.write(b"whole")
    assert Path("é" * 120).read_bytes() == b"whole" and not leftovers()


def test_ctrl_c_kills_a_busy_worker_and_its_tools(monkeypatch):
    Path("busy.py").write_text(
        """if True:
        import subprocess
        from glassrt.runner.process import serve, tell

        def handle(request):
            tool = subprocess.Popen(["sleep", "600"])
            tell(tool.pid)
            tool.wait()

        serve(handle)
        """
    )
    monkeypatch.syspath_prepend(os.getcwd())
    processes = []

    def interrupt(tool):
        processes.extend([psutil.Process(tool), psutil.Process(tool).parent()])
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Worker("busy").ask(None, 120, interrupt)
    wait_until(lambda: all(map(is_gone, processes)))


def test_workers_that_start_early_are_the_ones_that_compile(monkeypatch):
    monkeypatch.setenv("GLASSRT_JOBS", "1")
    started, start = [], Worker._start
    monkeypatch.setattr(Worker, "_start", lambda self: started.append(self) or start(self))
    compiler._workers.retire_idle()
    own = compiler.KernelCompiler(Hardware.typical(90), Path("cache"))
    own.prepare()
    wait_until(lambda: started)
    assert own.compile([[digest_kernel(dtypes.FLOAT32)]], lambda done, total: None) == [None]
    own.cancel()
    assert len(started) == 1
