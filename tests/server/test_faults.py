"""Bad input, bad clients, overload, shutdown and a device that fails."""

import asyncio
import gzip
import http.client
import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
import torch
from aiohttp import web
from support.models import assert_replayed, device_step, holds_nothing
from support.process import child_environment, run_python
from support.serving import Served, call, events_of, eventually

from graphsafe import LLM, SamplingParams
from graphsafe.bench.soak import soak
from graphsafe.engine import driver, grammars
from graphsafe.engine.runner import Runner
from graphsafe.engine.transfers import Transfers
from graphsafe.server import lifecycle

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3}
LONG = {**HELLO, "max_tokens": 4000, "ignore_eos": True}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": value}}}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def tool(**function):
    return {"tools": [{"type": "function", "function": function}]}


@pytest.mark.parametrize(
    ("changes", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hello"]}, "messages[0]"),
        ({"messages": [{"role": "judge", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "assistant", "tool_calls": "f"}]}, "messages[0].tool_calls"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "messages[0].function_call"),
        ({"chat_template_kwargs": {"add_special_tokens": "no"}}, "chat_template_kwargs"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0].function"),
        ({"messages": [{"role": "user", "content": "x" * 10**6}]}, "messages"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"seed": 10**30}, "seed"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"n": 129}, "n"),
        ({"stream": "yes"}, "stream"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"stop": "a" * 1025}, "stop"),
        ({"logit_bias": {"the": 1}}, "logit_bias"),
        ({"logit_bias": {"9" * 5000: 1}}, "logit_bias"),
        ({"logit_bias": {"263": 1}}, "logit_bias"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        (schema({"type": "colour"}), "response_format"),
        ({**schema({"type": "colour"}), "stream": True}, "response_format"),
        (schema(nested(70)), "response_format"),
        ({"guided_regex": "("}, "guided_regex"),
        ({**schema({}), "guided_regex": "a"}, "response_format"),
        (tool(name="two\nlines"), "tools[0].function.name"),
        ({**tool(name="f", parameters={"type": 3}), "tool_choice": "required"}, "tools"),
        ({**tool(name="f"), "tool_choice": {"function": {"name": "g"}}}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"logits_processors": ["os.system"]}, "logits_processors"),
        ({"min_tokens": 2}, "min_tokens"),
        ({"bad_words": ["a"]}, "bad_words"),
        ({"messages": HELLO["messages"] * 8193}, "messages"),
        ({"logit_bias": dict.fromkeys(map(str, range(263)), -1e308)}, "logit_bias"),
        ({**tool(name="f"), "guided_regex": "a"}, "tools"),
        ({"prompt": [5] * 2000, "echo": True, "logprobs": 20, "n": 128}, "logprobs"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [1.5]}, "prompt"),
        ({"prompt": [5] * 4096}, "prompt"),
        ({"prompt": [[5], [263]]}, "prompt[1]"),
        ({"prompt": ["a", None]}, "prompt[1]"),
        ({"prompt": ["a"] * 100, "n": 100}, "n"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens"),
        ({"prompt": "a", "logprobs": True}, "logprobs"),
    ],
    ids=lambda it: str(it)[:50],
)
def test_a_bad_field_is_named_and_costs_no_step(served, changes, param):
    steps = served.llm.stats().steps
    route, usual = (COMPLETIONS, {"max_tokens": 3}) if "prompt" in changes else (CHAT, HELLO)
    status, body = served.call(route, {**usual, **changes})
    error = body["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert param in error["message"]
    assert len(error["message"]) < 500
    assert served.llm.stats().steps == steps


@pytest.mark.parametrize(
    ("route", "body", "headers", "status", "message"),
    [
        (CHAT, b"", {}, 400, "not valid JSON"),
        (CHAT, b'{"messages": [', {}, 400, "not valid JSON"),
        (CHAT, b'{"a": "\xff"}', {}, 400, "not valid JSON"),
        (CHAT, b'{"a": "\\ud800"}', {}, 400, "not valid JSON"),
        (CHAT, b"[]", {}, 400, "JSON object"),
        (CHAT, b"{}", {}, 400, "messages: it is required"),
        (CHAT, b"[" * 10**5, {}, 400, "64 levels"),
        (CHAT, {**HELLO, "ignored": [[]] * 10**6}, {}, 400, "brackets"),
        (CHAT, b"{", {"Content-Length": str(1 << 40)}, 413, "16 MiB"),
        (CHAT, gzip.compress(b" " * (17 << 20), mtime=0), {"Content-Encoding": "gzip"}, 413, "16 MiB"),
        (CHAT, {**HELLO, "model": "<b>\n"}, {}, 404, r"model '<b>\n' does not exist"),
        (CHAT, None, {}, 405, "Not Allowed"),
        ("/v1/embeddings", {}, {}, 404, "Not Found"),
        ("/tokenize", {}, {}, 400, "prompt or messages"),
        ("/tokenize", {"messages": [], **tool(name="f")}, {}, 400, "messages"),
        ("/detokenize", {"tokens": [5] * 300_000}, {}, 400, "more than 262,144"),
        ("/detokenize", {"tokens": [-1]}, {}, 400, "tokens: token id -1"),
    ],
    ids=lambda it: str(it)[:30],
)
def test_a_bad_request_gets_an_error_in_openais_shape(served, route, body, headers, status, message):
    found, answer = served.call(route, body, **headers)
    assert (found, sorted(answer["error"])) == (status, ["code", "message", "param", "type"])
    assert message in answer["error"]["message"]
    assert served.call(CHAT, HELLO)[0] == 200


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_windows_saves_it(served, encoding):
    assert served.call(CHAT, json.dumps(HELLO).encode(encoding))[0] == 200


@pytest.mark.parametrize(
    ("route", "body"),
    [(CHAT, LONG), (CHAT, {**LONG, "stream": True}), ("/v1/programs/self_consistency", LONG)],
)
def test_a_disconnect_stops_generation(served, route, body):
    before = served.llm.stats()
    with served.open(route, body):
        eventually(lambda: served.llm.stats().generated_tokens > before.generated_tokens)
    eventually(lambda: holds_nothing(served.llm))
    assert served.llm.stats().steps - before.steps < 3000


def test_without_handler_cancellation_generation_would_go_on(served, monkeypatch):
    real, before = web.AppRunner, served.llm.stats().generated_tokens
    monkeypatch.setattr(web, "AppRunner", lambda app, **options: real(app))
    with Served(served.llm) as server:
        with server.open(CHAT, {**LONG, "max_tokens": 400}):
            eventually(lambda: served.llm.stats().running)
        eventually(lambda: holds_nothing(served.llm))
    assert served.llm.stats().generated_tokens - before == 400


def stall(llm, then):
    """The tokens made for a reader of 32 times 100 that reads nothing, and what `then` gives after that."""
    body = {**LONG, "max_tokens": 100, "n": 32, "stream": True, "logprobs": True, "top_logprobs": 20}
    body |= {"return_token_ids": True, "seed": 1}
    server, before = Served(llm), llm.stats().generated_tokens
    server._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)  # The kernel takes little of it.
    with server, server.open(CHAT, body) as stalled:
        eventually(lambda: llm.stats().generated_tokens > before and holds_nothing(llm))
        return llm.stats().generated_tokens - before, then(server, stalled, body)


