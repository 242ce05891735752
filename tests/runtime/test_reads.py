"""State that a call reaches other than by plain attributes. Each case also runs frozen, and is then stale."""

import abc
import collections
import contextvars
import dataclasses
import decimal
import enum
import functools
import gc
import importlib.util
import inspect
import logging
import operator
import os
import pathlib
import sys
import tempfile
import threading
import types
import typing
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.graphs import Hidden, assert_same, blamed, replays, settle
from torch import nn
from torch.nn import functional

from graphsafe import eager, graphed

CASES = {}
GAIN = 1
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)


def case(make):
    """`make(patch)` returns a function, and a change that alters its result."""
    CASES[make.__name__.replace("_", " ")] = make
    return make


class Box:
    def __init__(self, gain=1):
        self.gain = gain


def setter(owner, name="gain", value=3):
    return lambda: setattr(owner, name, value)


@case
def environment_variable(patch):
    return lambda x: x * int(os.getenv("GRAPHSAFE_TEST_GAIN", "1")), lambda: patch.setenv(
        "GRAPHSAFE_TEST_GAIN", "3"
    )


@case
def whole_environment(patch):
    return lambda x: x * len(dict(os.environ)), lambda: patch.setenv("GRAPHSAFE_TEST_GAIN", "3")


@case
def thread_local(patch):
    local = threading.local()
    return lambda x: x * getattr(local, "gain", 1), setter(local)


@case
def thread_local_by_its_dictionary(patch):
    local = threading.local()
    return lambda x: x * vars(local).get("gain", 1), setter(local)


@case
def thread_local_by_a_getter(patch):
    box, read = Box(threading.local()), operator.attrgetter("gain.gain")
    box.gain.gain = 1
    return lambda x: x * read(box), setter(box.gain)


@case
def attribute_of_the_thread(patch):
    change = functools.partial(patch.setattr, threading.current_thread(), "gain", 3, raising=False)
    return lambda x: x * getattr(threading.current_thread(), "gain", 1), change


@case
def context_variable(patch):
    default = [1]
    variable = contextvars.ContextVar("gain", default=default)
    return lambda x: x * variable.get()[0], lambda: variable.get().insert(0, 3)


@case
def cached_getter_cleared(patch):
    source = [1]
    get = functools.lru_cache(lambda name: Box(source[0]))
    get(name="a")
    return lambda x: x * get(name="a").gain, lambda: (source.insert(0, 3), get.cache_clear(), get(name="a"))


@case
def cached_object_changed(patch):
    get = functools.cache(Box)
    get()
    return lambda x: x * get().gain, setter(get())


@case
def cached_property_of_a_class(patch):
    class Owner:
        @property
        @functools.cache  # noqa: B019
        def box(self):
            return Box()

    owner = Owner()
    return lambda x: x * owner.box.gain, setter(owner.box)


@case
def globals_by_name(patch):
    return lambda x: x * globals()["GA" + "IN".upper()], lambda: patch.setitem(globals(), "GAIN", 3)


@case
def module_by_name(patch):
    return lambda x: x * vars(sys.modules[__name__])["GAIN"], lambda: patch.setitem(globals(), "GAIN", 3)


@case
def evaluated_text(patch):
    return lambda x: eval("x * GAIN"), lambda: patch.setitem(globals(), "GAIN", 3)


@case
def replaced_module(patch):
    def function(x):
        from graphsafe_test_settings import gain

        return x * gain

    def as_module(gain):
        module = types.ModuleType("graphsafe_test_settings")
        module.gain = gain
        patch.setitem(sys.modules, module.__name__, module)

    as_module(1)
    return function, lambda: as_module(3)


@case
def attribute_on_torch(patch):
    return lambda x: x * getattr(torch, "gain", 1), lambda: patch.setattr(torch, "gain", 3, raising=False)


@case
def value_of_an_enumeration(patch):
    mode = enum.Enum("Mode", {"FAST": [1]})
    return lambda x: x * mode.FAST.value[0], lambda: mode.FAST.value.insert(0, 3)


@case
def level_of_a_logger(patch):
    log = logging.Logger("graphsafe test", logging.INFO)
    log.manager = types.SimpleNamespace(disable=0, _clear_cache=lambda: log._cache.clear())
    return lambda x: (log.debug("quiet"), x * log.isEnabledFor(logging.INFO))[1], lambda: log.setLevel(40)


