"""The script of docs/python.md, for timing: describe each image once, then match the pairs in a loop.

It runs as `python -m` with the arguments IMAGES PAIRS CONF DEVICE OPTIONS_JSON, and changes no process setting.
"""

import json
import sys
from functools import cache
from pathlib import Path

from gamma_hloc.matching.matcher import Matcher
from gamma_hloc.pairs.files import read_pairs


def match_pairs(image_directory: str, pairs_path: str, conf: str, device: str, options_json: str) -> None:
    matcher = Matcher(conf, device=device, **json.loads(options_json))
    describe = cache(lambda name: matcher.describe(Path(image_directory, name)))
    for name0, name1 in read_pairs(Path(pairs_path), Path(image_directory)):
        matcher.match(describe(name0), describe(name1))


if __name__ == "__main__":
    match_pairs(*sys.argv[1:])
