"""What the supervisor makes once, and gives to each process that it starts."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from glassrt.serving.frontend.listening import Ports
from glassrt.serving.metrics import Table
from glassrt.serving.models import Model
from glassrt.serving.settings import Settings
from glassrt.serving.shared_memory import SharedFile


@dataclass(frozen=True)
class EngineSlot:
    model: Model
    file: Path
    device: int
    socket_path: str
    listener: int  # that socket's descriptor
    health: SharedFile


@dataclass(frozen=True)
class Layout:
    settings: Settings
    ports: Ports
    engines: list[EngineSlot]
    arenas: list[SharedFile]  # one for each front end
    table: Table

    @property
    def shared_files(self) -> list[SharedFile]:
        return [*self.arenas, self.table.file, *(slot.health for slot in self.engines)]