@case
def weak_proxy(patch):
    box = Box()
    proxy = weakref.proxy(box)
    return lambda x: x * proxy.gain, setter(box)


@case
def weak_dictionary(patch):
    key, table = Box(), weakref.WeakKeyDictionary()
    return lambda x: x * table.get(key, 1), lambda: table.update({key: 3})


@case
def view_of_a_dictionary(patch):
    table = {"a": 1}
    values = table.values()
    return lambda x: x * sum(values), lambda: table.update(b=2)


@case
def bound_method_of_a_container(patch):
    recent = collections.deque([1])
    count = recent.count
    return lambda x: x * count(1), lambda: recent.append(1)


@case
def shape_of_a_large_array(patch):
    frame = np.zeros((2, 1 << 20), np.uint8)
    return lambda x: x * frame.shape[0] * len(frame), lambda: frame.resize((4, 1 << 19), refcheck=False)


@case
def row_of_a_structured_array(patch):
    table = np.ones(2, [("gain", "f4")])
    row = table[0]
    return lambda x: x * float(row["gain"]), lambda: table["gain"].fill(3)


@case
def string_with_attributes(patch):
    name = type("Name", (str,), {})("layer")
    name.gain = 1
    return lambda x: x * name.gain, setter(name)


@case
def attribute_of_a_metaclass(patch):
    meta = type("Meta", (type,), {"gain": 1})
    kind = meta("Kind", (), {})
    return lambda x: x * kind.gain, setter(meta)


@case
def class_of_an_instance(patch):
    box, other = Box(), type("Other", (Box,), {"gain": property(lambda _: 3)})
    return lambda x: x * box.gain, setter(box, "__class__", other)


@case
def dictionary_of_an_instance(patch):
    box = Box()
    return lambda x: x * box.gain, setter(box, "__dict__", {"gain": 3})


@case
def bases_of_a_class(patch):
    first, second = (type("Base", (Box,), {"factor": it}) for it in (1, 3))
    kind = type("Kind", (first,), {})
    return lambda x: x * kind().factor, setter(kind, "__bases__", (second,))


@case
def code_of_a_function(patch):
    def helper(x):
        return x

    return lambda x: helper(x) + 1, setter(helper, "__code__", (lambda x: -x).__code__)


@case
def defaults_of_a_function(patch):
    def helper(x, gain=1):
        return x * gain

    return helper, setter(helper, "__defaults__", (3,))


@case
def defaults_of_a_torch_function(patch):
    return lambda x: functional.leaky_relu(-x), lambda: patch.setattr(
        functional.leaky_relu, "__defaults__", (0.5, False)
    )


@case
def torch_function_inside_a_layer(patch):
    return nn.SiLU(), lambda: patch.setattr(functional, "silu", lambda x, inplace: -x)


@case
def method_of_tensors(patch):
    return lambda x: x.sin(), lambda: patch.setattr(torch.Tensor, "sin", torch.Tensor.cos)


@case
def operator_of_tensors(patch):
    return lambda x: x + 3, lambda: patch.setattr(torch.Tensor, "__add__", torch.Tensor.mul)


@case
def builtin(patch):
    return lambda x: x * round(2.6), lambda: patch.setattr("builtins.round", int)


@case
def callable_inside_a_torch_wrapper(patch):
    box = Box()
    scale = functools.partial(lambda box, x: x * box.gain, box)
    return torch.compiler.disable(torch.inference_mode()(scale)), setter(box)


@case
def flag_that_torch_keeps_in_c(patch):
    return lambda x: x * torch._C._get_nnpack_enabled(), lambda: torch._C._set_nnpack_enabled(False)


@case
def flag_that_torch_keeps_in_python(patch):
    mha = torch.backends.mha
    return lambda x: x * mha.get_fastpath_enabled(), lambda: patch.setattr(mha, "_is_fastpath_enabled", False)


@case
def state_read_by_compiled_code(patch):
    local = threading.local()
    local.gain = 1
    torch.compiler.reset()
    return torch.compile(lambda x: x * local.gain, backend="eager"), setter(local)


@case
def class_made_over_an_abstract_base(patch):
    table = type("Table", (collections.UserDict,), {})(gain=1)
    return lambda x: x * table["gain"], lambda: table.update(gain=3)


@case
def class_made_by_a_library(patch):
    kind = types.new_class("Kind", exec_body=lambda space: space.update(gains=[1]))
    return lambda x: x * kind.gains[0], lambda: kind.gains.insert(0, 3)


