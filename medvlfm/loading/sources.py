"""Finds the files of a frozen part: on disk, in the hub's cache, or on the hub."""

import json
from functools import cache
from pathlib import Path
from textwrap import shorten
from typing import Any

import yaml
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError

from medvlfm.errors import UserError

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@cache
def known_models() -> dict[str, dict[str, Any]]:
    return yaml.safe_load(Path(__file__).with_name("known_models.yaml").read_bytes())


class Source:
    """A hub id with an optional `@revision`, a folder, or one file of weights.

    What is cached is used without asking the network.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._cause = ""

    def find(self, *choices: str) -> Path | None:
        """The first of these files that the source has."""
        if Path(self.name).is_absolute():
            return next((path for name in choices if (path := Path(self.name, name)).is_file()), None)
        repository, _, revision = self.name.partition("@")
        for name in choices:
            if isinstance(cached := try_to_load_from_cache(repository, name, revision=revision or None), str):
                return Path(cached)
        for name in choices:
            try:
                return Path(hf_hub_download(repository, name, revision=revision or None))
            except GatedRepoError:
                raise UserError(
                    f"{repository} is gated. Accept its licence on huggingface.co, then run `hf auth login`."
                ) from None
            except EntryNotFoundError as error:  # An unreachable hub raises this too.
                self._cause = shorten(str(error.__cause__ or error), 200)
        return None

    def need(self, *choices: str) -> Path:
        if path := self.find(*choices):
            return path
        wanted = " or ".join(choices)
        if Path(self.name).is_absolute():
            cause = f"has no {wanted}" if Path(self.name).exists() else "does not exist"
            raise UserError(f"{self.name} {cause}. Name the folder that holds the whole model.")
        raise UserError(
            f"{self.name} is not on disk or cached, and the hub did not give its {wanted} ({self._cause}). "
            "Check the name. Without internet, run `medvlfm fetch` where there is, with the same HF_HOME."
        )

    def description(self, file: str, *, shapes_suffice: bool) -> dict[str, Any]:
        """A JSON file. The shapes of the built-in recipes' models are known without it."""
        if shapes_suffice and (shapes := known_models().get(self.name.partition("@")[0])):
            return dict(shapes)
        return json.loads(self.need(file).read_bytes())

    def tokenizer_files(self) -> list[Path]:
        file = self.need("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spm.model")
        merges = [self.need("merges.txt")] if file.name == "vocab.json" else []
        return [file, *merges, self.need("tokenizer_config.json")]

    def weight_files(self, choices: tuple[str, ...] = WEIGHT_FILES, prefix: str = "") -> list[Path]:
        """Of a checkpoint in several files, only those with keys under `prefix`."""
        if Path(self.name).is_file():
            return [Path(self.name)]
        first = self.need(*choices)
        if first.suffix != ".json":
            return [first]
        files = json.loads(first.read_bytes())["weight_map"]
        wanted = {file for key, file in files.items() if key.startswith(prefix)} or set(files.values())
        return [self.need(file) for file in sorted(wanted)]
