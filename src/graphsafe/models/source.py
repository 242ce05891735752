"""Finds a model's files in a folder or on the Hugging Face Hub, and explains the formats that we lack."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from graphsafe.errors import CheckpointError, brief, first_line

_SMALL_FILES = [
    "*config.json",
    "tokenizer*",
    "vocab.json",
    "merges.txt",
    "*tokens*.json",
    "*.jinja",
    "*.index.json",
]
_GGUF = "{} is in GGUF format, which is not supported; use the original model's safetensors checkpoint"


class Source:
    """The small files are there at once, so that a model is refused before its weights are fetched."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(model, (str, os.PathLike)) or not os.fspath(model):
            raise CheckpointError(f"model must be a hub name or a folder, not {brief(model)}")
        if revision is not None and not (isinstance(revision, str) and revision):
            raise CheckpointError(f"revision must be a branch, a tag or a commit, not {brief(revision)}")
        self.name, self._revision = os.fspath(model), revision
        path = Path(os.path.expanduser(self.name))
        self._on_hub = not os.path.exists(path)
        if self.name.lower().endswith(".gguf"):
            raise CheckpointError(_GGUF.format(self.name))
        if os.path.isfile(path):
            raise CheckpointError(
                f"{self.name} is a file; give the folder that holds config.json and the weights"
            )
        if revision and not self._on_hub:
            raise CheckpointError(f"{self.name} is a folder, which has no revisions; leave revision out")
        self.folder = self._download(_SMALL_FILES) if self._on_hub else path
        self._revision = self.folder.name  # The commit, so that the weights match even if a branch moves.
        if not (self.folder / "config.json").is_file():
            self._explain_contents()
            raise CheckpointError(f"{self.name} has no config.json")

    def fetch_weights(self) -> Path:
        for pattern in ("model*.safetensors", "pytorch_model*.bin", "*.safetensors"):
            if self._on_hub:
                self._download([pattern])
            if any(path.name != "adapter_model.safetensors" for path in self.folder.glob(pattern)):
                return self.folder
        self._explain_contents()
        raise CheckpointError(
            f"{self.name} has no weights: expected model.safetensors, its shards, or pytorch_model.bin "
            "(load_format='dummy' runs on random ones)"
        )

    def _explain_contents(self) -> None:
        names: Collection[str] = [path.name for path in self.folder.glob("*")]
        if self._on_hub:
            with suppress(Exception):  # The listing only improves an error that is raised anyway.
                names = huggingface_hub.list_repo_files(self.name, revision=self._revision)
        if "adapter_config.json" in names:
            raise CheckpointError(
                f"{self.name} is a LoRA adapter, not a whole model; merge it into its base model with "
                "peft's merge_and_unload(), save that with save_pretrained(), and load the result"
            )
        if any(name.lower().endswith(".gguf") for name in names):
            raise CheckpointError(_GGUF.format(self.name))

    def _download(self, patterns: list[str]) -> Path:
        missing = f"{self.name!r} is neither a folder nor a model on the Hugging Face Hub"
        try:
            return Path(
                huggingface_hub.snapshot_download(self.name, revision=self._revision, allow_patterns=patterns)
            )
        except hub_errors.HFValidationError:
            raise CheckpointError(missing) from None
        except hub_errors.GatedRepoError:
            advice = "accept its terms on the Hub, then run `hf auth login`"
            raise CheckpointError(f"{self.name} is gated: {advice}") from None
        except hub_errors.RevisionNotFoundError:
            raise CheckpointError(f"{self.name} has no revision {brief(self._revision)}") from None
        except hub_errors.LocalEntryNotFoundError as error:
            # The Hub is out of reach. transformers caches only the files that it needs, as do we.
            config = huggingface_hub.try_to_load_from_cache(self.name, "config.json", revision=self._revision)
            if isinstance(config, str):
                return Path(config).parent
            if self._revision:
                missing = f"{self.name} has no revision {brief(self._revision)} that is cached or"
            raise CheckpointError(f"{missing} that could be fetched: {first_line(error)}") from None
        except hub_errors.RepositoryNotFoundError:
            raise CheckpointError(f"{missing} that you can access") from None
        except Exception as error:  # The HTTP library under the hub's client has its own exceptions.
            raise CheckpointError(f"{missing} that could be fetched: {first_line(error)}") from None
