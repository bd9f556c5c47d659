"""METEOR 1.5, by the jar inside pycocoevalcap.

That package's own wrapper has no timeout, and hangs when Java fails.
"""

import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import pycocoevalcap.meteor.meteor

JAR = Path(pycocoevalcap.meteor.meteor.__file__).with_name("meteor-1.5.jar")
# Under a locale with decimal commas, the jar cannot read its own numbers.
JAVA_OPTIONS = ["-Xmx2G", "-Duser.language=en", "-Duser.country=US", "-Dfile.encoding=UTF-8"]
JAVA_REMEDY = "Install Java (on Debian or Ubuntu: `apt install default-jre-headless`)"


def obstacle() -> str | None:
    if shutil.which("java") is None:
        return f"METEOR needs Java, and `java` is not on the PATH. {JAVA_REMEDY}"
    if subprocess.run(["java", "-version"], capture_output=True, check=False).returncode:
        return f"METEOR needs Java, and `java -version` fails. {JAVA_REMEDY}"
    return None


def score(candidates: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    with TemporaryDirectory() as folder:
        files = Path(folder, "candidates"), Path(folder, "references")
        for file, texts in zip(files, (candidates, references), strict=True):
            file.write_text("".join(" ".join(text.split()) + "\n" for text in texts), encoding="utf-8")
        result = subprocess.run(
            ["java", *JAVA_OPTIONS, "-jar", JAR, *files, "-l", "en", "-norm"],
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=600 + len(candidates) / 20,
            check=False,
        )
    if not (final := re.search(r"^Final score:\s+(\S+)", result.stdout, re.MULTILINE)):
        raise ValueError(f"Java ended with status {result.returncode}: {result.stderr.strip()[:300]}")
    return {"meteor": float(final[1])}
