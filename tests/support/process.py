"""Runs code in a process of its own, for what may abort or must start cold."""

import os
import subprocess
import sys
import textwrap


def child_environment(changes=None):
    return {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **(changes or {})}


def run_python(*arguments, env=None, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=child_environment(env),
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )


def run_code(code, *arguments, **options):
    return run_python("-c", textwrap.dedent(code), *arguments, **options)
