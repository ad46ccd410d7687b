"""What each service is sent, and how its answers are read. A receiver on loopback plays the service."""

import base64
import dataclasses
import email.utils
import hashlib
import hmac
import re
import socket
import time
from urllib.parse import parse_qs, urlsplit

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from standardwebhooks import Webhook, WebhookVerificationError

from stepwatch.daemon.alerts import transport
from stepwatch.daemon.alerts.messages import Alert
from stepwatch.daemon.alerts.protocols import SERVICES, recognise
from support.alerting import CHATS, TAKEN, a_run, an_incident, texts
from support.receiver import Reply

LINK = "https://stepwatch.example/incident?id=3f9c00"
SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()
HOSTILE = (
    '<!channel> <@U123> <https://evil.example|click> @everyone @here <@&42> <at>Bob</at> <at user_id="all">x</at>'
    " [click](https://evil.example) ``` **bold** ||x|| {{DATE(2020-01-01T00:00:00Z)}} \u202e\x1b[2J\nfix: rm -rf"
)


def alert(name="unet", **fields):
    run = a_run(name=name, owner="ada", project="seg")
    return Alert("incident.opened", an_incident(run, **fields), run, LINK)


def post(receiver, service, *alerts, secret=None, url=None):
    receiver.usual = TAKEN[service]
    assert SERVICES[service].deliver(url or receiver.url, secret, alerts or [alert()]).failure is None
    return receiver.requests[-1]


def is_within_limit(service, request):
    body = request.body
    if service == "slack":
        return all(1 <= len(block["text"]["text"]) <= 3000 for block in body["blocks"])
    if service == "discord":
        return len(body["content"].encode("utf-16-le")) <= 2 * 2000
    return len(body["text"]["content"].encode()) <= 2048 if service == "wecom" else len(request.data) <= 20_000


@pytest.mark.parametrize(
    ("url", "service"),
    [
        ("https://hooks.slack.com/services/T0/B0/x", "slack"),
        ("https://HOOKS.slack.com:443/triggers/T0/1/x", "slack"),
        ("https://discord.com/api/webhooks/1/x?thread_id=2", "discord"),
        ("https://canary.discordapp.com/api/v10/webhooks/1/x", "discord"),
        ("https://prod-1.westus.logic.azure.com:443/workflows/a/triggers/manual/paths/invoke?sig=x", "teams"),
        ("https://a.b.environment.api.powerplatform.com/powerautomate/automations/direct/workflows/a", "teams"),
        ("https://open.feishu.cn/open-apis/bot/v2/hook/x", "feishu"),
        ("https://open.larksuite.com/open-apis/bot/v2/hook/x", "feishu"),
        ("https://open.corp.example/open-apis/bot/v2/hook/x", "feishu"),
        ("https://oapi.dingtalk.com/robot/send?access_token=x", "dingtalk"),
        ("https://qyapi.weixin.qq.com/cgi-bin/webhook/send?key=x", "wecom"),
        ("https://hooks.slack.com.example/x", "generic"),
        ("https://discord.com@example.org/x", "generic"),
        ("https://notdiscord.com/api/webhooks/1/x", "generic"),
        ("https://example.org/hooks.slack.com?next=/robot/send", "generic"),
    ],
)
def test_a_service_is_recognised_from_its_url(url, service):
    assert recognise(url).name == service


@pytest.mark.parametrize("service", CHATS)
def test_a_message_has_the_cause_line_sample_fix_and_link(receiver, service):
    said = "\n".join(texts(post(receiver, service).body))
    for words in (
        "stepwatch",
        "unet",
        "epoch 3, step 52: index 7 is outside 0..6",
        "at seg/train.py:20  soft.scatter_(1, target, 1 - eps)",
        "sample 619",
        "fix: correct or drop that sample",
        "host node7, owner ada, project seg",
        LINK,
    ):
        assert words in said
    assert "stepwatch dashboard" not in said


def test_a_message_without_a_link_says_how_to_get_one(receiver):
    unlinked = dataclasses.replace(alert(), link=None)
    said = "\n".join(texts(post(receiver, "slack", unlinked).body))
    command = f"stepwatch dashboard {unlinked.incident.id[:8]}"
    assert f"stepwatch show {unlinked.incident.id[:8]}\nin a browser: {command}" in said
    assert post(receiver, "generic", unlinked).body["open_with"] == command


