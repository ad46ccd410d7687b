"""A sample may only look a bad value up in a table that the loop writes to, such as a memory bank."""

from __future__ import annotations

from stepwatch.probe.diagnosis.finding import Finding


def clear_the_reader(finding: Finding) -> None:
    if finding.blame:
        finding.blame, finding.field_name = finding.blame._replace(is_proved=False, is_sound=True), None
        finding.evidence.append("that sample only looks the value up, in a tensor that the loop writes to")
    finding.fix = "look at where that tensor is written: an earlier step, perhaps of another sample, stored the value"
    # No snapshot holds the table.
    finding.can_be_replayed = False