def test_a_reader_that_reads_nothing_is_paused_and_holds_up_nobody(served):
    def read_on(server, stalled, body):
        whole = server.call(CHAT, {**body, "stream": False, "top_logprobs": 0})[1]["choices"]
        (response := http.client.HTTPResponse(stalled)).begin()
        tokens = [[] for _ in whole]
        for chunk in events_of(response.read().decode()):
            tokens[chunk["choices"][0]["index"]] += chunk["choices"][0]["token_ids"]
        return tokens, [it["token_ids"] for it in whole]

    made, (streamed, whole) = stall(served.llm, read_on)
    assert made < 2400
    assert streamed == whole


def test_a_paused_reader_that_leaves_frees_its_place(served):
    def leave(server, stalled, body):
        stalled.close()
        eventually(lambda: not served.llm._driver._pumps and holds_nothing(served.llm))
        return served.llm._driver.loop._unfinished, server.call(CHAT, HELLO)[0]

    assert stall(served.llm, leave)[1] == ({}, 200)


def test_without_the_pause_all_would_be_kept_for_that_reader(served, monkeypatch):
    monkeypatch.setattr(driver, "_MOST_UNREAD_TOKENS", 10**9)
    assert stall(served.llm, lambda *_: None)[0] == 32 * 100


def test_slow_schemas_hold_up_nobody(served, monkeypatch):
    real, compiling, may_finish = grammars.grammar_of, threading.Semaphore(0), threading.Event()

    def slow(kind, text):
        if "slow" in text:
            compiling.release()
            assert may_finish.wait(60)
        return real(kind, text)

    monkeypatch.setattr(grammars, "grammar_of", slow)
    with ThreadPoolExecutor(12) as pool:
        waiting = [
            pool.submit(served.call, CHAT, {**HELLO, **schema({"const": f"slow{it}"})}) for it in range(12)
        ]
        assert all(compiling.acquire(timeout=60) for _ in waiting)
        for body in (HELLO, {**HELLO, **schema({"const": 1})}, {**HELLO, "user": "x" * 10**5}):
            assert served.call(CHAT, body)[0] == 200
        may_finish.set()
        assert {it.result()[0] for it in waiting} == {200}


