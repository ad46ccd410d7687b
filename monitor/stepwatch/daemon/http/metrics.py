"""The Prometheus exposition. It is put together at each scrape, so what has ended simply drops out."""

from __future__ import annotations

import contextlib
import math
import shutil
import sqlite3
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil
from prometheus_client import CollectorRegistry, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from stepwatch.daemon.alerts import RESULTS, UNNAMED_LABEL, Alerts, label
from stepwatch.daemon.liveness import LivenessMonitor
from stepwatch.daemon.storage.store import Store
from stepwatch.home import spool
from stepwatch.home.paths import Home
from stepwatch.rules.registry import explanations
from stepwatch.schema.records import Envelope, Incident, RunSummary, Step
from stepwatch.schema.summaries import Process
from stepwatch.schema.vitals import Gpu, Machine

MOST_RUNS = 100
MOST_HOSTS = 100
MOST_GPUS_OF_A_HOST = 16
MOST_LOGGED_METRICS = 16
MOST_REMEMBERED = 1000
LONGEST_LABEL = 64
LINGER_SECONDS = 3600
"""How long a silent run stays, and the faults of one that has ended."""

Labels = Mapping[str, str | None]


@dataclass
class _Progress:
    rank: int
    """The lowest that has sent a step. It speaks for the run."""
    heard: float = 0
    step: Step | None = None
    seconds: float | None = None
    nonfinite_steps: int = 0
    logged: dict[str, float] = field(default_factory=dict)

    def advance(self, rank: int, steps: Sequence[Step]) -> None:
        training = [step for step in steps if step.phase == "train"]
        self.nonfinite_steps += sum(1 for step in training if step.loss is not None and not math.isfinite(step.loss))
        if rank > self.rank:
            return
        self.rank = rank
        if training and (self.step is None or training[-1].time >= self.step.time):
            self.step, self.seconds = training[-1], sum(step.seconds for step in training) / len(training)
        for step in steps:
            for name, value in step.metrics.items():
                if name in self.logged or len(self.logged) < MOST_LOGGED_METRICS:
                    self.logged[name] = value


class _Scrape(Collector):
    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}
        self._series: set[tuple[str, ...]] = set()

    def add(self, name: str, value: float | None, meaning: str, labels: Labels | None = None) -> None:
        """A name that ends in _total is a counter's. A value of None is left out."""
        name = f"stepwatch_{name}"
        short = {key: text[:LONGEST_LABEL] for key, text in (labels or {}).items() if text}
        series = (name, *short, *short.values())
        if value is None or series in self._series:
            return
        self._series.add(series)
        if name not in self._families:
            kind = "counter" if name.endswith("_total") else "gauge"
            self._families[name] = Metric(name.removesuffix("_total"), meaning, kind)
        self._families[name].add_sample(name, short, value)

    def collect(self) -> Iterator[Metric]:
        return iter(self._families.values())


