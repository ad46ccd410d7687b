"""The batches that have been fetched for one training thread, and which of them a step is likely to have taken."""

from __future__ import annotations

from collections.abc import Collection
from typing import Generic

from stepwatch.probe.loop.passes import B, Fetcher, Pass

DEEPEST_PREFETCH = 8


class BatchQueue(Generic[B]):
    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self.fresh: list[Pass[B]] = []
        """The passes that have been asked since the last step took its batches."""
        self._latest: Pass[B] | None = None

    def move_to(self, fetcher: Fetcher) -> None:
        """Another thread carries on the training."""
        self._fetcher, self.fresh, self._latest = fetcher, [], None

    def note_fetch(self, source: Pass[B]) -> None:
        if not self.fresh:
            self.fresh = [source]
        elif source not in self.fresh:
            self.fresh = [*(other for other in self.fresh if other.in_progress), source]

    def consume(self, batch: B) -> None:
        if (source := batch.source) is not None:
            self._latest = source
            # A new list, since a prefetching thread may be reading the old one.
            self.fresh = [] if self.fresh == [source] else [other for other in self.fresh if other is not source]
            if batch in (waiting := source.waiting):
                position = waiting.index(batch)
                if position:
                    source.pass_over(waiting[:position])
                del waiting[: position + 1]
                if source.lookahead and source.feed.fetches_in_rounds is None:
                    source.feed.note_fetching(in_rounds=len(waiting) < source.lookahead)
                source.lookahead = max(len(waiting), source.lookahead or 0)
            elif batch in source.passed_over:
                source.come_back_to(batch)

    def guess(self, *, has_some: bool, waiting: Collection[Pass[B]] = ()) -> list[B]:
        """For a call whose inputs bear no mark: a batch from each loader that has been asked since the last step.

        The batches of the passes in `waiting` are left for a later step.
        """
        sources = [*filter(_has_one_for_a_model, self.fresh)]
        sources, self.fresh = [source for source in sources if source not in waiting], [*waiting]
        # Another thread may be fetching ahead for this one, or for a model of its own.
        own = [source for source in sources if source.fetcher is self._fetcher]
        return [_next_of(source) for source in own or sources if own or not (source.fetcher.trains or has_some)]

    @property
    def has_a_batch_in_hand(self) -> bool:
        """No model has seen it yet, and the script has not left its loop."""
        sources = [*self.fresh, self._latest] if self._latest else self.fresh
        return any(map(_has_one_for_a_model, sources))

    def in_hand(self) -> B | None:
        """The one that the script has just been given, if no model has seen it. None if that may be one of several."""
        source = self.fresh[0] if len(self.fresh) == 1 else None
        is_clear = source and source.waiting and (source.lookahead is not None or len(source.waiting) == 1)
        return _next_of(source) if source and is_clear else None

    def guess_unfetched(self) -> list[B]:
        """The next batch, in a loop that fetches several at once."""
        return [self._latest.waiting[0]] if self._latest and self._latest.waiting and self._latest.lookahead else []

    def ambiguous(self) -> list[B]:
        """The candidates for a call whose inputs have lost their marks, where there are several."""
        source = self.fresh[-1] if self.fresh else self._latest
        return [] if source is None or len(source.waiting) <= bool(self.fresh) else source.waiting[:DEEPEST_PREFETCH]


def _has_one_for_a_model(source: Pass[B]) -> bool:
    """A pass that was dropped half way was a peek, and one that ended with no lookahead was never meant for a model."""
    return bool(source.waiting and (source.in_progress or (source.is_exhausted and source.lookahead)))


def _next_of(source: Pass[B]) -> B:
    if source.lookahead is None:
        # Many batches passed over at the start is a resumed run that skips ahead, not a prefetcher.
        return source.waiting[0 if len(source.waiting) <= DEEPEST_PREFETCH else -1]
    return source.waiting[max(0, len(source.waiting) - 1 - source.lookahead)]
