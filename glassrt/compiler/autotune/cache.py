"""The cache of cubins and timings: one checksummed file for each entry, so builds can share it."""

from __future__ import annotations

import hashlib
import importlib.metadata
import json
import os
from pathlib import Path
from typing import Any

from glassrt.support.errors import BuildError, notice
from glassrt.support.files import cause_of, remove_abandoned, replacing, sealed, unsealed_json

FORMAT = 1


def toolchain() -> str:
    try:
        return f"triton {importlib.metadata.version('triton')}"
    except importlib.metadata.PackageNotFoundError:
        raise BuildError("building for a GPU needs Triton: pip install triton") from None


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


class Cache:
    def __init__(self, folder: Path, kind: str) -> None:
        self.folder = Path(os.path.expanduser(folder), f"v{FORMAT}", kind)
        self._complained = False
        self._tidied = False

    def get(self, key: str) -> Any:
        path = self.folder / f"{key}.json"
        try:
            entry = unsealed_json(path.read_bytes())
        except OSError:
            return None
        if entry is None:
            self._complain(f"the cache entry {path} is damaged, and will be made again")
        return entry

    def put(self, key: str, entry: Any) -> None:
        text = json.dumps(entry).encode()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            if not self._tidied:  # once, since the folder may be long
                self._tidied = True
                remove_abandoned(self.folder)
            with replacing(self.folder / f"{key}.json", lasting=False) as file:
                file.write(sealed(text))
        except OSError as error:
            self._complain(f"cannot write to the cache {self.folder}: {cause_of(error)}")

    def _complain(self, message: str) -> None:
        if not self._complained:
            self._complained = True
            notice(message)
