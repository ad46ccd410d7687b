"""What `stepwatch check` asks of the script's process, and what it prints."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from stepwatch.schema.records import Phase


class CheckOrder(Struct, kw_only=True):
    folder: str
    """It holds the ledger that an earlier start of the script has left, and takes the new one and the result."""
    batches: int | None = None
    choices: dict[str, Any] = {}
    snapshot: str | None = None
    """Its weights are loaded first."""


LEDGER_FILE, RESULT_FILE, CONCLUDED_FILE = "ledger.msgpack", "result.json", "concluded"


class Remark(Struct, kw_only=True):
    rule: str
    summary: str
    fix: str | None = None
    file: str | None = None
    line: int | None = None
    source: str | None = None
    field: str | None = None
    count: int = 1


class BadSample(Remark, kw_only=True):
    sample: int | None
    """None in a stream."""
    name: str | None = None
    dataset: int | None = None
    """Its position in `datasets`."""
    phase: Phase = "train"


class CheckedDataset(Struct, kw_only=True):
    kind: str
    length: int | None
    phases: list[Phase] = []
    checked: int = 0
    """Samples that went through the model, or that were found to be bad."""
    only_loaded: int = 0
    unresolved: list[int] = []
    """They were in a batch that failed, and could be neither blamed nor cleared."""


class CheckResult(Struct, kw_only=True):
    defects: list[BadSample] = []
    outliers: list[BadSample] = []
    faults: list[Remark] = []
    """Those that no sample explains."""
    warnings: list[Remark] = []
    notes: list[str] = []
    datasets: list[CheckedDataset] = []
    batches: int = 0
    complete: bool = False
    """Whether every sample of the loaders that were met has been through the model."""
    exclude_file: str | None = None
