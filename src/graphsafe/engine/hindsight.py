"""What n-gram lookup would have gained, had it been on. The host works that out at no cost to the device."""

import sys

from graphsafe.engine.plans import Sequence


def would_have_accepted(sequence: Sequence, drafts: int, shortest: int, longest: int) -> int:
    """Of the drafts that `look_up` would have made for the sequence's last tokens."""
    sequence.spelled += "".join(
        chr(it % sys.maxunicode) for it in sequence.token_ids[len(sequence.spelled) :]
    )
    text = sequence.spelled
    known = max(len(text) - drafts, 1)
    source = end = known - 1
    for size in range(1, min(longest, known - 1) + 1):
        if (found := text.rfind(text[known - size : known], 0, end)) < 0:
            break
        end = found + size  # A longer match cannot end later, so the text is searched once in all.
        source = end if size >= shortest else source
    drafted, actual = text[source:known][:drafts] * drafts, text[known:]
    return sum(drafted.startswith(actual[:size]) for size in range(1, len(actual) + 1))
