"""Line-based text inputs: pairs files, query lists and poses files."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from gamma_hloc.io.files import read_text
from gamma_hloc.utils.errors import InputError

MAX_LINES = 10_000_000


def read_content_lines(path: Path, kind: str) -> Iterator[tuple[int, str]]:
    """Yield line numbers and lines, without blank lines, comments and a spreadsheet's empty cells."""
    text = read_text(path, kind)
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{kind} {path} is longer than the limit of {MAX_LINES:,} lines")
    for line_number, line in enumerate(text.splitlines(), 1):
        line = re.sub(r"(^|\s)#(\s.*|$)", "", line).strip().strip(",;\x1a").strip()
        if line:
            yield line_number, line


def resolve_image_name(text: str, exists: Callable[[str], bool]) -> str | None:
    """Return the image name that `text` denotes, allowing for quotes, backslashes, `./` and either Unicode form."""
    name = PurePosixPath(text.strip("\"'").replace("\\", "/")).as_posix()
    return next(filter(exists, (name, text, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))), None)
