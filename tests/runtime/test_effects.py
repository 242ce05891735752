"""What a call does, or reads, beyond any guard. It happens once in each call, and the line is named."""

import collections
import contextlib
import copy
import csv
import importlib.util
import io
import itertools
import logging
import os
import queue
import socket
import sqlite3
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from support.graphs import assert_same, blamed, replays, settle
from torch.nn.utils import prune

from graphsafe import eager, graphed
from graphsafe.runtime.observer import Observer
from graphsafe.runtime.recorder import Recorder

CASES = {}
CALLS = 6


def case(make):
    """`make(folder, stack)` returns what the function does, and a way to count how often it has."""
    CASES[make.__name__.replace("_", " ")] = make
    return make


@case
def semaphore(folder, stack):
    lock = threading.Semaphore(9)
    return lambda: lock.acquire(), lambda: 9 - lock._value


@case
def reentrant_lock(folder, stack):
    lock = threading.RLock()
    return lambda: lock.acquire(), lambda: int(repr(lock).split("count=")[1].split()[0])


@case
def simple_queue(folder, stack):
    pending = queue.SimpleQueue()
    return lambda: pending.put(1), pending.qsize


@case
def socket_pair(folder, stack):
    ours, theirs = map(stack.enter_context, socket.socketpair())
    return lambda: ours.sendall(b"."), lambda: len(theirs.recv(99))


@case
def database(folder, stack):
    connection = stack.enter_context(contextlib.closing(sqlite3.connect(":memory:")))
    connection.execute("create table calls (n)")
    return lambda: connection.execute("insert into calls values (1)"), lambda: connection.total_changes


@case
def csv_row(folder, stack):
    text = io.StringIO()
    writer = csv.writer(text)
    return lambda: writer.writerow([1]), lambda: text.getvalue().count("1")


@case
def file_opened_inside(folder, stack):
    path = str(folder / "log")
    return lambda: np.savetxt(open(path, "ab", buffering=0), [1]), lambda: len(np.loadtxt(path, ndmin=1))


@case
def file_descriptor(folder, stack):
    file = stack.enter_context(open(folder / "log", "wb"))  # noqa: SIM115
    number = file.fileno()
    return lambda: os.write(number, b"."), lambda: os.path.getsize(folder / "log")


@case
def log_record(folder, stack):
    text, log = io.StringIO(), logging.Logger("graphsafe test")
    log.addHandler(logging.StreamHandler(text))
    return lambda: log.info("."), lambda: text.getvalue().count(".")


@case
def counter(folder, stack):
    count = itertools.count()
    return lambda: next(count), lambda: next(count)


@case
def generator(folder, stack):
    numbers = (it for it in range(99))
    return lambda: [*itertools.islice(numbers, 1)], lambda: next(numbers)


@case
def iterator_inside_a_container(folder, stack):
    iterators = {"numbers": iter(range(99))}
    return lambda: [*map(next, iterators.values())], lambda: next(iterators["numbers"])


@case
def large_array(folder, stack):
    counts = np.zeros(1 << 20)
    return lambda: np.add.at(counts, 0, 1), lambda: counts[0]


@case
def standard_error(folder, stack):
    text = stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
    return lambda: sys.stderr.write("."), text.tell


@case
def default_factory(folder, stack):
    count = itertools.count()
    return lambda: collections.defaultdict(count.__next__)["a"], lambda: next(count)


@case
def default_factory_of_pydantic(folder, stack):
    pydantic, count = pytest.importorskip("pydantic"), itertools.count()
    kind = pydantic.create_model("Request", number=(int, pydantic.Field(default_factory=count.__next__)))
    return lambda: kind(), lambda: next(count)


@case
def profiler_step(folder, stack):
    profiler = torch.profiler.profile(schedule=torch.profiler.schedule(wait=99, warmup=1, active=1))
    return lambda: profiler.step(), lambda: profiler.step_num


def run(name, folder, device, **options):
    with contextlib.ExitStack() as stack:
        act, count = CASES[name](folder, stack)
        step = graphed(lambda x: (act(), x + 1)[1], **options)
        assert [step(torch.zeros(1, device=device)).item() for _ in range(CALLS)] == [1] * CALLS
        return step, count()


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("verify", [False, True])
def test_an_effect_happens_once_a_call(device, name, verify, tmp_path_factory, monkeypatch):
    step, count = run(name, tmp_path_factory.mktemp("accounted"), device, verify=verify)
    assert (count, replays(step)) == (CALLS, 0)
    assert "lambda: " in blamed(step)[1] or "pydantic" in name  # There it is a line of the package.
    for observer in (Observer, Recorder):
        monkeypatch.setattr(observer, "effect", lambda *_: None)
    if name != "semaphore" and not verify:  # Which also counts in Python.
        assert run(name, tmp_path_factory.mktemp("ignored"), device)[1] < CALLS


