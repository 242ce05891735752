"""A tool loop, as OpenAI's clients send it, through templates that are as strict as the published ones."""

import json
import re
from contextlib import suppress

import pytest
from jinja2 import TemplateError
from support.models import greedy, save_variant
from support.serving import Served
from support.tokenizers import CHATML, byte_tokenizer

from graphsafe import LLM
from graphsafe.engine.tokenizer import Tokenizer

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Sky", "parameters": CITY}}]

_TOOLS = "{% for tool in tools or [] %}[tool {{ tool.function.name }}]{% endfor %}"
_ALTERNATE = (
    "{% for m in messages if m.role in ('user', 'assistant') and 'tool_calls' not in m %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('roles must alternate') }}"
    "{% endif %}{% endfor %}"
)
_CALL = "{{ call.function.name }}({{ call.function.arguments.city }})"
TEMPLATES = {
    "ids of nine characters": (  # Mistral
        f"{_ALTERNATE}{_TOOLS}"
        "{% for m in messages %}{% for id in (m.tool_calls or []) | map(attribute='id') | list"
        " + ([m.tool_call_id] if m.role == 'tool' else []) %}"
        "{% if id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
        "#{{ id }} {% endfor %}"
        "[{{ m.role }}]{{ m.content }}{% for call in m.tool_calls %}" + _CALL + "{% endfor %}{% endfor %}"
    ),
    "alternating roles": (  # Gemma 3
        "{% set rest = messages[1:] if messages[0].role == 'system' else messages %}"
        "{% if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}{% for m in rest %}"
        "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('roles must alternate') }}"
        "{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    ),
    "thinking or content": (  # gpt-oss
        _TOOLS + "{% for m in messages %}[{{ m.role }}]{% if 'tool_calls' in m %}"
        "{% if m.thinking and m.content %}{{ raise_exception('not both') }}{% endif %}"
        "{{ m.thinking or m.content }}{% set call = m.tool_calls[0] %}" + _CALL + "{% else %}{{ m.content }}"
        "{% endif %}{% endfor %}"
    ),
    "unknown roles are skipped": (  # Phi-3
        "{% for m in messages if m.role in ('system', 'user', 'assistant') %}"
        "[{{ m.role }}]{{ m.content }}{% endfor %}"
    ),
    "no system role": (  # Gemma 2, and the first Mistral
        "{% for m in messages %}{% if m.role not in ('user', 'assistant') %}"
        "{{ raise_exception('no such role') }}"
        "{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}" + _ALTERNATE
    ),
    "arguments as text": (  # DeepSeek
        _TOOLS + "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for call in m.tool_calls %}"
        "{{ call.function.name + call.function.arguments }}{% endfor %}{% endfor %}"
    ),
    "the last instruction, before a last user": (  # Mistral Nemo, and for the first part DeepSeek
        _TOOLS + "{% for m in messages if m.role != 'system' %}{% if loop.last and m.role == 'user' %}"
        " {{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}{% endif %}"
        "{% if not (m.content or m.tool_calls) %}{{ raise_exception('it is empty') }}{% endif %}"
        "[{{ m.role }}]{{ m.content }}{% for call in m.tool_calls %}" + _CALL + "{% endfor %}{% endfor %}"
    ),
    "one system message": (  # Qwen3.5
        "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('too late') }}{% endfor %}"
        + CHATML
    ),
}


def call(city):
    function = {"name": "weather", "arguments": json.dumps({"city": city})}
    return {"id": f"call_{city:_<24}", "type": "function", "function": function}


def result(city, content):
    return {"role": "tool", "tool_call_id": call(city)["id"], "content": content}


LOOP = [
    {"role": "system", "content": "BRIEFLY"},
    {"role": "user", "content": "WHERE"},
    {"role": "assistant", "content": "LOOKING", "reasoning_content": "hm", "tool_calls": [call("OSLO")]},
    result("OSLO", "RAIN"),
    {"role": "assistant", "content": None, "reasoning": "so", "tool_calls": [call("BERN"), call("ROME")]},
    result("BERN", "SNOW"),
    result("ROME", "SUN"),
    {"role": "assistant", "content": "SOUTH", "tool_calls": None},
    {"role": "user", "content": "THANKS"},
]
NOW = {"role": "developer", "content": "NOW"}
CONVERSATIONS = {
    "first turn": LOOP[:2],
    "second": LOOP[:4],
    "third": LOOP[:7],
    "answered": LOOP,
    "interrupted": [*LOOP[:7], LOOP[8]],
    "a late instruction": [*LOOP, NOW],
    "an instruction after a result": [*LOOP[:4], NOW],
    "a greeting": [LOOP[0], LOOP[7], LOOP[8]],
    "text and then a call": [*LOOP[:2], {"role": "assistant", "content": "WAIT"}, *LOOP[2:]],
    "an empty reply": [*LOOP[:2], {"role": "assistant", "content": ""}, LOOP[8]],
}


def rendered(template, messages, **options):
    options = {"chat_template": template, "tools": TOOLS, **options}
    return Tokenizer(byte_tokenizer()).render_chat(messages, options, 4096).text


def by_transformers(template, messages, tools=TOOLS):
    return byte_tokenizer().apply_chat_template(
        messages, tools, chat_template=template, add_generation_prompt=True, tokenize=False
    )


def words_of(value):
    return sorted(set(re.findall("[A-Z]{3,}", str(value))))


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("conversation", CONVERSATIONS)
def test_all_of_a_tool_loop_reaches_the_prompt(name, conversation):
    messages = CONVERSATIONS[conversation]
    text = rendered(TEMPLATES[name], messages)
    assert words_of(text) == words_of(messages)
    assert "weather" in text


@pytest.mark.parametrize("name", [it for it in TEMPLATES if it != "arguments as text"])
def test_as_clients_send_it_the_template_would_refuse_it_or_drop_part_of_it(name):
    messages = [
        {**it, "content": it["content"] or ""} for it in [*LOOP[:7], {"role": "system", "content": "NOW"}]
    ]
    with suppress(TemplateError):
        assert words_of(by_transformers(TEMPLATES[name], messages)) != words_of(messages)


def shaped_call(city):
    return {**call(city), "function": {"name": "weather", "arguments": {"city": city}}}


def test_a_template_that_takes_it_all_gets_only_objects_for_arguments():
    shaped = [
        {**it, "content": it["content"] or "", "tool_calls": [*map(shaped_call, cities)]}
        for it, cities in zip(LOOP, [[], [], ["OSLO"], [], ["BERN", "ROME"], [], [], [], []], strict=True)
    ]
    assert rendered(CHATML, LOOP) == by_transformers(CHATML, shaped)


def test_reasoning_goes_where_the_template_reads_it_and_calls_come_one_a_turn():
    shaped = [
        *LOOP[:2],
        {"role": "assistant", "thinking": "hm\n\nLOOKING", "tool_calls": [shaped_call("OSLO")]},
        LOOP[3],
        {"role": "assistant", "thinking": "so", "tool_calls": [shaped_call("BERN")]},
        LOOP[5],
        {"role": "assistant", "content": "", "tool_calls": [shaped_call("ROME")]},
        LOOP[6],
    ]
    template = TEMPLATES["thinking or content"]
    assert rendered(template, [*LOOP[:5], LOOP[6], LOOP[5]]) == by_transformers(template, shaped)


def test_short_ids_still_pair_calls_with_results_and_never_change():
    template = TEMPLATES["ids of nine characters"]
    oslo, oslo_again, bern, rome, *again = re.findall(r"#(\w+)", rendered(template, LOOP))
    assert (oslo_again, again, len({oslo, bern, rome})) == (oslo, [bern, rome], 3)
    assert rendered(template, LOOP).startswith(rendered(template, LOOP[:4]))


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_conversation_that_the_template_takes_is_left_alone(name):
    messages = [LOOP[1], {"role": "assistant", "content": "SOUTH"}, LOOP[8]]
    messages = messages if name == "no system role" else [LOOP[0], *messages]
    assert rendered(TEMPLATES[name], messages, tools=None) == by_transformers(TEMPLATES[name], messages, None)


@pytest.mark.parametrize("name", list(TEMPLATES)[:3])
def test_the_servers_own_replies_come_back_and_the_library_makes_the_same_prompt(name, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATES[name]
    tokenizer.save_pretrained(save_variant("llama", tmp_path, max_position_embeddings=2048))
    llm, messages = LLM(tmp_path, device="cpu"), LOOP[:2]
    with Served(llm) as server:
        for city in ("OSLO", "BERN", "ROME"):
            written = json.dumps({"name": "weather", "arguments": {"city": city}})
            with server.saying(f"<think>hm</think>So<tool_call>{written}</tool_call>"):
                answer = server.client().chat.completions.create(model="m", messages=messages, tools=TOOLS)
            reply = answer.choices[0].message
            outcome = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": f"FINE{city}"}
            messages = [*messages, reply.model_dump(), outcome]
        tokens = server.call("/tokenize", {"messages": messages, "tools": TOOLS})[1]["tokens"]
    (own,) = llm.chat(messages, greedy(1), tools=TOOLS)
    assert own.prompt_token_ids == tokens
    assert words_of(own.prompt) == words_of(messages)


def test_a_tool_gets_empty_parameters_only_if_the_template_needs_them():
    tools = [{"type": "function", "function": {"name": "time", "description": "Now"}}]
    strict = "{{ tools[0].function.parameters.properties | length }}" + CHATML  # Hermes
    assert rendered(strict, LOOP[:2], tools=tools).startswith("0")
    assert rendered(CHATML, LOOP[:2], tools=tools) == by_transformers(CHATML, LOOP[:2], tools)


def test_a_function_serves_as_a_tool_as_it_does_in_transformers():
    def weather(city: str):
        """Sky

        Args:
            city: Where
        """

    assert rendered(CHATML, LOOP[:2], tools=[weather]) == by_transformers(CHATML, LOOP[:2], [weather])
