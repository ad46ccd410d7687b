"""Which of a GPU's errors are a run's concern."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from stepwatch.rules.incidents import incident_id
from stepwatch.rules.process import gpu_error
from stepwatch.schema.records import Incident
from stepwatch.schema.vitals import Checkup, GpuError
from stepwatch.watchdog.process_report import ProcessReport, incident_about

HARM_SECONDS = 60
"""How near to an Xid a run must stop making progress, for the one to explain the other."""


def gpu_incidents(reports: Sequence[ProcessReport]) -> Iterator[Incident]:
    """One for each GPU, since one failure raises several errors."""
    told = set()
    for report in reports:
        checkup = report.vitals.checkup
        if checkup and report.wants(gpu_error.RULE):
            for error in checkup.gpu_errors:
                if error.uuid not in told and (_is_hardware(error) or _did_harm(error, report, checkup)):
                    told.add(error.uuid)
                    yield _incident(error, report, checkup)


def _is_hardware(error: GpuError) -> bool:
    return error.kind != "xid" or error.number in gpu_error.HARDWARE_XIDS


def _did_harm(error: GpuError, report: ProcessReport, checkup: Checkup) -> bool:
    position = report.vitals.position
    has_stopped = report.outcome in ("failed", "killed") or checkup.activity == "stalled"
    is_near = position is not None and abs(position.time - error.time) < HARM_SECONDS
    return has_stopped and is_near and error.number not in gpu_error.HARMLESS_XIDS


def _incident(error: GpuError, report: ProcessReport, checkup: Checkup) -> Incident:
    gpu = next((gpu for gpu in checkup.machine.gpus if gpu.uuid == error.uuid), None) if checkup.machine else None
    name = f"GPU {gpu.index}" + (f" ({gpu.name})" if gpu.name else "") if gpu else "a GPU"
    identity = incident_id(gpu_error.RULE.name, report.run.id, report.run.attempt, error.uuid)
    summary = f"{name} on {report.run.host} {_text(error)}"
    incident = incident_about(report, gpu_error.RULE, identity, error.time, summary)
    incident.evidence = [f"its UUID is {error.uuid}"]
    incident.evidence += [f"it also {_text(e)}" for e in checkup.gpu_errors if e.uuid == error.uuid and e is not error]
    if gpu and gpu.celsius is not None:
        throttled = f", and slowed by {', '.join(gpu.throttled)}" if gpu.throttled else ""
        incident.evidence.append(f"it was at {gpu.celsius:.0f} degrees Celsius{throttled}")
    # The batch at the time of a report is not the one at the time of the error, unless the run stopped there.
    if _is_hardware(error):
        incident.samples = []
    elif error.number in gpu_error.PROGRAM_XIDS:
        incident.fix = gpu_error.PROGRAM
    return incident


def _text(error: GpuError) -> str:
    if error.kind == "lost":
        return "no longer answers, or needs a reset"
    if error.kind == "ecc":
        return f"had {error.number} uncorrected memory (ECC) error{'' if error.number == 1 else 's'}"
    meaning = (gpu_error.HARDWARE_XIDS | gpu_error.PROGRAM_XIDS).get(error.number or 0)
    return f"reported Xid {error.number}" + (f": {meaning}" if meaning else "")
