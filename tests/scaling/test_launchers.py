"""Ranks in processes that start from nothing: the engine's own workers, and torchrun's."""

import json
import multiprocessing
import os
import re
import select
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from support.models import greedy, random_prompts, tokens_of
from support.process import child_environment
from support.serving import call, eventually

from graphsafe import LLM
from graphsafe.engine.ranks import links
from graphsafe.engine.ranks.launch import Launch, find_launch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def children_of(pid):
    return [
        int(it)
        for task in Path(f"/proc/{pid}/task").iterdir()
        for it in (task / "children").read_text().split()
    ]


def is_gone(pid):
    try:
        return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


@contextmanager
def running(*arguments):
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=child_environment(), **PIPES
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def two_nodes(*arguments, only_first=()):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    command = "-m", "graphsafe", *arguments, "--device=cpu", "--tensor-parallel-size=2"
    with ExitStack() as stack:
        yield [
            stack.enter_context(running(*torchrun, f"--node-rank={rank}", *command, *own))
            for rank, own in enumerate([only_first, ()])
        ]


def address_of(server):
    for line in server.stderr:
        if found := re.search(r"at http://127\.0\.0\.1:(\d+)/v1", line):
            return "127.0.0.1", int(found[1])
    raise AssertionError("the server did not start")


def test_two_torchrun_nodes_generate_the_tokens_of_one_rank(long_talker, tmp_path):
    folder, prompts, file = long_talker("granite-moe"), random_prompts(3, 40), tmp_path / "prompts.jsonl"
    file.write_text("".join(json.dumps({"prompt_token_ids": it}) + "\n" for it in prompts))
    arguments = "generate", f"--model={folder}", "--max-tokens=12", "--ignore-eos", "--input=not-on-this-node"
    with two_nodes(*arguments, only_first=[f"--input={file}"]) as nodes:
        expected = tokens_of(LLM(folder, device="cpu").generate(prompts, greedy()))
        (answers, log), (silence, other_log) = (it.communicate(timeout=300) for it in nodes)
    assert ([it.returncode for it in nodes], silence) == ([0, 0], ""), log + other_log
    assert [json.loads(line)["token_ids"] for line in answers.splitlines()] == expected
    assert re.search(r"\b[1-9]\d of \d+ .*replay", log), log


def test_two_torchrun_nodes_serve_and_drain(long_talker):
    body = {"prompt": [5, 6], "max_tokens": 200, "ignore_eos": True, "temperature": 0}
    with two_nodes("serve", long_talker(), "--port=0") as nodes, ThreadPoolExecutor() as pool:
        (expected,) = LLM(long_talker(), device="cpu").generate(body["prompt"], greedy(200))
        address = address_of(nodes[0])
        ranks = [pid for node in nodes for pid in children_of(node.pid)]
        answer = pool.submit(call, address, "/v1/completions", body)
        eventually(lambda: "graphsafe_sequences_running 1" in call(address, "/metrics")[1])
        for pid in ranks:
            os.kill(pid, signal.SIGTERM)
        assert answer.result()[1]["choices"][0]["text"] == expected.outputs[0].text
        assert [it.wait(60) for it in nodes] == [0, 0]


def test_a_server_starts_its_own_worker_which_does_not_outlive_it(long_talker):
    with running(
        "-m", "graphsafe", "serve", long_talker("ouro"), "--port=0", "--device=cpu", "-tp", 2
    ) as server:
        (expected,) = LLM(long_talker("ouro"), device="cpu").generate([5, 6], greedy())
        body = {"prompt": [5, 6], "max_tokens": 12, "ignore_eos": True, "temperature": 0}
        assert (
            call(address_of(server), "/v1/completions", body)[1]["choices"][0]["text"]
            == expected.outputs[0].text
        )
        (worker,) = children_of(server.pid)
        server.kill()
        eventually(lambda: is_gone(worker))


def test_what_the_environment_means(monkeypatch):
    assert (find_launch(1), find_launch(2)) == (None, Launch(0, 2, 0, 2))
    for name, value in {
        "RANK": 3,
        "WORLD_SIZE": 4,
        "LOCAL_RANK": 1,
        "LOCAL_WORLD_SIZE": 2,
        "MASTER_ADDR": "a",
    }.items():
        monkeypatch.setenv(name, str(value))
    assert (find_launch(1), find_launch(4)) == (None, Launch(3, 4, 1, 2, by_torchrun=True, host="a"))
    assert find_launch(2) == find_launch(4)  # So that it can tell the others why it refuses.


@pytest.mark.parametrize("lets_go", [True, False])
def test_a_forked_child_does_not_hide_that_its_parent_is_gone(lets_go):
    with links.listen("localhost") as listener, socket.create_connection(listener.getsockname()) as ours:
        link, (theirs, _) = links.Link(ours), listener.accept()
        if not lets_go:
            links._sockets.discard(ours)
        child = multiprocessing.get_context("fork").Process(target=signal.pause)
        child.start()
    with theirs:  # Our end is closed without a shutdown, as by a death.
        is_closed = bool(select.select([theirs], [], [], 10 if lets_go else 0.3)[0])
    child.kill()
    child.join()
    assert (is_closed, link.own_address) == (lets_go, "127.0.0.1")


def test_the_first_rank_listens_on_loopback_and_takes_only_those_who_know_the_secret():
    with links.listen("localhost") as listener:
        host, port = listener.getsockname()
        launch = Launch(1, 2, 1, 2, port=port, secret="a" * 32)
        socket.create_connection((host, port)).close()
        peers = links.connect(Launch(1, 2, 1, 2, port=port, secret="b" * 32)), links.connect(launch)
        (accepted,) = links.accept(listener, launch, lambda _: None)
    accepted.close(links.Ending("over"))
    assert (host, [it.wait_for_end() for it in peers]) == ("127.0.0.1", [None, links.Ending("over")])