@case
def attribute_of_a_graphed_function(patch):
    inner = graphed(torch.sin)
    inner._gain = 1
    return lambda x: inner(x) * inner._gain, setter(inner, "_gain")


@case
def attribute_of_a_graphed_method(patch):
    class Owner:
        run = graphed(lambda self, x: x)

    owner = Owner()
    return lambda x: x * getattr(owner.run, "gain", 1), setter(Owner.run)


@case
def graphed_function_swapped_for_its_like(patch):
    box, other = Box(graphed(torch.sin)), graphed(torch.sin)
    box.gain.gain, other.gain = 1, 3
    return lambda x: x * box.gain.gain, setter(box, value=other)


@case
def attributes_of_an_eager_function(patch):
    section = eager(print)
    return lambda x: x * vars(section).get("gain", 1), setter(section)


@case
def attribute_of_an_ordered_dictionary(patch):
    table = collections.OrderedDict(a=1)
    return lambda x: x * getattr(table, "gain", 1), setter(table)


@case
def number_that_gains_an_attribute(patch):
    width = type("Width", (int,), {})(4)
    return lambda x: x * getattr(width, "gain", 1), setter(width)


@case
def fallback_of_a_module(patch):
    module = types.ModuleType("lazy")
    module.__getattr__ = lambda name: 1
    return lambda x: x * module.gain, setter(module, "__getattr__", lambda name: 3)


@case
def name_of_a_class(patch):
    box = type("A", (), {})()
    return lambda x: x * len(type(box).__name__), setter(type(box), "__name__", "Abc")


@case
def name_of_a_function(patch):
    def f():
        pass

    return lambda x: x * len(f.__name__), setter(f, "__name__", "abc")


@case
def signature_of_a_method(patch):
    class Owner:
        def run(self, gain=1):
            pass

    run = Owner().run
    change = setter(Owner.run, "__defaults__", (3,))
    return lambda x: x * inspect.signature(run).parameters["gain"].default, change


@case
def hints_of_a_base(patch):
    base = type("Base", (), {"__annotations__": {"a": int}})
    kind = type("Kind", (base,), {})
    return lambda x: x * len(typing.get_type_hints(kind)), lambda: base.__annotations__.update(b=int)


@case
def virtual_subclass(patch):
    base, box = abc.ABCMeta("Base", (), {}), Box()
    return lambda x: x + isinstance(box, base), lambda: base.register(Box)


@case
def subclasses_of_a_class(patch):
    base, kept = type("Base", (), {}), Hidden()
    return lambda x: x + len(base.__subclasses__()), lambda: setattr(kept, "value", type("A", (base,), {}))


@case
def decimal_precision(patch):
    return lambda x: x * float(decimal.Decimal(1) / 3), lambda: patch.setattr(decimal.getcontext(), "prec", 1)


@case
def patched_operator(patch):
    return lambda x: torch.ops.aten.sinh(x), lambda: patch.setattr(torch.ops.aten, "sinh", torch.cos)


@case
def module_imported_by_name(patch):
    def put(gain):
        patch.setitem(sys.modules, "graphsafe_test_plugin", Box(gain))

    put(1)
    return lambda x: x * importlib.import_module("graphsafe_test_plugin").gain, lambda: put(3)


def module_that_appears(patch, name):
    folder = tempfile.TemporaryDirectory()
    pathlib.Path(folder.name, f"{name}.py").touch()
    patch.setitem(sys.modules, name, None)  # So that it is taken out again after the test.
    del sys.modules[name]
    return lambda: (
        patch.syspath_prepend(folder.name),
        patch.setattr(Hidden, "folder", folder, raising=False),
    )


@case
def search_for_a_module(patch):
    name = "graphsafe_test_optional"
    return lambda x: x + bool(importlib.util.find_spec(name)), module_that_appears(patch, name)


@case
def import_that_fails(patch):
    def function(x):
        try:
            import graphsafe_test_optional  # noqa: F401
        except ImportError:
            return x + 1
        return x * 3

    return function, module_that_appears(patch, "graphsafe_test_optional")


@case
def submodule_that_appears(patch):
    package, folder = types.ModuleType("graphsafe_test_package"), tempfile.TemporaryDirectory()
    package.__path__ = [folder.name]
    patch.setitem(sys.modules, package.__name__, package)
    patch.setitem(sys.modules, "graphsafe_test_package.fast", None)
    del sys.modules["graphsafe_test_package.fast"]

    def function(x):
        try:
            from graphsafe_test_package import fast  # noqa: F401
        except ImportError:
            return x + 1
        return x * 3

    return function, lambda: (pathlib.Path(folder.name, "fast.py").touch(), importlib.invalidate_caches())


