"""A tokenizer as large as a shape's vocabulary, so that a server with random weights has text to make."""

from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from graphsafe.bench.shapes import SHAPES
from graphsafe.bench.subject import Subject

_SPECIAL = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def options_with_tokenizer(subject: Subject) -> dict[str, Any]:
    """In a folder apart, so that the other workloads do not begin to make text."""
    options = subject.new_options(subject.name)
    if subject.name in SHAPES:
        _save_tokenizer(Path(options["model"]), SHAPES[subject.name]["vocab_size"])
    return options


def _save_tokenizer(folder: Path, vocab_size: int) -> None:
    """It encodes a byte a token. The other tokens are words, which only the model writes."""
    pieces = [*_SPECIAL.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words = ("Ġ" + "".join(it) for size in count(1) for it in product(ascii_lowercase, repeat=size))
    pieces += islice(words, vocab_size - len(pieces))
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=_TEMPLATE, **_SPECIAL).save_pretrained(
        folder
    )
