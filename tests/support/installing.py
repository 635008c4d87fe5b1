"""Virtual environments that hold GlassRT as pip installs it, and only what it depends on."""

import importlib.metadata
import os
import shutil
import subprocess
import sysconfig
import tomllib
import venv
from pathlib import Path

from packaging.requirements import Requirement

from tests.support.command_line import ROOT, Outcome

_SOURCES = (".gitignore", "LICENSE", "Makefile", "README.md", "pyproject.toml", "setup.py")
_SOURCES += ("MANIFEST.in", "glassrt", "native")


def run(*command, folder, **variables):
    """With no way to the checkout: inside a git hook, git's variables would be one."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=inherited | variables,
        capture_output=True,
        text=True,
        timeout=900,
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


def commit_sources(folder):
    """A repository of the working tree's sources, less what git ignores."""
    folder.mkdir()
    for name in _SOURCES:
        copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    git += ["-c", "commit.gpgsign=false", "-c", f"core.hooksPath={os.devnull}"]
    for command in ("init -q", "add .", "commit -qm sources", "clean -qfdX"):
        done = run(*git, *command.split(), folder=folder)
        assert done.status == 0, done.err


def link_packages(requirements, folder, skipped):
    """This environment's copies and what they need, as links, which takes no time."""
    for requirement in map(Requirement, requirements):
        applies = not requirement.marker or requirement.marker.evaluate({"extra": ""})
        if not applies or requirement.name in skipped:
            continue
        skipped.add(requirement.name)
        distribution = importlib.metadata.distribution(requirement.name)
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (folder / name).exists():
                (folder / name).symlink_to(distribution.locate_file(name))
        link_packages(distribution.requires or (), folder, skipped)


class Environment:
    def __init__(self, folder, without=()):
        venv.create(folder, symlinks=True)
        self._folder, self._tools = folder, folder / "tools"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        link_packages(declared, self.packages, {*without, "nlohmann-json"})  # it is only for C++
        self._tools.mkdir()
        link_packages(["pip", "setuptools"], self._tools, set())

    def run(self, *command, folder, **variables):
        path = os.pathsep.join([str(self._folder / "bin"), os.environ["PATH"]])
        return run(*command, folder=folder, PATH=path, **variables)

    def pip(self, *arguments):
        """Nothing is downloaded. Only this command can import pip and setuptools."""
        offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")
        command = ("python", "-m", "pip", *arguments, *offline)
        done = self.run(*command, folder=self._folder, PYTHONPATH=str(self._tools))
        assert done.status == 0, done.out + done.err
