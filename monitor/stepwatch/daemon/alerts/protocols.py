"""Each service's URLs, message format, signature, limits and ways of saying no."""

from __future__ import annotations

import base64
import dataclasses
import hmac
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar
from urllib.parse import urlencode, urlsplit

from stepwatch.daemon.alerts import transport
from stepwatch.daemon.alerts.messages import Alert, Message, documents, message_id, messages
from stepwatch.daemon.alerts.transport import Post, Reply
from stepwatch.schema.records import to_json

Body = dict[str, Any]
LONGEST_WAIT_SECONDS = 3600


@dataclass(frozen=True)
class PostResult:
    failure: str | None = None
    """None once delivered. It never holds a secret."""
    retry: bool = False
    wait: float = 0
    """How long the service wants to hear nothing at all."""
    gone: bool = False
    """The webhook has been deleted, and calling it further may get this machine blocked."""


class Service(ABC):
    name: ClassVar[str]
    hosts: ClassVar[str | None] = None
    path: ClassVar[str | None] = None
    """Patterns. The path tells the service also behind a relay, or in a private installation."""
    signs: ClassVar[bool] = False
    # At most 4 a second and 10 a minute, which is within every chat service's rate limit.
    burst: ClassVar[int] = 4
    interval: ClassVar[float] = 10
    most_merged: ClassVar[int] = 1000

    def deliver(self, url: str, secret: str | None, alerts: Sequence[Alert]) -> PostResult:
        """Post the alerts as one message."""
        for body in self.bodies(alerts):
            if self.fits(body):
                break
        try:
            reply = transport.send(self.post(url, secret, body, message_id(alerts)))
        except transport.NoReply as error:
            return PostResult(str(error), retry=True)
        outcome = self.judge(reply)
        wait = max(outcome.wait, reply.retry_after()) if outcome.retry else outcome.wait
        return dataclasses.replace(outcome, wait=min(wait, LONGEST_WAIT_SECONDS))

    @abstractmethod
    def bodies(self, alerts: Sequence[Alert]) -> Iterator[Body]:
        """From the fullest to the shortest."""

    def fits(self, body: Body) -> bool:
        # The limit is 20 kB for most, and a signature may follow.
        return len(to_json(body)) <= 19_000

    def post(self, url: str, secret: str | None, body: Body, identity: str) -> Post:
        return Post(url, to_json(body))

    def judge(self, reply: Reply) -> PostResult:
        status = reply.status
        if 200 <= status < 300:
            return PostResult()
        if 300 <= status < 400:
            return PostResult(f"HTTP {status}: redirects are not followed; give the final URL")
        retry = status in (408, 425, 429) or status >= 500
        return PostResult(f"HTTP {status}", retry, wait=float(status == 429), gone=status == 410)


class Generic(Service):
    name, signs = "generic", True
    burst, interval, most_merged = 50, 1, 25

    def bodies(self, alerts: Sequence[Alert]) -> Iterator[Body]:
        return documents(alerts)

    def post(self, url: str, secret: str | None, body: Body, identity: str) -> Post:
        data, now = to_json(body), str(int(time.time()))
        headers = {"webhook-id": identity, "webhook-timestamp": now}
        if secret:
            headers["webhook-signature"] = "v1," + _signature(signing_key(secret), f"{identity}.{now}.".encode() + data)
        return Post(url, data, headers)


class Chat(Service):
    def bodies(self, alerts: Sequence[Alert]) -> Iterator[Body]:
        for title, lines, link in messages(alerts):
            # Some clients highlight a bare @name by themselves. A full-width @ looks the same and names no one.
            title, *lines = (re.sub(r"@(?=\w)", "\uff20", text) for text in (title, *lines))
            yield self.body(Message(title, lines, link))

    @abstractmethod
    def body(self, message: Message) -> Body: ...

    def _stranger(self) -> PostResult:
        return PostResult(
            f"the reply is not one of {self.name}'s; a proxy or a login page may be in the way", retry=True
        )


