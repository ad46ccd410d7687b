"""Settings. From weakest to strongest: defaults, stepwatch.toml, the environment, flags and arguments.

A later folder's stepwatch.toml beats an earlier one's, and an argument beats a flag, but neither can loosen `capture`.
"""

from __future__ import annotations

import codecs
import json
import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta, Struct

from stepwatch.errors import StepwatchError, suggestion
from stepwatch.home.paths import Home, is_switched_on
from stepwatch.schema.records import Tuning
from stepwatch.system import startup
from stepwatch.text import sample_list

CONFIG_FILE = "stepwatch.toml"
OnFault = Literal["report", "stop", "skip", "recover"]
Capture = Literal["full", "indices", "none"]


class Settings(Struct, frozen=True, kw_only=True):
    name: str | None = None
    project: str | None = None
    owner: str | None = None
    on_fault: OnFault = "report"
    capture: Capture = "full"
    webhook: str | None = None
    sync: bool = True
    batch_memory_mb: Annotated[float, Meta(ge=0, le=1e9)] = 256
    max_weights_mb: Annotated[float, Meta(ge=0, le=1e9)] = 2048
    rollback_memory_mb: Annotated[float, Meta(ge=0, le=1e9)] = 2048
    diagnosis_seconds: Annotated[float, Meta(ge=0)] = 30
    max_skips_in_a_row: Annotated[int, Meta(ge=1)] = 10
    valid: dict[str, tuple[float, float]] = {}
    rules: dict[str, Tuning] = {}
    exclude: tuple[str, ...] = ()
    """Each is a list of indices, as in "12,57", or a file's absolute path."""


Megabytes = Annotated[float, Meta(gt=0, le=1e9)]


class Choices(Struct):
    """What `stepwatch run` hands to its script. Each source keeps its rank, and no default is among them."""

    files: dict[str, Any] = {}
    flags: dict[str, Any] = {}
    default_name: str | None = None

    def settings(self, **given: object) -> Settings:
        """With the environment, and the arguments in `given`, where None means that one was not given."""
        texts = {key: text for key in _TYPES if (text := os.environ.get(_variable(key)))}
        variables = {key: _checked(key, text, _variable(key)) for key, text in texts.items()}
        explicit = _merged_as_equals(self.flags, _given(given))
        files = _merged({"name": self.default_name}, self.files)
        return Settings(**_merged(_merged(files, variables), explicit))

    def as_environment(self, default_name: str) -> dict[str, str]:
        """The webhook is a secret, and stays in the run's launch file."""
        files, flags = ({key: each[key] for key in each.keys() - {"webhook"}} for each in (self.files, self.flags))
        # The standard encoder keeps infinite ranges, and names that are not valid Unicode.
        return {_CHOICES: json.dumps([files, flags, default_name])}


class Limits(Struct, frozen=True, kw_only=True):
    """How much disk a home may take. They belong to the home, not to one run."""

    history_mb: Megabytes = 2048
    snapshots_mb: Megabytes = 10240
    spool_mb: Megabytes = 512


_TYPES = {field.name: field.type for field in msgspec.structs.fields(Settings)}
WEBHOOK_IGNORED = (
    "stepwatch: a daemon with another data directory ignores this webhook; use `stepwatch daemon --webhook` there"
)
_TABLES = ("valid", "rules")
_CHOICES = "STEPWATCH_CHOICES"


def disabled() -> bool:
    return is_switched_on("STEPWATCH_DISABLED")


def load_settings(**given: object) -> Settings:
    """Merge every source. A value of None in `given` means that it was not given."""
    return load_choices().settings(**given)


def load_choices(**flags: object) -> Choices:
    """What this process was handed, with its own folders' files and its own flags."""
    handed = _handed_choices()
    files = handed.files
    for folder in filter(None, (startup.folder, Path())):
        path = folder / CONFIG_FILE
        values = {key: _checked(key, value, f"{path}: {key}") for key, value in read_toml(path).items()}
        files = _merged_as_equals(files, values)
    return Choices(files, _merged_as_equals(handed.flags, _given(flags)), handed.default_name)


def load_limits(home: Home) -> Limits:
    names, values = list(Limits.__struct_fields__), {}
    given = [(key, value, f"{home.limits}: {key}") for key, value in read_toml(home.limits).items()]
    given += [(key, text, _variable(key)) for key in names if (text := os.environ.get(_variable(key)))]
    for key, value, where in given:
        if key not in names:
            raise StepwatchError(f"{where} is not a limit; {suggestion(key, names)}")
        try:
            values[key] = msgspec.convert(value, Megabytes, strict=False)
        except msgspec.ValidationError:
            raise StepwatchError(f"{where} must be a number of megabytes above 0, not {value!r}") from None
    return Limits(**values)


def changed(settings: Settings, **given: object) -> Settings:
    """With the arguments of a later `watch()`."""
    values = _given(given)
    if "capture" in values:
        values["capture"] = _merged_as_equals(_handed_choices().flags, values)["capture"]
    return Settings(**_merged(msgspec.structs.asdict(settings), values))


def check_url(url: str, what: str) -> str:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        usable = False
    if not usable or any(character.isspace() for character in url):
        # The URL is left out of the message: it is usually a credential.
        raise StepwatchError(f"{what} must be a URL that starts with http:// or https://")
    return url


