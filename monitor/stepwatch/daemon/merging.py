"""Makes one incident of the records that several ranks, or several deliveries, give under one id."""

from __future__ import annotations

import msgspec

from stepwatch.records import Incident

_FOUND_BY_THE_DAEMON = ("killed", "stalled", "gpu-error")


def merged(known: Incident, told: Incident) -> Incident:
    if told.rule in _FOUND_BY_THE_DAEMON:
        return told if told.revision >= known.revision else known
    if told.rank == known.rank:
        kept = told if told.revision >= known.revision else known
    else:
        kept = told if told.snapshot and not known.snapshot else known
    return msgspec.structs.replace(
        kept,
        ranks=sorted({*known.ranks, *told.ranks}),
        skipped_samples=sorted({*known.skipped_samples, *told.skipped_samples}),
        occurrences=max(known.occurrences, told.occurrences),
        revision=max(known.revision, told.revision),
    )
