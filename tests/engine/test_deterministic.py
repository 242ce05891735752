import json
import random
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
from support.models import greedy, random_prompts, save_variant

from graphsafe import LLM, InputError
from graphsafe.bench.shapes import SHAPES
from graphsafe.engine.ranking import rank

DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "step_cost": 0}
SAMPLING = [
    {},
    {"temperature": 0.9, "top_p": 0.8, "seed": 1},
    {"prompt_logprobs": 1},
    {"temperature": 1.2, "top_k": 30, "repetition_penalty": 1.3, "seed": 2},
]


def make_requests(lengths, new_tokens, *, looped):
    """Each prompt begins with half of the one before it, and repeats itself so that drafts are found."""
    prompts, shared = [], []
    for prompt in random_prompts(*lengths):
        prompts.append([*shared, *prompt[:7] * 3, *prompt][: len(prompt)])
        shared = prompts[-1][: len(prompt) // 2]
    options = [
        {**SAMPLING[index % len(SAMPLING)], **({"exit_threshold": 0.6} if looped and index % 3 else {})}
        for index in range(len(prompts))
    ]
    return [
        (it, greedy(new_tokens, logprobs=3, **{"seed": 0, **own}))
        for it, own in zip(prompts, options, strict=True)
    ]


def bits(result):
    answer = result.outputs[0]
    return answer.token_ids, repr(answer.logprobs), repr(result.prompt_logprobs), answer.exit_depths


def run_a_schedule(llm, requests, draw, most_neighbours):
    """Some of the requests, among strangers, some of whom are already running and some of whom leave."""
    if draw.random() < 0.3:
        llm.reset_prefix_cache()
    strangers = [
        (random_prompts(draw.randint(1, 20), seed=draw.random())[0], greedy(draw.randint(1, 12), logprobs=0))
        for _ in range(int(most_neighbours ** draw.random()) - 1)
    ]
    running = [llm.stream(prompt, replace(params, max_tokens=12)) for prompt, params in strangers[:2]]
    for stream in running:
        next(stream)
    chosen = draw.choices(range(len(requests)), k=draw.randint(3, len(requests) + 2))
    batch = [(it, *requests[it]) for it in chosen] + [(None, *it) for it in strangers[2:]]
    draw.shuffle(batch)
    indices, prompts, params = zip(*batch, strict=True)
    results = llm.generate(list(prompts), list(params), use_tqdm=False)
    for stream in running:
        stream.close()
    return [(index, bits(it)) for index, it in zip(indices, results, strict=True) if index is not None]


def count_differences(folder, lengths, schedules, most_neighbours, *, looped=False, engines=None, **options):
    """Against each request alone. Also counts what the schedules put the requests through."""
    new_tokens, draw, counts = 8 if options.get("device") == "cpu" else 24, random.Random(0), Counter()
    requests = make_requests(lengths, new_tokens, looped=looped)
    tight, options = max(lengths) + new_tokens, {"kv_cache_tokens": 8192, "max_model_len": 256, **options}
    engines = engines or [
        {},
        {"kv_cache_tokens": tight, "max_num_batched_tokens": max(lengths) // 5, "graphs": "off"},
        {"speculative_config": DRAFTS, "max_num_batched_tokens": max(lengths) // 2},
        {"graphs": "piecewise", "max_num_seqs": 3, "enable_prefix_caching": False},
        *([{"speculative_config": {**DRAFTS, "method": "self"}}] if looped else []),
    ]
    with LLM(folder, **options, enable_prefix_caching=False, graphs="off") as llm:
        alone = [bits(llm.generate(*it, use_tqdm=False)[0]) for it in requests]
    for engine in engines:
        with LLM(folder, **options | engine) as llm:
            for _ in range(-(-schedules // len(engines))):
                found = run_a_schedule(llm, requests, draw, most_neighbours)
                counts.update(answers=len(found), different=sum(it != alone[at] for at, it in found))
            stats = llm.stats()
        assert stats.graphs.fallbacks == ()
        if llm.device.type == "cuda" and engine.get("graphs") != "off":
            assert stats.replayed_steps == stats.steps
        names = "preemptions", "reused_tokens", "drafted_tokens", "replayed_steps"
        counts.update({name: getattr(stats, name) for name in names})
    return counts


@pytest.mark.parametrize("name", ["qwen3", "granite-moe", "ouro"])
def test_no_schedule_changes_a_bit(device, tiny, name):
    dtype = "float32" if device == "cpu" else "bfloat16"
    counts = count_differences(
        tiny(name),
        (1, 20, 30, 40),
        4,
        6,
        looped=name == "ouro",
        device=device,
        dtype=dtype,
        deterministic=True,
    )
    assert counts.pop("different") == 0
    assert all(counts.values()), counts


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *(
            (it, "bfloat16")
            for it in ("gemma3", "opt-norms-after", "dynamic-rope", "gpt-oss-mxfp4", "huginn", "mamba2")
        ),
        ("falcon-h1-biased", "float16"),
        ("granite-moe", "float32"),
    ],
)
def test_other_families_and_dtypes(tiny, name, dtype):
    options = {"dtype": dtype, "deterministic": True, "max_model_len": 120}
    assert (
        count_differences(tiny(name), (1, 20, 45, 70), 12, 40, looped=name == "huginn", **options)[
            "different"
        ]
        == 0
    )


def test_by_default_schedules_do_change_bits(device, tiny):
    dtype = "float32" if device == "cpu" else "bfloat16"
    assert count_differences(tiny("qwen3"), (1, 20, 30, 40), 2, 6, engines=[{}], device=device, dtype=dtype)[
        "different"
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", ["llama-3.2-1b", "qwen3-30b-a3b", "gpt-oss-20b", "ouro-1.4b", "falcon-h1-0.5b"]
)
def test_two_hundred_schedules_at_real_widths(tmp_path, monkeypatch, shape):
    monkeypatch.setattr("graphsafe.models.ouro._RANDOM_ATTENTION_GAIN", 1)  # A small one hides faults.
    (tmp_path / "config.json").write_text(json.dumps({**SHAPES[shape], "num_hidden_layers": 2}))
    options = {"load_format": "dummy", "dtype": "bfloat16", "max_model_len": 1200, "deterministic": True}
    counts = count_differences(
        tmp_path, (1, 9, 60, 130, 500, 1100), 200, 200, looped="ouro" in shape, **options
    )
    print(shape, dict(counts))
    assert counts.pop("different") == 0
    assert all(counts.values())


@pytest.mark.parametrize(
    ("name", "sizes", "length"),
    [
        ("falcon-h1-biased", {"mamba_d_ssm": 1024}, 250),
        ("dynamic-rope", {"head_dim": 256, "num_attention_heads": 2, "max_position_embeddings": 128}, 520),
    ],
)
def test_a_cpus_threads_may_part_in_the_middle_of_a_token(tmp_path, request, name, sizes, length):
    def logprobs(chunk):
        llm = LLM(folder, device="cpu", deterministic=True, graphs="off", max_num_batched_tokens=chunk)
        return llm.generate(random_prompts(length), greedy(1, prompt_logprobs=0))[0].prompt_logprobs

    folder = save_variant(name, tmp_path, num_hidden_layers=1, **sizes)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    assert logprobs(length) == logprobs(16)


def test_tied_logprobs_come_in_the_order_of_their_tokens(device):
    logits = torch.randn(5, 5003, device=device).round()
    logprobs, integers = rank(logits, torch.zeros(5, dtype=torch.int32, device=device), 40, True)
    assert torch.equal(integers[:, 1:], logits.sort(descending=True, stable=True).indices[:, :40])
    torch.testing.assert_close(logprobs[:, 1:], logits.log_softmax(1).topk(40).values)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"deterministic": "yes"}, "deterministic must be True or False"),
        ({"deterministic": True, "tensor_parallel_size": 2}, "deterministic and tensor_parallel_size"),
    ],
)
def test_refusals(tiny, options, cause):
    with pytest.raises(InputError, match=cause):
        LLM(tiny(), **options)
