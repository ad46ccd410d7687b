"""Made-up incidents, and what each chat service answers when it takes one."""

import json
import time

from stepwatch.home.paths import write_private
from stepwatch.schema.records import Envelope, Incident, Run, new_id
from support.receiver import Reply

TAKEN = {
    "generic": Reply(),
    "slack": Reply(200, "ok"),
    "discord": Reply(200, {"id": "1"}),
    "teams": Reply(202),
    "feishu": Reply(200, {"code": 0, "msg": "success"}),
    "dingtalk": Reply(200, {"errcode": 0, "errmsg": "ok"}),
    "wecom": Reply(200, {"errcode": 0, "errmsg": "ok"}),
}
CHATS = [name for name in TAKEN if name != "generic"]


def a_run(**fields):
    return Run(**{"id": new_id(), "name": "unet", "host": "node7", "started": time.time()} | fields)


def an_incident(run, **fields):
    usual = {
        "id": new_id(),
        "run": run.id,
        "run_name": run.name,
        "rule": "index-out-of-range",
        "severity": "fault",
        "time": time.time(),
        "step": 52,
        "epoch": 3,
        "summary": "index 7 is outside 0..6",
        "fix": "correct or drop that sample",
        "file": "C:\\Users\\me\\seg\\train.py",
        "line": 20,
        "source": "soft.scatter_(1, target, 1 - eps)",
        "samples": [619],
        "rows": [8],
    }
    return Incident(**usual | fields)


def an_envelope(run, *incidents, **fields):
    return Envelope(**{"run": run, "process": new_id(), "incidents": list(incidents)} | fields)


def configure(home, public_url=None, **destinations):
    """Write alerts.toml."""
    lines = [f'public_url = "{public_url}"'] if public_url else []
    for name, table in destinations.items():
        lines += [f"[destinations.{name}]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
    write_private(home.prepare().root / "alerts.toml", "\n".join(lines).encode())


def texts(body):
    """Every string in a JSON body."""
    if isinstance(body, dict | list):
        return [text for item in (body.values() if isinstance(body, dict) else body) for text in texts(item)]
    return [body] if isinstance(body, str) else []
