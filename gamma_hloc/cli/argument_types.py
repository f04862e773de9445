"""Converters for argparse's `type`."""

from argparse import ArgumentTypeError


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)