class Metrics:
    def __init__(self, store: Store, home: Home, alerts: Alerts, liveness: LivenessMonitor) -> None:
        self._store, self._home, self._alerts, self._liveness = store, home, alerts, liveness
        self._lock, self._started = threading.Lock(), time.time()
        self._steps = 0
        self._progress: OrderedDict[str, _Progress] = OrderedDict()
        self._rules = {rule.name: rule.severity for rule in explanations()}
        # Counters start at zero, or increase() would miss the first incident of each rule.
        self._incidents = Counter(dict.fromkeys([*self._rules.items(), ("other", "fault"), ("other", "warning")], 0))

    def record(self, db: sqlite3.Connection, envelope: Envelope, new: Sequence[Incident]) -> None:
        with self._lock:
            self._steps += len(envelope.steps)
            for incident in new:
                self._incidents[self._rule(incident), incident.severity] += 1
            progress = self._progress.pop(envelope.run.id, None) or _Progress(rank=2**63)
            progress.heard = time.time()
            if envelope.steps:
                progress.advance(envelope.rank, envelope.steps)
            self._progress[envelope.run.id] = progress
            if len(self._progress) > MOST_REMEMBERED:
                self._progress.popitem(last=False)

    def render(self, accept: str) -> tuple[bytes, str]:
        """The body and its content type."""
        scrape = _Scrape()
        with self._lock:
            scrape.add("steps_received_total", self._steps, "Step records received, from all ranks.")
            for (rule, severity), count in self._incidents.items():
                scrape.add("incidents_total", count, "Incidents received.", {"rule": rule, "severity": severity})
            progress = {run: replace(known, logged=known.logged.copy()) for run, known in self._progress.items()}
        self._add_runs(scrape, progress)
        for machine in self._liveness.machines()[:MOST_HOSTS]:
            _add_machine(scrape, machine)
        _add_alerts(scrape, self._alerts)
        _add_daemon(scrape, self._home, self._started)
        scrape.add("damaged_databases", self._store.damaged_files(), "Damaged database files in the data directory.")
        registry = CollectorRegistry()
        registry.register(scrape)
        encode, content_type = choose_encoder(accept)
        return encode(registry), content_type

    def _rule(self, incident: Incident) -> str:
        return incident.rule if incident.rule in self._rules else "other"

    def _add_runs(self, scrape: _Scrape, progress: Mapping[str, _Progress]) -> None:
        runs, recent = self._store.runs(), time.time() - LINGER_SECONDS
        heard = {run.id: progress[run.id].heard if run.id in progress else self._started for run in runs}
        active = [run for run in runs if run.status == "running" and heard[run.id] > recent]
        scrape.add("runs_active", len(active), "Runs in progress.")
        scrape.add("runs_omitted", len(active[MOST_RUNS:]), "Runs in progress that have no series of their own.")
        processes, acknowledged = self._liveness.processes(), self._store.acknowledgements()
        ended = [run for run in runs if run.status != "running" and run.faults and (run.ended or 0) > recent]
        for run in active[:MOST_RUNS]:
            _add_run(scrape, run, progress.get(run.id))
            _add_processes(scrape, run, [process for process in processes if process.run == run.id])
        # Not only the runs that have series, since alerts depend on these.
        for run in [*(run for run in active if run.faults or run.warnings), *ended]:
            for incident in reversed(self._store.incidents_of(run.id)):
                is_open = incident.resolved_at is None and incident.id not in acknowledged
                if is_open and (run.status == "running" or incident.severity == "fault"):
                    labels = {**_labels(run), "rule": self._rule(incident), "severity": incident.severity}
                    meaning = "When the rule's latest open incident began."
                    scrape.add("run_incident_timestamp_seconds", incident.time, meaning, labels)


def _labels(run: RunSummary) -> Labels:
    return {"run": run.id, "name": run.name, "owner": run.owner, "project": run.project}


def _add_run(scrape: _Scrape, run: RunSummary, progress: _Progress | None) -> None:
    labels = _labels(run)
    scrape.add("run_start_timestamp_seconds", run.started, "When the run began.", labels)
    scrape.add("run_step", run.step, "The latest training step.", labels)
    scrape.add("run_epoch", run.epoch, "The latest epoch.", labels)
    scrape.add("run_loss", run.loss, "The latest training loss.", labels)
    scrape.add("run_dropped_steps_total", run.dropped_steps, "Step records lost on the way to the daemon.", labels)
    if progress is None:
        return
    scrape.add("run_nonfinite_steps_total", progress.nonfinite_steps, "Steps with a NaN or infinite loss.", labels)
    scrape.add("run_step_duration_seconds", progress.seconds, "The mean over the latest few steps.", labels)
    for name, value in progress.logged.items():
        scrape.add("run_logged", value, "The latest value given to run.log.", {**labels, "metric": name})
    if step := progress.step:
        scrape.add("run_last_step_timestamp_seconds", step.time, "When the latest training step ran.", labels)
        scrape.add("run_data_wait_seconds", step.data_seconds, "How long that step waited for its batch.", labels)
        scrape.add("run_gradient_norm", step.gradient_norm, "The latest norm of all gradients.", labels)
        scrape.add("run_learning_rate", step.learning_rate, "The latest learning rate.", labels)
        allocated = step.memory.gpu_allocated if step.memory else None
        scrape.add("run_gpu_allocated_bytes", allocated, "GPU memory that the first rank's tensors hold.", labels)


def _add_processes(scrape: _Scrape, run: RunSummary, processes: Sequence[Process]) -> None:
    labels, usages = _labels(run), [process.usage for process in processes if process.usage]
    fullest = max((u.memory / u.memory_limit for u in usages if u.memory and u.memory_limit), default=None)
    disk = min((usage.disk_free for usage in usages if usage.disk_free is not None), default=None)
    scrape.add("run_ranks", len(processes) or None, "Training processes that are alive.", labels)
    scrape.add("run_memory_bytes", _sum(u.memory for u in usages), "Memory of all ranks and their workers.", labels)
    scrape.add("run_memory_limit_ratio", fullest, "The fullest rank's memory as a share of its limit.", labels)
    scrape.add("run_cpu_cores", _sum(u.cores for u in usages), "Cores that all ranks and workers keep busy.", labels)
    scrape.add("run_disk_free_bytes", disk, "Free space in the working directory.", labels)
    for uuid in sorted({uuid for process in processes for uuid in process.gpus})[: 4 * MOST_GPUS_OF_A_HOST]:
        scrape.add("run_gpu_info", 1, "The run uses this GPU.", {**labels, "uuid": uuid})


