"""transformers' own `generate`, with its defaults, for comparison in the same run."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from graphsafe.bench.workloads import Generate
from graphsafe.models.checkpoint import Checkpoint


def transformers_generate(
    checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, *, dummy: bool
) -> Generate:
    if dummy:
        model = random_model(checkpoint.config, dtype, device)
    else:
        model = _greedy(AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=dtype).to(device))
    return torch.inference_mode()(generate_with(model))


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
