"""What the operator chooses, and the limits on a request."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from graphsafe.programs.loading import Program

MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 64
MAX_BRACKETS = 1 << 18  # The decoder holds the GIL while it builds what they open.
MAX_MESSAGES = 8192
MAX_BIASES = 16_384
MAX_N = 128
MAX_SEQUENCES = 4096  # Of one request: its prompts times n, or a program's fan-out.
MAX_PROMPT_TOKENS = 1 << 24  # Over all of those sequences.
MAX_LOGPROB_ENTRIES = 1 << 21  # In one answer that is not streamed, or in its echo.
LEAST_TOKENIZE_LIMIT = 1 << 18  # Tokens. It is the model's context where that is more.
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 1024
MAX_TOOLS = 512
BODY_SECONDS = 60


@dataclass(frozen=True)
class Settings:
    model_name: str
    api_key: str | Sequence[str] | None = None
    max_queue: int = 4096
    drain_seconds: float = 30.0
    programs: Mapping[str, Program] = field(default_factory=dict)
    allowed_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
