"""The GPUs of this host, through NVIDIA's management library. Having no driver is normal."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, TypeVar

import pynvml

from stepwatch.schema.vitals import Gpu, GpuError

T = TypeVar("T")

# The other reasons, such as idling or reaching the power cap, are a healthy GPU's.
_THROTTLES = {0x08: "hardware slowdown", 0x20: "heat (driver)", 0x40: "heat (hardware)", 0x80: "power brake"}
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)


class Nvml:
    """Any call may block for as long as a failing GPU likes."""

    def __init__(self) -> None:
        self._devices: list[_Device] = []
        self._events: object = None
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except (pynvml.NVMLError, OSError):
            return
        self._events = _attempt(pynvml.nvmlEventSetCreate)
        for index in range(count):
            # A job may be denied the GPUs of other jobs.
            handle = _attempt(pynvml.nvmlDeviceGetHandleByIndex, index)
            if handle and (uuid := _attempt(pynvml.nvmlDeviceGetUUID, handle)):
                self._devices.append(_Device(handle, uuid, index))
                if self._events:
                    _attempt(
                        pynvml.nvmlDeviceRegisterEvents, handle, pynvml.nvmlEventTypeXidCriticalError, self._events
                    )

    def read(self) -> tuple[list[Gpu], list[GpuError]]:
        """The readings, and the errors that show in them for the first time."""
        errors = []
        for device in self._devices:
            before, after = device.latest, device.read()
            if after.lost and not before.lost:
                errors.append(GpuError(time=time.time(), uuid=after.uuid, kind="lost"))
            if (count := device.new_ecc_errors()) > 0:
                errors.append(GpuError(time=time.time(), uuid=after.uuid, kind="ecc", number=count))
        return [device.latest for device in self._devices], errors

    def next_xid(self) -> GpuError | None:
        event = _attempt(pynvml.nvmlEventSetWait_v2, self._events, 0) if self._events else None
        for device in self._devices if event else ():
            # By the handle's address: a GPU that has fallen off the bus no longer tells its UUID.
            if event and bytes(device.handle) == bytes(event.device):
                return GpuError(time=time.time(), uuid=device.latest.uuid, kind="xid", number=event.eventData)
        return None


class _Device:
    def __init__(self, handle: Any, uuid: str, index: int) -> None:
        self.handle = handle
        self._lost = False
        self._ecc_counted: int | None = None
        self.latest = Gpu(uuid=uuid, index=index, name=self._ask("Name"))
        for number in range(self._ask("MaxMigDeviceCount") or 0):
            instance = self._ask("MigDeviceHandleByIndex", number)
            if instance and (name := _attempt(pynvml.nvmlDeviceGetUUID, instance)):
                self.latest.instances = [*self.latest.instances, name]

    def read(self) -> Gpu:
        known, self._lost = self.latest, False
        gpu = Gpu(uuid=known.uuid, index=known.index, name=known.name, instances=known.instances)
        if memory := self._ask("MemoryInfo", pynvml.nvmlMemory_v2) or self._ask("MemoryInfo"):
            # The two versions count reserved memory differently, and agree on what is free.
            gpu.memory_used, gpu.memory_total = memory.total - memory.free, memory.total
        if rates := self._ask("UtilizationRates"):
            gpu.utilisation = rates.gpu / 100
        gpu.celsius = self._ask("TemperatureV Temperature", pynvml.NVML_TEMPERATURE_GPU)
        gpu.watts, gpu.watts_limit = (
            None if (milliwatts := self._ask(name)) is None else milliwatts / 1000
            for name in ("PowerUsage", "EnforcedPowerLimit")
        )
        if (reasons := self._ask("CurrentClocksEventReasons CurrentClocksThrottleReasons")) is not None:
            gpu.throttled = [reason for bit, reason in _THROTTLES.items() if reasons & bit]
        gpu.ecc_corrected, gpu.ecc_uncorrected = (
            self._ask("TotalEccErrors", kind, pynvml.NVML_VOLATILE_ECC)
            for kind in (pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
        )
        gpu.lost, self.latest = self._lost, gpu
        return gpu

    def new_ecc_errors(self) -> int:
        before, now = self._ecc_counted, self.latest.ecc_uncorrected
        self._ecc_counted = before if now is None else now
        return 0 if before is None or now is None else now - before

    def _ask(self, names: str, *args: object) -> Any:
        """The answer to the first of these queries that the binding, the driver and the GPU all support."""
        for name in names.split():
            try:
                if query := getattr(pynvml, f"nvmlDeviceGet{name}", None):
                    return query(self.handle, *args)
            except pynvml.NVMLError as error:
                self._lost |= error.value in _LOST
        return None


def _attempt(call: Callable[..., T], *args: object) -> T | None:
    try:
        return call(*args)
    except pynvml.NVMLError:
        return None