class Slack(Chat):
    name, hosts, path = "slack", r"hooks\.slack(-gov)?\.com", r"/services/T[0-9A-Z]+/B[0-9A-Z]+/\w+"
    _REFUSALS: ClassVar[Mapping[bytes, str]] = {
        b"action_prohibited": "an administrator has forbidden this webhook",
        b"channel_is_archived": "the channel is archived",
        b"channel_not_found": "the channel no longer exists",
        b"invalid_token": "the URL is wrong or has been revoked",
        b"no_service": "the webhook has been removed or disabled",
    }

    def body(self, message: Message) -> Body:
        blocks: list[Body] = [
            {"type": "section", "text": {"type": "plain_text", "text": _entities(text), "emoji": False}}
            for text in (message.title, "\n".join(message.lines))
        ]
        if message.link:
            link = f"<{_entities(message.link)}|Open in the dashboard>"
            blocks.append({"type": "section", "text": {"type": "mrkdwn", "text": link, "verbatim": True}})
        return {"text": _entities(message.title), "mrkdwn": False, "unfurl_links": False, "blocks": blocks}

    def fits(self, body: Body) -> bool:
        return all(_utf16_length(block["text"]["text"]) <= 3000 for block in body["blocks"])

    def judge(self, reply: Reply) -> PostResult:
        outcome, word = super().judge(reply), reply.body.strip()
        if word in self._REFUSALS:
            return dataclasses.replace(outcome, failure=f"{word.decode()}: {self._REFUSALS[word]}")
        if outcome.failure or word == b"ok" or reply.fields().get("ok") is True:
            return outcome
        return self._stranger()


class Discord(Chat):
    name, hosts, path = "discord", r"(\w+\.)?discord(app)?\.com", r"/api(/v\d+)?/webhooks/\d{15,}/[\w-]+"

    def body(self, message: Message) -> Body:
        title = re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", message.title)
        # Nothing is markup inside a code block, and only backticks can end one.
        block = "\n".join(message.lines).replace("`", "\u02cb")
        link = f"\n<{message.link}>" if message.link else ""
        return {"content": f"**{title}**\n```\n{block}\n```{link}", "allowed_mentions": {"parse": []}}

    def fits(self, body: Body) -> bool:
        return _utf16_length(body["content"]) <= 2000

    def post(self, url: str, secret: str | None, body: Body, identity: str) -> Post:
        # Without `wait`, a message that was not saved reports no error.
        return Post(_with_query(url, wait="true"), to_json(body))

    def judge(self, reply: Reply) -> PostResult:
        wait = transport.seconds(reply.fields().get("retry_after"))
        if reply.headers.get("x-ratelimit-remaining") == "0":
            wait = max(wait, transport.seconds(reply.headers.get("x-ratelimit-reset-after")))
        outcome = super().judge(reply)
        return dataclasses.replace(outcome, wait=max(wait, outcome.wait), gone=reply.status in (401, 404, 410))


class Teams(Chat):
    name = "teams"
    hosts = r".+\.(logic\.azure\.(com|us|cn)|api\.powerplatform\.com|webhook\.office\.com)"
    path = r".*/workflows/[\w-]+/triggers/manual/paths/invoke"

    def body(self, message: Message) -> Body:
        # A TextRun shows no Markdown, but it does evaluate {{DATE(...)}}.
        runs = [
            {"type": "TextRun", "text": _without_tags(text).replace("{{", "{ {")}
            for text in (message.title, *message.lines)
        ]
        runs[0]["weight"] = "Bolder"
        card: Body = {
            "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
            "type": "AdaptiveCard",
            "version": "1.4",
            "body": [{"type": "RichTextBlock", "spacing": "Small", "inlines": [run]} for run in runs],
        }
        if message.link:
            card["actions"] = [{"type": "Action.OpenUrl", "title": "Open in the dashboard", "url": message.link}]
        # Some workflows refuse an attachment that lacks contentUrl, although it may be null.
        attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "contentUrl": None, "content": card}
        return {"type": "message", "attachments": [attachment]}


class CodedChat(Chat):
    """A service that takes plain text, and answers HTTP 200 with a code that says whether it did."""

    code_fields: ClassVar[tuple[str, ...]] = ("errcode",)
    refusals: ClassVar[Mapping[int, str]]
    pauses: ClassVar[Mapping[int, float]]
    """The codes for "too many" and "too busy", and the seconds to stay away."""

    def text(self, message: Message) -> str:
        lines = [_without_tags(text) for text in (message.title, *message.lines)]
        return "\n".join([*lines, message.link] if message.link else lines)

    def body(self, message: Message) -> Body:
        return {"msgtype": "text", "text": {"content": self.text(message)}}

    def judge(self, reply: Reply) -> PostResult:
        outcome, fields = super().judge(reply), reply.fields()
        codes = [int(text) for name in self.code_fields if re.fullmatch(r"-?\d{1,9}", text := str(fields.get(name)))]
        if not codes:
            return outcome if outcome.failure else self._stranger()
        code = codes[0]
        if code in self.pauses:
            return PostResult(f"code {code}: the service is busy or throttling", retry=True, wait=self.pauses[code])
        if code and not outcome.retry:
            return PostResult(f"code {code}: {self.refusals.get(code, 'the message was refused')}")
        return outcome


