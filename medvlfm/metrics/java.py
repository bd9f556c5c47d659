"""Runs the jars inside pycocoevalcap.

That package's own wrappers write into its folder, have no timeout, and hang when Java fails.
"""

import shutil
import subprocess
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from medvlfm.errors import UserError

OPTIONS = [
    "-Xmx2G",
    "-XX:+UseSerialGC",  # The default collector's threads would take cores from the neural metrics.
    "-XX:-UsePerfData",
    # Under a locale with decimal commas, METEOR cannot read its own numbers.
    "-Duser.language=en",
    "-Duser.country=US",
    *(f"-D{stream}.encoding=UTF-8" for stream in ("file", "stdout", "sun.stdout")),
]
MOST_TEXTS_OF_A_SHORT_RUN = 1000
REMEDY = "Install Java (on Debian or Ubuntu: `apt install default-jre-headless`)"


def packaged(name: str) -> Path:
    return Path(str(files("pycocoevalcap") / name))


def check(user: str) -> None:
    if shutil.which("java") is None:
        raise UserError(f"{user} needs Java, and `java` is not on the PATH. {REMEDY}.")
    if subprocess.run(["java", "-version"], capture_output=True, check=False).returncode:
        raise UserError(f"{user} needs Java, and `java -version` fails. {REMEDY}.")


def as_lines(texts: Sequence[str]) -> bytes:
    """Any kind of line break inside a text would move all later ones to another ID."""
    return "".join(" ".join(text.split()) + "\n" for text in texts).encode()


def run(jar: Path, arguments: Sequence[str | Path], count: int, stdin: bytes = b"") -> list[str]:
    """The lines that it prints for `count` texts."""
    seconds = 600 + count / 20
    # The optimising compiler would use more time than it saves.
    quick = ["-XX:TieredStopAtLevel=1"] if count <= MOST_TEXTS_OF_A_SHORT_RUN else []
    try:
        result = subprocess.run(
            ["java", *OPTIONS, *quick, "-cp", jar, *arguments],
            input=stdin,
            capture_output=True,
            timeout=seconds,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"{jar.name} did not finish in {seconds:.0f} s. Look for a huge caption.") from None
    if result.returncode:
        cause = result.stderr.decode(errors="replace").strip()[:300]
        raise UserError(f"{jar.name} ended with status {result.returncode} ({cause}). Check `java`.")
    return result.stdout.decode().split("\n")[:-1]


def transform(jar: Path, arguments: Sequence[str], texts: Sequence[str]) -> list[str]:
    """Runs a program that prints one line for each line that it reads."""
    lines = run(jar, arguments, len(texts), as_lines(texts))
    if len(lines) != len(texts):
        raise UserError(f"{jar.name} gave {len(lines):,} lines for {len(texts):,} captions. Check `java`.")
    return lines
