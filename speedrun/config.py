"""Read a flat dataclass of settings: its defaults, then each TOML file (--config) in turn, then flags."""

import argparse
import dataclasses
import difflib
import json
import math
import re
import sys
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from speedrun.errors import Refusal
from speedrun.paths import user_path

T = TypeVar("T")


def setting(
    default: T, description: str, *, least: float | None = None, most: float | None = None, below: float | None = None
) -> T:
    """A dataclass field with its --help text and its bounds. Plain fields work as well."""
    bounds = {"least": least, "most": most, "below": below}
    return dataclasses.field(default=default, metadata={"help": description, **bounds})


def read_settings(cls: type[T], argv: Sequence[str] | None = None) -> T:
    """Raises a Refusal for a setting that is unknown, of the wrong type or out of bounds."""
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    hints = get_type_hints(cls)
    flags = _read_flags(fields, sys.modules[cls.__module__].__doc__, argv)
    layers = [(path, _read_toml(path)) for path in flags.pop("config", []) if path]
    values = {}
    for origin, given in [*layers, ("the command line", flags)]:
        for name, value in given.items():
            if name not in fields:
                raise Refusal(f"unknown setting {name} in {origin}; {_suggestion(name, fields)}")
            values[name] = _convert(fields[name], hints[name], value, origin)
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise Refusal(f"{name} has no default; pass --{name}")
    return cls(**values)


def as_flags(values: Mapping[str, Any]) -> list[str]:
    """The flags from which read_settings gets these values."""
    return [f"--{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in values.items()]


def _read_flags(fields: dict[str, dataclasses.Field], about: str | None, argv: Sequence[str] | None) -> dict[str, Any]:
    """The flags that were given, as text, and under `config` the list of files."""
    parser = argparse.ArgumentParser(
        usage="%(prog)s [--config FILE] [--SETTING VALUE ...]",
        description=about,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        exit_on_error=False,
    )
    parser.add_argument(
        "--config", action="append", metavar="FILE", help="TOML file of settings; later files and flags override it"
    )
    for name, field in fields.items():
        default = "" if field.default is dataclasses.MISSING else f" (default: {field.default!r})"
        parser.add_argument(
            f"--{name}", metavar="VALUE", help=(field.metadata.get("help", "") + default).replace("%", "%%")
        )
    try:
        flags, rest = parser.parse_known_args(argv)
    except argparse.ArgumentError as error:
        raise Refusal(f"{error}; write --SETTING VALUE, with true or false for a switch") from None
    if rest and rest[0].startswith("-"):
        name = rest[0].lstrip("-").partition("=")[0]
        raise Refusal(f"unknown setting {name} in the command line; {_suggestion(name, fields)}")
    if rest:
        raise Refusal(f"unexpected argument {rest[0]}; quote a glob, and put --config before a file of settings")
    return vars(flags)


def _read_toml(path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(user_path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}; give --config a TOML file") from None
    except UnicodeDecodeError:
        raise Refusal(f"{path} is not UTF-8; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise Refusal(f'{path} is not TOML: {error}; write lines such as steps = 300 or out_dir = "runs/a"') from None


def _convert(field: dataclasses.Field, hint: Any, value: Any, origin: str) -> Any:
    problem = f"{field.name} is {value!r} in {origin}; it must be"
    try:
        result = _typed(value, hint)
    except (TypeError, ValueError):
        raise Refusal(f"{problem} {_describe(hint)}") from None
    if isinstance(result, float) and not math.isfinite(result):
        raise Refusal(f"{problem} {_describe(hint)}")
    if result is None:
        return None
    least, most, below = map(field.metadata.get, ("least", "most", "below"))
    if least is not None and result < least:
        raise Refusal(f"{problem} at least {least}")
    if most is not None and result > most:
        raise Refusal(f"{problem} at most {most}")
    if below is not None and result >= below:
        raise Refusal(f"{problem} below {below}")
    return result


def _typed(value: object, hint: Any) -> Any:
    """Text is read as the type asks. Any other value, which came from a file, must have the type already."""
    if hint is str and isinstance(value, str):
        return value  # never parsed, so that "{x}" or "null" stays text
    # Imported here, so that a program that makes its settings itself can do without them.
    import yaml
    from pydantic import TypeAdapter

    adapter = TypeAdapter(hint)
    if not isinstance(value, str):
        return adapter.validate_json(json.dumps(value), strict=True)  # in JSON, a list may stand for a tuple
    with suppress(ValueError):
        return adapter.validate_json(value, strict=True)  # as as_flags writes it
    if not value.lstrip().startswith(("[", "{")):
        return adapter.validate_python(value)  # such as False, .5 or dense
    try:
        return adapter.validate_python(yaml.load(value, yaml.BaseLoader))  # splits [a, b], and leaves the items as text
    except yaml.YAMLError as error:
        raise ValueError(value) from error


def _describe(hint: Any) -> str:
    plain = {int: "a whole number", float: "a number", bool: "true or false", str: "text in quotes", type(None): "null"}
    if hint in plain:
        return plain[hint]
    if get_origin(hint) is Literal:
        return " or ".join(map(str, get_args(hint)))
    if get_origin(hint) in (list, tuple):
        return f"a list in brackets, each item {_describe(get_args(hint)[0])}"
    return " or ".join(map(_describe, get_args(hint))) or re.sub(r"<class '(.*)'>", r"a \1", str(hint))


def _suggestion(name: str, fields: dict[str, dataclasses.Field]) -> str:
    close = difflib.get_close_matches(name.lower(), fields, n=1)
    return f"did you mean {close[0]}?" if close else "--help lists the settings"