class Feishu(CodedChat):
    name, hosts, path = "feishu", r"open\.(feishu\.cn|larksuite\.com)", r"/open-apis/bot/v2/hook/.+"
    signs, code_fields = True, ("code", "StatusCode")
    refusals: ClassVar[Mapping[int, str]] = {
        19001: "the URL's token is wrong",
        19021: "the secret is wrong or missing, or this machine's clock is off",
        19022: "this machine's address is not on the bot's list",
        19024: "the bot wants a keyword; add `stepwatch` to its keywords",
    }
    pauses: ClassVar[Mapping[int, float]] = {11232: 2}

    def body(self, message: Message) -> Body:
        return {"msg_type": "text", "content": {"text": self.text(message)}}

    def post(self, url: str, secret: str | None, body: Body, identity: str) -> Post:
        if secret:
            now = str(int(time.time()))
            body = body | {"timestamp": now, "sign": _signature(f"{now}\n{secret}".encode(), b"")}
        return Post(url, to_json(body))


class DingTalk(CodedChat):
    name, hosts, path, signs = "dingtalk", r"oapi\.dingtalk\.(com|io)", r"/robot/send", True
    refusals: ClassVar[Mapping[int, str]] = {
        90030: "the organisation's quota of calls is spent",
        300001: "the URL's token is wrong",
        300005: "the URL's token is wrong",
        310000: "check the secret, this machine's clock and address, and that `stepwatch` is among the keywords",
        400101: "the URL's token is wrong",
        400102: "the bot is disabled",
    }
    pauses: ClassVar[Mapping[int, float]] = {-1: 1, 130101: 60, 410100: 60}

    def post(self, url: str, secret: str | None, body: Body, identity: str) -> Post:
        if secret:
            now = str(int(time.time() * 1000))
            url = _with_query(url, timestamp=now, sign=_signature(secret.encode(), f"{now}\n{secret}".encode()))
        return Post(url, to_json(body))


class WeCom(CodedChat):
    name, hosts, path = "wecom", r"qyapi\.weixin\.qq\.com", r"/cgi-bin/webhook/send"
    refusals: ClassVar[Mapping[int, str]] = {93000: "the URL's key is wrong, or the bot has been removed"}
    pauses: ClassVar[Mapping[int, float]] = {-1: 1, 45009: 60}

    def fits(self, body: Body) -> bool:
        return len(body["text"]["content"].encode()) <= 2048


SERVICES: Mapping[str, Service] = {
    service.name: service for service in (Generic(), Slack(), Discord(), Teams(), Feishu(), DingTalk(), WeCom())
}


def recognise(url: str) -> Service:
    parts = urlsplit(url)
    for service in SERVICES.values():
        for pattern, text in ((service.hosts, parts.hostname or ""), (service.path, parts.path.rstrip("/"))):
            if pattern and re.fullmatch(pattern, text):
                return service
    return SERVICES["generic"]


def signing_key(secret: str) -> bytes:
    """The bytes behind a Standard Webhooks secret. Raises ValueError if it is not one."""
    encoded = secret.removeprefix("whsec_").rstrip("=")
    return base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)


def _signature(key: bytes, message: bytes) -> str:
    return base64.b64encode(hmac.digest(key, message, "sha256")).decode()


def _with_query(url: str, **fields: str) -> str:
    parts = urlsplit(url)
    kept = [pair for pair in parts.query.split("&") if pair and pair.partition("=")[0] not in fields]
    return parts._replace(query="&".join([*kept, urlencode(fields)])).geturl()


def _entities(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _without_tags(text: str) -> str:
    """These services have no escapes: <at> and <@name> ping even in plain text, and [a](b) may become a link."""
    return text.replace("<", "\uff1c").replace("](", "] (")


def _utf16_length(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2