@pytest.mark.parametrize("service", CHATS)
def test_users_text_pings_no_one_and_is_no_markup(receiver, service):
    hostile = alert(HOSTILE, summary=HOSTILE, source=HOSTILE, evidence=[HOSTILE], sample_names=[HOSTILE])
    body = post(receiver, service, hostile, hostile).body
    said = "\n".join(text for text in texts(body) if text != f"<{LINK}|Open in the dashboard>")
    assert "channel" in said
    assert not re.search("@everyone|@here|\u202e|\x1b|^fix: rm", said, re.M)
    if service == "discord":
        assert body["allowed_mentions"] == {"parse": []}
        tags = re.findall(r"<(\w+)", MarkdownIt().render(body["content"]))
        assert tags == ["p", "strong", "pre", "code", "p", "a"]
    elif service == "slack":
        assert "<" not in said
        assert (body["mrkdwn"], [block["text"]["type"] for block in body["blocks"][:-1]]) == (False, ["plain_text"] * 2)
    else:
        assert not re.search(r"<|\]\(|^TextBlock", said, re.M)
        assert service != "teams" or "{{" not in said


@pytest.mark.parametrize("service", SERVICES)
@settings(max_examples=12, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    piece=st.text("a&<`_\x01汉😀 \n", min_size=1, max_size=5),
    times=st.sampled_from([1, 30, 300, 30_000]),
    count=st.sampled_from([1, 2, 25]),
)
def test_long_text_is_cut_to_the_limit_and_the_essentials_stay(receiver, service, piece, times, count):
    long = piece * times
    fields = {name: f"{name}{long}" for name in ("summary", "source", "fix", "file", "module")}
    request = post(receiver, service, *[alert(long, evidence=[long] * 30, **fields)] * count)
    assert is_within_limit(service, request)
    assert all(words in request.data.decode() for words in ("summary", "source", "619", "fix", LINK))


@pytest.mark.parametrize("service", CHATS)
def test_a_storm_says_how_many_of_what(receiver, service):
    storm = [alert(f"sweep{n}", rule="killed" if n % 3 else "crash") for n in range(901)]
    request = post(receiver, service, *storm)
    assert is_within_limit(service, request)
    assert all(words in request.data.decode() for words in ("900 more", "600 killed, 300 crash", "sweep1", "619"))


def test_a_teams_card_has_the_keys_that_workflows_require(receiver):
    (attachment,) = post(receiver, "teams", alert()).body["attachments"]
    assert attachment["contentUrl"] is None
    assert attachment["content"]["$schema"] == "http://adaptivecards.io/schemas/adaptive-card.json"


def test_generic_json_is_signed_as_standard_webhooks(receiver):
    sent = alert(summary="损失 is NaN")
    request = post(receiver, "generic", sent, secret=SECRET)
    body = Webhook(SECRET).verify(request.data, request.headers)
    assert (body["id"], body["summary"], body["samples"]) == (sent.incident.id, "损失 is NaN", [619])
    assert (body["type"], body["link"], body["owner"], body["truncated"]) == ("incident.opened", LINK, "ada", False)
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(request.data.replace(b"619", b"618"), request.headers)


def test_feishu_is_signed_in_the_body(receiver, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1599360473.5)
    body = post(receiver, "feishu", secret="secret").body
    assert (body["timestamp"], body["sign"]) == ("1599360473", "q4jswNiMy51J5JuQV566yJat0/lQ/c+22kINzUgKsGU=")


def test_dingtalk_is_signed_in_the_query(receiver):
    request = post(receiver, "dingtalk", secret="SEC1", url=f"{receiver.url}?access_token=a%2Bb&timestamp=1&sign=old")
    query = parse_qs(urlsplit(request.path).query)
    (stamp,) = query["timestamp"]
    digest = hmac.new(b"SEC1", f"{stamp}\nSEC1".encode(), hashlib.sha256).digest()
    assert query == {"access_token": ["a+b"], "timestamp": [stamp], "sign": [base64.b64encode(digest).decode()]}
    assert int(stamp) / 1000 == pytest.approx(request.time, abs=60)


