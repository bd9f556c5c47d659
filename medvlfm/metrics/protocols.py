"""How each protocol cleans a caption before any metric sees it."""

import re
import string
from collections.abc import Callable

DEFAULT_PROTOCOL = "imageclef2024"

_DELETE_PUNCTUATION = str.maketrans("", "", string.punctuation)


def clean_like_challenge(caption: str) -> str:
    """Whitespace and non-ASCII symbols stay, as in the organisers' evaluator."""
    return re.sub(r"\d+", "number", caption.lower()).translate(_DELETE_PUNCTUATION)


PROTOCOLS: dict[str, Callable[[str], str]] = {"imageclef2024": clean_like_challenge}
