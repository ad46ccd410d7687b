"""What the batches before a failed step say: which of its values are usual, and what they may have left behind."""

from __future__ import annotations

from collections import Counter

from stepwatch.probe.diagnosis.blame.bad_fields import bad_fields
from stepwatch.probe.diagnosis.experiments import holders_of_nonfinite
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.scene import Scene
from stepwatch.probe.diagnosis.tracing.rerun import Field
from stepwatch.probe.stats.baseline import OUTLYING_WIDTHS
from stepwatch.text.explanation import number, rounded

FEWEST_FOR_A_HABIT = 2


def unusual_bad_fields(scene: Scene) -> list[Field]:
    """The step's fields that hold NaN or Inf, less those in which it keeps standing for a missing value or a mask."""
    fields = bad_fields(scene.step.batches or scene.step.all_batches())
    harmless = bad_fields([batch for batch in scene.earlier_batches if not batch.had_a_fault])
    earlier = Counter((field.batch.origin.dataset.label, field.name) for field in harmless)
    return [field for field in fields if earlier[field.batch.origin.dataset.label, field.name] < FEWEST_FOR_A_HABIT]


def suspect_an_earlier_batch(finding: Finding, scene: Scene) -> None:
    """For a NaN that the loop has carried over, as in a hidden state, a running mean or a queue of negatives."""
    holding = [*bad_fields([*scene.earlier_batches, *scene.step.batches])]
    is_one = len({field.batch for field in holding}) == 1 and holding[0].batch not in scene.step.batches
    if is_one and (blame := holders_of_nonfinite(field := holding[0])):
        finding.batch, finding.blame, finding.field_name = field.batch, blame._replace(is_proved=False), field.name
        finding.evidence.append(f"the guess is from an earlier batch, which held NaN or Inf in field {field.name}")
        look = "look at the first of those samples"
    elif not holding and (first := scene.usual_in_training().first_nonfinite):
        step, name = first
        finding.evidence.append(f"the batch of step {step} held NaN or Inf in field {name}")
        look = "look at that step's samples"
    else:
        return
    finding.fix = f"{look}, and at what the loop keeps from a batch\n{finding.fix or finding.rule.advice}"


def note_an_earlier_outlier(finding: Finding, scene: Scene) -> bool:
    """In a run's first steps, it may have thrown the weights off with no warning of a spike. True if there was one."""
    usual = scene.usual_in_training()
    for name, span in usual.ordinary.items():
        seen = usual.fields[name]
        if span.count and span.distance(value := max(seen.low, seen.high, key=span.distance)) > 10 * OUTLYING_WIDTHS:
            where = f"where the others lay in {rounded(span.low)}..{rounded(span.high)}"
            finding.evidence.append(f"an earlier batch held {number(value)} in field {name}, {where}")
            finding.fix = (
                f"that value may have thrown the weights off: `stepwatch check` lists such samples\n{finding.fix}"
            )
            return True
    return False
