"""Random ways of keeping, reaching and changing Python state, against the eager program."""

import collections
import contextvars
import dataclasses
import functools
import operator
import threading
import types
import weakref
from typing import NamedTuple

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.graphs import replays

from graphsafe import graphed


class Holder(NamedTuple):
    """`read(root)` runs inside the function. `write` replaces what it finds."""

    root: object
    read: object
    write: object
    is_guarded: bool = True


def by_attribute(owner, value, read=lambda it: it.held):
    owner.held = value
    return Holder(owner, read, functools.partial(setattr, owner, "held"))


def by_key(table, value, read=lambda it: it["held"]):
    table["held"] = value
    return Holder(table, read, functools.partial(table.__setitem__, "held"))


def new_class(*bases, **members):
    return type("Kind", bases, members)


def in_cell(value):
    def write(new):
        nonlocal value
        value = new

    return Holder(lambda: value, operator.call, write)


def in_defaults(value):
    def get(held=value):
        return held

    return Holder(get, lambda it: it(), lambda new: setattr(get, "__defaults__", (new,)))


def in_code(value):
    namespace = {"first": value}
    exec("def get(): return first\ndef other(): return second", namespace)

    def write(new):
        get, other = namespace["get"], namespace["other"]
        namespace[other.__code__.co_names[0]] = new
        get.__code__, other.__code__ = other.__code__, get.__code__

    return Holder(namespace["get"], lambda it: it(), write)


def in_cache(value, size):
    source = collections.deque([value])
    get = functools.lru_cache(size)(lambda name: source.pop())
    get("held")
    return Holder(
        get, lambda it: it("held"), lambda new: (source.append(new), get.cache_clear(), get("held"))
    )


def in_context(value):
    variable = contextvars.ContextVar("held")
    variable.set(value)
    return Holder(variable, lambda it: it.get(), variable.set)


def in_swapped_class(value):
    owner = new_class(held=[value])()
    return Holder(
        owner, lambda it: it.held[0], lambda new: setattr(owner, "__class__", new_class(held=[new]))
    )


def in_swapped_dictionary(value):
    holder = by_attribute(new_class()(), value)
    return holder._replace(write=lambda new: setattr(holder.root, "__dict__", {"held": new}))


def weakly(value, refer, read):
    holder = by_attribute(new_class()(), value)
    return holder._replace(root=refer(holder.root), read=read)


def behind_an_iterator(value):
    box = [value]
    return Holder(iter(lambda: box[0], object()), next, functools.partial(box.__setitem__, 0), False)


def behind_a_lock(value):
    def read(owner):
        with owner.lock:
            return owner.held

    return by_attribute(types.SimpleNamespace(lock=threading.RLock()), value, read)._replace(is_guarded=False)


HOLDERS = {
    "attribute": lambda it: by_attribute(new_class()(), it),
    "computed name": lambda it: by_attribute(new_class()(), it, lambda it: getattr(it, "dleh"[::-1])),
    "getter": lambda it: by_attribute(types.SimpleNamespace(), it, operator.attrgetter("held")),
    "slot": lambda it: by_attribute(new_class(__slots__=("held",))(), it),
    "dataclass": lambda it: by_attribute(dataclasses.make_dataclass("Data", ["held"], eq=False)(None), it),
    "module": lambda it: by_attribute(types.ModuleType("settings"), it),
    "module's dictionary": lambda it: by_attribute(
        types.ModuleType("settings"), it, lambda it: vars(it)["held"]
    ),
    "library's module": lambda it: by_attribute(types.ModuleType("torch.settings"), it),
    "library's object": lambda it: by_attribute(threading.Thread(), it),
    "thread-local": lambda it: by_attribute(threading.local(), it),
    "function's attribute": lambda it: by_attribute(lambda: None, it),
    "dictionary": lambda it: by_key({}, it),
    "get": lambda it: by_key(collections.defaultdict(list), it, lambda it: it.get("held")),
    "values": lambda it: by_key(collections.OrderedDict(), it, lambda it: [*it.values()][-1]),
    "chain": lambda it: by_key(collections.ChainMap(), it),
    "unpacked": lambda it: by_key({}, it, lambda it: (lambda held: held)(**it)),
    "cell": in_cell,
    "defaults": in_defaults,
    "code": in_code,
    "cache": functools.partial(in_cache, size=None),
    "bounded cache": functools.partial(in_cache, size=2),
    "context": in_context,
    "class": in_swapped_class,
    "__dict__": in_swapped_dictionary,
    "weak reference": lambda it: weakly(it, weakref.ref, lambda it: it().held),
    "weak proxy": lambda it: weakly(it, weakref.proxy, lambda it: it.held),
    "iterator": behind_an_iterator,
    "lock": behind_a_lock,
}


def nested(ways, value):
    """Holders from the outermost in. The innermost has the value."""
    holders = []
    for way in reversed(ways):
        holders.insert(0, HOLDERS[way](value))
        value = holders[0].root
    return holders


def outcomes(wrap, ways, changes, *, device, as_argument, as_tensor, counts):
    def leaf(number):
        return [torch.full((1,), number, device=device) if as_tensor else number, 0]

    holders = nested(ways, leaf(1))
    readers, root = [it.read for it in holders], holders[0].root

    def reach(value):
        for read in readers:
            value = read(value)
        return value

    def function(x, given=None):
        found = reach(root if given is None else given)
        if counts:
            found[1] += 1
        return x * found[0]

    step, seen = wrap(function), []
    for depth, number in changes:
        depth %= len(ways)
        inner = nested(ways[depth + 1 :], leaf(number))
        holders[depth].write(inner[0].root if inner else leaf(number))
        holders[depth + 1 :] = inner
        seen += [step(torch.ones(1, device=device), root if as_argument else None).item() for _ in range(3)]
        seen.append(reach(root)[1])
    return step, seen, all(it.is_guarded for it in holders)


@settings(max_examples=40 if torch.cuda.is_available() else 250)
@given(
    ways=st.lists(st.sampled_from(list(HOLDERS)), min_size=1, max_size=4),
    changes=st.lists(st.tuples(st.integers(0, 3), st.integers(1, 3)), min_size=2, max_size=4),
    flags=st.fixed_dictionaries({"as_argument": st.booleans(), "as_tensor": st.booleans()}),
    counts=st.sampled_from([False, False, False, True]),
    verify=st.booleans(),
)
def test_every_call_sees_and_changes_what_the_eager_call_does(device, ways, changes, flags, counts, verify):
    run = functools.partial(outcomes, ways=ways, changes=changes, device=device, counts=counts, **flags)
    step, found, is_guarded = contextvars.copy_context().run(run, functools.partial(graphed, verify=verify))
    assert found == contextvars.copy_context().run(run, lambda it: it)[1]
    if is_guarded and not counts:
        assert (replays(step) >= 2 * len(changes), step.stats().fallbacks) == (True, ())
    else:
        assert (replays(step), bool(step.stats().fallbacks)) == (0, True)
