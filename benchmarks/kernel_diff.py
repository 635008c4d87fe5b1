"""Compares the kernels that two commits generate for the zoo's models. It needs no GPU.

python -m benchmarks.kernel_diff OLD [NEW] [--models NAME ...] [--precisions fp16 ...]

Without NEW, the working tree is compared. Differences in names alone are ignored. The exit status
is 1 if anything else differs.
"""

import argparse
import ast
import difflib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from zoo import zoo

ROOT = Path(__file__).parents[1]
# It runs with each commit's package, so it uses the public interface alone.
DESCRIBE = """
import json, sys, glassrt
model, precision, target = sys.argv[1:]
calibration = "per-token" if precision in ("int8", "fp8") else None
engine = glassrt.build(model, precision, target=target, opt_level=0, calibration=calibration)
print(json.dumps([kernel["source"] for kernel in engine.describe()["kernels"]]))
"""


def without_names(source):
    """Triton source with its variables numbered in order of appearance. CUDA C++ stays as it is."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return source
    for function in (node for node in tree.body if isinstance(node, ast.FunctionDef)):
        numbers = {}
        for node in ast.walk(function):
            if isinstance(node, ast.arg):
                node.arg = numbers.setdefault(node.arg, f"x{len(numbers)}")
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                numbers.setdefault(node.id, f"x{len(numbers)}")
        for node in ast.walk(function):
            if isinstance(node, ast.Name):
                node.id = numbers.get(node.id, node.id)
    return ast.unparse(tree)


def checked_out(commit, scratch):
    if commit is None:
        return ROOT
    folder = tempfile.mkdtemp(dir=scratch)
    archive = subprocess.check_output(["git", "archive", commit, "glassrt"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return Path(folder)


def kernels_of(tree, model, precision, target):
    """Each kernel's source, by its form without names."""
    command = [sys.executable, "-c", DESCRIBE, str(model), precision, target]
    printed = subprocess.check_output(command, cwd=tree, env=os.environ | {"PYTHONPATH": str(tree)})
    return {without_names(source): source for source in json.loads(printed)}


def differences(old, new):
    gone, added = (
        [line for key, source in ours.items() if key not in theirs for line in source.splitlines()]
        for ours, theirs in ((old, new), (new, old))
    )
    return list(difflib.unified_diff(gone, added, "old", "new", lineterm=""))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("old")
    parser.add_argument("new", nargs="?")
    names = zoo.manifest()
    light = [name for name in names if f"{name}-small" not in names]
    parser.add_argument("--models", nargs="+", default=light, help="by default, no heavy ones")
    parser.add_argument("--precisions", nargs="+", default=["fp16"])
    parser.add_argument("--target", default="sm_90", help="emulator compiles nothing, and is quick")
    arguments, differed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as scratch:
        trees = [checked_out(commit, scratch) for commit in (arguments.old, arguments.new)]
        for name in arguments.models:
            model = zoo.write(name, scratch)
            for precision in arguments.precisions:
                old, new = (kernels_of(tree, model, precision, arguments.target) for tree in trees)
                same = len(old.keys() & new.keys())
                print(f"{name}, {precision}: {same} equal, of {len(old)} and {len(new)} kernels")
                for line in differences(old, new):
                    print(line)
                differed |= old.keys() != new.keys()
            for file in Path(scratch).glob(f"{model.name}*"):
                file.unlink()
    sys.exit(differed)


if __name__ == "__main__":
    main()
