"""The labels do not belong to their inputs. Next-token targets were shifted twice, once in the data or the loop and
once in the model, or inputs and labels come from two loaders that shuffle separately. A dataset that itself gives
targets two positions ahead does not count."""

from __future__ import annotations

from collections.abc import Iterator

from stepwatch.rules import Rule
from stepwatch.rules.loop.facts import LoopFacts, LoopWarning, needed
from stepwatch.rules.loop.pipeline_facts import TokenTargets, UnpairedTargets

RULE = Rule(
    "labels-misaligned",
    "warning",
    "keep each input with its label in one dataset, and shift next-token labels only once",
    shows_in_a_check="always",
)

LEAST_TARGETS = 48
LEAST_STEPS = 3
_SHIFT_ONCE = """shift the labels only once. A Hugging Face language model shifts them itself, so give it:
    model(input_ids, labels=input_ids)"""
_ONE_LOADER = """give both to one loader, which keeps each input with its label:
    loader = DataLoader(torch.utils.data.StackDataset(inputs, labels), batch_size=batch_size, shuffle=True)"""


class LabelsMisaligned:
    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._steps = self._targets = self._unpaired_steps = 0

    def observe(self, facts: LoopFacts) -> Iterator[LoopWarning]:
        for unpaired in facts.of_pipeline(UnpairedTargets):
            self._unpaired_steps += 1
            if self._unpaired_steps >= needed(LEAST_STEPS, self._patience):
                summary = "each input gets another sample's label: they come from two loaders with different orders"
                yield LoopWarning(summary, _ONE_LOADER, site=unpaired.site, cause="two loaders")
        for targets in facts.of_pipeline(TokenTargets):
            same, following, after_that = targets.matches
            if targets.is_from_the_dataset or after_that < 0.97 or max(same, following) > 0.9:
                self._steps = self._targets = 0
                continue
            self._steps, self._targets = self._steps + 1, self._targets + targets.count
            has_steps = self._steps >= needed(LEAST_STEPS, self._patience)
            if has_steps and self._targets >= needed(LEAST_TARGETS, self._patience):
                yield LoopWarning(
                    "the labels are shifted twice: each position's target is the token after the next one",
                    _SHIFT_ONCE,
                    site=targets.site,
                    evidence=[f"{self._targets:,} targets of {self._steps} steps were compared with the model's input"],
                )


DETECTOR = LabelsMisaligned