def behind_a_property():
    """An owner whose `settings` only Python can find, and a change of their `gain`."""
    local = threading.local()
    local.gain = 1
    return type("Owner", (), {"settings": property(lambda _: local)})(), setter(local)


@case
def path_reduced_through_layers(patch):
    model = nn.Sequential(nn.Tanh())
    model[0].local = threading.local()
    model[0].local.gain = 1
    return lambda x: x * functools.reduce(getattr, ["0", "local", "gain"], model), setter(model[0].local)


@case
def path_reduced_through_a_property(patch):
    owner, change = behind_a_property()
    return lambda x: x * functools.reduce(getattr, [owner, "settings", "gain"]), change


@case
def getter_that_is_mapped(patch):
    owner, change = behind_a_property()
    return lambda x: x * sum(map(operator.attrgetter("settings.gain"), [owner])), change


@case
def field_of_a_format_string(patch):
    owner, change = behind_a_property()
    return lambda x: x * int("{0[0].settings.gain}".format([owner])), change  # noqa: UP030, UP032


@case
def identities_that_are_mapped(patch):
    boxes = [Box(), Box()]
    known = {id(boxes[0])}
    return lambda x: x * len(known & {*map(id, (it for it in boxes[:1]))}), boxes.reverse


@case
def pydantic_model(patch):
    kind = pytest.importorskip("pydantic").create_model("Settings", gain=(float, 1.0))
    settings = kind()
    return lambda x: x * kind(**settings.model_dump()).gain, setter(settings, value=3.0)


@pytest.fixture
def patch(monkeypatch):
    with torch.backends.nnpack.flags(True):
        yield monkeypatch


@pytest.mark.parametrize("name", CASES)
def test_a_read_is_guarded(device, name, patch):
    function, change = CASES[name](patch)
    x = torch.arange(1.0, 4, device=device)
    stale = function(x)
    guarded, frozen = graphed(function, strict=True), graphed(function, frozen=True)
    settle(guarded, function, x)
    settle(frozen, function, x)
    change()
    assert_same(frozen(x), stale)
    assert not torch.equal(function(x), stale)
    settle(guarded, function, x)


def test_what_a_call_does_not_read_may_change(device, monkeypatch):
    local, get = threading.local(), functools.lru_cache(float)
    model = nn.Tanh()
    model.lock, model.frames, model.lines = threading.Lock(), np.zeros(1 << 20), iter(range(9))
    local.gain = 2
    step = graphed(lambda x: model(x) * local.gain * get(1) * len(os.getenv("HOME", "/")), strict=True)
    for request in range(6):
        step(torch.ones(1, device=device))
        local.request, model.frames[0] = request, next(model.lines)
        monkeypatch.setenv("GRAPHSAFE_TEST_REQUEST", str(get(request)))
    assert (step.stats().captures, replays(step)) == (1, 5)


def test_bookkeeping_that_a_call_undoes_is_no_obstacle(device):
    tqdm = pytest.importorskip("tqdm").tqdm
    model = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)).to(device)

    def function(x):
        seen = []
        with model.register_forward_hook(lambda *args: seen.append(args[2])), nn.utils.parametrize.cached():
            for _ in tqdm(range(2), disable=True):
                x = model(x)
        return sum(seen) * len(inspect.currentframe().f_code.co_name)

    step, x = graphed(function, strict=True), torch.ones(2, device=device)
    function(x)
    settle(step, function, x)


def test_an_array_that_shows_what_the_call_writes(device):
    buffer = torch.ones(1)
    view = buffer.numpy()
    step = graphed(lambda x: buffer.copy_(x) * float(view[0]))
    values = [1.0] * 4 + [3.0]
    assert [step(torch.tensor([it])).item() for it in values] == [it * it for it in values]
    assert blamed(step)[0] == "H2"


def test_the_exception_that_the_caller_handles(device):
    step, x = graphed(lambda x: x + (sys.exception() is None)), torch.zeros(1, device=device)
    assert ([step(x).item() for _ in range(4)], replays(step)) == ([1] * 4, 3)
    try:
        raise KeyError
    except KeyError:
        assert [step(x).item() for _ in range(4)] == [0] * 4


