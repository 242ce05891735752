"""Offline, with a cache laid out as the hub's client leaves it."""

import json
import shutil

import huggingface_hub
import pytest
from huggingface_hub import constants
from support.models import greedy, oracle, oracle_generate, save_variant, tokens_of

from graphsafe import LLM, InputError

NAME, PROMPT = "someone/tiny", [5, 6, 7]
COMMITS = {"main": "a" * 40, "v2": "b" * 40}


@pytest.fixture
def snapshots(tmp_path, monkeypatch):
    """Two sharded revisions. Each lists files that transformers has no use for, and so never fetched."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, folders = tmp_path / "hub" / "models--someone--tiny", {}
    for (branch, commit), variant in zip(COMMITS.items(), ("llama", "qwen2"), strict=True):
        folder = folders[branch] = repository / "snapshots" / commit
        oracle(save_variant(variant, tmp_path / variant)).save_pretrained(folder, max_shard_size="300KB")
        names = [*(it.name for it in folder.iterdir()), "pytorch_model.bin.index.json", "onnx/config.json"]
        listing = {"format_version": 1, "files": {it: {"size": 1, "blob_id": "0" * 40} for it in names}}
        for path, text in ((f"refs/{branch}", commit), (f"trees/{commit}.json", json.dumps(listing))):
            (repository / path).parent.mkdir(exist_ok=True)
            (repository / path).write_text(text)
    return folders


@pytest.mark.parametrize(("revision", "branch"), [(None, "main"), ("v2", "v2"), (COMMITS["v2"], "v2")])
def test_a_sharded_model_that_transformers_cached_loads_offline(snapshots, revision, branch):
    results = LLM(NAME, revision=revision, device="cpu").generate(PROMPT, greedy())
    assert tokens_of(results) == [oracle_generate(oracle(snapshots[branch]), PROMPT, 12)[0]]


def test_the_hubs_client_alone_would_call_that_cache_incomplete(snapshots):
    if not hasattr(huggingface_hub.errors, "IncompleteSnapshotError"):
        pytest.skip("this version of the client keeps no listings")
    with pytest.raises(huggingface_hub.errors.IncompleteSnapshotError):
        huggingface_hub.snapshot_download(NAME, allow_patterns=["*.index.json"])


def test_what_the_cache_lacks_is_named(snapshots, tmp_path):
    with pytest.raises(InputError, match="revision 'v3'"):
        LLM(NAME, revision="v3")
    with pytest.raises(InputError, match="has no revisions"):
        LLM(shutil.copytree(snapshots["main"], tmp_path / "copy"), revision="v2")
    (shard := min(snapshots["main"].glob("model-*.safetensors"))).unlink()
    with pytest.raises(InputError, match=shard.name):
        LLM(NAME, device="cpu")
