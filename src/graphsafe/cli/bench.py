"""`graphsafe bench`: time the standard workloads."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from graphsafe.bench.catalog import CATALOG, RIVALS, check_choices, jobs_by_model
from graphsafe.bench.chart import draw
from graphsafe.bench.results import HEADING, Result, read_results
from graphsafe.bench.shapes import SHAPES
from graphsafe.cli.options import Device, Dtype, Graphs, SpeculativeJson, read_speculative_config
from graphsafe.cli.terminal import note, show
from graphsafe.errors import InputError, require_integer

Names = list[str] | None


def bench(
    models: Annotated[
        Names, Argument(help=f"Shapes with random weights ({', '.join(SHAPES)}), hub names or folders.")
    ] = None,
    model: Annotated[Names, Option("--model", "-m", help="The same, as an option.")] = None,
    workload: Annotated[
        Names, Option("--workload", "-w", help=f"{', '.join(CATALOG)}. May be repeated.")
    ] = None,
    against: Annotated[Names, Option(help=f"Also time {', '.join(RIVALS)}. May be repeated.")] = None,
    repeats: Annotated[
        int | None, Option(help="Timed runs, whose median is reported. [default: mostly 3; 21 for prefill]")
    ] = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    graphs: Graphs = "full",
    speculative_config: SpeculativeJson = None,
    compiles: Annotated[
        bool, Option("--compile/--no-compile", help="Time torch.compile in call, bert and accelerate.")
    ] = True,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines instead of a table.")] = False,
    chart: Annotated[Path | None, Option(help="Draw the latencies in this SVG file.")] = None,
    saved: Annotated[
        list[Path] | None, Option("--from", help="Measure nothing, and read what --json printed.")
    ] = None,
) -> None:
    """Measure speed. With no workload, a GPU runs latency, throughput and prefill, and a CPU latency."""
    names, workloads, rivals = [*(models or ()), *(model or ())], workload or [], against or []
    check_choices(names, workloads, rivals)
    if repeats is not None:
        require_integer("--repeats", repeats, 1)
    if speculative_config is not None and not {"verify", "acceptance"} & {*workloads}:
        raise InputError("--speculative-config needs the workload verify or acceptance")
    if chart:
        _check_chart(chart, workloads)
    if saved:
        defaults = compiles and (device, dtype, graphs) == ("auto", "auto", "full")
        if names or workloads or rivals or repeats or not defaults:
            raise InputError("--from measures nothing, so it takes only --chart and --json")
        results = [it for path in saved for it in read_results(path)]
        try:
            _report(results, [], as_json=as_json)
        finally:  # A pipe's reader may stop early.
            if chart:
                _write_chart(chart, results)
        return
    drafts = read_speculative_config(speculative_config)
    from graphsafe.bench.subject import Setup

    setup = Setup(device, dtype, graphs, drafts, compiles=compiles)
    jobs, shown = jobs_by_model(names, workloads, rivals, repeats, on_gpu=setup.on_gpu), list[Result]()
    try:
        _report(setup.run(jobs), shown, as_json=as_json)
    except InputError:
        if chart and any(it.workload == "latency" for it in shown):  # One refusal costs the others nothing.
            _write_chart(chart, shown)
        raise
    if chart:
        _write_chart(chart, shown)


def _write_chart(chart: Path, results: list[Result]) -> None:
    picture = draw(results)
    try:
        chart.write_text(picture, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {chart}: {error.strerror}") from None


def _check_chart(chart: Path, workloads: list[str]) -> None:
    """Before minutes are spent on measuring."""
    if workloads and "latency" not in workloads:
        raise InputError("--chart needs the workload latency")
    if chart.suffix.lower() != ".svg":
        raise InputError(f"--chart writes SVG, so its name must end in .svg, and {chart} does not")
    if not chart.parent.is_dir():
        raise InputError(f"cannot write {chart}: there is no such folder")


def _report(results: Iterable[Result], shown: list[Result], *, as_json: bool) -> None:
    """Each as soon as it is measured, so that an interrupted run keeps them."""
    conditions = ""
    for result in results:
        its = f"{result.device}; {result.dtype}; graphs {result.graphs}; torch {result.torch}"
        if its != conditions:
            note(conditions := its)
            show("" if as_json else HEADING)
        show(result.as_json() if as_json else result.as_text())
        shown.append(result)
