"""The engine's steps get their streams from the same planner."""

import pytest
import torch
from support.models import device_step, greedy, random_prompts, tokens_of
from support.plans import overlapping, schedules

from graphsafe import LLM, InputError


def forward_graphs(llm):
    return llm._driver.loop.runner.executor._graphed[0]


@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        ("falcon-h1", {("attend", "recur")}),
        ("granite-moe", {("project", "route")}),
    ],
)
def test_blocks_that_lie_side_by_side_overlap(tiny, device, name, pairs):
    llm = LLM(tiny(name), device=device, streams=4)
    llm.generate(random_prompts(5), greedy(6))
    assert pairs <= overlapping(forward_graphs(llm))
    assert llm.stats().graphs.streams > 1
    (schedule,) = schedules(forward_graphs(llm))
    assert schedule.plan.dependent or (device == "cuda" and torch.cuda.get_device_capability() < (9, 0))


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("name", ["falcon-h1", "granite-moe", "qwen3", "gpt-oss", "opt"])
def test_every_number_of_streams_gives_the_same_bits(tiny, device, name, batch):
    rounds, tokens = (10, 101) if device == "cuda" else (1, 8)

    def history(streams):
        llm = LLM(tiny(name), device=device, dtype="bfloat16", streams=streams, max_model_len=128)
        for state in device_step(llm).state.values():
            state.zero_()
        results = [
            llm.generate(random_prompts(*range(3, 3 + batch), seed=seed), greedy(tokens, logprobs=2))
            for seed in range(rounds)
        ]
        stats = llm.stats()
        assert stats.replayed_steps >= rounds * (tokens - 1) - (device == "cpu")
        assert (stats.graphs.fallbacks, "serial, because" in forward_graphs(llm).explain(rerun=False)) == (
            (),
            False,
        )
        return results, [*device_step(llm).state.values()]

    (expected, state), (found, found_state) = history(1), history(4)
    assert [*map(tokens_of, found)] == [*map(tokens_of, expected)]
    assert found == expected
    assert all(map(torch.equal, state, found_state))


def test_a_bad_number_of_streams_is_refused_before_loading():
    with pytest.raises(InputError, match="streams"):
        LLM("no such model", streams=0)
