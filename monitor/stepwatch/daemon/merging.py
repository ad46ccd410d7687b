"""Makes one incident of the records that several ranks, or several deliveries, give under one id."""

from __future__ import annotations

import msgspec

from stepwatch.records import Incident


def merged(known: Incident, told: Incident) -> Incident:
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
