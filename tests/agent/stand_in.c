/* A stand-in for libnvidia-ml.so.1 and libcuda.so.1. Every answer comes from the file that
 * STAND_IN_STATE names, read anew at each call. Its lines are "DEVICE KEY VALUE"; device 0 is the
 * driver. A missing key is "not supported", "!N" is error N, and "hang" and "exit" do just that. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

enum { NO_ATTACH = 2, PER_XID = 3, NO_DEVICE = 100 };
enum { NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, MOST = 64 };
typedef unsigned long long u64;
typedef long device;

static char value[4096];
static u64 numbers[MOST];
static int how_many;

static int look_up(device wanted, const char *key) {
    char line[4096], prefix[64];
    int length = snprintf(prefix, sizeof prefix, "%ld %s ", wanted, key), found = 0;
    FILE *state = fopen(getenv("STAND_IN_STATE"), "r");
    while (!found && fgets(line, sizeof line, state)) found = !strncmp(line, prefix, length);
    fclose(state);
    if (!found) return NOT_SUPPORTED;
    line[strcspn(line, "\n")] = 0;
    strcpy(value, line + length);
    if (!strcmp(value, "hang")) sleep(60);
    if (!strcmp(value, "exit")) _exit(255);
    if (value[0] == '!') return atoi(value + 1);
    char *at = value, *end;
    for (how_many = 0; how_many < MOST; how_many++, at = end) {
        numbers[how_many] = strtoull(at, &end, 10);
        if (end == at) break;
    }
    return 0;
}

/* The key "all" answers for every other key of its device. */
static int get(device wanted, const char *key) {
    int error = look_up(wanted, "all");
    return error == NOT_SUPPORTED ? look_up(wanted, key) : error;
}

#define GET(wanted, key) do { int error = get(wanted, key); if (error) return error; } while (0)
#define NUMBER(name, key) \
    int name(device d, unsigned *out) { GET(d, key); *out = numbers[0]; return 0; }
#define TEXT(name, key) int name(device d, char *out, unsigned size) { \
    GET(d, key); snprintf(out, size, "%s", value); return 0; }

const char *nvmlErrorString(int error) { return "Stand-in error"; }

/* An open card is a shared lock on a file of its own. A plain start opens every card. With
 * NO_ATTACH each is opened with its handle, and "lazy_count" replaces the count if it is set. */
static int files[MOST], heard[MOST], registered[MOST], is_lazy;

static void attach(device d) {
    char path[4096];
    snprintf(path, sizeof path, "%s.%ld", getenv("STAND_IN_STATE"), d - 1);
    if (!files[d]) flock(files[d] = open(path, O_RDONLY | O_CREAT, 0666), LOCK_SH);
}

int nvmlInitWithFlags(unsigned flags) {
    GET(0, "count");
    is_lazy = flags & NO_ATTACH;
    for (device d = 1; !is_lazy && d <= numbers[0]; d++) attach(d);
    return 0;
}

int nvmlShutdown(void) {
    for (device d = 1; d < MOST; d++) {
        if (files[d]) close(files[d]);
        files[d] = registered[d] = 0;
    }
    return 0;
}

int nvmlDeviceGetCount_v2(unsigned *out) {
    if (!is_lazy || get(0, "lazy_count")) GET(0, "count");
    *out = numbers[0];
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, device *out) {
    attach(*out = index + 1);
    return 0;
}

NUMBER(nvmlDeviceGetMinorNumber, "minor")
NUMBER(nvmlDeviceGetComputeMode, "compute_mode")
NUMBER(nvmlDeviceGetGpuInstanceId, "gpu_instance")
NUMBER(nvmlDeviceGetComputeInstanceId, "compute_instance")
TEXT(nvmlDeviceGetUUID, "uuid")
TEXT(nvmlDeviceGetName, "name")
NUMBER(nvmlDeviceGetUtilizationRates, "utilization")
NUMBER(nvmlDeviceGetPowerUsage, "milliwatts")

int nvmlDeviceGetTemperature(device d, int sensor, unsigned *out) {
    GET(d, "temperature");
    *out = numbers[0];
    return 0;
}

/* Without the key "used", it is the sum of the processes' memory. */
static u64 used_memory(device d) {
    u64 used = 0;
    if (!get(d, "used")) return numbers[0];
    if (get(d, "processes")) return 0;
    for (int i = 1; i < how_many; i += 2) used += numbers[i] == -1ULL ? 0 : numbers[i];
    return used;
}

int nvmlDeviceGetMemoryInfo_v2(device d, u64 *out) {
    out[4] = used_memory(d);
    GET(d, "reserved");
    out[2] = numbers[0];
    GET(d, "memory");
    out[1] = numbers[0];
    return 0;
}

int nvmlDeviceGetMemoryInfo(device d, u64 *out) {
    out[2] = used_memory(d);
    GET(d, "memory");
    *out = numbers[0];
    return 0;
}

int nvmlDeviceGetPciInfo_v3(device d, unsigned *out) {
    GET(d, "bus");
    out[5] = numbers[0];
    return 0;
}

struct process { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; };

