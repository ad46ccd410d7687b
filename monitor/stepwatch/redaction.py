"""Finds the secrets among a script's arguments and in its source, so that they are never stored.

An argument that is hidden by mistake changes what a replay runs, so `--max-tokens 512` and `--key image` must stay.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

PLACEHOLDER = "REDACTED"
SHORTEST_SCRUBBED = 6
"""A shorter secret would match ordinary words and numbers."""

_PASSWORD = re.compile(r"(passw(or)?d|passphrase|(^|_)(pass|pwd|pw))$")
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
)
_ASSIGNMENT = re.compile(r"([-+]{0,2}[A-Za-z_][\w.-]*)=(.*)", re.S)
# Within a shell's command, JSON or code.
_EMBEDDED = re.compile(
    r"""(?<![\w.-])(?=(?:(--[\w.-]+)\s+(?!-)|([\w.-]+)["']?\]?\s*[=:]\s*)(?:"([^"]*)"|'([^']*)'|"""
    r"""(?P<bare>[^\s"',;&)}]+)))"""
)
_URL = re.compile(r"https?://[^\s'\"]+")


class Redacted(NamedTuple):
    words: list[str]
    secrets: list[str]


def redact(words: Sequence[str]) -> Redacted:
    """The command with a placeholder for each secret."""
    result = Redacted([], [])
    for before, word in zip(("", *words), words, strict=False):
        assignment = _ASSIGNMENT.fullmatch(word)
        if before.startswith("-") and "=" not in before and not word.startswith("--") and _is_secret(before, word):
            spans = [(0, len(word))]
        elif assignment and _is_secret(*assignment.groups()):
            spans = [assignment.span(2)]
        else:
            spans = _spans(word)
        result.secrets.extend(word[start:end] for start, end in spans)
        result.words.append(_without(word, spans))
    return result


def mask_source(line: str, webhook: str | None) -> str:
    """A line of code without the run's webhook, or any other secret that is written out in it."""
    line = line.replace(webhook, PLACEHOLDER) if webhook else line
    line = _URL.sub(PLACEHOLDER, line) if "hook" in line.lower() else line
    return _without(line, _spans(line, only_quoted=True))


def holds_a_secret(text: str, known: Iterable[str] = ()) -> bool:
    return bool(_spans(text)) or any(len(secret) >= SHORTEST_SCRUBBED and secret in text for secret in known)


def scrub(text: str) -> str:
    """Without the secrets among this process's own arguments, which an error's message may quote."""
    for secret in _own_secrets():
        text = text.replace(secret, PLACEHOLDER)
    return text


@functools.cache
def _own_secrets() -> list[str]:
    secrets = {secret for secret in redact(sys.orig_argv).secrets if len(secret) >= SHORTEST_SCRUBBED}
    return sorted(secrets, key=len, reverse=True)


def _is_secret(option: str, value: str) -> bool:
    name = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", option).strip("_").lower()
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


def _spans(text: str, only_quoted: bool = False) -> list[tuple[int, int]]:
    """In order, and none overlapping another."""
    found = [match.span(match.lastgroup or 0) for match in _SHAPES.finditer(text)]
    for match in _EMBEDDED.finditer(text):
        if only_quoted and match["bare"]:
            continue
        if match.lastindex and _is_secret(match[1] or match[2], match[match.lastindex]):
            found.append(match.span(match.lastindex))
    spans: list[tuple[int, int]] = []
    for start, end in sorted(found):
        if spans and start <= spans[-1][1]:
            start, end = spans[-1][0], max(end, spans.pop()[1])
        spans.append((start, end))
    return spans
