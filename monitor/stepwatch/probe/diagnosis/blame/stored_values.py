"""A sample may only look a bad value up in a table that the loop writes to, such as a memory bank."""

from __future__ import annotations

from stepwatch.probe.diagnosis.blame.earlier_batches import suspect_an_earlier_batch
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.scene import Scene
from stepwatch.probe.diagnosis.tracing.tracer import Origin


def clear_the_reader_of_a_nan(finding: Finding, scene: Scene, origin: Origin) -> None:
    """Writes to a tensor that only a module reads are not seen, but an earlier batch's NaN may be what it holds."""
    was_given = origin.kind == "outside" and bool(origin.fields) and not origin.is_in_own_rows
    if origin.is_stored or (was_given and scene.usual_in_training().first_nonfinite):
        clear_the_reader(finding)
        if was_given:
            suspect_an_earlier_batch(finding, scene)


def clear_the_reader(finding: Finding) -> None:
    finding.blame, finding.field_name = finding.blame._replace(is_proved=False, is_sound=True), None
    finding.evidence.append("the batch only looks that value up, in a tensor that the loop may have written to")
    finding.fix = "look at how that tensor is made and written: another sample's step may have stored the value"
    # No snapshot holds the table.
    finding.can_be_replayed = False
