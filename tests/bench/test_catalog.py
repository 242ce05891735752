"""Which jobs a command runs, and what it refuses."""

import pkgutil

import pytest

from graphsafe.bench.catalog import CATALOG, RIVALS, Job, jobs_by_model
from graphsafe.bench.results import Row
from graphsafe.bench.workloads import WORKLOADS, Workload
from graphsafe.cli import run


def test_every_workload_has_a_runner_and_is_documented(pytestconfig):
    page = (pytestconfig.rootpath / "docs/benchmark.md").read_text()
    for name, entry in (CATALOG | RIVALS).items():
        assert callable(pkgutil.resolve_name(f"graphsafe.bench.{entry.runner}"))
        assert f"| `{name}` |" in page


def test_the_defaults_follow_the_device():
    assert jobs_by_model([], [], [], None, on_gpu=False) == {"smollm2-135m": [Job("latency", 3)]}
    jobs = jobs_by_model([], [], [], None, on_gpu=True)
    assert [*jobs.values()] == [[Job("latency", 3), Job("throughput", 3), Job("prefill", 21)]] * 8
    assert [*jobs_by_model([], ["depth", "rows"], [], None, on_gpu=False)] == ["smollm2-135m", "ouro-1.4b"]


def test_a_model_has_all_its_jobs_together_and_its_rivals_last():
    workloads = ["scheduling", "startup", "long", "rows", "latency", "long"]
    jobs = jobs_by_model([], workloads, ["deterministic"], 2, on_gpu=True)
    plain, rivals = ([Job(it, 2, rival) for it in ("latency", "long")] for rival in ("", "deterministic"))
    assert jobs == {
        "llama-3.2-1b": [*plain, Job("rows", 2), Job("startup", 2), *rivals],
        "qwen3-30b-a3b": plain + rivals,
        "ouro-1.4b": plain + rivals,
        "": [Job("scheduling", 2)],
    }


@pytest.mark.parametrize(("unit", "ratio"), [("ms", 2), ("tokens/s", 0.5)])
def test_a_ratio_above_one_means_slower(unit, ratio):
    assert Row("", unit, 6, {"other": 3}).ratio("other") == ratio


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-w sprint", "--workload must be one of"),
        ("--against nobody", "--against must be one of"),
        ("-w rows --against deterministic", "--against needs one of"),
        ("llama-3.2-1b -w call", "call takes no model"),
        ("Llama-3.2-1B", "a shape must be one of smollm2-135m, llama-3.2-1b"),
        ("--repeats 0", "--repeats"),
        ("-w call --graphs none", "--graphs must be one of full"),
        ("--speculative-config {}", "needs the workload verify"),
        ("smollm2-135m -w acceptance", "random weights say nothing"),
        ("smollm2-135m -w depth", "needs a looped model"),
        ("qwen3-8b -w streams", "must be one of inception"),
        ("-w churn --device cpu", "needs one"),
        ("-w graph-memory --device cpu", "needs one"),
        (
            'folder -w verify --speculative-config {"model":"qwen3-8b","num_speculative_tokens":2}',
            "drafts only for another shape",
        ),
        ("-w rows --chart a.svg", "needs the workload latency"),
        ("--chart a.png", "must end in .svg"),
        ("--chart no/such/a.svg", "no such folder"),
        ("--from missing.jsonl", "cannot read missing.jsonl"),
        ("--from missing.jsonl -w latency", "measures nothing"),
        ("--from missing.jsonl --dtype float32", "measures nothing"),
    ],
)
def test_bad_input_is_refused_in_one_line(refusal, arguments, message):
    (line,) = refusal(*arguments.split()).splitlines()
    assert message in line


@pytest.mark.parametrize("workload", ["soak", "http", "branches", "accelerate"])
def test_a_context_that_is_too_short_is_refused_before_anything_starts(refusal, talker, workload):
    (line,) = refusal(talker, "-w", workload, "--device=cpu").splitlines()
    assert f"{workload} needs a context of" in line


def test_a_workload_that_is_refused_costs_the_others_nothing(tiny, capsys, monkeypatch):
    monkeypatch.setitem(WORKLOADS, "long", Workload("ms/token", 1, 4, 4))
    assert run(["bench", str(tiny()), "-w", "prefill", "-w", "long", "--repeats=1", "--device=cpu"]) == 2
    out, err = capsys.readouterr()
    assert "long, ms/token" in out
    assert "prefill needs a context of 2049" in err
