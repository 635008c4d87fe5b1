"""The commands for TensorRT's users."""

import typer


def register(app: typer.Typer) -> None:
    pass
