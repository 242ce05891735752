"""What a server with default settings keeps apart, keeps out, and refuses."""

import http.client
import json
import sys

import openai
import pytest
from support.models import greedy, random_prompts
from support.process import run_code
from support.serving import Served

from graphsafe import LLM, InputError, SamplingParams
from graphsafe.cli import run
from graphsafe.engine.requests import Reception
from graphsafe.server import intake, lifecycle
from graphsafe.server.access import Access

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3}
TOOLS = [{"type": "function", "function": {"name": "time"}}]
PAGE, STRANGER = "https://chat.example", "https://stranger.example"


def hits(client, secret, route="chat", **fields):
    """Whether the usage would confirm a guess at the secret."""
    options = {"model": "m", "max_tokens": 1, "extra_body": fields}
    if route == "chat":
        answer = client.chat.completions.create(messages=[{"role": "user", "content": secret * 9}], **options)
    else:
        answer = client.completions.create(prompt=secret * 9, **options)
    return answer.usage.prompt_tokens_details.cached_tokens > 0


@pytest.mark.parametrize("route", ["chat", "completions"])
@pytest.mark.parametrize("field", ["cache_salt", "user", "safety_identifier"])
def test_a_salt_or_an_end_user_partitions_the_cache(served, field, route):
    owners = [{field: "ann"}, {field: "bob"}, {}]
    found = [hits(served.client(), field + route, route, **it) for it in owners * 2]
    assert found == [False] * 3 + [True] * 3


def test_each_api_key_has_its_own_cache_whatever_its_salts(served):
    with Served(served.llm, api_key=["ann", "bob"]) as server:
        ann, bob = server.client("ann"), server.client("bob")
        for fields in ({}, {"cache_salt": "same"}):
            assert [hits(it, "by key", **fields) for it in (ann, bob, ann, bob)] == [False, False, True, True]
        with pytest.raises(openai.AuthenticationError):
            hits(server.client("eve"), "by key")


def test_with_one_partition_the_usage_would_confirm_a_guess(served, monkeypatch):
    monkeypatch.setattr(Reception, "partitioned", lambda reception, *_: reception)
    assert [hits(served.client(), "guessed", cache_salt=it) for it in ("ann", "bob")] == [False, True]


def test_a_program_and_all_of_its_contexts_stay_in_their_partition(served):
    def reused(salt):
        before, body = served.llm.stats().reused_tokens, {"prompt": "program " * 9, "cache_salt": salt}
        assert served.call("/v1/programs/self_consistency", {**body, "samples": 1, "max_tokens": 1})[0] == 200
        return served.llm.stats().reused_tokens > before

    assert [reused(it) for it in ("ann", "bob", "ann")] == [False, False, True]


@pytest.mark.parametrize("name", ["llama", "falcon-h1"])
def test_salted_prompts_share_nothing_even_when_they_arrive_together(tiny, name):
    llm, (ids,) = LLM(tiny(name), device="cpu"), random_prompts(50)
    prompts = [{"prompt_token_ids": ids, "cache_salt": it} for it in ("ann", "bob", None, "ann")]
    assert [it.num_cached_tokens > 0 for it in llm.generate(prompts, greedy(1))] == [False] * 3 + [True]
    with pytest.raises(InputError, match="cache_salt must be a string"):
        llm.generate({"prompt_token_ids": ids, "cache_salt": 1})


def exchange(server, method, route, body=None, **headers):
    """The headers only name other hosts: the connection is always to our own server."""
    connection = http.client.HTTPConnection(*server.address, timeout=60)
    try:
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method, route, body and json.dumps(body), named)
        (response := connection.getresponse()).read()
        return response.status, response.headers
    finally:
        connection.close()


FOREIGN = [
    {"Origin": STRANGER},
    {"Origin": "null"},
    {"Origin": "http://localhost:1"},
    {"Host": "stranger.example"},
    {"Host": "localhost.stranger.example:8000"},
    {"Host": "stranger.example", "Origin": "http://stranger.example"},
]


@pytest.mark.parametrize("headers", FOREIGN, ids=str)
def test_a_foreign_page_is_refused_and_only_because_of_the_check(served, monkeypatch, headers):
    steps = served.llm.stats().steps
    for route, body in ((CHAT, HELLO), ("/v1/models", None), ("/metrics", None)):
        status, answer = served.call(route, body, **headers)
        assert (status, "--allowed-" in answer["error"]["message"]) == (403, True)
    assert served.llm.stats().steps == steps
    monkeypatch.setattr(Access, "admit", lambda *_, **__: None)
    assert served.call(CHAT, HELLO, **headers)[0] == 200


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:8000", "127.0.0.1:1", "[::1]:8000", "0.0.0.0:8000"])
def test_the_names_of_this_machine_are_its_own(served, host):
    assert served.call("/v1/models", Host=host)[0] == 200