def _add_machine(scrape: _Scrape, machine: Machine) -> None:
    host = {"host": machine.host}
    scrape.add("host_cpu_cores", machine.cores, "Logical cores.", host)
    scrape.add("host_cpu_utilisation_ratio", machine.cpu, "CPU use over all cores.", host)
    scrape.add("host_memory_used_bytes", machine.memory_used, "Memory in use.", host)
    scrape.add("host_memory_capacity_bytes", machine.memory_total, "All memory.", host)
    scrape.add("host_shared_memory_used_bytes", machine.shared_memory_used, "/dev/shm in use.", host)
    scrape.add("host_shared_memory_capacity_bytes", machine.shared_memory_total, "The size of /dev/shm.", host)
    for gpu in machine.gpus[:MOST_GPUS_OF_A_HOST]:
        _add_gpu(scrape, gpu, {**host, "gpu": str(gpu.index), "uuid": gpu.uuid, "model": gpu.name})


def _add_gpu(scrape: _Scrape, gpu: Gpu, labels: Labels) -> None:
    throttled = None if gpu.throttled is None else int(bool(gpu.throttled))
    scrape.add("gpu_lost", int(gpu.lost), "1 if the GPU has fallen off the bus.", labels)
    scrape.add("gpu_utilisation_ratio", gpu.utilisation, "The share of time in which a kernel ran.", labels)
    scrape.add("gpu_memory_used_bytes", gpu.memory_used, "GPU memory in use, by any process.", labels)
    scrape.add("gpu_memory_capacity_bytes", gpu.memory_total, "All GPU memory.", labels)
    scrape.add("gpu_temperature_celsius", gpu.celsius, "The temperature of the chip.", labels)
    scrape.add("gpu_power_watts", gpu.watts, "Power drawn.", labels)
    scrape.add("gpu_power_limit_watts", gpu.watts_limit, "The most that it may draw.", labels)
    scrape.add("gpu_throttled", throttled, "1 while heat or the power supply holds its clocks down.", labels)
    for kind, count in (("corrected", gpu.ecc_corrected), ("uncorrected", gpu.ecc_uncorrected)):
        scrape.add("gpu_ecc_errors_total", count, "Memory errors since the driver loaded.", {**labels, "kind": kind})


def _add_alerts(scrape: _Scrape, alerts: Alerts) -> None:
    configuration, attempts, backlogs = alerts.configuration, alerts.attempts(), alerts.backlogs()
    scrape.add("alerts_configuration_problems", len(configuration.problems), "Mistakes in alerts.toml or variables.")
    keys = [*(destination.key for destination in configuration.destinations), *(b.destination for b in backlogs)]
    for name in dict.fromkeys([UNNAMED_LABEL, *map(label, keys)]):
        own, labels = [backlog for backlog in backlogs if label(backlog.destination) == name], {"destination": name}
        oldest = min((backlog.oldest for backlog in own), default=None)
        scrape.add("alerts_waiting", sum(backlog.size for backlog in own), "Alerts in the outbox.", labels)
        scrape.add("alerts_oldest_timestamp_seconds", oldest, "When the oldest waiting alert was queued.", labels)
        for result in RESULTS:
            scrape.add("alert_posts_total", attempts[name, result], "Messages posted.", {**labels, "result": result})


def _add_daemon(scrape: _Scrape, home: Home, started: float) -> None:
    process = psutil.Process()
    scrape.add("daemon_start_timestamp_seconds", started, "When the daemon started.")
    scrape.add("daemon_cpu_seconds_total", time.process_time(), "CPU time that the daemon has used.")
    scrape.add("daemon_memory_bytes", process.memory_info().rss, "The daemon's resident memory.")
    scrape.add("database_bytes", _size(home.root.glob(f"{home.database.name}*")), "The size of the database.")
    scrape.add("spool_bytes", _size(home.spool.rglob("*")), "Deliveries on disk that are yet to be taken in.")
    scrape.add("dropped_deliveries", len(spool.dropped(home)), "Files in the spool that were refused or have expired.")
    with contextlib.suppress(OSError):
        scrape.add("home_free_bytes", shutil.disk_usage(home.root).free, "Free space on the data directory's disk.")


def _sum(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _size(paths: Iterable[Path]) -> int:
    total = 0
    # Files come and go while they are counted.
    with contextlib.suppress(OSError):
        for path in paths:
            with contextlib.suppress(OSError):
                total += path.stat().st_size if path.is_file() else 0
    return total
