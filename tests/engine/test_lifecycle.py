"""Bad requests, interruptions, sharing and closing."""

import gc
import random
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.models import device_step, greedy, random_prompts, tokens_of

from graphsafe import LLM, InputError, SamplingParams
from graphsafe.engine.runner import Launched, Runner


@pytest.fixture(scope="module")
def llm(talker):
    return LLM(talker, device="cpu", kv_cache_tokens=128)


def all_pages_free(llm):
    return llm.stats().free_pages == llm.stats().total_pages


def test_the_first_calls_may_be_profiled(talker, llm):
    fresh = LLM(talker, device="cpu", kv_cache_tokens=128)
    with torch.profiler.profile(with_stack=True):
        found = tokens_of(fresh.generate(["a"], greedy(6)))
    assert found == tokens_of(llm.generate(["a"], greedy(6)))


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ({"prompt_token_ids": []}, {}, "empty"),
        ("x" * 255, {}, "too long.*256"),
        ({"prompt_token_ids": [1, 263]}, {}, "263 is out of range"),
        ({"prompt_token_ids": [-1]}, {}, "-1 is out of range"),
        ({"prompt_token_ids": [1.5]}, {}, "integers"),
        ({"prompt_token_ids": "12"}, {}, "list of integers"),
        ({"prompt": "a", "image": 1}, {}, "image"),
        (None, {}, "must be a string"),
        ("\ud800", {}, "Unicode"),
        ({"messages": []}, {}, "not empty"),
        ({"messages": [{"role": "user", "content": 3}]}, {}, "must be text"),
        ({"messages": [{"role": "judge", "content": "a"}]}, {}, "has no role 'judge'"),
        ("a", {"max_tokens": 200}, "never fit"),
        ("a", {"logit_bias": {263: 1}}, "logit_bias.*263"),
        ("a", {"logit_bias": dict.fromkeys(range(263), -float("inf"))}, "bans every token"),
        ("a", {"stop_token_ids": [999]}, "stop_token_ids.*999"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(llm, prompt, options, message):
    steps = llm.stats().steps
    with pytest.raises(InputError, match=f"prompt 1: .*{message}"):
        llm.generate(["fine", prompt], [greedy(), greedy(**options)])
    with pytest.raises(InputError, match=message):
        llm.stream(prompt, greedy(**options))
    assert llm.stats().steps == steps
    assert len(tokens_of(llm.generate("fine", greedy(3)))[0]) == 3


def test_a_huge_prompt_is_refused_without_being_tokenized(llm, monkeypatch):
    backend, sizes = llm.get_tokenizer(), []
    encode = backend.encode
    monkeypatch.setattr(backend, "encode", lambda text, **kw: sizes.append(len(text)) or encode(text, **kw))
    with pytest.raises(InputError, match="too long"):
        llm.generate("word " * 10_000_000)
    assert sum(sizes) < 10_000


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", "hot"),
        ("top_p", 0),
        ("top_p", 1.1),
        ("top_k", -2),
        ("top_k", 1.5),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("frequency_penalty", None),
        ("presence_penalty", 3),
        ("n", 0),
        ("n", True),
        ("max_tokens", 0),
        ("seed", 2**64),
        ("logprobs", 21),
        ("stop", ""),
        ("stop", [3]),
        ("stop_token_ids", 3),
        ("logit_bias", {1: float("inf")}),
        ("logit_bias", [1]),
        ("ignore_eos", "no"),
    ],
)
def test_bad_sampling_values_are_refused_by_name(llm, name, value):
    with pytest.raises(InputError, match=name):
        SamplingParams(**{name: value})
    edited = SamplingParams()
    setattr(edited, name, value)
    with pytest.raises(InputError, match=name):
        llm.generate("a", edited)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("device", "cuda:99"),
        ("device", "tpu"),
        ("dtype", "int8"),
        ("graphs", "some"),
        ("max_model_len", 257),
        ("max_num_seqs", 0),
        ("kv_cache_tokens", -1),
        ("gpu_memory_utilization", 2),
        ("load_format", "gguf"),
    ],
)
def test_bad_engine_options_are_refused_by_name(tiny, name, value):
    with pytest.raises(InputError, match=name):
        LLM(tiny(), **{name: value})


