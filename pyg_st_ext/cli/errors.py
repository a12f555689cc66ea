"""A user's mistake as one line and a non-zero exit."""

import re
import sys
from typing import Any

import typer
from typer.core import TyperGroup

MISTAKES = (ValueError, TypeError, OSError, FloatingPointError, MemoryError, ImportError)


class OneLineErrors(TyperGroup):
    def main(self, *arguments: Any, **named: Any) -> Any:
        named["standalone_mode"] = False
        try:
            sys.exit(super().main(*arguments, **named))
        except typer.Abort:
            sys.exit(130)
        except Exception as error:
            # typer's errors of usage have no public base class.
            usage = getattr(error, "format_message", None)
            if not (usage or isinstance(error, MISTAKES)):
                raise
            if message := " ".join((usage() if usage else str(error) or type(error).__name__).split()):
                typer.echo("Error: " + re.sub(r"`(\w+)=(.*?)`", _as_flag, message), err=True)
            sys.exit(2 if usage else 1)


def _as_flag(option: re.Match[str]) -> str:
    """A Python option in a message, as it is spelt here."""
    name, value = option[1].replace("_", "-"), option[2].strip("'")
    return {"True": f"--{name}", "False": f"--no-{name}", "...": f"--{name}"}.get(value, f"--{name} {value}")
