"""`RadEvalScorer`, the base class of the report metrics whose models come from the package radeval."""

import json
import sys
import warnings
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from shutil import copyfile
from types import ModuleType

from medvlfm.errors import UserError
from medvlfm.metrics.neural import NeuralScorer
from medvlfm.metrics.scorer import Corpus

REPOSITORY = "StanfordAIMI/RRG_scorers"


class RadEvalScorer(NeuralScorer):
    @property
    def reads_raw_text(self) -> bool:
        return not self.protocol.keeps_sentences

    def check(self) -> None:
        if find_spec("radeval") is None:
            raise UserError(f"{self.main_metric()} needs radeval. Install medvlfm with its `radeval` extra.")
        super().check()

    def cache_key(self, corpus: Corpus) -> object:
        return [super().cache_key(corpus), version("radeval")]


def import_metric(module: str) -> ModuleType:
    """Through the package's former name, by which its copy of RadGraph still imports itself.

    That also skips its `__init__`, which would download data for other metrics.
    """
    if "RadEval" not in sys.modules and (spec := find_spec("radeval")):
        sys.modules["RadEval"] = alias = ModuleType("RadEval")
        alias.__path__ = list(spec.submodule_search_locations or ())
    with warnings.catch_warnings(action="ignore"):  # It would also change the process's filters.
        return import_module(f"RadEval.metrics.{module}")


def copy_without_code(files: list[Path], folder: Path) -> None:
    """radeval lets transformers offer to run the code that a model's files name."""
    folder.mkdir()
    for file in files:
        if file.name.endswith("config.json"):
            fields = json.loads(file.read_bytes())
            fields.pop("auto_map", None)
            (folder / file.name).write_text(json.dumps(fields))
        else:
            copyfile(file, folder / file.name)
