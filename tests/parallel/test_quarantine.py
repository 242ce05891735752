"""Which dead buffers are kept from reuse. Meta tensors stand in for the device's."""

import pytest
import torch

from graphsafe.runtime.call import Call
from graphsafe.runtime.observer import Observer
from graphsafe.runtime.parallel.planner import make_plan
from graphsafe.runtime.parallel.quarantine import Quarantine
from graphsafe.runtime.parallel.tasks import logical_tasks


def held_during(function, nbytes):
    """How many dead buffers are held as each operation begins."""
    observer = Observer()
    observer.run(function, Call((torch.empty(nbytes // 4, device="meta"),), {}, ()))
    operations = observer.tape.operations
    tasks = logical_tasks(operations, range(len(operations)), {-1: 1 << 40})
    quarantine, counts = Quarantine(operations, [*tasks], make_plan([*tasks.values()], 4)), []
    for index in range(len(operations)):
        quarantine.before(index)
        counts.append(len(quarantine._dead))
        quarantine.after(index, {0: torch.UntypedStorage(nbytes, device="meta")})
    return counts


def blocks(x):
    for _ in range(30):
        x = torch.addcmul(x.sin().exp().neg().abs(), x.cos().exp().neg().abs(), x.tan().exp().neg().abs())
    return x


def test_a_chain_holds_nothing():
    assert set(held_during(lambda x: x.sin().cos().exp().neg(), 1024)) == {0}


def test_buffers_are_held_until_their_join_and_no_longer():
    counts = held_during(blocks, 1024)
    assert counts[13:26] == counts[-13:]
    assert (counts[13], counts[13 + 8]) == (0, 6)


@pytest.mark.parametrize("mebibytes", [1, 3, 7, 16, 100])
def test_large_buffers_are_held_only_within_half_of_what_the_serial_graph_needs(mebibytes):
    serial_buffers, per_segment = 5, {1: 2, 3: 6, 7: 2}.get(mebibytes, 1)
    counts = held_during(blocks, mebibytes << 20)
    segments = -(-(serial_buffers + counts[13 + 9]) // per_segment)
    assert segments <= 1.5 * -(-serial_buffers // per_segment)
    assert max(counts) > 0
