"""Which rank reports an incident that several have seen. The others adopt its record."""

from __future__ import annotations

import msgspec

from stepwatch.probe.distributed.kv_store import Board
from stepwatch.schema.records import Incident, to_msgpack

STEPS_A_FAULT_TAKES_TO_SPREAD = 64


class Claims:
    def __init__(self, board: Board) -> None:
        self.board = board
        self._faults_known = 0

    def reported_elsewhere(self, incident_id: str) -> Incident | None:
        """None if it falls to this rank to report it."""
        board, key = self.board, f"incident/{incident_id}"
        if board.add(f"claim/{incident_id}", 1) <= 1 or not board.wait(lambda: board.get(key)):
            return None
        return self._read(key)

    def published(self, incident: Incident) -> None:
        self.board.put(f"incident/{incident.id}", to_msgpack(incident))

    def announce(self, incident: Incident, step: int) -> None:
        """Each time that a training step meets the fault, since each time it may spread."""
        self.board.put("fault", f"{step} {incident.id}".encode())
        self._faults_known = self.board.add("faults", 1)

    def news(self, step: int) -> Incident | None:
        """A fault on another rank that can explain a bad value at this step. Each is told once."""
        count = self.board.add("faults")
        if count == self._faults_known or not (latest := self.board.get("fault")):
            return None
        self._faults_known, (at, incident_id) = count, latest.decode().split()
        return self._read(f"incident/{incident_id}") if step - int(at) <= STEPS_A_FAULT_TAKES_TO_SPREAD else None

    def best_evidence(self, step: int, *, has_bad_loss: bool) -> Incident | None:
        """For a rank that could not locate a NaN: the report of one that could, or whose own loss shows it."""
        board, found = self.board, [*filter(None, [self.news(step)])]
        if found or not board.all_are_watched():
            return found[0] if found else None
        # The question stands until someone announces a fault.
        question = f"evidence/{self._faults_known}"
        board.answer(question, has_bad_loss)

        def is_decided() -> bool:
            found.extend(filter(None, [self.news(step)]))
            tally = board.tally(question)
            return bool(found) or (tally.answers >= board.size and (has_bad_loss or not tally.yes))

        board.wait(is_decided)
        return found[0] if found else None

    def _read(self, key: str) -> Incident | None:
        record = self.board.get(key)
        return msgspec.msgpack.decode(record, type=Incident) if record else None
