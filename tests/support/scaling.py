"""One check of a spread-out engine against the oracles, and quick ways to have several ranks or devices."""

import functools
import json
import multiprocessing
import os
import sys

import pytest
import torch

from graphsafe import LLM
from graphsafe.engine import device_map
from graphsafe.engine.ranks import workers
from support.looped import CONFIGS, THRESHOLDS, Oracle
from support.models import greedy, oracle, oracle_generate, poison, random_prompts

NEW_TOKENS = 8
_SHARED, *_ENDS = random_prompts(21, 3, 14)
PROMPTS = [*random_prompts(1, 37, seed=1), *(_SHARED + it for it in _ENDS), _SHARED + _ENDS[0]]


def load(folder, device="cpu", **options):
    """The long prompt comes in chunks, the last three share a prefix, and the last is a fork in a page."""
    usual = {"dtype": "float32", "kv_cache_tokens": 512, "max_num_batched_tokens": 32}
    return poison(LLM(folder, device=device, **usual | options))


@functools.cache
def _expected(name, folder):
    if name in CONFIGS:
        looped = Oracle(folder)
        return [looped.generate(it, NEW_TOKENS, exit_threshold=THRESHOLDS[name]) for it in PROMPTS]
    model = oracle(folder)
    return [oracle_generate(model, prompt, NEW_TOKENS) for prompt in PROMPTS]


def assert_matches_the_oracle(llm, name, folder):
    """Tokens, and with them exit depths or logprobs."""
    exits = {"exit_threshold": THRESHOLDS[name]} if name in CONFIGS else {}
    params = greedy(NEW_TOKENS, logprobs=0, **exits)
    results = llm.generate(PROMPTS[:-1], params) + llm.generate(PROMPTS[-1:], params)
    for result, (tokens, detail) in zip(results, _expected(name, folder), strict=True):
        (output,) = result.outputs
        assert output.token_ids == tokens
        logprobs = [entry[token].logprob for entry, token in zip(output.logprobs, tokens, strict=True)]
        assert output.exit_depths == detail if exits else logprobs == pytest.approx(detail, abs=2e-3)
    assert llm.stats().reused_tokens


def as_another_device(monkeypatch):
    """In a map, "cpu:1" and a bare "cuda" then count as other devices than "cpu" and "cuda:0"."""
    monkeypatch.setattr(device_map, "choose_device", torch.device)


def fork_workers(monkeypatch, changed=lambda environment: environment):
    """From a process that has done the imports, which are most of a worker's start. Returns those started."""
    context, started = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload([__name__])
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))

    class Forked:
        def __init__(self, command, env, **_):
            self._process = context.Process(target=_work, args=(command[-1], changed(env)))
            self._process.start()
            self.pid, self.kill, self.wait = self._process.pid, self._process.kill, self._process.join
            started.append(self)

        def poll(self):
            return self._process.exitcode

        returncode = property(poll)

    monkeypatch.setattr(workers, "Popen", Forked)
    return started


def _work(arguments, environment):
    os.environ.update(environment)
    torch.set_num_threads(1)
    LLM(**json.loads(arguments))
