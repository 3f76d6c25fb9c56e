/* A stand-in for libnvidia-ml.so.1, from NVIDIA's NVML API reference. It has never been compared with a real one.
 *
 * Each line of the file STATE is a GPU: minor number, percent busy, MiB used, the PID that uses it or 0, and MIG mode.
 * As in a cgroup that confines devices, a GPU is left out if its /dev/nvidiaN exists and may not be opened. */
#include <errno.h>
#include <stdio.h>
#include <unistd.h>

enum { SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9 };
typedef struct { unsigned minor, percent, mib, pid, mig; } gpu;
typedef struct { unsigned gpu, memory; } utilization;
typedef struct { unsigned long long total, free, used; } memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } memory_v2;
typedef struct { unsigned pid; unsigned long long used; unsigned gpu_instance, compute_instance; } process;

#define RESERVED (500ULL << 20) /* by the driver */

static gpu gpus[16];
static unsigned count, users;

static int load(void) {
    FILE *state = fopen(STATE, "r");
    char device[32];
    gpu one;
    if (!state) return DRIVER_NOT_LOADED;
    for (count = 0; count < 16 && fscanf(state, "%u%u%u%u%u", &one.minor, &one.percent, &one.mib, &one.pid, &one.mig) == 5;) {
        snprintf(device, sizeof device, "/dev/nvidia%u", one.minor);
        if (!access(device, R_OK) || errno == ENOENT) gpus[count++] = one;
    }
    fclose(state);
    return SUCCESS;
}

int nvmlInitWithFlags(unsigned flags) {
    int status = flags > 3 ? INVALID_ARGUMENT : load();
    users += status == SUCCESS;
    return status;
}

int nvmlShutdown(void) { return users ? (users--, SUCCESS) : UNINITIALIZED; }

int nvmlDeviceGetCount_v2(unsigned *into) {
    if (!users) return UNINITIALIZED;
    load();
    *into = count;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, gpu **into) {
    *into = gpus + index;
    return index < count ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetMinorNumber(gpu *device, unsigned *into) {
    *into = device->minor;
    return SUCCESS;
}

int nvmlDeviceGetUUID(gpu *device, char *into, unsigned length) {
    snprintf(into, length, "GPU-%u", device->minor);
    return SUCCESS;
}

int nvmlDeviceGetName(gpu *device, char *into, unsigned length) {
    snprintf(into, length, "Stand-in%s", device->mig ? " MIG" : "");
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(gpu *device, utilization *into) {
    *into = (utilization){device->percent, 0};
    return device->mig ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetMemoryInfo(gpu *device, memory *into) {
    unsigned long long total = 40ULL << 30, used = RESERVED + ((unsigned long long)device->mib << 20);
    *into = (memory){total, total - used, used};
    return SUCCESS;
}

#ifndef OLD_DRIVER
int nvmlDeviceGetMemoryInfo_v2(gpu *device, memory_v2 *into) {
    unsigned long long total = 40ULL << 30, used = (unsigned long long)device->mib << 20;
    if (into->version != (sizeof *into | 2 << 24)) return INVALID_ARGUMENT;
    *into = (memory_v2){into->version, total, RESERVED, total - RESERVED - used, used};
    return SUCCESS;
}
#endif

int nvmlDeviceGetMigMode(gpu *device, unsigned *now, unsigned *pending) {
    *now = *pending = device->mig;
    return device->mig ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetComputeRunningProcesses_v3(gpu *device, unsigned *length, process *into) {
    unsigned room = *length;
    *length = device->pid != 0;
    if (*length > room) return INSUFFICIENT_SIZE;
    if (device->pid) *into = (process){device->pid, (unsigned long long)device->mib << 20, ~0U, ~0U};
    return SUCCESS;
}
