"""Reading and writing pairs files."""

import functools
import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path

from gamma_hloc.io.files import write_text
from gamma_hloc.io.text import read_content_lines, resolve_image_name
from gamma_hloc.pairs.generation import check_pair_count, deduplicate_pairs
from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.types import Pair

_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")
_MAX_SEPARATORS = 64  # in one line


def read_pairs(path: Path, image_directory: Path) -> list[Pair]:
    """Read two names a line. Names may contain spaces: a line is split where both parts name existing images."""
    if not image_directory.is_dir():
        raise InputError(f"image directory {image_directory} does not exist")

    @functools.cache
    def resolve(text: str) -> str | None:
        return resolve_image_name(text, lambda name: os.path.isfile(image_directory / name))

    pairs = []
    for line_number, line in read_content_lines(path, "pairs file"):
        separators = itertools.islice(_SEPARATOR.finditer(line), _MAX_SEPARATORS)
        splits = [(line[: separator.start()], line[separator.end() :]) for separator in separators]
        candidates = [
            (name0, name1) for left, right in splits if (name0 := resolve(left)) and (name1 := resolve(right))
        ]
        if len(candidates) == 1:
            pairs.append(candidates[0])
            check_pair_count(len(pairs))
        elif not line.startswith("#"):
            missing = [part for split in splits for part in split if not resolve(part)]
            cause = (
                f"image {missing[0]} is not in {image_directory}"
                if len(splits) == 1
                else f"{line[:200]!r} is not two names of images in {image_directory}"
            )
            raise InputError(f"{path}, line {line_number}: {cause}")
    if not (pairs := deduplicate_pairs(pairs)):
        raise InputError(f"pairs file {path} names no pair of two different images")
    return pairs


def format_pairs(pairs: Iterable[Pair]) -> str:
    return "".join(f"{name0} {name1}\n" for name0, name1 in pairs)


def write_pairs(path: Path, pairs: Iterable[Pair]) -> None:
    write_text(path, format_pairs(pairs))
