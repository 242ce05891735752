import asyncio

import pytest
import torch
from support.models import (
    assert_replayed,
    edit_json,
    greedy,
    holds_nothing,
    oracle,
    random_prompts,
    save_variant,
)
from transformers import GenerationConfig

from graphsafe import LLM, InputError
from graphsafe.programs import (
    Context,
    beam_search,
    graph_of_thought,
    map_bounded,
    self_consistency,
    tree_of_thought,
)
from graphsafe.programs.voting import final_answer

QUESTION = [{"role": "user", "content": "What is the answer to the question?"}]


def seeded(max_tokens=6):
    return greedy(max_tokens, temperature=1, seed=1)


@pytest.fixture(scope="module")
def llm(long_talker):
    return LLM(long_talker(), device="cpu")


def test_map_bounded_keeps_the_order_and_the_limit():
    running, most = set(), []

    async def work(number):
        running.add(number)
        most.append(len(running))
        for _ in range(number * 7 % 5 + 4):
            await asyncio.sleep(0)
        running.remove(number)
        return number * 2

    assert asyncio.run(map_bounded(work, iter(range(20)), 3)) == list(range(0, 40, 2))
    assert max(most) == 3
    assert asyncio.run(map_bounded(work, [], 3)) == []
    with pytest.raises(InputError, match="limit"):
        asyncio.run(map_bounded(work, [1], 0))


@pytest.mark.parametrize("failure", [KeyError, asyncio.CancelledError])
def test_map_bounded_cancels_the_rest_on_a_failure(failure):
    started, cancelled = [], []

    async def work(number):
        started.append(number)
        await asyncio.sleep(0)
        if number == 2:
            raise failure
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.append(number)

    async def main():
        with pytest.raises(failure):
            await map_bounded(work, range(1000), 3)
        assert (started, sorted(cancelled), len(asyncio.all_tasks())) == ([0, 1, 2], [0, 1], 1)

    asyncio.run(main())


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("3 + 4 = 7.", "7"),
        ("So 10-3, or 1,250.5 in all", "1250.5"),
        ("It is -4", "-4"),
        ("About 1/2", "1/2"),
        ("About .50", "0.5"),
        (r"\boxed{1,000.0}", "1000"),
        (r"\boxed{\frac{1}{2}} of 9", r"\frac{1}{2}"),
        ("Hm.\nParis.\n", "paris"),
    ],
)
def test_the_final_answer(text, answer):
    assert final_answer(text) == answer


def test_self_consistency_takes_the_majority(llm):
    params = seeded()
    params.structured_outputs = {"regex": "[a-z]{3} [123]"}
    answer = asyncio.run(self_consistency(llm.context(QUESTION), params, samples=15))
    votes = [it.text[-1] for it in answer.candidates]
    assert len(votes) == 15 > votes.count(answer.text) == max(map(votes.count, votes))
    assert answer.candidates[0].score == votes.count(answer.text) / 15
    assert answer.context.text.endswith(answer.candidates[0].text)


@pytest.mark.parametrize("proposals", [1, 2, 3, 5, 8])
def test_graph_of_thought_merges_level_by_level(llm, monkeypatch, proposals):
    calls, real, running = [], Context.generate, []

    async def generate(context, params):
        running.append(context)
        await asyncio.sleep(0.01)
        together = len(running)
        branches = await real(context, params)
        running.remove(context)
        calls.append((context, together, branches))
        return branches

    monkeypatch.setattr(Context, "generate", generate)
    params = seeded(12)
    params.structured_outputs = {"regex": "[a-z]{8}"}
    answer = asyncio.run(graph_of_thought(llm.context(QUESTION), params, proposals=proposals))
    sizes = {1: [], 2: [1], 3: [1, 1], 5: [2, 2, 1, 1], 8: [4, 4, 4, 4, 2, 2, 1]}[proposals]
    assert [together for _, together, _ in calls[1:]] == sizes
    *inputs, last = [branch for *_, branches in calls for branch in branches]
    assert (answer.text, len(answer.candidates)) == (last.text, proposals)
    for branch in inputs:  # Each is merged exactly once, as the last answer or as the other one.
        endings = [
            context.text.rpartition("[assistant]")[0].rpartition("[assistant]")[2] for context, *_ in calls
        ]
        assert sum(branch.text in it for it in endings) == 1


