"""Helpers for looking at the plans of a graphed function, and for spoiling them."""

from dataclasses import replace

from graphsafe.runtime.parallel import checker, planner


def schedules(step):
    return step._router.cache.latest.graph.executable.schedules


def ancestors(plan):
    found = []
    for after in plan.after:
        found.append({*after}.union(*(found[it] for it in after)))
    return found


def overlapping(step):
    """The pairs of names of operations that the latest graph lets run at once."""
    operations, pairs = step._router.cache.latest.trace.operations, set()
    for schedule in filter(lambda it: it.plan, schedules(step)):
        names = [
            str(operations[it.operation].operator).split(".")[1] if it.logged else "native"
            for it in schedule.labels
        ]
        for task, earlier in enumerate(ancestors(schedule.plan)):
            pairs |= {tuple(sorted((names[task], names[it]))) for it in range(task) if it not in earlier}
    return pairs


def without_edge(plan, task, earlier):
    """The task after the last stands for the caller."""
    after = [*plan.after, plan.joined]
    after[task] = tuple(it for it in after[task] if it != earlier)
    return replace(plan, after=tuple(after[:-1]), joined=after[-1], dependent=plan.dependent - {task})


def spoil_plans(monkeypatch, spoil, *, checked=True):
    make_plan = planner.make_plan
    monkeypatch.setattr(planner, "make_plan", lambda *args: spoil(make_plan(*args)))
    if not checked:
        monkeypatch.setattr(checker, "find_flaw", lambda *args: None)


def without_waits_between_streams(plan):
    last_on, after = {}, []
    for task, stream in enumerate(plan.stream):
        after.append((last_on[stream],) if stream in last_on else ())
        last_on[stream] = task
    return replace(plan, after=tuple(after), joined=tuple(last_on.values()), dependent=frozenset())
