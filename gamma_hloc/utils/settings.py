"""Updates of frozen configuration dataclasses from plain data, with checks of names and types."""

import dataclasses
import difflib
import os
import tomllib
import types
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from gamma_hloc.utils.errors import InputError

T = TypeVar("T")


def make_unknown_name_error(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Return the error for a name that is not in `known`, with the closest match as a suggestion."""
    known = sorted(known)
    closest = difflib.get_close_matches(str(name), known, n=1)
    hint = f"did you mean {closest[0]!r}?" if closest else f"choose from {', '.join(known)}"
    return InputError(f"unknown {kind} {name!r}; {hint}")


def require(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(message)


def parse_assignment(line: str) -> dict[str, Any]:
    """Parse `a.b=1` as {"a": {"b": 1}}. A value that is not valid TOML is a string."""
    name, separator, text = (part.strip() for part in line.partition("="))
    require(bool(separator), f"expected OPTION=VALUE, got {line!r}")
    try:
        value = tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text
    for key in reversed(name.split(".")):
        value = {key: value}
    return value


def update_config(config: T, overrides: Mapping[str, Any], prefix: str = "") -> T:
    """Return a copy of a dataclass with `overrides` applied. Nested mappings update nested dataclasses."""
    hints = get_type_hints(type(config))
    values: dict[str, Any] = {}
    for name, value in overrides.items():
        if name not in hints:
            raise make_unknown_name_error("option", prefix + name, (prefix + known for known in hints))
        current = getattr(config, name)
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if dataclasses.is_dataclass(current) and isinstance(value, Mapping):
            values[name] = update_config(current, value, f"{prefix}{name}.")
        elif _matches_type(value, hints[name]):
            values[name] = tuple(value) if isinstance(value, list) else value
        else:
            expected = hints[name].__name__ if isinstance(hints[name], type) else hints[name]
            raise InputError(f"option {prefix + name!r} must be {expected}, got {value!r}".replace("typing.", ""))
    return dataclasses.replace(config, **values)  # type: ignore[type-var]


def _matches_type(value: Any, hint: Any) -> bool:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return value in arguments
    if origin in (Union, types.UnionType):
        return any(_matches_type(value, option) for option in arguments)
    if origin is tuple:
        return isinstance(value, list | tuple) and all(_matches_type(item, arguments[0]) for item in value)
    if isinstance(value, bool):
        return hint is bool
    return isinstance(value, (int, float) if hint is float else hint)