def test_an_allowed_page_gets_its_preflight_and_can_read_every_answer(served):
    asking = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "authorization,x-a"}
    key = {"Authorization": "Bearer k"}
    with Served(served.llm, api_key="k", allowed_origins=[f"{PAGE}/"]) as server:
        status, headers = exchange(server, "OPTIONS", CHAT, Origin=PAGE, **asking)
        assert (status, headers["Access-Control-Allow-Origin"]) == (204, PAGE)
        assert headers["Access-Control-Allow-Headers"] == "authorization, x-a"
        assert "POST" in headers["Access-Control-Allow-Methods"]
        for body, sent, expected in (
            (HELLO, key, 200),
            ({**HELLO, "stream": True}, key, 200),
            ({**HELLO, "n": 0}, key, 400),
            (HELLO, {}, 401),
        ):
            status, headers = exchange(server, "POST", CHAT, body, Origin=PAGE, **sent)
            assert (status, headers["Access-Control-Allow-Origin"], headers["Vary"]) == (
                expected,
                PAGE,
                "Origin",
            )
        for other in (STRANGER, f"{PAGE}.stranger.example", PAGE.replace("https", "http")):
            status, headers = exchange(server, "OPTIONS", CHAT, Origin=other, **asking)
            assert (status, headers["Access-Control-Allow-Origin"]) == (403, None)
    with Served(served.llm, allowed_origins=["*"]) as server:
        assert exchange(server, "GET", "/v1/models", Origin=STRANGER)[1]["Access-Control-Allow-Origin"] == "*"


def test_a_proxys_host_needs_to_be_named_or_a_key(served):
    with Served(served.llm, allowed_hosts=["llm.example"]) as server:
        assert [server.call("/health", Host=it)[0] for it in ("LLM.example:443", "a.example")] == [200, 403]
    with Served(served.llm, api_key="k") as server:
        assert server.call("/v1/models", Host="llm.example", Authorization="Bearer k")[0] == 200


def test_beyond_loopback_any_host_will_do_but_no_page(served, monkeypatch):
    monkeypatch.setattr(lifecycle, "is_loopback", lambda _: False)
    with Served(served.llm) as server:
        assert server.call("/v1/models", Host="llm.example")[0] == 200
        assert server.call("/v1/models", Host="llm.example", Origin="http://llm.example")[0] == 403


def test_the_command_takes_lists_of_keys_origins_and_hosts(talker, monkeypatch, capsys):
    given = []
    monkeypatch.setattr(lifecycle, "serve", lambda llm, settings, *_: given.append(settings))
    line = ["serve", str(talker), "--port=0", "--device=cpu", "--api-key=a", "--api-key=b"]
    assert run([*line, f'--allowed-origins=["{PAGE}", "null"]', "--allowed-hosts=a.example,b.example"]) == 0
    assert (given[0].api_key, given[0].allowed_origins) == (["a", "b"], [PAGE, "null"])
    assert {"a.example", "b.example"} <= set(given[0].allowed_hosts)
    assert run([*line, "--allowed-origins=chat.example"]) == 2
    assert "such as https://" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("regex", "a+"),
        ("grammar", 'root ::= "a"'),
        ("json_schema", {"type": "object"}),
        ("json_schema", {}),
        ("structural_tag", "{}"),
        ("repeat_penalty", 1.3),
        ("typical_p", 0.5),
        ("n_predict", 1),
        ("max_new_tokens", 1),
        ("lora_path", "adapter"),
        ("documents", [{"text": "a"}]),
        ("function_call", {"name": "time"}),
        ("return_tokens_as_token_ids", True),
        ("modalities", ["text", "audio"]),
        ("echo", True),
        ("Temperature", 0),
        ("never_heard_of", 0),
    ],
)
def test_a_field_that_would_be_ignored_is_refused_by_name(served, monkeypatch, name, value):
    def create():
        return served.client().chat.completions.create(model="m", **HELLO, extra_body={name: value})

    with pytest.raises(openai.BadRequestError, match=name) as refusal:
        create()
    assert refusal.value.param == name
    for route in ("/v1/programs/self_consistency", "/tokenize", *[COMPLETIONS] * (name != "echo")):
        status, answer = served.call(route, {"prompt": "a", name: value})
        assert (status, name in answer["error"]["message"]) == (400, True)
    monkeypatch.setattr(intake, "refuse_unknown", lambda *_: None)
    assert create().choices


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"function_call": "none", "tools": TOOLS}, "function_call"),
        ({"min_tokens": 2, "ignore_eos": True, "stop": "a"}, "min_tokens"),
        ({"messages": [{"role": "user", "content": "a", "images": ["b"]}]}, "messages[0].images"),
        ({"messages": [{"role": "assistant", "content": "a", "prefix": True}]}, "messages[0].prefix"),
    ],
)
def test_a_field_is_refused_where_it_would_matter(served, fields, param):
    assert served.call(CHAT, {**HELLO, **fields})[1]["error"]["param"] == param


