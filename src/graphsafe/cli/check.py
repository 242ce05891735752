"""`graphsafe check`: run a script with every replay verified, and report on each graphed function."""

import os
import runpy
import sys
import threading
import traceback
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from graphsafe.cli.terminal import note, show
from graphsafe.errors import InputError, counted, first_line

SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True, "allow_interspersed_args": False}
_FOUND_SOMETHING = 1


def check(
    context: Context,
    script: Annotated[Path, Argument(help="A Python file. What follows goes to it.")],
    html: Annotated[Path | None, Option(help="Also draw the graphs and fallbacks in this file.")] = None,
) -> int:
    """Run a script, comparing each replay with an eager run. Exits with 1 on a hazard or an error."""
    _require_python(script)
    arguments = context.args
    if html is None and len(arguments) > 1 and arguments[0] == "--html":
        html, arguments = Path(arguments[1]), arguments[2:]
    html = html and _require_writable(html, script)
    from graphsafe.runtime import checking, draw

    with checking() as functions:
        earlier = threading.enumerate()
        finished = _run(script.absolute(), arguments)
        while threads := [it for it in threading.enumerate() if _would_delay_exit(it) and it not in earlier]:
            threads[0].join()
    called = [function for function in functions if function.stats().calls]
    for function in called:
        show(f"\n{function.explain(rerun=False)}\n")
    stats = [function.stats() for function in called]
    hazards, verified = sum(len(it.fallbacks) for it in stats), sum(it.verified for it in stats)
    unverified = sum(it.unverified for it in stats)
    counts = (
        counted(len(called), "graphed function"),
        f"{counted(verified, 'replay')} verified",
        counted(hazards, "hazard"),
    )
    show(f"\n{', '.join(counts)}{f'; {unverified} not verified' if unverified else ''}\n")
    if not (verified or hazards):
        note("graphsafe: nothing was verified; a function replays from its second call with the same shapes")
    if html:
        draw(called, html)
    return _FOUND_SOMETHING if hazards or not finished else 0


def _would_delay_exit(thread: threading.Thread) -> bool:
    """The workers of an executor that was left open would wait for ever: only the exit itself wakes them."""
    target = getattr(thread, "_target", None) or type(thread)
    return not thread.daemon and not str(getattr(target, "__module__", "")).startswith("concurrent.futures")


def _require_python(script: Path) -> None:
    try:
        compile(script.read_bytes(), str(script), "exec")
    except OSError as error:
        raise InputError(f"cannot read {script}: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{script} is not a Python script: {first_line(error)}") from None


def _require_writable(page: Path, script: Path) -> Path:
    """Before the script runs, and as an absolute path, since the script may change the directory."""
    if page.suffix == ".py" or (os.path.exists(page) and page.samefile(script)):
        raise InputError(f"--html takes the page to write, and {page} is a script")
    if os.path.isdir(page) or not os.access(page if os.path.exists(page) else f"{page.parent}/.", os.W_OK):
        raise InputError(f"cannot write {page}: it must be a file in a folder that exists and can be written")
    return page.absolute()


def _run(script: Path, arguments: list[str]) -> bool:
    """As `python script.py` would. False if it fails."""
    argv, path = sys.argv, list(sys.path)
    sys.argv, sys.path[:1] = [str(script), *arguments], [str(script.resolve().parent), *sys.path[:1]]
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            note(f"graphsafe: the script exited with {leaving.code}")
            return False
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        note("".join(traceback.format_exception(type(error), error, frames)).rstrip())
        return False
    finally:
        sys.argv, sys.path[:] = argv, path
    return True
