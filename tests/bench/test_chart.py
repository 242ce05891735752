from dataclasses import replace
from xml.etree import ElementTree

import pytest
from support.process import run_code

from graphsafe.bench.chart import draw
from graphsafe.bench.results import Result, read_results
from graphsafe.cli import run

H100 = {"device": "NVIDIA H100 80GB HBM3", "dtype": "bfloat16", "graphs": "full", "torch": "2.11"}
QWEN = Result("latency", "ms/token", 5, {"floor": 4}, model="qwen3-8b", workload="latency", repeats=3, **H100)


def read(svg):
    """Its texts, and each bar's kind and length."""
    root = ElementTree.fromstring(svg)
    bars = [(it.get("class"), float(it.get("width"))) for it in root.findall("{*}rect")[1:]]
    return [it.text for it in root.findall("{*}text")], bars


def test_bars_are_to_scale_and_peers_are_marked_with_their_method():
    texts, bars = read(draw([QWEN, replace(QWEN, figure="latency, deterministic", value=9)]))
    assert [kind for kind, _ in bars] == ["floor", "ours", *["recorded"] * 4]
    scaled = [5 * length / bars[1][1] for _, length in bars]
    assert scaled == pytest.approx([4, 5, 5.38, 5.99, 6.13, 6.79], abs=0.01)
    assert {"vLLM [1]", "llama.cpp [2]", "Hatched bars were not run by this benchmark:"} <= {*texts}
    assert "[1] Published by others" in " ".join(texts)
    assert "[2] Measured separately" in " ".join(texts)


@pytest.mark.parametrize("other", [{"device": "NVIDIA H200"}, {"dtype": "float16"}, {"model": "./qwen3-8b"}])
def test_peers_are_left_out_of_another_kind_of_run(other):
    texts, bars = read(draw([replace(QWEN, **other)]))
    assert ([kind for kind, _ in bars], "Hatched" in " ".join(texts)) == (["floor", "ours"], False)


def test_the_readmes_chart_shows_the_saved_results_and_so_do_the_tables(pytestconfig):
    docs = pytestconfig.rootpath / "docs"
    results = read_results(docs / "latency.jsonl")
    assert (docs / "latency.svg").read_text(encoding="utf-8") == draw(results)
    page = (docs / "performance.md").read_text(encoding="utf-8")
    assert [it.model for it in results if f"**{it.value:#.3g}**" not in page] == []


def test_text_is_escaped():
    assert '<b>&"?' in read(draw([replace(QWEN, model='<b>&"\x1b')]))[0]


def test_a_model_that_is_refused_leaves_the_chart_of_the_others(talker, bench, refusal, tmp_path):
    chart, missing = tmp_path / "a.svg", tmp_path / "missing"
    assert "missing" in refusal(missing, "--chart", chart, "--device=cpu")
    assert not chart.exists()
    assert "missing" in refusal(talker, missing, "--chart", chart, "--device=cpu", "--graphs=off")
    assert "graphsafe" in read(chart.read_text())[0]


def test_saved_results_give_the_chart_of_their_run(talker, bench, tmp_path, capsys):
    live, again, saved = tmp_path / "live.svg", tmp_path / "again.svg", tmp_path / "saved.jsonl"
    (row,) = bench(talker, "--chart", live, "--graphs=off").values()
    saved.write_text(Result(**row).as_json() + "\n", encoding="utf-16", newline="\r\n")  # As PowerShell does.
    assert run(["bench", "--from", str(saved), "--chart", str(again)]) == 0
    assert again.read_text() == live.read_text()
    assert "latency, ms/token" in capsys.readouterr().out


def test_saved_results_are_drawn_though_nobody_reads_the_table(tmp_path):
    (tmp_path / "saved").write_text(QWEN.as_json())
    code = f"""
        import os
        from graphsafe.cli import run
        reader, writer = os.pipe()
        os.close(reader), os.dup2(writer, 1)
        run(["bench", "--from", {str(tmp_path / "saved")!r}, "--chart", {str(tmp_path / "a.svg")!r}])
    """
    run_code(code)
    assert (tmp_path / "a.svg").read_text() == draw([QWEN])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (QWEN.as_json() + "Traceback\n", "line 2 is not"),
        (replace(QWEN, value="5").as_json(), "$.value"),
        (replace(QWEN, against={}).as_json(), "must be above 0"),
        (replace(QWEN, workload="long").as_json(), "no result of the workload latency"),
        (QWEN.as_json() + replace(QWEN, model="b", dtype="float16").as_json(), "one kind of run"),
    ],
)
def test_unusable_results_are_refused_and_leave_the_old_chart(refusal, tmp_path, text, message):
    (tmp_path / "saved").write_text(text)
    (tmp_path / "a.svg").write_text("old")
    assert message in refusal("--from", tmp_path / "saved", "--chart", tmp_path / "a.svg")
    assert (tmp_path / "a.svg").read_text() == "old"
