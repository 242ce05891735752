import inspect
import json
import socket

import pytest

from graphsafe import programs
from graphsafe.cli import run
from graphsafe.programs.loading import BUILT_IN


@pytest.fixture
def graphsafe(long_talker, capsys):
    folder = long_talker()

    def command(*words):
        capsys.readouterr()
        status = run([*map(str, words), "-m", str(folder), "--device", "cpu"])
        return status, *capsys.readouterr()

    return command


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_program_and_a_copy_of_its_file_give_the_same(graphsafe, tmp_path, name):
    (copy := tmp_path / "copy.py").write_text(inspect.getsource(inspect.getmodule(getattr(programs, name))))
    options = "Why?", "--max-tokens", 4, "--seed", 1
    status, text, summary = graphsafe("run", name.replace("_", "-"), *options)
    assert (status, "steps were replays" in summary) == (0, True)
    assert json.loads(graphsafe("run", copy, *options, "--json")[1])["text"] + "\n" == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_file_gets_its_options_by_their_types(graphsafe, tmp_path, encoding):
    source = (
        "from __future__ import annotations\r\n"
        "async def helper(): ...\r\n"
        "async def main(context, *, size: int, label='é', loud=False, ids: list[int] = [], seed=0):\r\n"
        "    return [context, size, label, loud, ids, seed]\r\n"
    )
    (file := tmp_path / "my program.py").write_bytes(source.encode(encoding))
    words = "--size=3", "--loud", "- a prompt", "--label", "12", "--ids", "[1, 2]", "--seed", 7, "--raw"
    assert json.loads(graphsafe("run", file, *words)[1]) == ["<s>- a prompt", 3, "12", True, [1, 2], 7]


def test_the_commands_own_arguments_are_not_a_programs_options(graphsafe, tmp_path):
    (file := tmp_path / "mine.py").write_text("async def main(c, name='Bo', words=3): return [name, words]")
    assert graphsafe("run", file, "a")[1] == '["Bo", 3]\n'


def test_a_program_may_take_a_path_and_options_named_as_ours(graphsafe, tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "from pathlib import Path\n"
        "async def main(context, out: Path, max_tokens: int = 5, system: str = ''):\n"
        "    return [out.suffix, max_tokens, system, -float('inf')]\n"
    )
    words = "a", "--out", "a.txt", "--max-tokens", 512, "--system", "Be"
    assert graphsafe("run", file, *words)[1] == '[".txt", 512, "Be", null]\n'


@pytest.mark.parametrize(
    ("source", "words", "message"),
    [
        (None, ["run", "nothing", "a"], "neither a file nor one of self_consistency"),
        (None, ["run", "beam_search"], "one prompt"),
        (None, ["run", "beam_search", "two", "words"], "one prompt"),
        (None, ["run", "beam_search", "a", "--beams", "2"], "no option 'beams'; it has num_beams"),
        (None, ["run", "beam_search", "a", "--num-beams", "many"], "num_beams cannot be 'many'"),
        ("def main(context): ...", ["run", "FILE", "a"], "async def main"),
        ("async def a(c): ...\nasync def b(c): ...", ["run", "FILE", "a"], "one of a, b"),
        ("async def main(): ...", ["run", "FILE", "a"], "take a context"),
        ("async def main(c, size): ...", ["run", "FILE", "a"], "needs the option size"),
        ("async def main(c): ...", ["run", "FILE", "a", "--seed", "1"], "seed would not reach it"),
        ("\n1 / 0", ["run", "FILE", "a"], "line 2: ZeroDivisionError"),
        ("async def", ["serve", "--program", "FILE"], "SyntaxError"),
        (None, ["serve", "--program", "beam_search"], "already a program"),
        (None, ["serve", "--api-key", " "], "is empty"),
        (None, ["serve", "--port", "70000"], "--port"),
        (None, ["serve", "--port", "TAKEN"], "cannot listen"),
    ],
)
def test_a_mistake_is_one_line_before_the_model_loads(
    graphsafe, tmp_path, monkeypatch, source, words, message
):
    monkeypatch.setattr("graphsafe.cli.options.ModelOptions.load", None)
    (file := tmp_path / "mine.py").write_text(source or "")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, error = graphsafe(
            *({"FILE": file, "TAKEN": taken.getsockname()[1]}.get(it, it) for it in words)
        )
    assert (status, error.count("\n"), message in error) == (2, 1, True), error