def test_a_full_queue_refuses_at_once_and_a_program_larger_than_it_finishes(served):
    with Served(served.llm, max_queue=4) as server:
        assert server.call(CHAT, {**HELLO, "n": 5})[0] == 400
        with server.open(CHAT, {**LONG, "n": 4}):
            eventually(lambda: served.llm.stats().running == 4)
            status, answer = server.call(CHAT, HELLO)
            assert (status, answer["error"]["code"], server.call("/health")[0]) == (429, "queue_full", 200)
        eventually(lambda: server.call(CHAT, {**HELLO, "n": 4})[0] == 200)
        assert server.call("/v1/programs/graph_of_thought", {**HELLO, "proposals": 16})[0] == 200


def test_when_the_time_to_drain_is_over_open_requests_get_an_error(served):
    with ThreadPoolExecutor(2) as pool, Served(served.llm) as server:
        before = served.llm.stats().generated_tokens
        whole, streamed = (pool.submit(server.call, CHAT, {**LONG, "stream": it}) for it in (False, True))
        eventually(
            lambda: served.llm.stats().running == 2 and served.llm.stats().generated_tokens > before + 50
        )
    assert whole.result()[0] == 503
    assert events_of(streamed.result()[1])[-1]["error"]["code"] == "shutting_down"


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
@pytest.mark.parametrize("tokens", [60, 1000], ids=["within the loop's buffer", "beyond it"])
def test_draining_waits_until_an_answer_has_been_read(served, monkeypatch, loop, tokens):
    monkeypatch.setattr(asyncio, "run", pytest.importorskip(loop).run)
    monkeypatch.setattr(lifecycle, "_CLOSING_SECONDS", 0.01)
    body = {"prompt": [5] * tokens, "echo": True, "logprobs": 20, "max_tokens": 1}
    server = Served(served.llm, drain_seconds=60)
    server._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)  # The kernel takes little of it.
    with server, server.open(COMPLETIONS, body) as slow:
        (response := http.client.HTTPResponse(slow)).begin()
        server.stop()
        for _ in range(50):
            eventually(lambda: server.call("/health")[0] == 503)
        assert len(json.loads(response.read())["choices"][0]["logprobs"]["tokens"]) == tokens + 1


def test_a_request_that_waits_for_something_else_gets_an_error_too(served, tmp_path):
    (file := tmp_path / "stuck.py").write_text(
        "import asyncio\nasync def main(context):\n    await context.generate()\n    await asyncio.sleep(9)\n"
    )
    steps = served.llm.stats().steps
    with ThreadPoolExecutor() as pool, Served(served.llm, [file]) as server:
        answer = pool.submit(server.call, "/v1/programs/stuck", {"prompt": "a"})
        eventually(lambda: served.llm.stats().steps > steps and holds_nothing(served.llm))
    assert answer.result()[1]["error"]["code"] == "shutting_down"


def test_malformed_http_stays_out_of_the_log(served, caplog):
    with socket.create_connection(served.address) as connection:
        connection.sendall(b"GET /v1/models HTTP/1.1\r\nAuthorization: Bearer SECRET\x1b\r\n\r\n")
        assert b" 400 " in connection.recv(100)
    assert served.call(CHAT, b"SECRET", **{"Content-Encoding": "gzip"})[0] == 400
    assert caplog.text == ""


def check_that_a_failure_reaches_everyone(server, fail):
    with ThreadPoolExecutor(3) as pool:
        bodies = (CHAT, LONG), (CHAT, {**LONG, "stream": True}), ("/v1/programs/self_consistency", LONG)
        whole, streamed, program = (pool.submit(server.call, *it) for it in bodies)
        eventually(lambda: server.llm.stats().running == 10)
        steps = server.llm.stats().steps
        eventually(lambda: server.llm.stats().steps > steps + 5)
        assert server.call("/health")[0] == 200
        fail()
    assert (whole.result()[0], program.result()[0]) == (500, 500)
    assert events_of(streamed.result()[1])[-1]["error"]["code"] == "engine_failed"
    assert [server.call(*it)[0] for it in (["/health"], [CHAT, HELLO], ["/metrics"])] == [503, 503, 200]