def test_a_misplaced_schema_and_a_near_miss_are_named(served):
    misplaced = {"response_format": {"type": "json_object", "schema": {"type": "object"}}}
    assert served.call(CHAT, {**HELLO, **misplaced})[1]["error"]["param"] == "response_format.schema"
    assert "did you mean max_tokens?" in served.call(CHAT, {**HELLO, "max_token": 1})[1]["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {
            "metadata": {"a": "b"},
            "store": False,
            "service_tier": "auto",
            "prompt_cache_key": "a",
            "user": "b",
        },
        {"modalities": ["text"], "parallel_tool_calls": True, "function_call": None, "audio": None},
        {"best_of": 1, "use_beam_search": False, "min_tokens": 0, "spaces_between_special_tokens": True},
        {
            "cache_prompt": True,
            "repeat_penalty": 1.0,
            "typical_p": 1,
            "grammar": "",
            "echo": False,
            "n_predict": -1,
        },
        {"chat_id": "a", "session_id": "b", "documents": [], "never_heard_of": None},
    ],
    ids=["OpenAI", "OpenAI's defaults", "vLLM", "llama.cpp", "Open WebUI"],
)
def test_a_harmless_field_is_taken_and_changes_nothing(served, fields):
    plain, with_fields = (served.call(CHAT, {**HELLO, "seed": 1, **it})[1]["choices"] for it in ({}, fields))
    assert plain == with_fields


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tools": TOOLS},
        {"tools": TOOLS, "tool_choice": "none"},
        {"add_generation_prompt": False},
        {"add_special_tokens": True},
        {"chat_template_kwargs": {"add_special_tokens": True}},
        {
            "messages": [*HELLO["messages"], {"role": "assistant", "content": "a"}],
            "continue_final_message": True,
        },
    ],
    ids=lambda it: str(it)[-40:],
)
def test_tokenize_gives_the_ids_that_the_same_chat_uses(served, monkeypatch, fields):
    used, start = [], Reception.start
    monkeypatch.setattr(
        Reception,
        "start",
        lambda self, prompt, *rest, **options: used.append(prompt) or start(self, prompt, *rest, **options),
    )
    assert served.call(CHAT, {**HELLO, **fields})[0] == 200
    assert served.call("/tokenize", {**HELLO, **fields})[1]["tokens"] == used[0].token_ids
    assert used[0].token_ids.count(1) == 1 + ("add_special_tokens" in str(fields))


def test_a_seed_of_minus_one_is_no_seed(served, talker):
    def distinct(seed):
        options = {
            "model": "m",
            "prompt": "a",
            "seed": seed,
            "temperature": 50,
            "extra_body": {"ignore_eos": True},
        }
        return len({served.client().completions.create(**options).choices[0].text for _ in range(2)})

    assert (distinct(-1), distinct(-2)) == (2, 1)
    params = SamplingParams(seed=-1, temperature=50, ignore_eos=True)
    first, second = (LLM(talker, device="cpu", seed=-1).generate("a", params)[0] for _ in range(2))
    assert first.outputs != second.outputs


UNDER_A_CAP = """
    import re, resource, sys
    from concurrent.futures import ThreadPoolExecutor
    from support.serving import Served
    from graphsafe import LLM
    from graphsafe.engine.tokenizer import Tokenizer

    if sys.argv[2] == "unguarded":
        Tokenizer.encode = lambda self, text, limit, **options: self.backend.encode(text, **options)
    text = "ab " * 5_000_000
    chat = {"messages": [{"role": "user", "content": text}]}
    calls = [("/tokenize", {"prompt": text})] * 2 + [("/tokenize", {"prompt": text[:3_000_000]})] * 2
    calls += [("/tokenize", chat), ("/v1/chat/completions", chat), ("/v1/completions", {"prompt": text})]
    with Served(LLM(sys.argv[1], device="cpu")) as server, ThreadPoolExecutor(2) as pool:
        assert server.call("/tokenize", {"prompt": text[:200_000]})[0] == 200
        used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (used + (512 << 20),) * 2)
        print({status for status, _ in pool.map(lambda it: server.call(*it), calls)})
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on a process's data")
@pytest.mark.parametrize("guard", ["guarded", "unguarded"])
def test_huge_texts_are_refused_under_a_cap_on_memory(talker, guard):
    finished = run_code(UNDER_A_CAP, talker, guard, env={"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"})
    if guard == "guarded":
        assert finished.stdout == "{400}\n", finished.stderr[-3000:]
    else:
        assert "memory" in finished.stderr.lower(), finished.stderr[-3000:]


def test_an_answer_that_is_not_streamed_has_a_limit_on_its_logprobs(served):
    body = {**HELLO, "max_tokens": 4000, "n": 128, "logprobs": True, "top_logprobs": 20}
    status, answer = served.call(CHAT, body)
    assert (status, answer["error"]["param"], "stream it" in answer["error"]["message"]) == (
        400,
        "max_tokens",
        True,
    )