def test_a_file_is_read_in_every_call(device, tmp_path):
    path = tmp_path / "gain"
    step = graphed(lambda x: x * int(path.read_text()) if path.exists() else x)
    for gain in (1, 1, 1, 1, 2, 2, 2, 3):
        if gain > 1:
            path.write_text(str(gain))
        assert step(torch.ones(1, device=device)).item() == gain
    assert "os.stat" in step.explain()


def test_a_module_is_loaded_from_its_file_in_every_call(device, tmp_path):
    path = tmp_path / "settings.py"

    def function(x):
        spec = importlib.util.spec_from_file_location("settings", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return x * module.gain

    step = graphed(function)
    for gain in (1, 1, 1, 1, 30):
        path.write_text(f"gain = {gain}")
        assert step(torch.ones(1, device=device)).item() == gain


def test_a_count_on_the_graphed_function_itself(device):
    @graphed
    def step(x):
        step.calls += 1
        return x + 1

    step.calls = 0
    for _ in range(CALLS):
        step(torch.ones(1, device=device))
    assert (step.calls, blamed(step)) == (CALLS, ("H12", "step.calls += 1"))


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: prune.l1_unstructured(torch.nn.Linear(2, 2), "weight", 0.5), "prune.remove"),
        (lambda: lambda x: copy.deepcopy(x) + 1, "clone()"),
        (lambda: lambda x: (x + 1).share_memory_(), "do that outside"),
        (lambda: lambda x: x + (np.datetime64("now") > np.datetime64(0, "s")), "the clock"),
        (lambda: lambda x: x + len(sys._getframe().f_back.f_code.co_name), "sys._getframe"),
    ],
)
def test_the_advice_fits_the_cause(make, advice):
    step = graphed(make())
    for _ in range(CALLS):
        step(torch.ones(2))
    assert (replays(step), advice in step.explain()) == (0, True)


def test_a_lock_is_held_while_the_work_runs(device):
    lock, held = threading.Lock(), []
    look = eager(lambda: held.append(lock.locked()))

    def function(x):
        with lock:
            look()
            return x + 1

    step = graphed(function)
    for _ in range(CALLS):
        step(torch.ones(1, device=device))
    assert (held, blamed(step)) == ([True] * CALLS, ("H12", "with lock:"))
    assert "hold the lock round the call" in step.explain()


def test_set_up_may_do_anything_once(device, tmp_path):
    (tmp_path / "gain").write_text("3")
    lock, loaded = threading.Lock(), {}

    def function(x):
        if not loaded:
            with lock:
                loaded["gain"] = int((tmp_path / "gain").read_text())
        return x * loaded["gain"]

    step = graphed(function, strict=True)
    assert ([step(torch.ones(1, device=device)).item() for _ in range(5)], replays(step)) == ([3] * 5, 3)


def test_what_the_call_makes_itself_is_its_own(device):
    def function(x):
        text, numbers = io.StringIO(), itertools.count(2)
        with threading.Lock():
            csv.writer(text).writerow([next(numbers), next(numbers)])
        return x * sum(map(int, text.getvalue().split(",")))

    settle(graphed(function, strict=True), function, torch.ones(1, device=device))


def test_a_custom_operator_has_its_effects_once_a_call(device):
    calls, library = [], torch.library.Library(f"effects_{device}", "DEF")
    library.define("counted(Tensor x) -> Tensor")
    library.impl("counted", lambda x: (calls.append(1), x + 1)[1], "CompositeExplicitAutograd")
    step = graphed(getattr(torch.ops, library.ns).counted, verify=True)
    for _ in range(CALLS):
        step(torch.ones(1, device=device))
    assert (len(calls), blamed(step)[0]) == (CALLS, "H12")


def test_a_mode_that_the_call_leaves_changed_is_changed_in_every_call(device):
    step = graphed(lambda x: (torch.set_default_dtype(torch.float64), x + 1)[1])
    for _ in range(CALLS):
        try:
            step(torch.ones(1, device=device))
            assert torch.get_default_dtype() == torch.float64
        finally:
            torch.set_default_dtype(torch.float32)
    assert blamed(step)[0] == "H12"