def test_tree_of_thought_keeps_the_best_paths(llm):
    root, rated = llm.context(QUESTION), []

    async def rate(path):
        rated.append(path.token_ids[len(root) :])
        return sum(rated[-1])

    options = {"depth": 2, "breadth": 4, "keep": 2, "thought_tokens": 5, "rate": rate}
    answer = asyncio.run(tree_of_thought(root, seeded(), **options))
    first, second = (sorted(it, key=sum, reverse=True) for it in (rated[:4], rated[4:]))
    assert sorted(it[:5] for it in second) == sorted(first[:2] * 4)
    assert [it.token_ids for it in answer.candidates] == second[:2]
    assert answer.context.token_ids[len(root) : -6] == second[0]


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ({"structured_outputs": {"choice": ["a long yes"]}}, "a long yes"),
        ({"structured_outputs": {"regex": "abcdeX+"}, "stop": ["X"]}, "abcde"),
        ({"structured_outputs": {"regex": "abSTOPX+"}, "stop": ["STOP"]}, "ab"),  # It spans two thoughts.
    ],
)
def test_a_path_that_has_ended_grows_no_further(llm, options, answer):
    found = asyncio.run(
        tree_of_thought(llm.context(QUESTION), greedy(20, **options), depth=4, thought_tokens=4)
    )
    assert found.text == answer


@pytest.mark.parametrize("slots", [4, 16])
def test_a_search_that_wants_more_slots_than_there_are_keeps_its_root(long_talker, slots):
    llm = LLM(long_talker("falcon-h1"), device="cpu", max_num_seqs=slots)
    root = llm.context(random_prompts(2000)[0])
    asyncio.run(beam_search(root, greedy(8), num_beams=16))
    asyncio.run(tree_of_thought(root, seeded(), depth=2, breadth=4, keep=2, thought_tokens=8))
    assert llm.stats().prefill_tokens < 2 * 2000


@pytest.mark.parametrize("name", ["llama", "falcon-h1"])
def test_a_tree_search_that_wants_ten_times_the_cache_gives_the_same_answers(device, long_talker, name):
    def search(**options):
        llm = LLM(long_talker(name), device=device, dtype="float32", **options)
        sizes = {"depth": 3, "breadth": 4, "keep": 3, "thought_tokens": 10}
        return llm, asyncio.run(tree_of_thought(llm.context(QUESTION), seeded(), **sizes))

    (roomy, expected), (tight, found) = search(), search(kv_cache_tokens=176, max_num_seqs=4)
    assert roomy.stats().cached_pages >= 10 * tight.stats().total_pages
    assert (found.text, found.context) == (expected.text, expected.context)
    assert [it.score for it in found.candidates] == pytest.approx(
        [it.score for it in expected.candidates], abs=1e-3
    )
    assert holds_nothing(tight)
    assert_replayed(tight)


@pytest.mark.parametrize(
    ("beams", "length_penalty", "early_stopping", "ends"),
    [(1, 1.0, False, 1), (4, 1.0, False, 1), (4, 1.0, False, 30), (3, 2.0, "never", 30), (12, 0.0, True, 12)],
)
@pytest.mark.parametrize("name", ["llama", "granite-moe"])
def test_beam_search_matches_transformers(
    device, tmp_path, name, beams, length_penalty, early_stopping, ends
):
    folder, end_tokens = save_variant(name, tmp_path), list(range(2, 2 + ends))
    edit_json(folder / "generation_config.json", eos_token_id=end_tokens)
    llm, model = LLM(folder, device=device, dtype="float32"), oracle(folder, device)
    options = {"num_beams": beams, "length_penalty": length_penalty, "early_stopping": early_stopping}
    config = GenerationConfig(
        **(options if beams > 1 else {}), num_return_sequences=beams, max_new_tokens=10,
        eos_token_id=end_tokens, pad_token_id=2,
        return_dict_in_generate=True, output_scores=True, use_cache=False,
    )  # fmt: skip
    lengths = set()
    for prompt in random_prompts(3, 20):
        answer = asyncio.run(beam_search(llm.context(prompt), greedy(10, ignore_eos=False), **options))
        ids = torch.tensor([prompt], device=device)
        expected = model.generate(ids, attention_mask=torch.ones_like(ids), generation_config=config)
        for beam, row in zip(answer.candidates, expected.sequences[:, len(prompt) :].tolist(), strict=True):
            assert (
                beam.token_ids == row[: next((at + 1 for at, it in enumerate(row) if it in end_tokens), None)]
            )
            lengths.add(len(beam.token_ids))
        if beams > 1:
            assert [it.score for it in answer.candidates] == pytest.approx(
                expected.sequences_scores.tolist(), abs=1e-3
            )
    assert ends == 1 or length_penalty > 1 or len(lengths) > 1
    assert_replayed(llm, 0.4)


@pytest.mark.parametrize(
    ("program", "option"),
    [
        (self_consistency, "samples"),
        (tree_of_thought, "keep"),
        (graph_of_thought, "proposals"),
        (beam_search, "num_beams"),
    ],
)
def test_a_size_of_zero_is_refused_by_name(llm, program, option):
    with pytest.raises(InputError, match=option):
        asyncio.run(program(llm.context(QUESTION), **{option: 0}))
