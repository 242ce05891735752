"""How tokens are spelled in logprobs. One may be part of a character, and each must differ from the rest."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from graphsafe.engine.outputs import Logprob
from graphsafe.errors import InputError

if TYPE_CHECKING:
    from graphsafe.engine.requests import Reception

_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


def finite(rating: Logprob) -> float:
    return rating.logprob if rating.logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


class Vocabulary:
    def __init__(self, reception: Reception) -> None:
        self._tokenizer, self._exact = reception.tokenizer, None
        with suppress(InputError):
            self._exact = reception.grammars.vocabulary()
        added = self._tokenizer.backend.added_tokens_decoder if self._tokenizer else {}
        self._added: dict[int, str] = {token: it.content for token, it in added.items()}
        self.special: dict[int, str] = self._tokenizer.special if self._tokenizer else {}

    def raw(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token].encode()
        if self._exact:
            return self._exact.decode_bytes([token])
        return self._tokenizer.piece(token).encode() if self._tokenizer else b""

    def name(self, token: int) -> str:
        raw = self.raw(token)
        try:
            return raw.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
