import io
import json
import re
import signal
import subprocess
import sys

import pytest
from support.models import SMOLLM2, greedy
from support.process import child_environment, run_python

from graphsafe import LLM
from graphsafe.cli import run
from graphsafe.cli.terminal import printable
from graphsafe.engine.runner import Runner


@pytest.fixture
def command(talker, capsys):
    def invoke(name, *arguments):
        capsys.readouterr()
        status = run([name, "--model", str(talker), *map(str, arguments)])
        return status, *capsys.readouterr()

    return invoke


@pytest.fixture(scope="module")
def answer(talker):
    llm = LLM(talker)

    def to(*turns):
        messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
        return llm.chat(messages, greedy(8))[0].outputs[0].text

    return to


SHORT = ("--max-tokens", 8, "--ignore-eos")


@pytest.mark.hub
def test_the_main_job():
    done = run_python("-m", "graphsafe", "generate", "Why is the sky blue?", "--max-tokens", 24)
    assert "Rayleigh scattering" in done.stdout, done.stderr
    assert "tokens/s" in done.stderr
    assert int(done.stderr.split(" of 24 steps were replays")[0].split()[-1]) >= 22
    assert SMOLLM2 in "".join(run_python("-m", "graphsafe", "generate", "--help").stdout.split())


def test_generate_streams_the_answer_and_reports_apart_from_it(command, answer, device):
    status, out, err = command("generate", "[bold]hi", *SHORT, "--device", device)
    assert (status, out) == (0, answer("[bold]hi") + "\n")
    assert ("8 of 8 steps were replays (CUDA graphs)" if device == "cuda" else "6 of 8 steps") in err


def test_generate_answers_a_file(command, answer, tmp_path):
    prompts, results = tmp_path / "prompts.jsonl", tmp_path / "results.jsonl"
    lines = [
        {"id": 7, "prompt": "one", "text": "mine"},
        {"messages": [{"role": "user", "content": "two"}]},
        {"prompt_token_ids": [5], "max_tokens": 2, "n": 2, "logprobs": 0},
    ]
    prompts.write_text("\n".join(map(json.dumps, lines)))
    status, out, err = command("generate", "--input", prompts, *SHORT)
    first, second, *sampled = map(json.loads, out.splitlines())
    assert (status, first["id"], first["input_text"], first["text"]) == (0, 7, "mine", answer("one"))
    assert second["text"] == answer("two")
    assert [(it["index"], len(it["logprobs"])) for it in sampled] == [(0, 2), (1, 2)]
    assert "3 prompts, 20 tokens" in err
    assert command("generate", "--input", prompts, "--output", results, *SHORT)[:2] == (0, "")
    assert json.loads(results.read_text().split("\n")[0]) == first


def test_the_system_message_applies_to_every_kind_of_line(command, tmp_path):
    user, system = {"role": "user", "content": "hi"}, {"role": "system", "content": "be brief"}
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, ["hi", [user], [system, user]])))
    plain, briefed = (
        [
            json.loads(line)["token_ids"]
            for line in command("generate", "-i", tmp_path / "in.jsonl", *SHORT, *more)[1].splitlines()
        ]
        for more in ([], ["--system", "be brief"])
    )
    assert briefed == [plain[2]] * 3 != plain


def test_ctrl_c_keeps_the_answers_that_were_finished(command, tmp_path, monkeypatch):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a", "max_tokens": 1}\n"b"')
    steps, launch = iter(range(5)), Runner.launch

    def launch_five(*arguments):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return launch(*arguments)

    monkeypatch.setattr(Runner, "launch", launch_five)
    assert command("generate", "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out", *SHORT)[0] == 130
    assert json.loads((tmp_path / "out").read_text())["prompt"] == "a"


def test_a_bad_line_is_named_and_earlier_results_survive(command, tmp_path):
    (tmp_path / "in.txt").write_text("fine\n\n" + "x" * 300)
    (tmp_path / "out").write_text("earlier")
    status, _, err = command("generate", "--input", tmp_path / "in.txt", "--output", tmp_path / "out")
    assert (status, (tmp_path / "out").read_text()) == (2, "earlier")
    assert "in.txt, line 3: the prompt is too long" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate"], "either a prompt or --input"),
        (["generate", " "], "empty"),
        (["generate", "a", "--top-p", "2"], "top_p"),
        (["generate", "a", "--max-tokens", "many"], "--max-tokens"),
        (["generate", "a", "--colour"], "--colour"),
        (["generate", "a", "--model", "./no/such/folder"], "neither a folder"),
        (["generate", "--input", "missing.txt"], "cannot read missing.txt"),
        (["generate", "a", "--output", "no/such/folder/out"], "cannot write"),
        (["generate", "a", "--kv-cache-tokens", "1000000000"], "kv_cache_tokens"),
    ],
)
def test_bad_input_prints_one_line_and_exits_2(command, arguments, message):
    status, out, err = command(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_chat_remembers_clears_and_survives_a_bad_turn(command, answer, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"one\n{'x' * 300}\n\ntwo\n/clear\ntwo\n/exit\nunread\n"))
    status, out, err = command("chat", *SHORT)
    first = answer("one")
    assert (status, out) == (0, f"{first}\n{answer('one', first, 'two')}\n{answer('two')}\n")
    assert "too long" in err


def test_ctrl_c_exits_quietly(talker):
    arguments = [sys.executable, "-m", "graphsafe", "chat", "--model", talker, "--max-tokens", "2"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(arguments, **pipes, env=child_environment()) as process:
        process.stdin.write(b"hello\n")
        process.stdin.flush()
        assert b"replays" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert b"Traceback" not in process.stderr.read()


def test_a_terminal_is_never_sent_control_codes():
    assert printable("a\x1b[2J\n\té") == "a\\x1b[2J\n\té"


def test_generate_takes_the_options_for_loops_and_drafts(long_talker, capsys):
    arguments = ["generate", "hi", "-m", str(long_talker("ouro")), "--max-tokens=12", "--ignore-eos"]
    assert run([*arguments, "--loops=6", "--exit-threshold=0.01", "--min-loops=2", "--max-loops=5"]) == 0
    assert "2.25 loops a token" in capsys.readouterr().err
    assert run([*arguments, "--speculative-config", '{"method": "self", "num_speculative_tokens": 2}']) == 0
    assert re.search(r"12 tokens, .* \d+ of \d+ drafts were accepted", capsys.readouterr().err)
    assert run([*arguments, "--speculative-config", "{method: self}"]) == 2
    assert "--speculative-config is not valid JSON" in capsys.readouterr().err
