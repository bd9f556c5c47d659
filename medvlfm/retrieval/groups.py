"""KDE's partition of images into groups, by their UMLS concepts."""

from collections.abc import Sequence

from medvlfm.config import kde
from medvlfm.config.kde import GroupsConfig

MISC = "Misc"
# The paper's names. Any other group goes by its concept.
NAMES = {
    kde.ANGIOGRAPHY: "Angiography",
    kde.ULTRASOUND: "Ultrasonography",
    kde.SKULL: "Bone",
    kde.LEG: "Lower extremity",
    kde.ARM: "Upper extremity",
    kde.CHEST: "Chest",
    kde.ABDOMEN: "Abdomen",
    kde.MRI: "MRI",
    kde.CT: "CT",
    kde.X_RAY: "Plain X-ray",
}


def group_names(config: GroupsConfig) -> list[str]:
    return [*(NAMES.get(concept, concept) for concept in config.anywhere + config.first), MISC]


def group_of(concepts: Sequence[str], config: GroupsConfig) -> int:
    """A place in `group_names`. The image's order decides between two concepts, not the list's."""
    known, own = config.anywhere + config.first, [concept.upper() for concept in concepts]
    claims = [concept for concept in own if concept in config.anywhere] or own
    return known.index(claims[0]) if claims and claims[0] in known else len(known)
