"""Captions to token ids and back."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from medvlfm.config import DataConfig

END_OF_TEXT = "<|endoftext|>"


def tidy(caption: str, config: DataConfig) -> str:
    text = " ".join(caption.split())
    return text.lower() if config.lowercase else text


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, start: int, stop: int) -> None:
        self._tokenizer, self.start, self.stop = tokenizer, start, stop
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # A caption that spells out a special token stays text.

    @classmethod
    def learn(cls, captions: Iterable[str], size: int) -> "Vocabulary":
        """Byte-level BPE of at most `size` tokens, which can spell any text."""
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=size,
            min_frequency=2,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        tokenizer.train_from_iterator(captions, trainer)
        end = tokenizer.get_vocab()[END_OF_TEXT]
        return cls(tokenizer, end, end)

    @classmethod
    def from_json(cls, text: str) -> "Vocabulary":
        fields = json.loads(text)
        return cls(Tokenizer.from_str(json.dumps(fields["tokenizer"])), fields["start"], fields["stop"])

    def to_json(self) -> str:
        tokenizer = json.loads(self._tokenizer.to_str())
        return json.dumps({"start": self.start, "stop": self.stop, "tokenizer": tokenizer})

    def __reduce__(self) -> tuple[Any, ...]:
        # The tokenizer's own pickle forgets `encode_special_tokens`.
        return Vocabulary, (self._tokenizer, self.start, self.stop)

    def __len__(self) -> int:
        return self._tokenizer.get_vocab_size()

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def spell(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens))

    def encode_caption(self, caption: str, config: DataConfig) -> list[int]:
        """With start and stop. A caption that is cut loses its stop: it did not end there."""
        return [self.start, *self.encode(tidy(caption, config)), self.stop][: config.max_tokens]

    def decode_caption(self, tokens: Sequence[int]) -> str:
        return " ".join(self.spell([token for token in tokens if token != self.stop]).split())
