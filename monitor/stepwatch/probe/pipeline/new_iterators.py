"""Follows a loop that takes each of its batches with `next(iter(loader))`."""

from __future__ import annotations

import re
from collections.abc import Iterator

from stepwatch.probe.pipeline.fingerprints import fingerprint
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.loop.pipeline_facts import FirstBatchAgain, Loader

MOST_LOOKS = 160
# A loop that breaks after one batch, or a trainer's `overfit_batches`, means to see that batch again.
_NEW_ITERATOR = re.compile(r"\bnext\(\s*iter\(")


class NewIterators:
    def __init__(self) -> None:
        self._looks = self._first_step = 0
        self._latest: tuple[int, int] | None = None
        """A step's number, and the digest of its batch."""

    def pass_began(self, step: LiveStep, loader: Loader) -> Iterator[FirstBatchAgain]:
        """By content, since a dataset may ignore its index and draw at random."""
        batch = step.batches[0]
        site = batch.origin.place.site if batch.origin.place else None
        if self._looks >= MOST_LOOKS or not (site and _NEW_ITERATOR.search(site.text)):
            return
        self._looks += 1
        if found := fingerprint(batch):
            if self._latest != (step.number - 1, found.digest):
                self._first_step = step.number
            self._latest = step.number, found.digest
            yield FirstBatchAgain(loader, site, step.number - self._first_step + 1)
