import json

import pytest

from graphsafe.bench.workloads import WORKLOADS, Workload
from graphsafe.cli import run


@pytest.fixture
def bench(capsys, monkeypatch):
    """Runs small versions of the workloads, and returns the results by figure."""
    for name, workload in WORKLOADS.items():
        monkeypatch.setitem(WORKLOADS, name, Workload(workload.unit, min(workload.requests, 3), 20, 20))
    monkeypatch.setattr("graphsafe.bench.timing.WARM_UPS", 0)

    def invoke(*arguments, device="cpu"):
        capsys.readouterr()
        status = run(["bench", *map(str, arguments), "--repeats=1", "--json", f"--device={device}"])
        out, err = capsys.readouterr()
        assert status == 0, err
        return {row["figure"]: row for row in map(json.loads, out.splitlines())}

    return invoke


@pytest.fixture
def refusal(capsys):
    def invoke(*arguments):
        capsys.readouterr()
        assert run(["bench", *map(str, arguments)]) == 2
        return capsys.readouterr().err

    return invoke
