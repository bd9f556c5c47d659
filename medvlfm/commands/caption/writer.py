"""Writes rows as they are captioned, and continues an unfinished file."""

import shutil
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from medvlfm.commands.output import count_of_outputs
from medvlfm.data.sample import Sample
from medvlfm.distributed.process_group import Ranks
from medvlfm.errors import UserError
from medvlfm.inference.captioner import Captioner
from medvlfm.inference.journal import Journal, journal_folder, locked_journal
from medvlfm.inference.outputs import Caption, as_table
from medvlfm.inference.predict import caption_samples
from medvlfm.utils.atomic import atomic_write
from medvlfm.utils.cache import digest
from medvlfm.utils.console import log


@dataclass(frozen=True)
class CaptionWriter:
    """Both ways of writing return a message for each unreadable image."""

    captioner: Captioner
    samples: Sequence[Sample]
    details: bool
    ranks: Ranks

    def to_standard_output(self) -> list[str]:
        def show(captions: Mapping[int, Caption], header: bool = False) -> None:
            if self.ranks.is_main:
                sys.stdout.buffer.write(self._table(captions, header))
                sys.stdout.flush()

        show({}, header=True)
        if self.ranks.world_size == 1:  # Several ranks do not finish their captions in order.
            return self._caption({}, show)[1]
        captions, errors = self._caption({}, lambda _: None)
        show(captions)
        return errors

    def to_file(self, out: Path, identity: str) -> list[str]:
        def keep(made: dict[int, Caption]) -> None:
            journal.add(made)
            if self.ranks.is_main:
                with out.open("ab") as file:
                    file.write(self._table(made, header=False))

        refusal = f"Another command is writing {out}. Wait for it, or choose another --out."
        with locked_journal(journal_folder(out), refusal, self.ranks):
            journal = self._open_journal(out, identity)
            self.ranks.on_main(lambda: atomic_write(out, self._table(journal.captions)))
            captions, errors = self._caption(journal.captions, keep)
            self.ranks.on_main(lambda: _finish(out, self._table(captions) if captions else None))
        self.ranks.on_main(lambda: shutil.rmtree(journal_folder(out)))  # NFS would keep an open lock.
        if captions:
            labels = self.captioner.recipe.predicts_labels
            log(f"Wrote {count_of_outputs(len(captions), labels=labels)} to {out}.")
        return errors

    def _caption(
        self, known: Mapping[int, Caption], on_batch: Callable[[dict[int, Caption]], None]
    ) -> tuple[dict[int, Caption], list[str]]:
        captions, errors = caption_samples(
            self.captioner, self.samples, self.ranks, details=self.details, known=known, on_batch=on_batch
        )
        return captions, list(errors.values())

    def _table(self, captions: Mapping[int, Caption], header: bool = True) -> bytes:
        return self._named_table(((self.samples[at].id, made) for at, made in captions.items()), header)

    def _named_table(self, captions: Iterable[tuple[str, Caption]], header: bool = True) -> bytes:
        return as_table(captions, self.details, header=header, labels=self.captioner.recipe.predicts_labels)

    def _open_journal(self, out: Path, identity: str) -> Journal:
        folder, mark = journal_folder(out), f"@{identity[:16]}"
        # Another machine's disk may still hold another job's journal.
        keys = self.ranks.on_main(lambda: [f"{s.id} {_stamp(s)}{mark}" for s in self.samples])
        journal = Journal(folder, keys, self.ranks)
        own = [(key.rpartition(" ")[0], made) for key, made in journal.stored.items() if key.endswith(mark)]

        def check() -> None:
            if not out.exists():
                return
            known = set(self._named_table(own).split(b"\n"))
            *whole, last = out.read_bytes().split(b"\n")  # A killed job may leave half a line.
            if not (known.issuperset(whole) and any(line.startswith(last) for line in known)):
                raise UserError(
                    f"{out} was begun with another model or settings, or has been edited. "
                    "Repeat the first command, or choose another --out."
                )
            if {name for name, _ in own} - {sample.id for sample in self.samples}:
                raise UserError(f"{out} was begun on other images. Name those too, or choose another --out.")

        self.ranks.on_main(check)
        if journal.captions:
            log(f"{len(journal.captions):,} of them are already in {out}.")
        return journal


def _stamp(sample: Sample) -> str:
    return digest([sample.prompt, *(image.stamp() for image in sample.images)])[:16]


def _finish(out: Path, table: bytes | None) -> None:
    if table is None:
        out.unlink()
    else:
        atomic_write(out, table)
