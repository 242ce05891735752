import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.models import save_variant
from support.process import child_environment

from graphsafe import LLM
from graphsafe.bench.decoding import row_counts
from graphsafe.bench.floor import step_bytes
from graphsafe.bench.shapes import SHAPES
from graphsafe.bench.workloads import WORKLOADS, Workload
from graphsafe.engine.runner import Runner
from graphsafe.models.checkpoint import Checkpoint


@pytest.fixture
def loads(monkeypatch):
    """The options that set each engine apart. No two may be open at once."""
    engines, found = [], []

    def load(model, device, dtype, graphs, **options):
        assert all(it._driver.closed for it in engines)
        engines.append(LLM(model, device=device, dtype=dtype, graphs=graphs, **options))
        found.append(options)
        return engines[-1]

    monkeypatch.setattr("graphsafe.bench.subject.LLM", load)
    return found


def test_the_plain_workloads_share_an_engine_and_stand_beside_transformers(bench, talker, loads):
    rows = bench(talker, *(f"--workload={name}" for name in WORKLOADS), "--against=transformers")
    assert loads == [{}]
    assert rows["latency"]["against"]["floor"] > 0
    for name in WORKLOADS:
        assert rows[name]["notes"]["replayed"] > 0.8
        assert rows[f"{name}, transformers"]["against"] == {"default": rows[name]["value"]}


def test_rival_engines_are_loaded_one_after_the_other(bench, talker, loads, monkeypatch):
    monkeypatch.setitem(WORKLOADS, "latency", Workload("ms/token", 1, 2, 3))
    rows = bench(talker, "--against=deterministic", "--against=one-stream", "--graphs=off")
    assert loads == [{}, {"deterministic": True}, {"streams": 1}]
    assert [*rows] == ["latency", "latency, deterministic", "latency, one-stream"]


def test_the_experts_that_were_used_are_counted(bench, tiny):
    notes = bench(tiny("granite-moe"), "--graphs=off")["latency"]["notes"]
    assert 3 < notes["experts_used"] <= notes["experts"] == 12


def test_sampling_takes_turns_with_greedy(bench, talker, monkeypatch):
    asked, generate = [], LLM.generate

    def record(llm, prompts, params, **options):
        if len(prompts) > 1:
            asked.append((params.temperature, params.top_p, params.top_k))
        return generate(llm, prompts, params, **options)

    monkeypatch.setattr(LLM, "generate", record)
    rows = bench(talker, "-w", "sampling", "--graphs=off")
    assert asked == [(0, None, None), (0.8, 0.9, 0), (0.8, 0.9, 50)] * 2
    assert (len(rows), [*rows["throughput, top-p and top-k"]["against"]]) == (4, ["greedy"])


def test_the_row_counts_lie_on_both_sides_of_every_edge():
    edges = 4, 8, 16, 24, 32, 48, 64, 96, 128, 192
    assert row_counts(256) == [1, 2, 3, *(it + more for it in edges for more in (0, 1)), 256]


