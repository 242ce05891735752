"""`graphsafe bench`: time the standard workloads."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from graphsafe.bench.comparison import Comparison
from graphsafe.bench.shapes import SHAPES
from graphsafe.cli.options import (
    DEFAULT_MODEL,
    Device,
    Dtype,
    Graphs,
    SpeculativeJson,
    read_speculative_config,
)
from graphsafe.cli.terminal import note, show
from graphsafe.errors import InputError, require_choice, require_integer

_WORKLOADS = ("latency", "throughput", "prefill", "eight", "long", "startup")
_SERVING_CASES = ("branches", "http", "soak")
# Each with its default model.
_DECODING_CASES = {"depth": "ouro-1.4b", "verify": "llama-3.2-1b", "acceptance": DEFAULT_MODEL}
_DRAFTS = {"method": "ngram", "num_speculative_tokens": 4}
_CASES = ("call", "bert", "generate")
_STREAM_CASES = (
    "inception",
    "qwen3-0.6b",
    "llama-3.2-1b",
    "whisper",
    "bert",
    "resnet",
    "small",
    "deep",
    "planning",
)
_STREAM_COLUMNS = "{:<34} {:>10} {:>10} {:>6} {:>8} {:>10} {:>6} {:>8}\n"
_CONTENDERS = ("graphsafe", "eager", "bare graph", "torch.compile")
_GRAPHED_COLUMNS = "{:<34} {:>10} {:>10} {:>11} {:>14}\n"
_COMPARISON_COLUMNS = "{:<18} {:<30} {:>9} {:>13} {:>9} {:>6}\n"
_COLUMNS = "{:<18} {:<21} {:>9} {:>6} {:>10} {:>12} {:>8} {:>9} {:>12}\n"


def bench(
    models: Annotated[
        list[str] | None,
        Argument(help=f"Shapes with random weights ({', '.join(SHAPES)}), hub names or folders."),
    ] = None,
    model: Annotated[list[str] | None, Option("--model", "-m", help="The same, as an option.")] = None,
    workload: Annotated[
        list[str] | None, Option("--workload", "-w", help=f"{', '.join(_WORKLOADS)}. May be repeated.")
    ] = None,
    transformers: Annotated[bool, Option("--transformers", help="Time transformers' generate too.")] = False,
    graphed: Annotated[
        bool,
        Option("--graphed", help=f"Time graphed and accelerate instead. Workloads: {', '.join(_CASES)}."),
    ] = False,
    serving: Annotated[
        bool,
        Option(
            "--serving", help=f"Time contexts and the server instead. Workloads: {', '.join(_SERVING_CASES)}."
        ),
    ] = False,
    decoding: Annotated[
        bool,
        Option("--decoding", help=f"Time exits and drafts instead. Workloads: {', '.join(_DECODING_CASES)}."),
    ] = False,
    cpu_moe: Annotated[
        bool, Option("--cpu-moe", help="Time a step with its experts on the CPU instead, against its halves.")
    ] = False,
    speculative_config: SpeculativeJson = None,
    compiled: Annotated[
        bool, Option("--compile/--no-compile", help="With --graphed: time torch.compile.")
    ] = True,
    streams: Annotated[
        bool,
        Option("--streams", help=f"Compare with one stream. With --graphed: {', '.join(_STREAM_CASES)}."),
    ] = False,
    repeats: Annotated[int, Option(help="Timed runs after the warm-up; the median is reported.")] = 3,
    device: Device = "auto",
    dtype: Dtype = "auto",
    graphs: Graphs = "full",
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines instead of a table.")] = False,
) -> None:
    """Measure speed through LLM.generate. By default a GPU runs every shape, and a CPU the smallest."""
    if cpu_moe and workload:
        raise InputError("--cpu-moe has its own workloads")
    if serving + decoding + cpu_moe + (graphed or streams or transformers) > 1:
        raise InputError(
            "--serving, --decoding and --cpu-moe go alone, without --graphed, --streams or --transformers"
        )
    if speculative_config is not None and not decoding:
        raise InputError("--speculative-config needs --decoding")
    drafts = _DRAFTS if speculative_config is None else read_speculative_config(speculative_config)
    engine_choices = _SERVING_CASES if serving else (*_DECODING_CASES,) if decoding else _WORKLOADS
    choices = (_STREAM_CASES if streams else _CASES) if graphed else engine_choices
    workloads = [require_choice("--workload", name, choices) for name in workload or ()]
    require_integer("--repeats", repeats, 1)
    from graphsafe.bench.suite import Suite

    suite = Suite(device, dtype, graphs, repeats, with_transformers=transformers, with_serial=streams)
    if graphed:
        if models or model:
            raise InputError("--graphed brings its own models")
        if streams:
            _bench_streams(suite, workloads or choices, repeats, as_json=as_json)
        else:
            _bench_graphed(suite, workloads or choices, repeats, with_compile=compiled, as_json=as_json)
        return
    on_gpu, named = suite.device.type == "cuda", [*(models or ()), *(model or ())]
    if cpu_moe:
        _bench_host_experts(suite, named or ["qwen3-30b-a3b"], repeats, as_json=as_json)
        return
    if decoding:
        _bench_decoding(suite, named, workloads or choices, drafts, repeats, as_json=as_json)
        return
    if serving:
        names = named or ["llama-3.2-1b" if on_gpu else next(iter(SHAPES))]
        _bench_serving(suite, names, workloads or choices, repeats, as_json=as_json)
        return
    names = named or list(SHAPES)[: None if on_gpu else 1]
    heading = _COLUMNS.format(
        "model",
        "workload",
        "graphsafe",
        "floor",
        "one stream",
        "transformers",
        "replayed",
        "graph MiB",
        "experts used",
    )
    for name in names:
        for result in suite.run(name, workloads or _WORKLOADS[: 3 if on_gpu else 1]):
            if heading:
                note(suite.describe())
                show("" if as_json else heading)
                heading = ""
            cells = (
                _figure(value) for value in (result.value, result.floor, result.serial, result.transformers)
            )
            share, mebibytes = f"{result.replayed_share:.0%}", f"{result.graph_bytes / 2**20:.0f}"
            used = f"{result.experts_used:.0f} of {result.experts}" if result.experts else "-"
            row = _COLUMNS.format(name, f"{result.workload}, {result.unit}", *cells, share, mebibytes, used)
            show(json.dumps(asdict(result)) + "\n" if as_json else row)


def _bench_graphed(
    suite: Any, cases: Sequence[str], repeats: int, *, with_compile: bool, as_json: bool
) -> None:
    from graphsafe.bench.runtime import RuntimeSuite

    runtime = RuntimeSuite(suite.device, suite.dtype, repeats, with_compile=with_compile)
    note(suite.describe(floors=False))
    show("" if as_json else _GRAPHED_COLUMNS.format("workload", *_CONTENDERS))
    for case in cases:
        for row in runtime.run(case):
            cells = (_figure(row.values.get(contender)) for contender in _CONTENDERS)
            line = _GRAPHED_COLUMNS.format(f"{row.workload}, {row.unit}", *cells)
            show(json.dumps(asdict(row)) + "\n" if as_json else line)


def _bench_streams(suite: Any, cases: Sequence[str], repeats: int, *, as_json: bool) -> None:
    from graphsafe.bench import streams

    note(suite.describe(floors=False))
    heading = "workload", "streams=1", '"auto"', "gain", "streams", "streams=4", "gain", "memory"
    show("" if as_json else _STREAM_COLUMNS.format(*heading))
    for case in cases:
        if reason := streams.unavailable(case):
            note(f"graphsafe: {reason}")
            continue
        for row in streams.compare(case, suite.device, suite.dtype, repeats):
            serial, auto, four = row.values
            cells = _figure(serial), _figure(auto), f"{serial / auto:.2f}", row.streams[1], _figure(four)
            ratios = f"{serial / four:.2f}", f"{max(row.graph_bytes) / row.graph_bytes[0]:.2f}"
            line = _STREAM_COLUMNS.format(f"{row.workload}, {row.unit}", *cells, *ratios)
            show(json.dumps(asdict(row)) + "\n" if as_json else line)


def _bench_serving(
    suite: Any, names: list[str], cases: Sequence[str], repeats: int, *, as_json: bool
) -> None:
    from graphsafe.bench import serving
    from graphsafe.bench.made_up_tokenizer import save_tokenizer

    _begin_comparisons(suite, as_json=as_json)
    for name in names:
        with suite.engine_options(name) as options:
            if name in SHAPES:
                save_tokenizer(Path(options["model"]), SHAPES[name]["vocab_size"])
            for row in serving.measure(cases, options, repeats):
                _show_comparison(name, row, as_json=as_json or not isinstance(row, Comparison))


def _bench_decoding(
    suite: Any, names: list[str], cases: Sequence[str], drafts: Any, repeats: int, *, as_json: bool
) -> None:
    from graphsafe.bench import depth, speculation
    from graphsafe.engine.speculative_config import SpeculativeConfig

    draft_model = SpeculativeConfig(drafts).model
    _begin_comparisons(suite, as_json=as_json)
    for case in cases:
        for name in names or [_DECODING_CASES[case]]:
            with suite.engine_options(name) as options, suite.engine_options(draft_model) as of_draft:
                config = {**drafts, "model": of_draft["model"]}  # That may be a shape too.
                measure = speculation.step_costs if case == "verify" else speculation.acceptance
                for row in (
                    depth.measure(options, repeats) if case == "depth" else measure(options, config, repeats)
                ):
                    _show_comparison(name, row, as_json=as_json)


def _bench_host_experts(suite: Any, names: list[str], repeats: int, *, as_json: bool) -> None:
    from graphsafe.bench import host_experts

    _begin_comparisons(suite, as_json=as_json)
    for name in names:
        with suite.engine_options(name) as options:
            for row in host_experts.measure(options, repeats):
                _show_comparison(name, row, as_json=as_json)


def _begin_comparisons(suite: Any, *, as_json: bool) -> None:
    note(suite.describe(floors=False))
    show(
        ""
        if as_json
        else _COMPARISON_COLUMNS.format("model", "workload", "graphsafe", "against", "", "ratio")
    )


def _show_comparison(name: str, row: Any, *, as_json: bool) -> None:
    if as_json:
        show(json.dumps({"model": name, **asdict(row)}) + "\n")
        return
    cells = _figure(row.value), row.other, _figure(row.other_value), f"{row.value / row.other_value:.2f}"
    show(_COMPARISON_COLUMNS.format(name, f"{row.workload}, {row.unit}", *cells))


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.{0 if value >= 1000 or isinstance(value, int) else 2 if value >= 10 else 3}f}"
