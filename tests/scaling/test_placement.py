"""Which GPU each rank and layer gets, on a made-up host with four."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from graphsafe import InputError
from graphsafe.engine import placement
from graphsafe.engine.device_map import DeviceMap
from graphsafe.engine.ranks.launch import Launch

GPUS = [torch.device("cuda", it) for it in range(4)]


@pytest.fixture(autouse=True)
def host(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda it: (7, 5) if it.index == 3 else (9, 0))


def test_own_workers_take_the_gpus_after_the_first_ranks():
    first = placement.device_of_rank("auto", Launch(0, 2, 0, 2))
    assert [first, placement.device_of_rank(str(first), Launch(1, 2, 1, 2))] == GPUS[1:3]
    with pytest.raises(InputError, match="needs cuda:1 to cuda:4 on this host, and torch sees 4"):
        placement.device_of_rank("auto", Launch(0, 4, 0, 4))


@pytest.mark.parametrize("name", ["auto", "cuda", "cuda:{}"])
def test_torchruns_ranks_take_the_gpu_of_their_local_rank(name):
    launches = [Launch(4 + it, 8, it, 4, by_torchrun=True) for it in range(4)]
    assert [placement.device_of_rank(name.format(it.local_rank), it) for it in launches] == GPUS


def test_under_torchrun_only_a_hosts_lone_rank_may_name_another_gpu():
    assert placement.device_of_rank("cuda:2", Launch(1, 2, 0, 1, by_torchrun=True)) == GPUS[2]
    with pytest.raises(InputError, match=r"takes cuda:0, not cuda:2; .* CUDA_VISIBLE_DEVICES"):
        placement.device_of_rank("cuda:2", Launch(0, 2, 0, 2, by_torchrun=True))


@pytest.mark.parametrize("index", [4, 128, 255, 256])
def test_a_large_index_does_not_wrap_round(index):
    with pytest.raises(InputError, match=f"cuda:{index} does not exist"):
        placement.choose_device(f"cuda:{index}")


@pytest.mark.parametrize("given", ["0=2, 1-=3", {np.int64(0): np.int64(2), "1-": 3}])
def test_a_map_takes_numbers_for_gpus(given):
    assert DeviceMap(given).by_layer(2) == GPUS[2:]


def test_the_oldest_gpu_of_a_map_decides_the_dtype():
    config = SimpleNamespace(dtype=torch.bfloat16)
    assert placement.default_dtype(config, GPUS[0], [GPUS[1], torch.device("cpu")]) == torch.bfloat16
    assert placement.default_dtype(config, GPUS[0], GPUS) == torch.float16
