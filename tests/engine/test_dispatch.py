"""A step's kind, and the two defences that each keep a one-token prompt from reading a stale slot."""

import pytest
import torch
from support.models import greedy, oracle, oracle_logits, poison, random_prompts, record_logits

from graphsafe import LLM
from graphsafe.engine import dispatch
from graphsafe.layers import mamba


@pytest.mark.parametrize(
    ("rows", "kind"),
    [
        pytest.param([(0, 1)], "prefill", id="a one-token prompt"),
        pytest.param([(0, 1)] * 6, "prefill", id="six of them"),
        pytest.param([(0, 16)], "prefill", id="a first chunk"),
        pytest.param([(16, 2)], "prefill", id="a later chunk"),
        pytest.param([(16, 1)], "decode", id="a prompt's one-token tail"),
        pytest.param([(1, 1), (40, 1)], "decode", id="decodes"),
        pytest.param([(1, 1), (0, 1), (40, 1)], "mixed", id="a one-token prompt among them"),
        pytest.param([(40, 1), (16, 5)], "mixed", id="a chunk among them"),
        pytest.param([(16, 5, True)], "verify", id="a one-token tail padded with four drafts"),
        pytest.param([(16, 5, True), (9, 1)], "verify", id="a row without drafts beside it"),
        pytest.param([(0, 5)], "prefill", id="a first chunk of five"),
        pytest.param([(16, 5, True), (0, 5)], "mixed", id="those two together"),
    ],
)
def test_the_kind_follows_from_the_rows(rows, kind):
    assert dispatch.step_kind((*row, False)[:3] for row in rows) == kind


@pytest.mark.parametrize("graphs", ["full", "piecewise", "off"])
def test_steps_are_counted_by_kind_and_by_how_they_ran(device, tiny, graphs):
    llm = LLM(
        tiny("falcon-h1"),
        device=device,
        graphs=graphs,
        max_num_batched_tokens=16,
        enable_prefix_caching=False,
    )

    def steps(lengths, new_tokens):
        llm.generate(random_prompts(*lengths), greedy(new_tokens))  # A CPU observes each bucket's first step.
        before = llm.stats().steps_by_kind
        llm.generate(random_prompts(*lengths), greedy(new_tokens))
        found = {
            kind: [now - then for now, then in zip(it, before[kind], strict=True)]
            for kind, it in llm.stats().steps_by_kind.items()
        }
        assert not any(counts[graphs != "off"] for counts in found.values())
        return {kind: sum(counts) for kind, counts in found.items() if any(counts)}

    assert steps([1], 3) == {"prefill": 1, "decode": 2}
    assert steps([17], 1) == {"prefill": 1, "decode": 1}
    assert steps([16, 1], 3) == {"prefill": 1, "mixed": 1, "decode": 2}
    stats = llm.stats()
    assert stats.steps == sum(map(sum, stats.steps_by_kind.values()))


@pytest.mark.parametrize("name", ["falcon-h1", "granite-moe", "mamba2"])
@pytest.mark.parametrize("removed", ["dispatch", "kernel", "dispatch and kernel"])
def test_only_the_loss_of_both_defences_makes_garbage(device, tiny, monkeypatch, name, removed):
    def trusting(projected, history, state, slots, positions, *rest, real=mamba.recur):
        """A one-token update that takes it for granted that there is state."""
        if rest[-4]:
            positions = torch.where(positions == 0, history.shape[1], positions)
        return real(projected, history, state, slots, positions, *rest)

    if "dispatch" in removed:
        monkeypatch.setattr(dispatch, "is_decode", lambda start, size: size == 1)
    if "kernel" in removed:
        monkeypatch.setattr(mamba, "recur", trusting)
    llm = poison(LLM(tiny(name), device=device, dtype="float32", max_num_seqs=1, kv_cache_tokens=64))
    recorded, hello = record_logits(llm), (7,)
    for earlier in random_prompts(9, 12):  # Each leaves its own state in the only slot.
        llm.generate(earlier, greedy(3))
        llm.generate(list(hello), greedy(1))
    assert llm.stats().steps_by_kind["decode"].replayed >= (5 if "dispatch" in removed else 3)
    first, second = recorded[hello]
    (expected,) = oracle_logits(oracle(tiny(name), device), hello, [0])
    errors = [
        ((a - b).norm() / b.norm()).item()
        for a, b in ((first, expected), (second, expected), (first, second))
    ]
    assert min(errors) > 0.05 if removed == "dispatch and kernel" else max(errors) < 1e-4
