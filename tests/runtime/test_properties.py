"""Random programs and call sequences, against the eager program."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.graphs import assert_same, replays

from graphsafe import eager, graphed

READS = eager(lambda a, b: a + b[0, 0].item() if a[0, 0] > 0 else b * 1)
WRITES = eager(lambda a, b: a.sub_(b[1, 1].item()).sum())
OPERATIONS = {
    "add": lambda a, b: a + b,
    "product": lambda a, b: (a @ b).tanh(),
    "transpose": lambda a, b: a.T,
    "alias": lambda a, b: a.detach(),
    "first row": lambda a, b: a[:1].expand(4, 4).clone(),
    "reshape": lambda a, b: a.reshape(16).view(4, 4),
    "scale in place": lambda a, b: a.mul_(0.5),
    "write a row": lambda a, b: (a[1].copy_(b[2] + 1), a)[1],
    "out": lambda a, b: torch.sub(a, b, out=a.new_empty(0)),
    "join": lambda a, b: torch.cat([a[:1], b[1:]]),
    "sort": lambda a, b: a.sort(0).values,
    "unsqueeze in place": lambda a, b: (a * b).unsqueeze_(0).squeeze_(0).t_(),
    "as integers": lambda a, b: (a.contiguous().view(torch.int32) % 7).float(),
    "conjugate": lambda a, b: torch.complex(a, b).conj().imag + 0,
    "constant": lambda a, b: a * torch.tensor([1.0, 2, 3, 4], device=a.device),
    "list index": lambda a, b: a[[3, 0, 0, 1]],
    "assign": lambda a, b: (a.__setitem__((0, 1), 2.0), a)[1],
    "masked assign": lambda a, b: (a.__setitem__(b > 0, 0.5), a)[1],
    "section": lambda a, b: READS(a, b),
    "writing section": lambda a, b: (WRITES(a, b), b)[1],
}
INDEX = st.integers(0, 30)
PROGRAMS = st.lists(st.tuples(st.sampled_from(list(OPERATIONS)), INDEX, INDEX), min_size=1, max_size=8)
ARGUMENTS = {
    "apart": lambda block, state: (block[:4], block[4:]),
    "overlapping": lambda block, state: (block[:4], block[2:6]),
    "same": lambda block, state: (block[:4],) * 2,
    "transposed": lambda block, state: (block[:4].T, block[4:]),
    "state": lambda block, state: (state, block[4:]),
}
CALLS = st.lists(
    st.tuples(st.sampled_from(list(ARGUMENTS)), st.booleans(), st.booleans()), min_size=1, max_size=5
)


class Program(torch.nn.Module):
    def __init__(self, steps, device):
        super().__init__()
        self.steps, self.reversed = steps, False
        self.state = torch.arange(16.0, device=device).view(4, 4)

    def forward(self, x, y):
        values = [x, y, self.state]
        for name, a, b in self.steps[:: -1 if self.reversed else 1]:
            values.append(OPERATIONS[name](values[a % len(values)], values[b % len(values)]))
        return values[-2:]


@settings(max_examples=30 if torch.cuda.is_available() else 150)
@given(
    steps=PROGRAMS, calls=CALLS, max_graphs=st.integers(1, 4), inference=st.booleans(), verify=st.booleans()
)
def test_every_call_does_what_the_eager_call_does(device, steps, calls, max_graphs, inference, verify):
    ours, theirs = Program(steps, device), Program(steps, device)
    step, history = graphed(ours, max_graphs=max_graphs, strict=True, verify=verify), ([], [])
    for arguments, reverse, rebind in calls:
        for program in (ours, theirs):
            program.reversed, program.state = reverse, program.state + 1 if rebind else program.state
        for _ in range(3):
            values = torch.randn(8, 4, device=device)
            for function, program, kept in zip((step, theirs), (ours, theirs), history, strict=True):
                block = values.clone()
                with torch.inference_mode() if inference else torch.no_grad():
                    kept.append((function(*ARGUMENTS[arguments](block, program.state)), block, program.state))
    assert_same(*history)
    assert replays(step) >= 2 * len(calls)
