"""Writes that a crash cannot leave half done."""

import os
from pathlib import Path

PARTIAL = ".partial"


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: Path, content: str | bytes) -> None:
    draft = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL}")
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        flush_to_disk(draft)
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None
