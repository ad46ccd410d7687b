"""Finds the secrets in a script's arguments, environment, source and messages, so that they are never stored.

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

PLACEHOLDER = "REDACTED"
SHORTEST_SCRUBBED = 6
"""A shorter secret would match ordinary words and numbers."""

_PASSWORD = re.compile(r"(passw(or)?d|passphrase|passcode|(^|_|ssh|db|pg|smtp|sudo|store|key)(pass|pwd|pw))$")
_SECRET = re.compile(
    r"(token|secret|(^|_)(credentials?|auth|authorization|bearer|cookie|dsn|pat)|webhook(_url)?"
    r"|(api|access|secret|private|license|account|auth|app|wandb|comet|openai|hf|sas)_?key(_id)?)$"
)
_TOKEN_OF_A_VOCABULARY = re.compile(
    r"(^|_)(pad|padding|eos|bos|eot|unk|mask|sep|cls|start|end|stop|special|class|image|placeholder|initializer"
    r"|instance|modifier|blank|think|max|min|num|n|per|next|first|last|new)_?token$"
)
_NO_SECRET = re.compile(r"|true|false|none|null|yes|no|\$\{?[\w.:]+\}?", re.I)
_FILE = re.compile(r".*\.(json|ya?ml|toml|txt|pem|env|py)")
_RANDOM_LOOKING = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[\w+=-]{20,}")
_SHAPES = re.compile(
    r"(?<![\w/-])(?P<key>hf_[A-Za-z0-9]{16,}|sk-(?=[\w-]*[A-Z0-9]{2})[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}"
    r"|glpat-[\w-]{16,}|xox[a-z]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|whsec_[\w+/=]{16,}|wandb_v1_\w{20,}"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)"
    r"|://[^\s/:@]*:(?P<password>[^\s/]+)@"
    r"|https?://(?P<user>[^\s/:@]{16,})@"
    r"|://[^\s/]*(?:hooks\.slack\.com|/api/webhooks|/bot/v2/hook|/hooks?|/webhooks?(?:b2)?)/(?P<path>[^\s'\"]+)"
    r"|://[^\s/]*/open-apis/bot/v2/hook/(?P<bot>[^\s'\"]+)"
    r"|[?&](?i:[\w-]*(?:key|sig|sign|signature|token|secret|password|credential))=(?P<query>[^\s&'\"]+)"
    r"|(?i:bearer) +(?P<bearer>[\w.+/=~-]{8,})"
    r"|(?i:authorization['\"]?[:=] *['\"]?[a-z]+) +(?P<credentials>[\w.+/=~-]{8,})"
)
_ASSIGNMENT = re.compile(r"([-+]{0,2}[A-Za-z_][\w.-]*)=(.*)", re.S)
# Within a shell's command, JSON or code.
_EMBEDDED = re.compile(
    r"""(?<![\w.-])(?=(?:(--[\w.-]+)\s+(?!-)|([\w.-]+)["']?\]?\s*[=:]\s*)(?:"([^"]*)"|'([^']*)'|"""
    r"""(?P<bare>[^\s"',;&)}]+)))"""
)
# A quoted value that its name does not stand right before: a default, or one after an annotation or a line break.
_FURTHER_ON = re.compile(
    r"""(?:\(\s*(?:["']-\w["'],\s*)?["']([\w.-]{2,80})["']\s*(?:,|\)\s*or|,[^()]{,200}?default\s*=)"""
    r"""|\b(\w{2,80})\s*(?::[\w\[\] |.]{1,60})?=\s*\(?)"""
    r"""\s*[rbf]?(?:\"\"\"([^"]+)|"(?!-)([^"\n]+)"|'(?!-)([^'\n]+)')"""
)
_MAY_NAME_A_SECRET = re.compile(r"pass|pw|token|secret|cred|auth|bearer|cookie|dsn|pat(?![a-z])|hook|key|sig", re.I)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----(.*?)-----END", re.S)
_WORD = re.compile(r"[a-z]{,12}")
_URL = re.compile(r"https?://[^\s'\"]+")

# Too weak to hide an argument, but enough to distrust a number.
_MAY_BE_SECRET = re.compile(r"(key|pass|pwd?|pin|otp|code|cv[cv]|ssn|salt|session|card|account|secrets|creds?|login)$")
_SWITCH = re.compile(r"|-?\d{1,2}|true|false|on|off|yes|no|none", re.I)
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
        if before.startswith("-") and "=" not in before and not word.startswith("--") and _is_secret(before, word):
            spans = [(0, len(word))]
        elif assignment and _is_secret(*assignment.groups()):
            spans = [assignment.span(2)]
        else:
            spans = _spans(word, () if _is_absolute_path(word) else known)
        result.secrets.extend(word[start:end] for start, end in spans)
        result.words.append(_without(word, spans))
    return result


def without_words(words: Sequence[str], secrets: Sequence[str]) -> list[str]:
    """A command without the `secrets` that are the values of its options, as in `-p VALUE` or `--db=VALUE`."""
    parts = [word.partition("=") if word.startswith("-") and "=" in word else ("", "", word) for word in words]
    return [name + sign + (PLACEHOLDER if value in secrets else value) for name, sign, value in parts]


def mask_source(line: str, webhook: str | None) -> str:
    """A line of code without the run's webhook, or any other secret that is written out in it."""
    line = line.replace(webhook, PLACEHOLDER) if webhook else line
    line = _URL.sub(PLACEHOLDER, line) if "hook" in line.lower() else line
    return _without(line, _spans(line, _own_secrets(), only_quoted=True))


def mask_file(text: str, secrets: Sequence[str], *, is_code: bool) -> str:
    """A whole file without `secrets` or any other that is written out in it. In code, only a quoted value is one."""
    known = [secret for secret in secrets if len(secret) >= SHORTEST_SCRUBBED and secret in text]
    known += [line.strip(" \"'") for key in _PRIVATE_KEY.findall(text) for line in key.split("\n") if len(line) > 16]
    for match in reversed([*_FURTHER_ON.finditer(text)]):
        name, (start, end) = match[1] or match[2], match.span(match.lastindex or 0)
        if _is_secret(name, value := text[start:end]):
            text = text[:start] + re.sub(r"\S.*", PLACEHOLDER, value) + text[end:]
    lines = text.split("\n")
    for number, line in enumerate(lines):
        # Searching every line in full would take a second for each megabyte.
        if _MAY_NAME_A_SECRET.search(line) or _SHAPES.search(line) or any(secret in line for secret in known):
            line = _URL.sub(PLACEHOLDER, line) if "hook" in line.lower() else line
            lines[number] = _without(
                line, _spans(line, known, only_quoted=is_code and not line.lstrip().startswith("#"))
            )
    return "\n".join(lines)


def mask_settings(settings: Mapping[str, Any], webhook: str | None) -> tuple[dict[str, Any], list[str]]:
    """Settings with dotted names, without their secrets. With them come all the secrets known to this process."""
    hidden = {
        name: str(value)
        for name, value in settings.items()
        # Everything inside a section such as `credentials` is one.
        if any(_is_secret(part, str(value)) for part in itertools.accumulate(name.split("."), "{}.{}".format))
    }
    secrets = [*hidden.values(), *_own_secrets(), *filter(None, [webhook])]
    masked = {n: mask_file(v, secrets, is_code=False) for n, v in settings.items() if isinstance(v, str)}
    return {**settings, **masked, **dict.fromkeys(hidden, PLACEHOLDER)}, secrets


def scrub(text: str) -> str:
    """Without the secrets that an error's message may quote: this process's own, and any that has a secret's shape."""
    # As in "unknown token: 'x'".
    return _without(text, _spans(text, _own_secrets(), only_quoted=True, ordinary_words=("token", "pass")))


def harmless_variables(environment: Mapping[str, str], folder: str, secrets: Iterable[str]) -> dict[str, str]:
    """Switches, numbers, paths that exist in `folder`, and libraries' settings. None holds one of `secrets`."""
    known = [*(secret for secret in secrets if len(secret) >= SHORTEST_SCRUBBED), *_secret_values(environment)]
    return {
        name: value
        for name, value in environment.items()
        if _is_harmless(name, value, folder) and not _spans(value, known)
    }


def _is_harmless(name: str, value: str, folder: str) -> bool:
    if _is_secret(name, value) and not _is_absolute_path(value):
        return False
    if _SWITCH.fullmatch(value) or _is_absolute_path(value):
        return True
    # The telling word need not be the last, as in DB_PASS_PROD or PIN2.
    beginnings = itertools.accumulate(re.findall("[a-z]+", _snake_case(name)), "{}_{}".format)
    if any(pattern.search(words) for words in beginnings for pattern in (_PASSWORD, _SECRET, _MAY_BE_SECRET)):
        return False
    if _LIBRARY_SETTING.fullmatch(name):
        return bool(_GPU_IDS.fullmatch(value)) or not _RANDOM_LOOKING.fullmatch(value)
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
        if len(value) >= SHORTEST_SCRUBBED
        and name != "PWD"
        and _is_secret(name, value)
        and not _is_absolute_path(value)
    ]


def _own_secrets() -> list[str]:
    """Not cached, since a script may load its secrets into the environment at any time."""
    arguments = [secret for secret in redact(sys.orig_argv).secrets if len(secret) >= SHORTEST_SCRUBBED]
    return [*arguments, *_secret_values(os.environ.copy())]


def _snake_case(name: str) -> str:
    return re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").lower()


@functools.lru_cache(maxsize=1024)
def _is_secret(option: str, value: str) -> bool:
    name = _snake_case(option)
    if _NO_SECRET.fullmatch(value) or _FILE.fullmatch(value):
        return False
    if name.endswith("key") and _RANDOM_LOOKING.fullmatch(value):
        return True
    if value.isdecimal() and len(value) < SHORTEST_SCRUBBED and not name.endswith(("password", "passwd")):
        return False
    if name.endswith("token") and (_TOKEN_OF_A_VOCABULARY.search(name) or value.startswith(("<", "["))):
        return False
    return bool(_PASSWORD.search(name) or _SECRET.search(name))


def _without(text: str, spans: Sequence[tuple[int, int]]) -> str:
    for start, end in reversed(spans):
        text = text[:start] + PLACEHOLDER + text[end:]
    return text


def _spans(
    text: str, known: Iterable[str], only_quoted: bool = False, ordinary_words: Sequence[str] = ()
) -> list[tuple[int, int]]:
    """In order, and none overlapping another."""
    found = [match.span(match.lastgroup or 0) for match in _SHAPES.finditer(text)]
    for secret in known:
        # A password such as "pytorch" is also part of harmless paths and names.
        pattern = rf"(?<![\w/\\.-]){secret}(?![\w/\\-]|\.\w)" if _WORD.fullmatch(secret) else re.escape(secret)
        found += [match.span() for match in re.finditer(pattern, text)]
    for match in _EMBEDDED.finditer(text):
        if (only_quoted and match["bare"]) or match[2] in ordinary_words:
            continue
        if match.lastindex and _is_secret(match[1] or match[2], match[match.lastindex]):
            found.append(match.span(match.lastindex))
    spans: list[tuple[int, int]] = []
    for start, end in sorted(found):
        if spans and start <= spans[-1][1]:
            start, end = spans[-1][0], max(end, spans.pop()[1])
        spans.append((start, end))
    return spans