def test_numpy_raises_once_it_is_told_to(device):
    step, x = graphed(lambda x: x + float(np.log(0.0))), torch.ones(1, device=device)
    with np.errstate(all="ignore"):
        settle(step, step.__wrapped__, x)
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        step(x)


def test_each_thread_gets_its_own_locals(device):
    local = threading.local()
    step, barrier = graphed(lambda x: x + local.context.secret, strict=True), threading.Barrier(3)

    @torch.no_grad()
    def serve(secret):
        local.context, found = types.SimpleNamespace(secret=torch.full((1,), secret, device=device)), set()
        for _ in range(6):
            barrier.wait(60)
            found.add(step(torch.zeros(1, device=device)).item())
        return found

    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(serve, (1, 2, 3))] == [{1}, {2}, {3}]
    assert replays(step) == 15


def test_a_cache_that_is_cleared_runs_its_function_once(device):
    loads = []

    @functools.lru_cache(1)
    def get_model():
        loads.append(nn.Linear(2, 2).to(device))
        return loads[-1]

    step, x = graphed(lambda x: get_model()(x)), torch.ones(2, device=device)
    for version in (1, 2, 3):
        get_model.cache_clear()
        assert all(torch.equal(step(x), loads[-1](x)) for _ in range(4))
        assert len(loads) == version
    assert replays(step) == 6


def test_a_cache_that_is_too_small_misses_alike_in_every_call(device):
    table = functools.lru_cache(1)(lambda size: [size * 2])
    step, x = graphed(lambda x: x * table(1)[0] + table(2)[0]), torch.ones(1, device=device)
    assert ([step(x).item() for _ in range(5)], replays(step)) == ([6] * 5, 3)


@pytest.mark.parametrize("also_held", [False, True])
def test_the_guards_do_not_keep_a_weak_reference_alive(device, also_held):
    holders = [Box(2)]
    reference, reached = weakref.ref(holders[0]), holders if also_held else []
    step = graphed(lambda x: x * (reference().gain if reference() else 0 * len(reached)))
    x = torch.ones(1, device=device)
    assert ([step(x).item() for _ in range(12)], replays(step)) == ([2] * 12, 11)
    holders.clear()
    gc.collect()
    assert [step(x).item() for _ in range(3)] == [0] * 3


@dataclasses.dataclass(eq=False)
class Session:
    kind: str = "chat"


WAYS = {
    Box: ("id", "key", "is", "weak", "cache", "text"),
    Session: ("id", "key", "is", "weak", "cache"),
    functools.partial(torch.ones, 1): ("id", "key", "is", "cache"),
    list: ("id", "is"),
}


@pytest.mark.parametrize(("make", "way"), [(make, way) for make, ways in WAYS.items() for way in ways])
def test_an_argument_that_is_known_by_identity(device, make, way):
    first, second = make(), make()
    keys = {"id": id, "text": repr}.get(way, lambda it: it)
    table = {} if way == "is" else {keys(first): 1, keys(second): 2}
    table = weakref.WeakKeyDictionary(table) if way == "weak" else table
    cached = functools.cache(lambda it: table[it])
    read = {"is": lambda it: 1 if it is first else 2, "cache": cached}.get(way, lambda it: table[keys(it)])
    step = graphed(lambda x, session: x * read(session))
    turns = [first] * 4 + [second] * 4 + [first, second]
    found = [step(torch.ones(1, device=device), it).item() for it in turns]
    assert (found, replays(step)) == ([1] * 4 + [2] * 4 + [1, 2], 8)


def test_equal_arguments_still_share_a_graph(device):
    @dataclasses.dataclass(eq=False)
    class Batch:
        x: torch.Tensor
        scale = 1

    step = graphed(lambda batch, box, finish: finish(batch.x * batch.scale * box.gain), strict=True)
    for scale in (1, 3):
        Batch.scale = scale
        for value in range(4):
            batch = Batch(torch.full((1,), value, device=device))
            assert step(batch, Box(2), lambda y: y + 1).item() == 2 * value * scale + 1
    assert (step.stats().captures, replays(step)) == (2, 6)


def test_a_name_that_is_computed_is_not_left_to_a_section(device):
    box = Box(0)

    @eager
    def advance():
        box.gain += 1

    for read in (lambda: getattr(box, "niag"[::-1]), lambda: sum(vars(box).values())):
        box.gain, step = 0, graphed(lambda x, read=read: (advance(), x + read())[1])
        assert [step(torch.zeros(1, device=device)).item() for _ in range(8)] == list(range(1, 9))
        assert blamed(step)[0] == "H12"