def test_without_a_tokenizer_prompts_are_token_ids(tiny):
    llm = LLM(tiny(), device="cpu")
    with pytest.raises(InputError, match="no tokenizer"):
        llm.generate("text")
    forms = [{"prompt_token_ids": [5, 6]}, [5, 6], [[5, 6]], torch.tensor([[5, 6]])]
    assert len({str(llm.generate(form, greedy())) for form in forms}) == 1
    assert llm.generate([]) == []


def test_the_next_step_is_launched_before_the_last_is_read(llm, monkeypatch):
    llm.generate("a", greedy(1))
    events, launch, deliver = [], Runner.launch, Launched.deliver
    monkeypatch.setattr(
        Runner,
        "launch",
        lambda runner, plan: events.extend(["launch"] * bool(plan.rows)) or launch(runner, plan),
    )
    monkeypatch.setattr(Launched, "deliver", lambda *given: events.append("read") or deliver(*given))
    llm.generate("a", greedy(3))
    assert events == ["launch", "launch", "read", "launch", "read", "read"]


@pytest.mark.parametrize("how", ["closed", "dropped", "in a cycle"])
def test_an_abandoned_stream_frees_its_pages(llm, how):
    stream = llm.stream("the", greedy(100))
    next(stream)
    assert not all_pages_free(llm)
    if how == "closed":
        stream.close()
    cycle = [stream] if how != "dropped" else []
    cycle.append(cycle)
    del stream, cycle
    gc.collect()
    assert all_pages_free(llm)


def test_ctrl_c_anywhere_frees_its_pages_and_spares_other_requests(talker, device):
    llm = LLM(talker, device=device, kv_cache_tokens=96, max_num_batched_tokens=16)
    params, prompts = greedy(20, temperature=1, seed=1, frequency_penalty=1), random_prompts(30, 14)
    expected = tokens_of(llm.generate(["the", *prompts], params))[0]
    draw, interrupts = random.Random(0), 0

    def interrupt_after(lines):
        def trace(frame, event, arg):
            nonlocal lines
            if not frame.f_code.co_filename.endswith(
                ("scheduler.py", "sharing.py", "prefix.py", "completion.py", "staging.py", "allocator.py")
            ):
                return None
            if (lines := lines - 1) == 0:
                raise KeyboardInterrupt
            return trace

        return trace

    for _ in range(25):
        bystander = llm.stream("the", params)
        tokens = next(bystander).token_ids
        sys.settrace(interrupt_after(draw.randrange(60, 1500)))
        try:
            llm.generate(prompts, params)
        except KeyboardInterrupt:
            interrupts += 1
        finally:
            sys.settrace(None)
        assert tokens + [token for delta in bystander for token in delta.token_ids] == expected
        assert all_pages_free(llm)
    assert interrupts == 25


def test_threads_share_steps_and_get_their_own_answers(tiny, device):
    llm, prompts = LLM(tiny(), device=device), random_prompts(*range(3, 11))
    expected = tokens_of(llm.generate(prompts, greedy(40)))
    steps = llm.stats().steps

    def ask(prompt):
        time.sleep(0.01)
        return tokens_of(llm.generate(prompt, greedy(40)))[0]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, prompts)) == expected
    assert llm.stats().steps - steps < 8 * 40


def test_close_frees_the_model_and_global_settings_are_left_alone(tiny, device):
    folder, generator = tiny(), torch.get_rng_state()
    with LLM(folder, device=device, load_format="dummy") as llm:
        expected = llm.generate([5], greedy(logprobs=0))
        with torch.autocast(device), torch.enable_grad():
            assert llm.generate([5], greedy(logprobs=0)) == expected
        held = [
            weakref.ref(it.untyped_storage())
            for it in (*device_step(llm).state.values(), device_step(llm).model.vocabulary.table)
        ]
    assert [reference() is None for reference in held] == [True] * 3
    assert torch.equal(generator, torch.get_rng_state())
    with pytest.raises(InputError, match="closed"):
        llm.generate([5])
