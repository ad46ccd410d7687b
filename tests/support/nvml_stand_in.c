/* Stands in for libnvidia-ml.so.1, with an old driver's set of functions and two GPUs. The first supports every
 * reading, and the second only its memory. The file that NVML_STATE names holds three numbers for the first:
 * whether it is lost, its uncorrected ECC errors, and its latest Xid. */
#include <stdio.h>
#include <stdlib.h>

enum { OK = 0, NOT_SUPPORTED = 3, TIMEOUT = 10, LOST = 15 };
typedef unsigned long long u64;
typedef struct { int index; } Device;

static Device devices[2] = {{0}, {1}};
static int lost, uncorrected, xid, xid_told, is_registered;

static int status_of(Device *device) {
    FILE *file = fopen(getenv("NVML_STATE"), "r");
    if (file) {
        if (fscanf(file, "%d %d %d", &lost, &uncorrected, &xid) < 0) clearerr(file);
        fclose(file);
    }
    return device->index ? NOT_SUPPORTED : lost ? LOST : OK;
}

#define ANSWER(assignment) { int status = status_of(device); if (status == OK) { assignment; } return status; }

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) { *device = &devices[index]; return OK; }
int nvmlDeviceGetName(Device *device, char *name, unsigned size) ANSWER(snprintf(name, size, "Stand-in 80GB"))
int nvmlDeviceGetUtilizationRates(Device *device, unsigned *rates) ANSWER(rates[0] = 93; rates[1] = 40)
int nvmlDeviceGetTemperature(Device *device, int sensor, unsigned *celsius) ANSWER(*celsius = 88)
int nvmlDeviceGetPowerUsage(Device *device, unsigned *milliwatts) ANSWER(*milliwatts = 312500)
int nvmlDeviceGetEnforcedPowerLimit(Device *device, unsigned *milliwatts) ANSWER(*milliwatts = 400000)
int nvmlDeviceGetCurrentClocksThrottleReasons(Device *device, u64 *reasons) ANSWER(*reasons = 0x04 | 0x40)
int nvmlDeviceGetTotalEccErrors(Device *device, int kind, int counter, u64 *count) ANSWER(*count = kind ? uncorrected : 0)
int nvmlDeviceRegisterEvents(Device *device, u64 kinds, void *set) ANSWER(is_registered = kinds == 8)
int nvmlEventSetCreate(void **set) { *set = &is_registered; return OK; }

int nvmlDeviceGetUUID(Device *device, char *uuid, unsigned size) {
    if (status_of(device) == LOST) return LOST;
    snprintf(uuid, size, "GPU-aaaa-000%d", device->index);
    return OK;
}

int nvmlDeviceGetMemoryInfo(Device *device, u64 *memory) {
    if (status_of(device) == LOST) return LOST;
    memory[0] = 80000000000ULL, memory[1] = 50000000000ULL, memory[2] = 30000000000ULL;
    return OK;
}

int nvmlEventSetWait_v2(void *set, struct { Device *device; u64 kind, data; } *event, unsigned milliseconds) {
    status_of(devices);
    if (!is_registered || xid == xid_told) return TIMEOUT;
    event->device = devices, event->kind = 8, event->data = xid_told = xid;
    return OK;
}
