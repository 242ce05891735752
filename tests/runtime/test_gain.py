"""`explain()`: the measured gain, and every blocker at once."""

import re
import time

import torch
from support.graphs import settle

from graphsafe import graphed
from graphsafe.runtime import gain


class Clock:
    """Time passes only where a test says so."""

    now = 0.0

    def perf_counter(self):
        self.now += 1e-6
        return self.now


def test_the_gain_is_the_ratio_of_measured_times(monkeypatch):
    for eager_seconds, verdict in (
        (1e-3, r"gain: \d{3}\.\dx: .* an eager call 1.00 ms"),
        (0, r"gain: none, .*H30"),
    ):
        monkeypatch.setattr(gain, "time", clock := Clock())
        monkeypatch.setattr(time, "perf_counter", clock.perf_counter)
        step = graphed(torch.neg)
        settle(step, torch.neg, torch.ones(2))

        def slow(x, clock=clock, seconds=eager_seconds):
            clock.now += seconds

        step._router.function = slow
        assert re.search(verdict, step.explain())


def test_measuring_changes_nothing(device):
    total = torch.zeros(2, device=device)
    pure, writing = graphed(lambda x: x.mul_(2) + 1), graphed(lambda x: total.add_(x) + torch.rand_like(x))
    for step in (pure, writing):
        for _ in range(3):
            step(torch.ones(2, device=device))
    before = (pure.stats(), torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state())
    with torch.enable_grad():
        assert re.search(r"takes \d.* an eager call \d", pure.explain())
        assert "explain(rerun=True)" in writing.explain()
        assert re.search(r"takes \d.* an eager call \d", writing.explain(rerun=True))
    assert (pure.stats(), total.tolist()) == (before[0], [3, 3])
    assert torch.equal(before[1], torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state())


def test_one_run_lists_every_blocker_with_its_line_and_remedy(device):
    class Troubled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.history = 0, []

        def forward(self, x):
            self.calls += 1
            scale = x.max().item()
            kept = x[x > 0]
            self.history.append(scale)
            return kept * time.time()

    step = graphed(Troubled())
    step(torch.ones(2, device=device))
    first = Troubled.forward.__code__.co_firstlineno
    found = sorted((it.line - first, it.hazard) for it in step.stats().fallbacks)
    assert found == [(1, "H12"), (2, "H1"), (3, "H1"), (4, "H12"), (5, "H9")]
    assert step.explain().count("remedy: ") == 5
