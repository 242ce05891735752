"""Where in a chat reply a stop string counts: in its content, and not in its reasoning or inside a call."""

import re
from typing import NamedTuple

from graphsafe.engine.markup import CALL, CALL_END, CHANNEL, MESSAGE, MESSAGE_ENDS, TAGS, THINK, THINK_END

MARKS = frozenset(
    (*TAGS, CHANNEL, MESSAGE, *MESSAGE_ENDS)
)  # The rule must see these, even if they are special.
_MESSAGE_END = re.compile("|".join(map(re.escape, MESSAGE_ENDS)))
# The inside of a call, or of what may still become one: in Hermes's tags, in Llama's, or bare.
_CALL = re.compile(
    rf"{CALL}(\s*(?:\{{.*?)?)(?:{CALL_END}|\Z)"
    r"|<function=([\w.-]*(?:>\s*(?:\{.*?)?)?)(?:</function>|\Z)"
    r'|\A\s*(?:<\|python_tag\|>)?(\{\s*"(?:name|type)".*)',
    re.DOTALL,
)


class StopRule(NamedTuple):
    thinking: bool = False  # The reply begins inside a thought.
    channels: bool = False  # It is made of messages with headers, as gpt-oss's is.
    calls: bool = False  # The model was given tools.

    def counts(self, text: str, at: int) -> bool | None:
        """Whether a stop string that begins there ends the reply. None if only more text can tell."""
        if self.channels:
            before, marker, message = text[:at].rpartition(MESSAGE)
            if not marker:
                return "<|" not in text
            heading = _MESSAGE_END.split(before)[-1]
            return not (f"{CHANNEL}analysis" in heading or "to=" in heading or _MESSAGE_END.search(message))
        start, begun = 0, text.lstrip()
        if self.thinking or begun.startswith(THINK):
            start = len(text) - len(text.partition(THINK_END)[2].lstrip())
        elif THINK.startswith(begun):
            return None
        if at < start:
            return False
        insides = (it.span(it.lastindex or 0) for it in _CALL.finditer(text[start:]) if self.calls)
        return not any(first <= at - start < end for first, end in insides)
