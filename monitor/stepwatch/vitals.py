"""What a training process says about itself and its machine with each heartbeat."""

from __future__ import annotations

from msgspec import Struct


class Vitals(Struct, kw_only=True, omit_defaults=True):
    pid: int
