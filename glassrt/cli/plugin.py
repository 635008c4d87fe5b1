"""glassrt plugin"""

import typer

app = typer.Typer(help="Write and check plugins.", no_args_is_help=True, rich_markup_mode=None)
