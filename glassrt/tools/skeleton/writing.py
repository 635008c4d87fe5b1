"""The files of a skeleton: the plugin, and its test."""

from __future__ import annotations

from glassrt.tools.skeleton.as_library import library_source
from glassrt.tools.skeleton.in_python import python_source
from glassrt.tools.skeleton.outline import Outline
from glassrt.tools.skeleton.text import listed, literal

LANGUAGES = ("triton", "cuda", "library")


def files_for(outline: Outline, language: str) -> dict[str, str]:
    """Their names and texts. The first is the plugin."""
    stem = outline.stem
    if language == "library":
        return {
            f"{stem}.cu": library_source(outline),
            f"test_{stem}.py": _test(outline, _COMPILE.format(stem=stem)),
        }
    return {
        f"{stem}.py": python_source(outline, language),
        f"test_{stem}.py": _test(outline, f'    plugin = Path(__file__).with_name("{stem}.py")'),
    }


_COMPILE = """\
    source, plugin = Path(__file__).with_name("{stem}.cu"), tmp_path / "plugin.so"
    if shutil.which("nvcc"):
        compiler = ["nvcc", "-lineinfo", "-arch=native", "-Xcompiler", "-fPIC"]
    else:
        compiler = ["g++", "-x", "c++", "-fPIC"]
    subprocess.run([*compiler, "-shared", f"-I{{INCLUDE_DIR}}", source, "-o", plugin], check=True)\
"""


def _test(outline: Outline, find_plugin: str) -> str:
    compiles = "subprocess" in find_plugin
    examples = [f"{literal(name)}: {literal(value)}" for name, value in outline.examples.items()]
    lines = [
        *(["import shutil", "import subprocess"] if compiles else []),
        "from pathlib import Path",
        "",
    ]
    lines += [f"from glassrt.plugins import {'INCLUDE_DIR, ' if compiles else ''}check", "", ""]
    lines += [
        f"def test_every_format_passes_at_awkward_sizes({'tmp_path' if compiles else ''}):",
        find_plugin,
    ]
    if examples:
        lines.append(listed("attributes = {", examples, "}", 4))
    lines += [f"    report = check(plugin{', attributes=attributes' if examples else ''})"]
    return "\n".join([*lines, "    assert report.passed, str(report)", ""])
