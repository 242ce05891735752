"""The `graphsafe` command. torch is imported only once a command needs it."""

import os
import sys

import typer

from graphsafe.cli import check, program
from graphsafe.cli.bench import bench
from graphsafe.cli.chat import chat
from graphsafe.cli.generate import generate
from graphsafe.cli.serve import serve
from graphsafe.cli.terminal import note
from graphsafe.errors import EngineError, InputError

_FAILED, _BAD_INPUT, _INTERRUPTED, _BROKEN_PIPE = 1, 2, 130, 141

app = typer.Typer(
    help="Run and serve models through safe CUDA graphs, and check your own code for graph hazards.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (generate, chat, serve, bench):
    app.command()(_command)
app.command("run", cls=program.Command)(program.run_program)
app.command(context_settings=check.SETTINGS)(check.check)


def run(arguments: list[str]) -> int:
    """Run a command line, and return its exit status."""
    try:
        return app(arguments or ["--help"], prog_name="graphsafe", standalone_mode=False) or 0
    except (InputError, EngineError) as error:
        message, status = str(error), _BAD_INPUT if isinstance(error, InputError) else _FAILED
    except (KeyboardInterrupt, typer.Abort):
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the last flush fails again.
        return _BROKEN_PIPE
    except Exception as error:
        if not hasattr(error, "format_message"):  # A usage error, from whichever click typer uses.
            raise
        message, status = error.format_message(), _BAD_INPUT
    note(f"graphsafe: error: {' '.join(message.splitlines())}")
    return status


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(run(sys.argv[1:]))