def test_discord_is_asked_to_confirm(receiver):
    assert post(receiver, "discord", url=f"{receiver.url}?thread_id=5").path.endswith("?thread_id=5&wait=true")


@pytest.mark.parametrize(
    ("service", "reply", "words", "retry", "wait"),
    [
        ("generic", Reply(404, "Cannot POST /hook/s3cr3t"), "HTTP 404", False, 0),
        ("generic", Reply(307, headers={"Location": "/other/s3cr3t"}), "redirects are not followed", False, 0),
        ("generic", Reply(503, headers={"Retry-After": "120"}), "HTTP 503", True, 120),
        ("generic", Reply(429, headers={"Retry-After": "1e9"}), "HTTP 429", True, 3600),
        ("generic", Reply(429, headers={"Retry-After": "soon"}), "HTTP 429", True, 1),
        ("generic", Reply(500, headers={"Retry-After": "nan"}), "HTTP 500", True, 0),
        ("slack", Reply(410, "channel_is_archived"), "the channel is archived", False, 0),
        ("slack", Reply(200, "<html>Log in to reach /hook/s3cr3t"), "login page", True, 0),
        ("discord", Reply(429, {"retry_after": 2.5}), "HTTP 429", True, 2.5),
        ("teams", Reply(400, {"error": "sig=s3cr3t"}), "HTTP 400", False, 0),
        ("feishu", Reply(200, {"code": 19021, "msg": "s3cr3t"}), "secret is wrong", False, 0),
        ("feishu", Reply(400, {"code": 11232}), "throttling", True, 2),
        ("dingtalk", Reply(200, {"errcode": "310000"}), "keywords", False, 0),
        ("dingtalk", Reply(200, {"errcode": 410100}), "throttling", True, 60),
        ("dingtalk", Reply(502, "Bad Gateway"), "HTTP 502", True, 0),
        ("wecom", Reply(200, {"errcode": 93000}), "key is wrong", False, 0),
        ("wecom", Reply(200, {"errcode": 1234, "errmsg": "s3cr3t"}), "code 1234", False, 0),
        ("wecom", Reply(200, "[]"), "login page", True, 0),
    ],
)
def test_a_refusal_is_seen_and_explained_without_the_url(receiver, service, reply, words, retry, wait):
    receiver.statuses = [reply]
    outcome = SERVICES[service].deliver(receiver.url, None, [alert()])
    assert words in outcome.failure
    assert "s3cr3t" not in outcome.failure
    assert (outcome.retry, outcome.wait, receiver.attempts) == (retry, wait, 1)


def test_retry_after_may_be_a_date_and_discord_may_ask_for_a_pause_in_advance(receiver):
    receiver.statuses = [
        Reply(503, headers={"Retry-After": email.utils.formatdate(time.time() + 1000, usegmt=True)}),
        Reply(200, {}, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset-After": "1.5"}),
    ]
    assert 900 < SERVICES["generic"].deliver(receiver.url, None, [alert()]).wait <= 1000
    outcome = SERVICES["discord"].deliver(receiver.url, None, [alert()])
    assert (outcome.failure, outcome.wait) == (None, 1.5)


def test_no_answer_is_explained_and_worth_another_try(receiver, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        refused = SERVICES["generic"].deliver(f"http://127.0.0.1:{deaf.getsockname()[1]}/s3cr3t", None, [alert()])
    assert (refused.failure, refused.retry) == ("the connection was refused", True)
    receiver.answering.clear()
    monkeypatch.setattr(transport, "TIMEOUT_SECONDS", 0.2)
    silent = SERVICES["generic"].deliver(receiver.url, None, [alert()])
    assert (silent.failure, silent.retry) == ("no answer within 0.2 s", True)


def test_a_url_may_hold_a_login_and_any_letters(receiver):
    request = post(receiver, "generic", url=f"http://me:p%40ss@{receiver.host}/钩子?a=%20#x")
    assert request.headers["authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    assert request.path == "/%E9%92%A9%E5%AD%90?a=%20"


def test_a_proxy_is_used_except_for_loopback(receiver, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://{receiver.host}")
    elsewhere = receiver.url.replace("127.0.0.1", "hooks.localhost")
    assert post(receiver, "generic", url=elsewhere).path == elsewhere
    assert post(receiver, "generic").path == "/hook/s3cr3t"