def _handed_choices() -> Choices:
    try:
        *sources, default_name = json.loads(os.environ.get(_CHOICES) or "[{}, {}, null]")
        files, flags = map(_given, sources)
    except (ValueError, TypeError, AttributeError):
        raise StepwatchError(f"{_CHOICES} is not as `stepwatch run` set it") from None
    return Choices(files, flags, default_name)


def _given(given: dict[str, object]) -> dict[str, Any]:
    return {key: _checked(key, value, key) for key, value in given.items() if value is not None}


def _merged(weaker: dict[str, Any], stronger: dict[str, Any]) -> dict[str, Any]:
    return (
        weaker | stronger | {key: weaker[key] | stronger[key] for key in _TABLES if key in weaker and key in stronger}
    )


def _merged_as_equals(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Of two sources of one rank the later holds, unless it would save data that the earlier declares private."""
    merged = _merged(earlier, later)
    if "capture" in earlier:
        merged["capture"] = max(earlier["capture"], merged["capture"], key=get_args(Capture).index)
    return merged


def _variable(key: str) -> str:
    return f"STEPWATCH_{key.upper()}"


def _checked(key: str, value: object, where: str) -> Any:
    if key not in _TYPES:
        raise StepwatchError(f"{where} is not a setting; {suggestion(key, list(_TYPES))}")
    if key in _TABLES:
        return _checked_table(key, value, where)
    if key == "exclude":
        return _checked_exclusions(value, where)
    kind = _TYPES[key]
    if key == "webhook":
        return check_url(str(value), where)
    if key in ("name", "project", "owner") and isinstance(value, str):
        return value
    if get_origin(kind) is Literal and value not in get_args(kind):
        raise StepwatchError(f"{where} must be one of {', '.join(get_args(kind))}, not {value!r}")
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise StepwatchError(f"{where} cannot be {value!r}: {error}") from None


def _checked_exclusions(value: object, where: str) -> tuple[str, ...]:
    given: list[Any] = [value] if isinstance(value, str | os.PathLike) or not isinstance(value, Iterable) else [*value]
    files = [str(each) for each in given if isinstance(each, str | os.PathLike)]
    try:
        indices = [operator.index(each) for each in given if not isinstance(each, str | os.PathLike)]
    except TypeError:
        indices = [-1]
    if min(indices, default=0) < 0 or any(isinstance(each, bool) for each in given):
        raise StepwatchError(f"{where} must be indices from 0, as in [12, 57], or a file's name")
    return tuple(map(sample_list.source_of, filter(None, [*files, ",".join(map(str, indices))])))


def _checked_table(key: str, value: object, where: str) -> dict[str, Any]:
    """A table in the file; NAME=VALUE,NAME=VALUE in a flag or a variable."""
    form = "field=low..high" if key == "valid" else "rule=off, or rule=N (0.1 to 1000), where 2 is half as sensitive"
    if key == "valid" and isinstance(value, Mapping):
        value = dict(_ranges(value, where))
    try:
        if isinstance(value, str):
            pairs = (entry.rsplit("=", 1) for entry in value.split(",") if entry)
            value = {name.strip(): text.split("..") if key == "valid" else text.strip() for name, text in pairs}
            value = {
                name: v if v == "off" else [*map(float, v)] if key == "valid" else float(str(v))
                for name, v in value.items()
            }
        table: dict[str, Any] = msgspec.convert(value, _TYPES[key])
    except ValueError:
        raise StepwatchError(f"{where} must be written as {form}") from None
    if key == "valid" and (backwards := [name for name, (low, high) in table.items() if not low <= high]):
        raise StepwatchError(f"{where}: the range of {backwards[0]} must give its lower end first")
    if key == "rules" and table:
        from stepwatch.rules.registry import explanations

        names = [rule.name for rule in explanations()]
        if unknown := [name for name in table if name not in names]:
            raise StepwatchError(f"{where}: {unknown[0]} is not a rule; {suggestion(unknown[0], names)}")
    return table


def _ranges(table: Mapping[str, object], where: str, prefix: str = "") -> Iterator[tuple[str, object]]:
    """TOML reads `targets.boxes = [0, 1]` as a table in a table."""
    for name, bounds in table.items():
        if isinstance(bounds, Mapping):
            yield from _ranges(bounds, where, f"{prefix}{name}.")
        elif isinstance(bounds, list | tuple) and len(bounds) == 2:
            yield f"{prefix}{name}", bounds
        elif name in _TYPES:
            raise StepwatchError(f"{where} holds the setting {name}; move that line above [valid]")
        else:
            raise StepwatchError(f"{where}: write the range of {prefix}{name} as two numbers, such as [0, 1]")


def read_toml(path: Path) -> dict[str, object]:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise StepwatchError(f"cannot read {path}: {error.strerror}") from None
    # Notepad adds a byte order mark, and PowerShell's `>` writes UTF-16.
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return msgspec.toml.decode(data.decode(encoding), type=dict[str, object])
    except UnicodeDecodeError:
        raise StepwatchError(f"{path} is not UTF-8; save it again with that encoding") from None
    except msgspec.DecodeError as error:
        raise StepwatchError(f"{path} is not valid TOML: {error}") from None