def test_when_a_step_fails_open_requests_get_an_error_and_health_fails(long_talker, monkeypatch):
    with Served(LLM(long_talker(), device="cpu")) as server:
        check_that_a_failure_reaches_everyone(server, lambda: monkeypatch.setattr(Runner, "launch", None))


@pytest.mark.gpu
@pytest.mark.parametrize("when", ["before a launch", "after a launch", "at any time"])
def test_when_the_gpu_really_fails_too(long_talker, when):
    finished = run_python(__file__, long_talker(), when)
    assert "everyone was told" in finished.stdout, finished.stderr[-3000:]
    assert "device-side assert" in finished.stderr


@pytest.mark.gpu
def test_freeing_pinned_buffers_then_would_abort_the_server(long_talker):
    finished = run_python(__file__, long_talker(), "before a launch", "unguarded")
    assert (finished.returncode, finished.stdout) == (-signal.SIGABRT, ""), finished.stderr[-3000:]
    assert "device-side assert" in finished.stderr


@contextmanager
def command(*arguments, **environment):
    line = [sys.executable, "-c", "from graphsafe.cli import main; main()", "serve", *map(str, arguments)]
    with subprocess.Popen(
        line, env=child_environment(environment), stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            port = re.search(r"at http://127\.0\.0\.1:(\d+)/v1", process.stderr.readline())[1]
            yield process, ("127.0.0.1", int(port))
        finally:
            process.kill()


def test_the_command_serves_on_loopback_and_sigterm_drains(long_talker, tmp_path):
    (tmp_path / "size.py").write_text("async def size(context):\n    return len(context)\n")
    options = "--port=0", "--device=cpu", f"--program=count={tmp_path / 'size.py'}"
    key = {"Authorization": "Bearer k"}
    with (
        command(long_talker(), *options, GRAPHSAFE_API_KEY="k") as (process, address),
        ThreadPoolExecutor() as pool,
    ):
        assert call(address, "/v1/models")[0] == 401
        assert call(address, "/v1/programs/count", {"prompt": [5, 6]}, **key)[1]["result"] == 2
        answer = pool.submit(call, address, CHAT, {**LONG, "max_tokens": 1000}, **key)
        eventually(lambda: "graphsafe_sequences_running 1" in call(address, "/metrics")[1])
        process.send_signal(signal.SIGTERM)
        eventually(lambda: call(address, "/health")[0] == 503)
        assert call(address, CHAT, HELLO, **key)[0] == 503
        assert answer.result()[1]["usage"]["completion_tokens"] == 1000
        assert (process.wait(60), process.stderr.read()) == (0, "graphsafe: draining\n")


@pytest.mark.parametrize("name", ["llama", "falcon-h1"])
def test_a_short_soak_in_a_small_cache(device, long_talker, name):
    llm = LLM(long_talker(name), device=device, kv_cache_tokens=1024, max_num_seqs=16)
    with Served(llm) as server:
        report = asyncio.run(soak(server.url, 263, requests=150, max_characters=100))
        eventually(lambda: holds_nothing(llm))
    assert (report.failures, len(report.requests)) == ([], 9)
    assert report.preemptions
    assert_replayed(llm, 0.8)


def serve_until_the_gpu_fails(folder, when, unguarded=False):
    llm, real, due = LLM(folder, device="cuda"), Runner.launch, threading.Event()
    llm.generate("So that no request waits for a compile.", SamplingParams(max_tokens=2))

    def spoil():
        device_step(llm).lengths[torch.tensor([10**6], device="cuda")]

    def spoil_if(now):
        if when == now and due.is_set():
            spoil()
            with suppress(RuntimeError):
                torch.cuda.synchronize()

    def launch(*arguments):
        time.sleep(0.005)  # So that no request ends before the failure.
        spoil_if("before a launch")
        launched = real(*arguments)
        spoil_if("after a launch")
        return launched

    Runner.launch = launch
    if unguarded:
        Transfers.keep_if_failed = lambda *_: None
    with Served(llm) as server:
        check_that_a_failure_reaches_everyone(server, spoil if when == "at any time" else due.set)
        print("everyone was told", flush=True)


if __name__ == "__main__":  # A device-side assert spoils the process for good.
    serve_until_the_gpu_fails(*sys.argv[1:])
