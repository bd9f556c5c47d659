"""A split's captions beside their references, kept for the report."""

import json
from pathlib import Path
from typing import Any

from medvlfm.checkpoints.files import write_whole
from medvlfm.data.inputs import ShardInput
from medvlfm.data.shards import Split
from medvlfm.evaluation.pairs import Pairs


def write_samples(path: Path, split: Split, pairs: Pairs, **about: Any) -> None:
    numbers = [image.number for image in pairs.images if isinstance(image, ShardInput)]
    samples = [
        {"id": name, "number": at, "caption": caption, "reference": reference, "concepts": split.concepts(at)}
        for name, at, caption, reference in zip(
            pairs.ids, numbers, pairs.candidates, pairs.references, strict=True
        )
    ]
    where = {"data": split.local_path, "split": split.name, "content_sha256": split.content_sha256}
    write_whole(path, json.dumps(about | where | {"samples": samples}))
