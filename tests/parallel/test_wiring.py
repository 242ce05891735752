"""Cutting a CUDA graph into units and joining them again. Nodes are numbers, so this needs no GPU."""

from graphsafe.runtime.parallel.driver import DEPENDENT, Edge
from graphsafe.runtime.parallel.plan import Plan, Task
from graphsafe.runtime.parallel.survey import Launch
from graphsafe.runtime.parallel.wiring import planned_edges, units_of

TASK = Task(may_be_dependent=True)


def units(edges, *spans):
    edges = [Edge(*it) for it in edges]
    launches = [
        Launch(at, TASK, frozenset(before), frozenset(after)) for at, (before, after) in enumerate(spans)
    ]
    return units_of(sorted({node for edge in edges for node in edge[:2]}), edges, launches, len(spans)), edges


def summary(found):
    return [(sorted(unit.nodes), bool(unit.task.barrier)) for unit in found]


def test_nodes_that_no_operation_added_are_barriers():
    found, _ = units([(1, 2), (2, 3), (3, 4), (4, 5), (5, 6)], ([1], [3]), ([4], [5]))
    assert summary(found) == [([1], True), ([2, 3], False), ([4], True), ([5], False), ([6], True)]


def test_a_fork_of_the_function_is_one_barrier_with_its_operations_inside():
    edges = [(9, 2), (9, 3), (2, 4), (3, 4), (4, 1)]
    found, _ = units(edges, ([], [9]), ([9], [2]), ([9], [3]), ([2, 3], [4]), ([4], [1]))
    assert summary(found) == [([9], False), ([2, 3], True), ([4], False), ([1], False)]


def test_a_branch_that_began_earlier_keeps_later_operations_in_its_barrier():
    found, _ = units([(1, 2), (2, 3), (7, 3), (3, 4)], ([], [1]), ([1], [2]), ([2, 7], [3]), ([3], [4]))
    assert summary(found) == [([1, 2, 7], True), ([3], False), ([4], False)]


def test_units_keep_their_inner_edges_and_meet_at_every_exit_and_entry():
    edges = [(1, 2), (1, 3), (2, 4), (3, 4), (4, 5, DEPENDENT), (5, 6)]
    found, edges = units(edges, ([], [2, 3]), ([2, 3], [5]), ([5], [6]))
    wired = planned_edges(found, edges, Plan((0, 1, 0), ((), (), (0, 1)), (2,)), set())
    assert set(wired) == {Edge(*it) for it in [(1, 2), (1, 3), (4, 5, DEPENDENT), (2, 6), (3, 6), (5, 6)]}


def test_only_a_kernel_that_was_a_dependent_launch_can_be_one_and_only_behind_a_kernel():
    found, edges = units([(1, 2), (2, 3, DEPENDENT)], ([], [1]), ([1], [2]), ([2], [3]))
    assert [unit.task.may_be_dependent for unit in found] == [False, False, True]
    plan = Plan((0, 1, 0), ((), (), (0,)), (1, 2), frozenset({2}))
    assert planned_edges(found, edges, plan, {1}) == [Edge(1, 3, DEPENDENT)]
    assert planned_edges(found, edges, plan, set()) == [Edge(1, 3)]
