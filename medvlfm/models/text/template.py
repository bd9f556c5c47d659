"""`Template`: lays out a sample's images, prompt and target as tokens, within the model's context."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from medvlfm.config.caption import DataConfig
from medvlfm.models.image_spans import Spans
from medvlfm.models.text.packed_text import TokenSequence, visual_ids
from medvlfm.models.text.vocabulary import Vocabulary, normalize_caption


@dataclass(frozen=True)
class Template:
    # Whether equal beginnings have equal states in every model that it serves.
    shares_beginnings: ClassVar[bool] = False

    vocabulary: Vocabulary
    config: DataConfig
    tokens_per_image: int
    # The language model's positions, if it has a last one.
    context: int | None = None

    def for_images(self, _shapes: Sequence[tuple[int, int]]) -> Self:
        """For a batch whose images have these heights and widths."""
        return self

    def spans(self, _prefix: Sequence[int]) -> Spans:
        """Of those images that the model treats otherwise than text."""
        return ()

    def continued(self, prefix: Sequence[int], target: Sequence[int] = (), sample: int = 0) -> TokenSequence:
        return TokenSequence(prefix, target, sample, self.spans(prefix))

    def whole_prefix(self, images: Sequence[int], prompt: str) -> list[int]:
        """`images` are rows of the batch."""
        visual = [token for image in images for token in visual_ids(image, self.tokens_per_image)]
        # The line break marks where a sample's own prompt ends.
        text = f"{prompt.lower() if self.config.lowercase else prompt}\n" if prompt else self.config.prompt
        return [*visual, *self.vocabulary.prompt_ids(text)]

    def prefix(self, images: Sequence[int], prompt: str = "") -> list[int]:
        """A prompt that would crowd out the target loses its beginning: a conversation's oldest turns."""
        tokens = self.whole_prefix(images, prompt)
        if not (prompt and self.context):
            return tokens
        text_room = self.context - sum(token < 0 for token in tokens)
        longest = self.context + 1 - min(self.vocabulary.token_stats.longest_caption, text_room // 2 + 1)
        longest = min(longest, self.context)
        if len(tokens) <= longest:
            return tokens
        start = bisect_left(
            range(len(prompt)), True, key=lambda at: len(self.whole_prefix(images, prompt[at:])) <= longest
        )
        return self.whole_prefix(images, prompt[start:])

    def cuts(self, images: Sequence[int], prompt: str) -> bool:
        return bool(prompt) and len(self.prefix(images, prompt)) < len(self.whole_prefix(images, prompt))

    def target(self, caption: str) -> list[int]:
        return [*self.vocabulary.encode(normalize_caption(caption, self.config)), self.vocabulary.eos_id]

    def room(self, prefix_length: int) -> int | None:
        """The longest target behind a prefix. The last token is only predicted, and takes no position."""
        return self.context and self.context - prefix_length + 1

    @property
    def max_target_tokens(self) -> int | None:
        """`data.max_tokens` counts the recipe's prompt, and not a sample's own."""
        most = self.config.max_tokens
        return most and most - len(self.vocabulary.prompt_ids(self.config.prompt))

    def cut_target(self, caption: str, prefix_length: int) -> list[int]:
        """A caption that is cut loses its EOS: it did not end there."""
        return self.target(caption)[: self.max_target_tokens][: self.room(prefix_length)]
