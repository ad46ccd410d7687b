"""An envelope as bytes, for the API and the spool alike."""

from __future__ import annotations

import msgspec

from stepwatch.errors import StepwatchError
from stepwatch.schema.records import LONGEST_NAME, WIRE_VERSION, Envelope, from_json, to_msgpack

LARGEST_ENVELOPE = 16 * 2**20
_DECODER = msgspec.msgpack.Decoder(Envelope)
# msgspec's own errors are ValueErrors only in its newer releases.
_MALFORMED = (msgspec.MsgspecError, ValueError, OverflowError, RecursionError)


class BadEnvelope(StepwatchError):
    """No release can use these bytes."""


class NewerEnvelope(StepwatchError):
    """A later release can."""


class _Versioned(msgspec.Struct):
    version: int = WIRE_VERSION


class _Incidents(msgspec.Struct):
    incidents: list[msgspec.Raw] = []


def holds_incidents(data: bytes) -> bool:
    """Without decoding its steps."""
    try:
        return bool(msgspec.msgpack.decode(data, type=_Incidents).incidents)
    except _MALFORMED:
        return False


def encode(envelope: Envelope) -> bytes:
    return to_msgpack(envelope)


def decode(data: bytes) -> Envelope:
    try:
        envelope = _DECODER.decode(data)
    except _MALFORMED as error:
        try:
            version = msgspec.msgpack.decode(data, type=_Versioned).version
        except _MALFORMED:
            version = WIRE_VERSION
        _check(version)
        raise BadEnvelope(_cause(error)) from None
    _check(envelope.version)
    if any(incident.run != envelope.run.id for incident in envelope.incidents):
        raise BadEnvelope("an incident names another run than its envelope")
    return envelope


def decode_json(data: bytes) -> Envelope:
    try:
        _check(from_json(data, _Versioned).version)
        # By way of MessagePack, in which it will be stored: JSON has room for larger integers.
        return decode(encode(from_json(data, Envelope)))
    except _MALFORMED as error:
        raise BadEnvelope(_cause(error)) from None


def decode_truncating(data: bytes) -> Envelope:
    """For what a probe wrote. A name beyond the limit is cut short, so that its steps are not lost over it."""
    try:
        return decode(data)
    except BadEnvelope as refusal:
        try:
            return decode(to_msgpack(msgspec.msgpack.decode(data), LONGEST_NAME))
        except (*_MALFORMED, TypeError):
            raise refusal from None


def _check(version: int) -> None:
    if version > WIRE_VERSION:
        raise NewerEnvelope(f"format {version} is newer than this daemon; upgrade stepwatch there")


def _cause(error: Exception) -> str:
    if isinstance(error, OverflowError):
        return "an integer is out of range"
    return "the envelope is nested too deeply" if isinstance(error, RecursionError) else str(error)[:300]
