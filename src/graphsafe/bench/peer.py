"""transformers' own `generate`, with its defaults, for comparison in the same run."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from graphsafe.bench.shapes import SHAPES
from graphsafe.bench.subject import Subject
from graphsafe.bench.workloads import Generate
from graphsafe.errors import InputError
from graphsafe.models.looped import Looped


def model_of(subject: Subject) -> Any:
    checkpoint, dtype, device = subject.checkpoint, subject.setup.dtype, subject.setup.device
    if isinstance(subject.outline.model, Looped):
        raise InputError(f"transformers runs {subject.name} only with its remote code")
    if subject.name in SHAPES:
        return random_model(checkpoint.config, dtype, device)
    return _greedy(AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=dtype).to(device))


def random_model(config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    with device:
        return _greedy(AutoModelForCausalLM.from_config(config, dtype=dtype))


def _greedy(model: Any) -> Any:
    model.eval().generation_config = GenerationConfig(do_sample=False, pad_token_id=0)  # No end token.
    return model


def generate_with(model: Any, **options: Any) -> Generate:
    def generate(prompts: list[list[int]], new_tokens: int) -> object:
        ids = torch.tensor(prompts, device=model.device)
        mask = torch.ones_like(ids)
        output = model.generate(ids, attention_mask=mask, max_new_tokens=new_tokens, **options).tolist()
        if len(output[0]) != len(prompts[0]) + new_tokens:
            raise RuntimeError("transformers stopped early, so its time would mean nothing")
        return output

    return generate
