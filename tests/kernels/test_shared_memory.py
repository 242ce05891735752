import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.kernels import DEVICES
from support.process import run_python

from graphsafe import InputError

pytest.importorskip("triton")

KERNELS = {"attend_one_token", "attend_few_tokens", "attend_tiles", "attend_in_order", "store_tokens",
           "multiply_vectors", "multiply_segments", "multiply_tiles", "apply_gain", "_finish", "_rms_norm",
           "choose_experts", "sort_pairs", "multiply_groups", "add_shares", "experts_up", "experts_down",
           "update_one_token", "convolve_tiles", "scan_rows", "scan_tokens", "_close_loop"}  # fmt: skip


@pytest.mark.parametrize("capability", DEVICES)
def test_every_kernel_fits_at_real_widths(capability):
    run = run_python(
        Path(__file__).with_name("widest_launches.py"), capability, env={"TRITON_INTERPRET": "0"}
    )
    assert run.returncode == 0, run.stderr
    most, (room, _) = json.loads(run.stdout), DEVICES[capability]
    assert {name: size for name, size in most.items() if size > room} == {}
    assert set(most) == KERNELS


def test_a_model_for_which_nothing_fits_is_refused():
    from graphsafe.kernels.gpu.fitting import Launch, run_first_that_fits

    compiled = SimpleNamespace(metadata=SimpleNamespace(shared=65_537))
    kernel = SimpleNamespace(__name__="attend_tiles", run=lambda *_, **__: compiled)
    with pytest.raises(InputError, match=r"attend_tiles needs more than its 65,536 bytes"):
        run_first_that_fits([Launch(kernel, (1,), torch.empty(1))])
