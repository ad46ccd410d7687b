"""The settings that the script was given or has chosen: its arguments, and its parsed and global configuration."""

from __future__ import annotations

import argparse
import math
import re
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from stepwatch.probe.config.values import flatten, members
from stepwatch.probe.runtime.patches import Patches
from stepwatch.schema.records import Config, Setting
from stepwatch.text import redaction

_HOLDS_SETTINGS = re.compile(r"(\w+_)?(args|opts?|cfg|conf|config|hps?|h?params|hyperparam\w*|settings)", re.I)
_OPTION = re.compile(r"(?:--?|\+{1,2})?([A-Za-z_][\w.-]*)(?:=(.*))?", re.S)
_NUMBER = re.compile(r"-?(\d{1,18}(?P<fraction>\.\d*)?|(?P<point>\.\d+))(?P<exponent>e[-+]?\d{1,2})?", re.I)


class _OfThisThread(threading.local):
    def __init__(self) -> None:
        self.groups: dict[str, Config] = {}
        self.trial_began = math.inf


class ScriptSettings:
    def __init__(self) -> None:
        self._groups: dict[str, Config] = {}
        # Each thread of a sweep has a trial of its own.
        self._own = _OfThisThread()

    def follow(self, patches: Patches) -> None:
        patches.after(argparse.ArgumentParser, "parse_known_args", self._parsed)

    def note(self, group: str, values: object) -> None:
        """They take the place of that group's earlier ones."""
        own, config = self._own, flatten(group, values)
        # Optuna tells a trial's parameters one by one, some perhaps after its training.
        if group == "hydra" or config.get("trial.number") not in (None, own.groups.get(group, {}).get("trial.number")):
            own.trial_began = min(own.trial_began, time.time())
        elif group == "trial" and not config:
            own.trial_began = math.inf
        self._groups[group] = own.groups[group] = config

    def take_start_of_trial(self) -> float:
        """When a sweep began its first trial since this was last asked; infinite if it has begun none."""
        began, self._own.trial_began = self._own.trial_began, math.inf
        return began

    def of_a_sweep(self) -> Config:
        """Those that a sweep sets. When they change, a new trial begins."""
        groups = self._groups | self._own.groups
        return groups.get("hydra", {}) | groups.get("trial", {})

    def read(self, arguments: Sequence[str]) -> Config:
        groups = self._groups | self._own.groups
        config = {} if groups.keys() & {"args", "hydra"} else flatten("args", _of_click() or _options(arguments))
        for values in groups.values():
            config |= values
        return config | _globals(config)

    def _parsed(self, result: tuple[object, list[str]], *args: object, **kwargs: object) -> None:
        values = members(result[0])
        if values and "hydra_help" not in values:
            self._groups["args"] = self._groups.get("args", {}) | flatten("args", values)


def _of_click() -> dict[str, object]:
    """The parameters of the command that is running, with those of its groups. Typer has a copy of click."""
    modules = filter(None, map(sys.modules.get, ("click.globals", "typer._click.globals")))
    context = next(filter(None, (module.get_current_context(silent=True) for module in modules)), None)
    parameters: dict[str, object] = {}
    while context:
        own = {name: value for name, value in context.params.items() if _is_in_plain_sight(context, name)}
        parameters, context = own | parameters, context.parent
    return parameters


def _is_in_plain_sight(context: Any, name: str) -> bool:
    """A text from a prompt or a variable may be a secret, whatever its name. Click 7 does not say where one is from."""
    source = context.get_parameter_source(name) if hasattr(context, "get_parameter_source") else None
    return getattr(source, "name", None) in ("COMMANDLINE", "DEFAULT") or type(context.params[name]) in (bool, float)


def _options(arguments: Sequence[str]) -> dict[str, Setting]:
    """Where we saw no parser: `--name value`, `--name=value`, `name=value` and `--switch`."""
    options: dict[str, Setting] = {}
    for word, following in zip(arguments, [*arguments[1:], None], strict=False):
        if not (match := _OPTION.fullmatch(word)) or (match[2] is None and not word.startswith("-")):
            continue
        has_value = following is not None and (not following.startswith("-") or _NUMBER.fullmatch(following))
        text = match[2] if match[2] is not None else following if has_value else None
        options[match[1].replace("-", "_")] = True if text is None else _typed(text)
    return options


def _typed(text: str) -> Setting:
    match = _NUMBER.fullmatch(text)
    return text if not match else float(text) if match["fraction"] or match["point"] or match["exponent"] else int(text)


def _globals(known: Config) -> Config:
    """The main module's numeric constants, such as `EPOCHS`, and its containers with names such as `config`."""
    config: Config = {}
    for name, value in [*getattr(sys.modules.get("__main__"), "__dict__", {}).items()]:
        if type(name) is not str or name.startswith("_"):
            continue
        if name.isupper() and type(value) in (bool, int, float):
            # One such as `START = time.time()` is no setting.
            is_a_time = time.time() - 86400 < value <= time.time()
            if not is_a_time and redaction.harmless_variables({name: str(value)}, "", ()):
                config |= flatten(f"script.{name}", value)
        elif _HOLDS_SETTINGS.fullmatch(name) and (values := _settings_in(value)):
            # It may be what a parser or a trainer has shown us already.
            is_known = any(flatten(group, values).items() <= known.items() for group in ("args", "trainer", "hydra"))
            group = "args" if isinstance(value, argparse.Namespace) else f"script.{name}"
            config |= {} if is_known or type(value).__name__.endswith("TrainingArguments") else flatten(group, values)
    return config


def _settings_in(value: object) -> dict[str, object] | None:
    """Many scripts keep their settings as the attributes of a class of their own."""
    kind = value if type(value) is type else type(value)
    if (found := members(value)) is not None or getattr(kind, "__module__", None) != "__main__":
        return found
    attributes = {**vars(kind), **getattr(value, "__dict__", {})}
    return {name: v for name, v in attributes.items() if not (name.startswith("_") or hasattr(type(v), "__get__"))}
