import io
import json
import re
import signal
import subprocess
import sys

import pytest
import torch
from support.models import SMOLLM2, greedy
from support.process import child_environment, run_python

from graphsafe import LLM
from graphsafe.bench.floor import step_bytes
from graphsafe.bench.shapes import SHAPES
from graphsafe.bench.workloads import WORKLOADS, Workload
from graphsafe.cli import run
from graphsafe.cli.terminal import printable
from graphsafe.engine.runner import Runner
from graphsafe.models.checkpoint import Checkpoint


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
        (["bench", "--workload", "sprint"], "--workload"),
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


def test_bench_reports_each_workload_beside_the_floor_and_transformers(command, monkeypatch):
    for name, workload in WORKLOADS.items():
        monkeypatch.setitem(WORKLOADS, name, Workload(workload.unit, min(workload.requests, 3), 20, 30))
    workloads = [part for name in (*WORKLOADS, "startup") for part in ("-w", name)]
    status, out, _ = command("bench", *workloads, "--transformers", "--repeats", 1, "--json")
    rows = {row["workload"]: row for row in map(json.loads, out.splitlines())}
    assert (status, list(rows)) == (
        0,
        ["latency", "throughput", "eight", "prefill", "long", "import", "startup"],
    )
    assert rows["latency"]["floor"] > 0
    assert all(rows[name]["transformers"] and rows[name]["replayed_share"] > 0.9 for name in WORKLOADS)
    assert "latency, ms/token" in command("bench", "-w", "latency", "--repeats", 1)[1]


def test_bench_compares_branches_and_http_with_their_alternatives(long_talker, capsys, monkeypatch):
    for name in ("latency", "throughput"):
        monkeypatch.setitem(WORKLOADS, name, Workload(WORKLOADS[name].unit, 2, 20, 30))
    for name, size in (("_CONTEXT_TOKENS", 100), ("_BRANCH_TOKENS", 4), ("WARM_UPS", 0)):
        monkeypatch.setattr(f"graphsafe.bench.serving.{name}", size)
    monkeypatch.setattr("graphsafe.bench.comparison.WARM_UPS", 0)
    monkeypatch.setenv("PYTHONPATH", child_environment()["PYTHONPATH"])
    options = "--serving", "-w", "branches", "-w", "http", "--repeats=1", "--json", "--device=cpu"
    assert run(["bench", str(long_talker()), *options]) == 0
    _, tokens, latency, throughput = map(json.loads, capsys.readouterr().out.splitlines())
    assert (tokens["value"], tokens["other_value"]) == (115, 1600)
    assert (latency["other"], throughput["unit"]) == ("LLM.generate", "tokens/s")


def test_bench_compares_exits_and_drafts_with_plain_decoding(tiny, talker, capsys, monkeypatch):
    monkeypatch.setitem(WORKLOADS, "latency", Workload("ms/token", 1, 8, 24))
    for name in ("depth._BATCH", "depth._PROBE"):
        monkeypatch.setattr(f"graphsafe.bench.{name}", Workload("tokens/s", 8, 4, 10))
    monkeypatch.setattr("graphsafe.bench.comparison.WARM_UPS", 0)
    monkeypatch.setattr("graphsafe.bench.speculation.TASKS", {"echo": "ab" * 9})

    def rows(model, *options):
        assert (
            run(["bench", str(model), "--decoding", "--repeats=1", "--json", "--device=cpu", *options]) == 0
        )
        return {row["unit"]: row for row in map(json.loads, capsys.readouterr().out.splitlines())}

    exits = rows(tiny("ouro"), "-w", "depth")
    assert exits["loops"]["value"] == pytest.approx(2.5, abs=0.5)
    assert exits["commonest"]["value"] < 0.6 * exits["commonest"]["other_value"]
    twin = json.dumps({"model": str(talker), "num_speculative_tokens": 2, "step_cost": 1})
    drafts = rows(talker, "-w", "verify", "-w", "acceptance", "--speculative-config", twin)
    assert drafts["ms/step"]["workload"] == "verifying 2 drafts"
    assert drafts["accepted"]["value"] == drafts["accepted"]["other_value"] > 0
    assert run(["bench", "smollm2-135m", "--decoding", "-w", "acceptance"]) == 2
    assert "random weights say nothing" in capsys.readouterr().err
    monkeypatch.setitem(WORKLOADS, "latency", Workload("ms/token", 1, 8, 300))
    for workload in ("depth", "verify"):
        assert run(["bench", str(tiny("ouro")), "--decoding", "-w", workload]) == 2
        assert "needs a context of 308" in capsys.readouterr().err


def test_generate_takes_the_options_for_loops_and_drafts(long_talker, capsys):
    arguments = ["generate", "hi", "-m", str(long_talker("ouro")), "--max-tokens=12", "--ignore-eos"]
    assert run([*arguments, "--loops=6", "--exit-threshold=0.01", "--min-loops=2", "--max-loops=5"]) == 0
    assert "2.25 loops a token" in capsys.readouterr().err
    assert run([*arguments, "--speculative-config", '{"method": "self", "num_speculative_tokens": 2}']) == 0
    assert re.search(r"12 tokens, .* \d+ of \d+ drafts were accepted", capsys.readouterr().err)
    assert run([*arguments, "--speculative-config", "{method: self}"]) == 2
    assert "--speculative-config is not valid JSON" in capsys.readouterr().err


def test_bench_reports_the_experts_used_and_the_time_on_one_stream(tiny, capsys, monkeypatch):
    monkeypatch.setitem(WORKLOADS, "latency", Workload("ms/token", 1, 20, 10))
    options = ["-w", "latency", "--streams", "--repeats", "1", "--json"]
    assert run(["bench", str(tiny("granite-moe")), *options]) == 0
    row = json.loads(capsys.readouterr().out)
    assert 3 < row["experts_used"] <= row["experts"] == 12
    assert row["serial"] > 0


@pytest.mark.parametrize(
    ("name", "floor"),
    [
        ("falcon-h1-0.5b", 0.33),
        ("granite-4.0-h-tiny", 0.98),
        ("qwen3-30b-a3b", 1.96),
        ("gpt-oss-20b", 1.2),
        ("ouro-1.4b", 3.3),
        ("huginn-3.5b", 35.1),
    ],
)
def test_the_floor_counts_the_experts_and_the_loops_of_one_token(tmp_path, name, floor):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[name]))
    found = step_bytes(Checkpoint(tmp_path), torch.bfloat16, WORKLOADS["latency"])
    assert found / 3.1e9 == pytest.approx(floor, rel=0.03)


def test_bench_times_graphed_beside_its_peers(device, capsys):
    arguments = [
        "bench",
        "--graphed",
        "-w",
        "call",
        "--no-compile",
        "--json",
        "--device",
        device,
        "--repeats",
        "1",
    ]
    assert run(arguments) == 0
    row = json.loads(capsys.readouterr().out)
    assert set(row["values"]) == {"graphsafe", "eager", *(["bare graph"] if device == "cuda" else [])}
    assert min(row["values"].values()) > 0


def test_bench_times_streams_beside_the_serial_graph(device, capsys):
    arguments = ["bench", "--graphed", "--streams", "-w", "small", "--device", device, "--repeats", "1"]
    assert (run([*arguments, "--json"]), run(arguments)) == (0, 0)
    first, heading, line = capsys.readouterr().out.splitlines()
    assert (json.loads(first)["streams"][::2], len(heading.split()), len(line.split())) == ([1, 3], 8, 9)
