"""Chat templates, detokenizing, stop strings and streams."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.models import greedy
from support.tokenizers import byte_tokenizer, sentencepiece_tokenizer

from graphsafe import LLM, SamplingParams
from graphsafe.engine.completion import Completion
from graphsafe.engine.tokenizer import Tokenizer

TOKENIZERS = {"bytes": byte_tokenizer(), "sentencepiece": sentencepiece_tokenizer()}
TEXT = st.text("the abé🌍中\n", max_size=14)


@given(
    kind=st.sampled_from(list(TOKENIZERS)),
    prompt=TEXT,
    answer=TEXT.filter(bool),
    stops=st.lists(st.text("the é🌍", min_size=1, max_size=3), max_size=2),
    streamed=st.booleans(),
)
def test_text_arrives_in_whole_characters_and_ends_before_a_stop_string(
    kind, prompt, answer, stops, streamed
):
    backend = TOKENIZERS[kind]
    prompt_ids, all_ids = backend.encode(f"o{prompt}c"), backend.encode(f"o{prompt}c{answer}")
    completion = Completion(
        prompt_ids, SamplingParams(stop=stops), index=0, seed=0, max_length=len(all_ids),
        end_tokens=frozenset(), tokenizer=Tokenizer(backend),
    )  # fmt: skip
    deltas = []
    while completion.finish_reason is None:
        completion.add_token(all_ids[len(completion.token_ids)], None)
        deltas += [completion.take_delta()] if streamed else []
    output = completion.output()
    if any(stop in answer for stop in stops):
        assert output.finish_reason == "stop"
        assert answer.startswith(output.text + output.stop_reason)
        assert not any(stop in output.text for stop in stops)
    else:
        assert (output.text, output.finish_reason) == (answer, "length")
    assert not streamed or "".join(deltas) == output.text


def test_decoding_token_by_token_would_break_characters_and_spaces():
    for backend in TOKENIZERS.values():
        ids = backend.encode("a té", add_special_tokens=False)
        assert backend.decode(ids) == "a té" != "".join(backend.decode([token]) for token in ids)


@pytest.fixture(scope="module")
def llm(talker):
    return LLM(talker, device="cpu")


def test_a_stream_equals_generate(llm):
    params = greedy(60, temperature=1, seed=4, n=2, logprobs=0)
    (result,), deltas = llm.generate("the", params), list(llm.stream("the", params))
    for output in result.outputs:
        own = [delta for delta in deltas if delta.completion == output.index]
        assert (
            "".join(own)
            == output.text
            == llm.get_tokenizer().decode(output.token_ids, skip_special_tokens=True)
        )
        assert [token for delta in own for token in delta.token_ids] == output.token_ids
        assert [entry for delta in own for entry in delta.logprobs] == output.logprobs
        assert [delta.finish_reason for delta in own] == [None] * 59 + ["length"]


def test_stop_strings_can_be_kept(llm):
    bias = {llm.get_tokenizer().convert_tokens_to_ids("the"): 100}
    cut, kept = (
        llm.generate("a", greedy(logit_bias=bias, stop="ethet", include_stop_str_in_output=keep))[0].outputs[
            0
        ]
        for keep in (False, True)
    )
    assert (cut.text, kept.text, cut.stop_reason, len(cut.token_ids)) == ("th", "thethet", "ethet", 3)


def test_chat_applies_the_template_with_one_start_token(llm):
    question = [{"role": "user", "content": "hi"}]
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    first, second = llm.chat([question, in_parts], greedy())
    assert first.prompt == "<s>[user]hi</s>[assistant]"
    assert (
        first.prompt_token_ids
        == llm.get_tokenizer().apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    )
    assert first.prompt_token_ids.count(1) == llm.generate("hi", greedy())[0].prompt_token_ids.count(1) == 1
    assert first.outputs == second.outputs == llm.chat(question, greedy())[0].outputs
    assert "".join(llm.stream(question, greedy())) == first.outputs[0].text
