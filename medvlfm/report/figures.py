"""The report's pictures, each as a data URI. Users' text reaches them only as drawn glyphs."""

import warnings
from base64 import b64encode
from collections import Counter
from collections.abc import Mapping, Sequence
from io import BytesIO

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image
from wordcloud import STOPWORDS, WordCloud

from medvlfm.data.scrubbing import encoded

MOST_POINTS, THUMBNAIL_SIDE, CLOUD_WORDS = 200, 360, 80
COLOURS = ("#0b6e99", "#d1600f", "#2e8540", "#8e44ad", "#b3261e", "#6d5a3c", "#c2478f", "#555555")
_STYLE = {
    "font.size": 10,
    "svg.hashsalt": "",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def curves(series: Mapping[int, Sequence[tuple[int, float]]], label: str) -> str:
    """One line for each run's number. A long one is averaged over runs of steps."""
    with rc_context(_STYLE):  # type: ignore[arg-type]
        axes = _axes("step", label)
        for number, points in series.items():
            means = [part.mean(0) for part in np.array_split(np.array(points), min(len(points), MOST_POINTS))]
            axes.plot(
                *zip(*means, strict=True),
                color=colour(number),
                marker="o" if len(means) < 30 else "",
                markersize=4,
            )
        return _as_svg(axes)


def lengths(captions: Sequence[int], references: Sequence[int], number: int) -> str:
    longest = max(np.percentile(captions, 99), np.percentile(references, 98))
    bins = np.arange(0, longest + 2, max(1, longest // 30)).tolist()
    with rc_context(_STYLE):  # type: ignore[arg-type]
        axes = _axes("words", "captions")
        for counts, label, shade in (
            (references, "references", "#b8bec4"),
            (captions, "model", colour(number)),
        ):
            axes.hist(
                np.minimum(counts, bins[-1]),
                [*bins, 2 * bins[-1] - bins[-2]],
                label=label,
                color=shade,
                alpha=0.75,
            )
        axes.legend(frameon=False)
        return _as_svg(axes)


def word_cloud(words: Counter[str], shade: str) -> str | None:
    if not (
        telling := {word: count for word, count in words.items() if word not in STOPWORDS and len(word) < 40}
    ):
        return None
    cloud = WordCloud(
        width=560,
        height=340,
        max_words=CLOUD_WORDS,
        background_color="white",
        random_state=0,
        color_func=lambda *_, **__: shade,
    )
    return _uri("png", encoded(cloud.generate_from_frequencies(telling).to_image(), "PNG"))


def thumbnail(image: Image.Image) -> str:
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return _uri("jpeg", encoded(image, "JPEG", quality=80))


def _axes(across: str, up: str) -> Axes:
    axes = Figure(figsize=(4.4, 2.7), layout="constrained").subplots()
    axes.set(xlabel=across, ylabel=up)
    axes.xaxis.get_major_locator().set_params(integer=True, nbins=6)  # type: ignore[call-arg]
    axes.grid(alpha=0.25)
    return axes


def _as_svg(axes: Axes) -> str:
    buffer = BytesIO()
    with warnings.catch_warnings(action="ignore"):  # About a glyph that the font lacks.
        axes.figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})  # type: ignore[union-attr]
    return _uri("svg+xml", buffer.getvalue())


def _uri(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{b64encode(data).decode()}"