static int list(device d, const char *key, unsigned *count, struct process *out) {
    GET(d, key);
    unsigned room = *count;
    *count = how_many / 2;
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++)
        out[i] = (struct process){numbers[2 * i], numbers[2 * i + 1]};
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(device d, unsigned *count, struct process *out) {
    return list(d, "processes", count, out);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(device d, unsigned *count, struct process *out) {
    return list(d, "graphics", count, out);
}

struct sample { unsigned pid; u64 at; unsigned sm, memory, encoder, decoder; };

int nvmlDeviceGetProcessUtilization(device d, struct sample *out, unsigned *count, u64 since) {
    GET(d, "process_utilization");
    if (!how_many) return NOT_FOUND;
    unsigned room = *count;
    *count = how_many / 2;
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++)
        out[i] = (struct sample){numbers[2 * i], since + 1, numbers[2 * i + 1]};
    return 0;
}

int nvmlDeviceGetMigMode(device d, unsigned *current, unsigned *pending) {
    GET(d, "slices");
    *current = *pending = 1;
    return 0;
}

int nvmlDeviceGetMaxMigDeviceCount(device d, unsigned *out) { *out = 7; return 0; }

int nvmlDeviceGetMigDeviceHandleByIndex(device d, unsigned index, device *out) {
    GET(d, "slices");
    if (index >= how_many) return NOT_FOUND;
    *out = numbers[index];
    return 0;
}

/* Two cards are linked if they have the same number under the key. */
static int share(device one, device other, const char *key) {
    if (get(one, key)) return 0;
    u64 first = numbers[0];
    return !get(other, key) && numbers[0] == first;
}

int nvmlDeviceGetP2PStatus(device one, device other, int kind, unsigned *out) {
    *out = kind == 2 && share(one, other, "nvlink") ? 0 : 5;
    return 0;
}

int nvmlDeviceGetTopologyCommonAncestor(device one, device other, unsigned *out) {
    GET(one, "switch");
    *out = share(one, other, "switch") ? 10 : 50;
    return 0;
}

int nvmlDeviceGetTotalEccErrors(device d, int kind, int counter, u64 *out) {
    GET(d, "ecc_errors");
    *out = numbers[0];
    return 0;
}

int nvmlDeviceGetRemappedRows(device d, unsigned *a, unsigned *b, unsigned *c, unsigned *failed) {
    GET(d, "remap_failed");
    *failed = numbers[0];
    return 0;
}

/* "xids" lists every Xid that a card has raised, each followed by its GPU instance and its compute
 * instance. A listener hears those after it registered. */
struct event { device card; u64 kind, xid; unsigned gpu_instance, compute_instance; };

int nvmlEventSetCreate(long *out) { *out = 1; return 0; }
int nvmlEventSetFree(long set) { return 0; }

int nvmlDeviceRegisterEvents(device d, u64 kinds, long set) {
    GET(d, "xids");
    registered[d] = 1;
    heard[d] = how_many;
    return 0;
}

int nvmlEventSetWait_v2(long set, struct event *out, unsigned milliseconds) {
    for (device d = 1; d < MOST; d++) {
        if (registered[d] && !get(d, "xids") && heard[d] < how_many) {
            u64 *next = numbers + heard[d];
            *out = (struct event){d, 8, next[0], next[1], next[2]};
            heard[d] += PER_XID;
            return 0;
        }
    }
    return TIMEOUT;
}

static int is_denied(device d) {
    char path[64];
    if (look_up(d, "minor")) return 0;
    snprintf(path, sizeof path, "/dev/nvidia%llu", numbers[0]);
    return access(path, R_OK | W_OK) && errno == EPERM;
}

/* CUDA shows the one device named in CUDA_VISIBLE_DEVICES, unless "cuda_shows" names another. */
int cuInit(unsigned flags) {
    /* "cuda_init" is the driver's answer, or a card's if that card is visible. */
    int error = look_up(0, "cuda_init");
    for (device d = 1; error == NOT_SUPPORTED && !look_up(d, "uuid"); d++)
        if (strstr(getenv("CUDA_VISIBLE_DEVICES"), value))
            error = is_denied(d) ? NO_DEVICE : look_up(d, "cuda_init");
    return error == NOT_SUPPORTED ? 0 : error;
}

int cuDeviceGetCount(int *out) { *out = 1; return 0; }
int cuDeviceGet(int *out, int ordinal) { *out = ordinal; return 0; }

int cuDeviceGetUuid_v2(unsigned char *out, int ordinal) {
    const char *text = look_up(0, "cuda_shows") ? getenv("CUDA_VISIBLE_DEVICES") : value;
    if (strlen(text) < strlen("GPU-")) {
        GET(atoi(text) + 1, "uuid"); /* An index. The cards are taken to be in PCI order. */
        text = value;
    } else if (text[3] != '-') {
        return 101; /* Without its prefix, a UUID names no device. */
    }
    if (text[3] == '-') text += strlen("GPU");
    for (int i = 0; i < 16; i++, text += 2) {
        if (*text == '-') text++;
        sscanf(text, "%2hhx", out + i);
    }
    return 0;
}