@pytest.mark.parametrize("kernel", ["function", "method"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_state_that_a_custom_operator_reads_is_guarded(device, kernel, mode):
    class Backend(Box):
        def scale(self, x):
            return x * self.gain

    backend, library = Backend(), torch.library.Library(f"reads_{device}_{kernel}_{mode.__name__}", "DEF")
    library.define("scale(Tensor x) -> Tensor")
    body = backend.scale if kernel == "method" else lambda x: x * backend.gain
    library.impl("scale", body, "CompositeExplicitAutograd")
    scale = getattr(torch.ops, library.ns).scale
    step, x = graphed(lambda x: scale(x) + 1, strict=True), torch.ones(1, device=device)
    for backend.gain in (1, 3):
        with mode():
            settle(step, step.__wrapped__, x)
    assert step.stats().captures == 2  # The tape would run the body anyway, but must count as a GPU does.


class Recurrent(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.inner, self.gains, self.rebinds = nn.LeakyReLU(), [1.0], False
        self.state = torch.ones(2, device=device)

    def forward(self, x):
        if self.rebinds:
            self.state = self.state + x
        return self.inner(x) * self.gains[0] + self.state


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("reach", [lambda it: it, lambda it: it.forward])
def test_what_torchscript_holds_is_guarded(device, reach):
    ours, theirs = torch.jit.script(Recurrent(device)), Recurrent(device)
    step, x = graphed(reach(ours)), torch.ones(2, device=device)
    with torch.jit.optimized_execution(False):
        for name, value in (("gains", [1.0]), ("gains", [3.0]), ("state", x * 7)):
            setattr(ours, name, value), setattr(theirs, name, value)
            settle(step, theirs, x)
        ours.rebinds = theirs.rebinds = True
        assert_same([step(x) for _ in range(5)], [theirs(x) for _ in range(5)])
    assert blamed(step)[0] == "H12"


def trainer(kind, device, wrap):
    torch.manual_seed(0)
    model = nn.Linear(3, 1).to(device)
    adam = functools.partial(torch.optim.Adam, fused=kind == "fused Adam")
    optimizer = (adam if "Adam" in kind else torch.optim.SGD)(model.parameters(), lr=0.1)
    parts = {
        "zero": functools.partial(optimizer.zero_grad, set_to_none=kind != "kept gradients"),
        "clip": lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.5),
        "step": optimizer.step,
    }
    return model, {name: wrap(it) for name, it in parts.items()}


@pytest.mark.parametrize("kind", ["SGD", "kept gradients", "Adam", "fused Adam"])
def test_the_parts_of_a_training_step_see_this_steps_gradients(device, kind):
    def train(wrap):
        model, parts = trainer(kind, device, wrap)
        for at in range(8):
            parts["zero"]()
            with torch.enable_grad():
                model(torch.arange(3.0, device=device) + at).square().sum().backward()
            parts["clip"](), parts["step"]()
        return parts, [(it, it.grad) for it in model.parameters()]

    parts, found = train(graphed)
    assert_same(found, train(lambda it: it)[1])
    if kind == "kept gradients":
        assert min(map(replays, parts.values())) >= 5


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * 2 if func is torch.sin else result


def test_modes_that_see_each_call_make_it_fall_back(device):
    from torch.autograd import forward_ad
    from torch.utils.flop_counter import FlopCounterMode

    def function(x):
        return torch.sin(x @ x)

    def outcomes(run):
        with Doubling():
            doubled = run(x)
        with FlopCounterMode(display=False) as counter:
            run(x)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(run(forward_ad.make_dual(x, x))).tangent
        return doubled, counter.get_total_flops(), tangent

    step, x = graphed(function), torch.randn(2, 2, device=device)
    for _ in range(4):
        settle(step, function, x)
    assert_same(outcomes(step), outcomes(function))
    assert [it.hazard for it in step.stats().fallbacks] == ["H14"] * 3


def test_a_field_of_one_of_torchs_fixed_records_is_no_obstacle(device):
    def function(x):
        with torch.autocast(x.device.type, torch.bfloat16):  # On a GPU, this asks for the device's version.
            return x * len(torch.ops.aten.neg.default._schema.arguments[0].name)

    step = graphed(function, strict=True)
    assert [step(torch.ones(1, device=device)).item() for _ in range(3)] == [4] * 3
    assert replays(step) == 2
