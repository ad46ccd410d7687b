"""Takes the secrets out of a script's arguments, environment, source and messages, so that they are never stored.

An argument that is hidden by mistake changes what a replay runs, so `--max-tokens 512` and `--key image` must stay.
A replay has an environment of its own, so a variable is kept only if its value is known to be harmless.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from stepwatch.text import secret_entries
from stepwatch.text.secret_patterns import (
    MAY_NAME_A_SECRET,
    RANDOM_LOOKING,
    SHAPES,
    SHORTEST_SCRUBBED,
    SWITCH,
    Span,
    find_spans,
    is_secret,
    is_secret_setting,
    merged,
    names_a_secret,
    snake_case,
)

PLACEHOLDER = "REDACTED"
_ASSIGNMENT = re.compile(r"([-+]{0,2}[A-Za-z_][\w.-]*)=(.*)", re.S)
# A quoted value that its name does not stand right before: a default, or one after an annotation or a line break.
_FURTHER_ON = re.compile(
    r"""(?:\(\s*(?:["']-\w["'],\s*)?["']([\w.-]{2,80})["']\s*(?:,|\)\s*or|,[^()]{,200}?default\s*=)"""
    r"""|\b(\w{2,80})\s*(?::[\w\[\] |.]{1,60})?=\s*\(?)"""
    r"""\s*[rbf]?(?:\"\"\"([^"]+)|"(?!-)([^"\n]+)"|'(?!-)([^'\n]+)')"""
)
# Letters and digits in turns, as in a key. One in a path is a hash.
_KEY_LIKE = re.compile(r"(?<![\w/\\.])(?=(?:[A-Za-z]*\d+[A-Za-z]){3})[A-Za-z0-9]{24,}(?![\w/\\(])")
_NAMES_A_HASH = re.compile(r"""(revision|commit|sha\d*|md5|hash|checksum)["']? *[=:]""", re.I)
_OPTION_WITH_A_LETTER = re.compile(r"""["'](-\w|--[\w-]+)["'],\s*["'](-\w|--[\w-]+)["']""")
# Each trial of a sweep asks about the same files.
_options_with_a_letter = functools.lru_cache(maxsize=1024)(_OPTION_WITH_A_LETTER.findall)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----(.*?)-----END", re.S)
_URL = re.compile(r"https?://[^\s'\"]+")

# Too weak to hide an argument, but enough to distrust a number.
_MAY_BE_SECRET = re.compile(r"(key|pass|pwd?|pin|otp|code|cv[cv]|ssn|salt|session|card|account|secrets|creds?|login)$")
# No longer than a 32-bit seed: a longer one may be a card's or an account's number.
_NUMBER = re.compile(r"[-+]?(\d{1,10}(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.I)
_LIBRARY_SETTING = re.compile(
    r"(PYTORCH|TORCH(INDUCTOR|DYNAMO)?|CUDA|CUBLAS|CUDNN|NCCL|GLOO|HIP|ROCR|MIOPEN|TRITON|XLA|OMP|MKL|KMP|OPENBLAS"
    r"|ONEDNN|ATEN|ACCELERATE|FSDP|PL)_\w+|LANG|TZ|MPLBACKEND|PYTHON(IOENCODING|WARNINGS|PATH)|PATH|LD_LIBRARY_PATH"
    # Not every LC_ variable: SSH passes them on, so people put other things in them.
    r"|LC_(ALL|COLLATE|CTYPE|MESSAGES|MONETARY|NUMERIC|TIME)"
)
_GPU_IDS = re.compile(r"((GPU|MIG)-[0-9a-f-]+,?)+")


class Redacted(NamedTuple):
    words: list[str]
    secrets: list[str]


def redact(words: Sequence[str], environment: Mapping[str, str] | None = None) -> Redacted:
    """The command with a placeholder for each secret, also one that a shell has copied from the environment."""
    result, known = Redacted([], []), _secret_values(environment or {})
    for before, word in zip(("", *words), words, strict=False):
        assignment = _ASSIGNMENT.fullmatch(word)
        if before.startswith("-") and "=" not in before and not word.startswith("--") and is_secret(before, word):
            spans = [(0, len(word))]
        elif assignment and is_secret(*assignment.groups()):
            spans = [assignment.span(2)]
        else:
            spans = find_spans(word, () if _is_absolute_path(word) else known)
        result.secrets.extend(word[start:end] for start, end in spans)
        result.words.append(_without(word, spans))
    return result


def behind_short_options(words: Sequence[str], sources: Iterable[str]) -> list[str]:
    """The secrets in a command that only the script shows to be such, as `-p VALUE` after `"-p", "--password"`."""
    pairs = (sorted(pair, key=len) for text in sources for pair in _options_with_a_letter(text))
    return [
        value
        for short, long in pairs
        for word, following in zip(words, [*words[1:], ""], strict=False)
        if len(short) == 2 and word.startswith(short) and is_secret(long, value := word[2:].lstrip("=") or following)
    ]


def without_words(words: Sequence[str], secrets: Sequence[str]) -> list[str]:
    """A command without the `secrets` that are the values of its options, as in `-p VALUE` or `--db=VALUE`."""
    return [_without_value(word, secrets) for word in words]


def _without_value(word: str, secrets: Sequence[str]) -> str:
    options = (re.match(pattern, word) for pattern in ("", r"-[^=]*=", r"-\w"))
    return next((option[0] + PLACEHOLDER for option in options if option and word[option.end() :] in secrets), word)


def mask_source(line: str, webhook: str | None) -> str:
    """A line of code without the run's webhook, or any other secret that is written out in it."""
    line = line.replace(webhook, PLACEHOLDER) if webhook else line
    line = _URL.sub(PLACEHOLDER, line) if "hook" in line.lower() else line
    return _without_keys(_without(line, find_spans(line, _own_secrets(), only_quoted=True)))


def mask_file(text: str, secrets: Sequence[str], *, is_code: bool) -> str:
    """Nothing reads a stored file but people, so it also loses whatever only looks like a key."""
    in_blocks = () if is_code else secret_entries.in_blocks(text)
    text = _without(text, merged([*in_blocks, *secret_entries.in_brackets(text, is_code=is_code)]))
    return "\n".join(map(_without_keys, mask_text(text, secrets, is_code=is_code).split("\n")))


def _without_keys(line: str) -> str:
    return line if _NAMES_A_HASH.search(line) else _KEY_LIKE.sub(PLACEHOLDER, line)


def mask_text(text: str, secrets: Sequence[str], *, is_code: bool) -> str:
    """Without `secrets` or any other that is written out in it. In code, only a quoted value is one."""
    known = [secret for secret in secrets if len(secret) >= SHORTEST_SCRUBBED and secret in text]
    known += [line.strip(" \"'") for key in _PRIVATE_KEY.findall(text) for line in key.split("\n") if len(line) > 16]
    for match in reversed([*_FURTHER_ON.finditer(text)]):
        name, (start, end) = match[1] or match[2], match.span(match.lastindex or 0)
        if is_secret(name, text[start:end]):
            text = _without(text, [(start, end)])
    lines = text.split("\n")
    for number, line in enumerate(lines):
        # Searching every line in full would take a second for each megabyte.
        if MAY_NAME_A_SECRET.search(line) or SHAPES.search(line) or any(secret in line for secret in known):
            line = _URL.sub(PLACEHOLDER, line) if "hook" in line.lower() else line
            lines[number] = _without(
                line, find_spans(line, known, only_quoted=is_code and not line.lstrip().startswith("#"))
            )
    return "\n".join(lines)


def mask_settings(settings: Mapping[str, Any], known: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Settings with dotted names, without their secrets. With them come all the secrets known to this process."""
    hidden = {
        name: str(value)
        for name, value in settings.items()
        if any(is_secret_setting(part, str(value)) for part in itertools.accumulate(name.split("."), "{}.{}".format))
        or str(value) in known
    }
    secrets = [*hidden.values(), *_own_secrets(), *known]
    masked = {n: mask_text(v, secrets, is_code=False) for n, v in settings.items() if isinstance(v, str)}
    return {**settings, **masked, **dict.fromkeys(hidden, PLACEHOLDER)}, secrets


def scrub(text: str) -> str:
    """Without the secrets that an error's message may quote: this process's own, and any that has a secret's shape."""
    # As in "unknown token: 'x'".
    return _without(text, find_spans(text, _own_secrets(), only_quoted=True, ordinary_words=("token", "pass")))


def harmless_variables(environment: Mapping[str, str], folder: str, secrets: Iterable[str]) -> dict[str, str]:
    """Switches, numbers, paths that exist in `folder`, and libraries' settings. None holds one of `secrets`."""
    known = [*(secret for secret in secrets if len(secret) >= SHORTEST_SCRUBBED), *_secret_values(environment)]
    return {
        name: value
        for name, value in environment.items()
        if _is_harmless(name, value, folder) and not find_spans(value, known)
    }


def _is_harmless(name: str, value: str, folder: str) -> bool:
    if is_secret(name, value) and not _is_absolute_path(value):
        return False
    if SWITCH.fullmatch(value) or _is_absolute_path(value):
        return True
    # The telling word need not be the last, as in DB_PASS_PROD or PIN2.
    beginnings = itertools.accumulate(re.findall("[a-z]+", snake_case(name)), "{}_{}".format)
    if any(names_a_secret(words) or _MAY_BE_SECRET.search(words) for words in beginnings):
        return False
    if _LIBRARY_SETTING.fullmatch(name):
        return bool(_GPU_IDS.fullmatch(value)) or not RANDOM_LOOKING.fullmatch(value)
    if all(map(_NUMBER.fullmatch, value.split(","))):
        return True
    return all(_exists(os.path.join(folder, path)) for path in value.split(os.pathsep))  # noqa: PTH118


def _is_absolute_path(value: str) -> bool:
    return os.path.isabs(value) and _exists(value)  # noqa: PTH117


def _exists(path: str) -> bool:
    # Unlike pathlib's, it raises nothing for a text that cannot be a path.
    return os.path.exists(path)  # noqa: PTH110


def _secret_values(environment: Mapping[str, str]) -> list[str]:
    # PWD, or a variable that names the file in which a secret is kept, holds none.
    return [
        value
        for name, value in environment.items()
        if len(value) >= SHORTEST_SCRUBBED and name != "PWD" and is_secret(name, value) and not _is_absolute_path(value)
    ]


def _own_secrets() -> list[str]:
    """Not cached, since a script may load its secrets into the environment at any time."""
    arguments = [secret for secret in redact(sys.orig_argv).secrets if len(secret) >= SHORTEST_SCRUBBED]
    return [*arguments, *_secret_values(os.environ.copy())]


def _without(text: str, spans: Sequence[Span]) -> str:
    """The text keeps its lines."""
    for start, end in reversed(spans):
        text = text[:start] + re.sub(r"\S.*", PLACEHOLDER, text[start:end]) + text[end:]
    return text
