"""Tokenizers of the two common kinds, built here. Both split characters across tokens."""

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

SPECIAL = ["<pad>", "<s>", "</s>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role not in ('system', 'user', 'assistant') %}{{ raise_exception('no such role') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def _finish(tokenizer):
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
    )


def _numbered(pieces):
    return {piece: number for number, piece in enumerate(pieces)}


def byte_tokenizer():
    merges = [("t", "h"), ("th", "e"), ("e", "Ã"), ("Ġ", "a")]  # The third ends in half a character.
    pieces = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE(_numbered(pieces), merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return _finish(tokenizer)


def sentencepiece_tokenizer():
    """It drops the space at the start of whatever it decodes, and spells rare characters in bytes."""
    pieces = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)] + [*"▁abcehto", "▁a", "▁t"]
    tokenizer = Tokenizer(models.BPE(_numbered(pieces), [("▁", "a"), ("▁", "t")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return _finish(tokenizer)


KINDS = {"bytes": byte_tokenizer, "sentencepiece": sentencepiece_tokenizer}
CHATML = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def with_markup(tokenizer, template=CHATML):
    """As Qwen's: special tokens mark turns, and added ones calls and thoughts. `<b>` is a word."""
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    words = ("<tool_call>", "</tool_call>", "<think>", "</think>", "<b>")
    tokenizer.add_tokens([AddedToken(it, normalized=False) for it in words])
    tokenizer.chat_template = template
    return tokenizer
