"""`Pairs`: each sample's candidate beside its references."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from medvlfm.config.schema import Recipe
from medvlfm.data.labels import join_labels
from medvlfm.data.sample import ANSWER_TYPE, Sample
from medvlfm.ingest.groups import UnionFind


@dataclass(frozen=True)
class Pairs:
    ids: Sequence[str]
    candidates: Sequence[str]
    # At least one for each.
    references: Sequence[tuple[str, ...]]
    # They give the images, for the metrics that look at them.
    samples: Sequence[Sample] = ()
    # Equal for the pairs of one patient or image. Without any, each pair stands alone.
    groups: Sequence[str] = ()
    prompts: Sequence[str] = ()
    answer_types: Sequence[str] = ()
    # What the model says to each prompt with another sample's images.
    wrong_image_captions: Sequence[str] = ()
    # What messages call the samples.
    noun: str = "images"
    # The texts are labels joined by `;`, not captions.
    are_labels: bool = False
    # Of labels: those that people gave, if they are known.
    manual_references: Sequence[str] = ()

    @classmethod
    def of(cls, samples: Sequence[Sample], candidates: Sequence[str]) -> Pairs:
        return cls(
            [sample.id for sample in samples],
            candidates,
            [sample.targets for sample in samples],
            samples,
            numbered_groups(map(group_links, samples)),
            [sample.prompt for sample in samples],
            [sample.columns.get(ANSWER_TYPE, "") for sample in samples],
            noun=noun_for(samples),
        )

    @classmethod
    def of_model(cls, recipe: Recipe, samples: Sequence[Sample], outputs: Mapping[int, str]) -> Pairs:
        """`outputs` has its captions or labels, by their places in `samples`."""
        paired = cls.of_labels if recipe.predicts_labels else cls.of
        return paired([samples[at] for at in outputs], list(outputs.values()))

    @classmethod
    def of_labels(cls, samples: Sequence[Sample], candidates: Sequence[str]) -> Pairs:
        """Each candidate is labels joined by `;`, and its reference is the sample's own."""
        return replace(
            cls.of(samples, candidates),
            references=[(join_labels(sample.labels),) for sample in samples],
            prompts=[""] * len(samples),
            are_labels=True,
            manual_references=[join_labels(sample.manual_labels) for sample in samples],
        )

    @property
    def prompts_differ(self) -> bool:
        return len(set(self.prompts)) > 1

    @property
    def first_references(self) -> list[str]:
        return [references[0] for references in self.references]

    def with_candidates(self, candidates: Sequence[str]) -> Pairs:
        return replace(self, candidates=candidates, wrong_image_captions=())


def noun_for(samples: Sequence[Sample]) -> str:
    if any(sample.is_question for sample in samples):
        return "questions"
    return "studies" if any(len(sample.images) > 1 for sample in samples) else "images"


def image_keys(sample: Sample) -> tuple[str, ...]:
    """Other tools' shards have no hashes, and hold an image again for each question. Only those are read."""
    return sample.pixel_hashes or tuple(image.fingerprint() for image in sample.images if sample.prompt)


def group_links(sample: Sample) -> list[str]:
    """Samples that share one of these are not independent."""
    return [*([f"group {sample.group}"] if sample.group else []), *image_keys(sample)]


def numbered_groups(links: Iterable[Sequence[str]]) -> list[str]:
    """Rows that share a link, also through others, get one number. It says nothing of who a patient is."""
    rows, joined = [own or [f"row {row}"] for row, own in enumerate(links)], UnionFind()
    for own in rows:
        joined.union(own)
    first_rows: dict[str, int] = {}
    return [str(first_rows.setdefault(joined.find(own[0]), row)) for row, own in enumerate(rows)]
