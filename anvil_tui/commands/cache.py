"""cache: what Anvil keeps on disk to start sooner."""

import time
from typing import Annotated

import typer

from anvil_mlx.errors import AnvilError
from anvil_mlx.units import format_bytes

from ..flags import AsJson
from ..terminal import print_json, print_table, say


def cache(
    action: Annotated[str, typer.Argument(metavar="[show|clear]")] = "show",
    clear: Annotated[bool, typer.Option("--clear", help="The same as `clear`.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show or clear what is kept on disk to start sooner: prompts, repacks, kernels and more."""
    from anvil_mlx.derived import entries, upkeep

    if action not in ("show", "clear"):
        raise AnvilError(f"`anvil cache` can show or clear, not {action!r}.")
    rows = upkeep.describe()
    if clearing := clear or action == "clear":
        upkeep.clear()
        before, rows = rows, upkeep.describe()
        freed = sum(row.bytes for row in before) - sum(row.bytes for row in rows)
        say(f"Cleared {len(before) - len(rows)} entries; freed {format_bytes(max(freed, 0))}.")
        if rows:
            raise AnvilError(f"{len(rows)} entries could not be deleted. Is their disk read-only?")
    total = sum(row.bytes for row in rows)
    if as_json:
        listed = [
            row.label._asdict() | {"bytes": row.bytes, "used": _when(row.used)} for row in rows
        ]
        folder = str(entries.Kind.PROMPTS.folder)
        print_json({"folder": folder, "total_bytes": total, "entries": listed})
    elif rows:
        cells = [(*row.label, format_bytes(row.bytes), _when(row.used)) for row in rows]
        print_table(("MODEL", "HOLDS", "SIZE", "LAST USED"), cells)
        print(f"\n{format_bytes(total)} in all. `anvil cache clear` deletes it.")
    elif not clearing:
        say("Nothing is cached on disk.")


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
