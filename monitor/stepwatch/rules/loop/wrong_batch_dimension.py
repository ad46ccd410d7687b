"""A recurrent or attention layer takes the samples of a shuffled batch for the steps of one sequence, so it never sees
a real sequence. Unless they get `batch_first=True`, torch's layers expect the shape (length, batch, features). A model
that also has a layer which runs along its sequences does not count."""

from __future__ import annotations

from collections.abc import Iterator

from stepwatch.rules import Rule
from stepwatch.rules.loop.facts import LoopFacts, LoopWarning, Sequences, needed

RULE = Rule(
    "wrong-batch-dimension",
    "warning",
    "make the layer with batch_first=True, or give it x.transpose(0, 1)",
    shows_in_a_check="until-a-sample-repeats",
)


class WrongBatchDimension:
    def __init__(self, patience: float) -> None:
        self._sights_left = needed(1, patience)

    def observe(self, facts: LoopFacts) -> Iterator[LoopWarning]:
        if (seen := facts.sequences) is None or not _runs_along_the_samples(seen):
            return
        self._sights_left -= 1
        if self._sights_left <= 0:
            layer = seen.layers[0]
            yield LoopWarning(
                f"{layer.kind} takes the batch's {seen.samples} samples for the steps of one sequence",
                module=layer.name,
                site=layer.site,
                evidence=[
                    f"it has batch_first=False, and its input has the shape [{seen.samples}, {layer.sizes[1]}, ...]"
                ],
            )


def _runs_along_the_samples(seen: Sequences) -> bool:
    # A loader that keeps its order may be cutting one long sequence into pieces.
    if not seen.is_shuffled or any(layer.is_batch_first or layer.sizes[0] != seen.samples for layer in seen.layers):
        return False
    count, width = seen.layers[0].sizes
    # With a width of 1, the model may take one sample at a time, or attend across the batch on purpose.
    if width in (1, count):
        return False
    # A collate function may put the sequence first, and its length may equal the batch size by chance.
    is_stacked = seen.has_default_collate or (width % count != 0 and {shape[0] for shape in seen.shapes} == {count})
    is_called_again = len({layer.name for layer in seen.layers}) < len(seen.layers)
    return is_stacked and not is_called_again and (count, width) in [shape[:2] for shape in seen.shapes]


DETECTOR = WrongBatchDimension