def test_a_step_is_timed_without_its_prefill(bench, talker, monkeypatch):
    """On a clock where a token of a prompt costs a second, and a decode step has a cliff at five rows."""
    clock, launch = SimpleNamespace(now=0), Runner.launch

    def charge(runner, plan):
        decodes = sum(row.start >= row.sequence.prompt_length for row in plan.rows)
        clock.now += plan.tokens - decodes + (decodes + 10 * (decodes > 4)) / 1e3
        return launch(runner, plan)

    monkeypatch.setattr(Runner, "launch", charge)
    monkeypatch.setattr("graphsafe.bench.workloads.time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr("graphsafe.bench.decoding._TIMED_STEPS", 3)
    small = {"max_num_seqs": 8, "max_num_batched_tokens": 100, "graphs": "off"}  # Prefill takes six steps.
    monkeypatch.setattr("graphsafe.bench.subject.LLM", lambda **options: LLM(**options | small))
    rows = bench(talker, "-w", "rows")
    assert rows.pop("largest ratio: 5 at once")["against"] == {"4 at once": pytest.approx(4)}
    assert [it["value"] for it in rows.values()] == pytest.approx([1, 2, 3, 4, 15, 18])


def test_scheduling_compares_ten_times_the_requests(bench, monkeypatch):
    monkeypatch.setattr("graphsafe.bench.scheduling._REQUESTS", 3)
    rows = bench("-w", "scheduling")
    assert {name: [*it["against"]] for name, it in rows.items()} == {
        "30 distinct prompts": ["3 of them"],
        "30 shared prefixes": ["3 of them"],
    }


def test_a_shape_starts_from_files_and_first_with_an_empty_cache(bench, talker, monkeypatch):
    monkeypatch.setitem(SHAPES, "small", json.loads((talker / "config.json").read_text()))
    monkeypatch.setenv("PYTHONPATH", child_environment()["PYTHONPATH"])
    caches, run = [], subprocess.run

    def start(command, env, **options):
        """Only the first is real, since each takes seconds."""
        cache, folder = Path(env["TRITON_CACHE_DIR"]), Path(json.loads(command[-1])["model"])
        assert {"model.safetensors", "tokenizer.json"} <= {it.name for it in folder.iterdir()}
        caches.append([it.name for it in cache.iterdir()])
        (cache / "kernel").touch()
        later = SimpleNamespace(returncode=0, stdout="[5, 2]")
        return later if caches[1:] else run(command, env=env, **options)

    monkeypatch.setattr("graphsafe.bench.startup.subprocess", SimpleNamespace(run=start))
    first, later, imports = bench("small", "-w", "startup").values()
    assert caches == [[], ["kernel"]]
    assert (first["notes"], later["value"], imports["value"]) == ({"weights": "read", "runs": 1}, 2, 5)


@pytest.mark.gpu
def test_graph_memory_counts_a_prepared_engine(bench, talker):
    row = bench(talker, "-w", "graph-memory", device="cuda")["all graphs"]
    assert row["notes"]["graphs"] > 50
    assert row["value"] > 0


def test_branches_and_http_stand_beside_their_alternatives(bench, long_talker, monkeypatch):
    monkeypatch.setattr("graphsafe.bench.serving._CONTEXT_TOKENS", 100)
    monkeypatch.setattr("graphsafe.bench.serving._BRANCH_TOKENS", 4)
    monkeypatch.setenv("PYTHONPATH", child_environment()["PYTHONPATH"])
    rows = bench(long_talker(), "-w", "latency", "-w", "branches", "-w", "http", "--graphs=off")
    assert (rows["branches"]["value"], rows["branches"]["against"]) == (115, {"sharing off": 1600})
    assert rows["streamed throughput"]["against"]["LLM.generate"] > 0


def test_exits_and_drafts_stand_beside_plain_decoding(bench, refusal, tiny, talker, monkeypatch):
    for name in ("depth._BATCH", "depth._PROBE"):
        monkeypatch.setattr(f"graphsafe.bench.{name}", Workload("tokens/s", 8, 4, 10))
    monkeypatch.setattr("graphsafe.bench.speculation.TASKS", {"echo": "ab" * 9})
    exits = bench(tiny("ouro"), "-w", "depth", "--graphs=off")["exits, 8 at once"]["notes"]
    assert exits["mean_depth"] == pytest.approx(2.5, abs=0.5)
    assert exits["at_commonest"] < 0.6
    twin = json.dumps({"model": str(talker), "num_speculative_tokens": 2, "step_cost": 1})
    rows = bench(talker, "-w", "verify", "-w", "acceptance", "--speculative-config", twin, "--graphs=off")
    assert rows["verifying 2 drafts"]["unit"] == "ms/step"
    assert rows["echo"]["notes"]["accepted"] == rows["echo"]["notes"]["drafted"] > 0
    monkeypatch.setitem(WORKLOADS, "latency", Workload("ms/token", 1, 8, 300))
    for workload in ("depth", "verify"):
        assert "needs a context of 308" in refusal(tiny("ouro"), "-w", workload)


def test_workloads_go_the_full_depth_whatever_the_config_says(bench, tmp_path, device, monkeypatch):
    folder, depths, generate = save_variant("ouro", tmp_path, early_exit_threshold=0.01), [], LLM.generate

    def record(llm, prompts, params, **options):
        results = generate(llm, prompts, params, **options)
        depths.extend(results[0].outputs[0].exit_depths if params.max_tokens == 20 else ())
        return results

    monkeypatch.setattr(LLM, "generate", record)
    drafts = json.dumps({"method": "self", "num_speculative_tokens": 2})
    workloads = "--workload=latency", "--workload=sampling", "--workload=verify"
    rows = bench(folder, *workloads, "--speculative-config", drafts, device=device)
    assert {"latency, top-p", "verifying 2 drafts"} <= rows.keys()
    assert set(depths) == {4}


def test_rows_and_branches_go_the_full_depth_too(bench, tmp_path, monkeypatch):
    folder, loops, launch = save_variant("ouro", tmp_path, early_exit_threshold=0.01), set(), Runner.launch

    def record(runner, plan):
        loops.update(row.sequence.params.min_loops for row in plan.rows)
        return launch(runner, plan)

    monkeypatch.setattr(Runner, "launch", record)
    for name in ("decoding._TIMED_STEPS", "serving._CONTEXT_TOKENS", "serving._BRANCH_TOKENS"):
        monkeypatch.setattr(f"graphsafe.bench.{name}", 3)
    monkeypatch.setattr("graphsafe.bench.decoding.row_counts", lambda _: [1, 2])
    bench(folder, "-w", "rows", "-w", "branches", "--graphs=off")
    assert loops == {4}


@pytest.mark.parametrize("workload", ["call", "planning", pytest.param("churn", marks=pytest.mark.gpu)])
def test_workloads_without_a_model_use_the_dtype_that_they_report(bench, workload, monkeypatch):
    def wrap(function, **options):
        def report(x):
            raise LookupError(x.dtype)

        return SimpleNamespace(prepare=len) if function is torch.neg else report

    for module in ("runtime", "streams"):
        monkeypatch.setattr(f"graphsafe.bench.{module}.graphed", wrap)
    with pytest.raises(LookupError, match=r"torch\.float16"):
        bench("-w", workload, "--dtype=float16", device="cuda" if workload == "churn" else "cpu")


def test_verify_is_refused_if_its_drafts_stop(bench, refusal, tiny, tmp_path, device):
    assert "verifying 4 drafts" in bench(tiny(), "-w", "verify", device=device)
    short = save_variant("llama", tmp_path, max_position_embeddings=24)
    drafts = json.dumps({"model": str(short), "num_speculative_tokens": 2})
    message = refusal(tiny(), "-w", "verify", "--speculative-config", drafts, f"--device={device}")
    assert "verify needs 2 drafts in every step" in message


def test_a_step_with_experts_on_the_cpu_stands_beside_its_halves(bench, tiny, device):
    rows = bench(tiny("qwen3-moe-half-dense"), "-w", "cpu-moe", device=device)
    step, halves = rows["step, experts on the CPU"], (rows["its experts alone"], rows["the rest alone"])
    assert step["against"] == {"both, apart": sum(it["value"] for it in halves)}
    assert step["notes"]["replayed"] == 1
    assert 3 <= step["notes"]["experts_used"] <= 12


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


def test_graphed_stands_beside_its_peers_and_its_serial_graph(bench, talker, device, monkeypatch):
    monkeypatch.setattr("graphsafe.bench.runtime._SECONDS_A_RUN", 0.01)
    rows = bench("-w", "call", "--no-compile", device=device)
    rows |= bench(talker, "-w", "accelerate", "--no-compile", device=device)
    for figure in ("x * 2 + 1, back to back", "generate"):
        assert set(rows[figure]["against"]) == {"eager", *(["bare graph"] if device == "cuda" else [])}
    (row,) = bench("small", "-w", "streams", device=device).values()
    assert (row["notes"]["streams"][::2], [*row["against"]]) == ([1, 3], ["streams=auto", "streams=4"])