def test_new_data_for_an_argument_reaches_the_caller(device):
    def function(x):
        x.data = x * 2

    step, inputs = graphed(function), [torch.ones(1, device=device) for _ in range(CALLS)]
    for x in inputs:
        step(x)
    assert ([it.item() for it in inputs], blamed(step)[0]) == ([2] * CALLS, "H12")


def warns(x):
    warnings.warn("clipped", RuntimeWarning, stacklevel=1)
    return x.clamp(0, 1)


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize(("action", "shown"), [("always", CALLS), ("default", 1), ("ignore", 0)])
def test_a_replay_warns_as_the_filters_say(device, verify, action, shown):
    step = graphed(warns, verify=verify, strict=True)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("ignore")
        warnings.filterwarnings(action, "clipped")
        for _ in range(CALLS):
            step(torch.ones(1, device=device))
        step.explain()
    assert [it.lineno for it in seen] == [warns.__code__.co_firstlineno + 1] * shown
    assert replays(step) == CALLS - 1
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match="clipped"):
        step(torch.ones(1, device=device))


def test_a_warning_that_the_function_silences_stays_silent(device):
    def function(x):
        with warnings.catch_warnings(action="ignore"):
            return warns(x)

    assert_same(torch.ones(1), torch.ones(1))  # Its first use imports sympy, which adds a filter.
    with warnings.catch_warnings(action="error"):
        settle(graphed(function, strict=True), function, torch.ones(1, device=device))


@eager
def check(x):
    if x.item() < 0:
        raise LookupError


@contextlib.contextmanager
def forgiving():
    with contextlib.suppress(LookupError):
        yield


def excepting(x, state):
    try:
        check(x)
    except LookupError:
        return x * 0
    return x + 1


def suppressing(x, state):
    with forgiving():
        check(x)
        x = x + 1
    return x * 2


def cleaning_up(x, state):
    try:
        check(x)
    finally:
        state.add_(1)


def indexing(x, state):
    try:
        return torch.arange(2.0)[x.long().cpu() * 2 - 1]
    except IndexError:
        return x * 0


def writing_and_indexing(x, state):
    return indexing(state.add_(1) * 0 + x, state)


def outcomes(function, device):
    state, found = torch.zeros(1, device=device), []
    for value in (1.0, 1.0, 1.0, 1.0, -5.0, 1.0):
        try:
            found.append(function(torch.full((1,), value, device=device), state))
        except LookupError:
            found.append(-1)
    return found, state


@pytest.mark.parametrize("function", [excepting, suppressing, cleaning_up, indexing, writing_and_indexing])
def test_an_error_meets_the_functions_own_handlers(device, function):
    step = graphed(function)
    assert_same(outcomes(step, device), outcomes(function, device))
    assert blamed(step)[0] == "H10"
    assert replays(step) == (4 if function is indexing else 0)


def test_handlers_that_neither_catch_nor_compute_are_no_obstacle(device):
    @contextlib.contextmanager
    def scope():
        notes = [1]
        try:
            yield
        finally:
            notes.clear()

    def function(x, state):
        with scope(), torch.inference_mode():
            check(x)
            return x + 1

    step = graphed(function, strict=True)
    assert_same(outcomes(step, device), outcomes(function, device))
    assert replays(step) == 5


@pytest.mark.parametrize("wrap", [torch.compiler.disable, torch.no_grad()])
def test_an_effect_inside_one_of_torchs_wrappers_is_heard(device, wrap, tmp_path):
    pending, path = queue.SimpleQueue(), tmp_path / "log"
    for act, count in ((pending.put, pending.qsize), (path.write_text, lambda: CALLS * path.exists())):
        wrapped = wrap(act)
        step = graphed(lambda x, act=wrapped: (act("."), x + 1)[1])
        for _ in range(CALLS):
            path.unlink(missing_ok=True)
            step(torch.ones(1, device=device))
        assert (count(), blamed(step)[0]) == (CALLS, "H12")


def test_code_that_refuses_to_be_captured_is_not_told_that_it_is(device):
    def is_capturing():
        return torch.cuda.is_current_stream_capturing()

    def asserting(x):
        assert not is_capturing()
        return x + 1

    def raising(x):
        capturing = is_capturing()
        if capturing and x.ndim:
            raise RuntimeError
        return x + 1

    for function in (asserting, raising):
        settle(graphed(function, strict=True), lambda x: x + 1, torch.ones(1, device=device))
