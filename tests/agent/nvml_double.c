/* A stand-in for libnvidia-ml.so.1, compiled against NVIDIA's header so that every signature and
 * struct is the real one. Its state is a mapped file: like hardware, it outlives a process, and a
 * test can change it under a running agent. -DOLD_DRIVER leaves out the newer functions. */
#include <fcntl.h>
#include <nvml.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { CARDS = 16, PROFILES = NVML_GPU_INSTANCE_PROFILE_COUNT, SLOTS = 8, ROOM = 32, TEXT = 96 };
enum { OWN_ACCOUNTING = 1, DMEM = 2 }; /* how the driver keeps memory limits */
#define MIB (1ull << 20)
#define OK NVML_SUCCESS

struct profile { int id, slices, max, mib, size, start_mask; };
struct process { int pid, mib, utilization, slice_start, graphics, used_at_ms; };
static int now_ms(void) { struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); return (t.tv_sec * 1000 + t.tv_nsec / 1000000) % 1000000000 + 1; }
/* A launch by the stand-in for CUDA shows for one sample period. What a test has set stays. */
static int utilization_of(struct process *p) { return p->used_at_ms && now_ms() - p->used_at_ms > 1000 ? 0 : p->utilization; }
struct event { int type, xid; };
struct limit { char cgroup[512]; unsigned long long bytes; };
struct nvmlDevice_st { int card, is_slice, gi, ci; char uuid[TEXT]; };
struct nvmlComputeInstance_st { int live, profile; struct nvmlDevice_st device; };
struct nvmlGpuInstance_st { int live, card, profile, start; struct nvmlComputeInstance_st ci[SLOTS]; };

struct card {
    struct nvmlDevice_st device;
    char name[TEXT], fail[TEXT * 4], hang[TEXT * 4], profile_names[PROFILES][TEXT];
    int total_mib, reserved_mib, minor, mig, lost, remap_failed, ci_names_slice;
    int idle_mib, compute_mode, virtualization, recovery_action, fail_code;
    int switch_links, switch_type, p2p_status, links_to[CARDS], pcie_level[CARDS];
    int process_count, event_count;
    struct profile profiles[PROFILES];
    struct process processes[ROOM];
    struct event events[ROOM];
    struct limit limits[ROOM];
    struct nvmlGpuInstance_st gi[SLOTS];
};
static struct state { int count, down, limits, serial, clients, calls, init_code; char version[TEXT]; struct card cards[CARDS]; } *S;
struct nvmlEventSet_st { int mask[CARDS], seen[CARDS]; };

/* ---- for the tests */

void double_open(const char *path) {
    int fd = open(path, O_RDWR | O_CREAT, 0600);
    if (fd < 0 || ftruncate(fd, sizeof *S)) abort();
    S = mmap(NULL, sizeof *S, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
}

void *double_field(int index, const char *name) {
    struct card *c = &S->cards[index];
#define GLOBAL(field) if (!strcmp(name, #field)) return &S->field;
#define FIELD(field) if (!strcmp(name, #field)) return &c->field;
    GLOBAL(count) GLOBAL(down) GLOBAL(limits) GLOBAL(clients) GLOBAL(calls) GLOBAL(init_code) GLOBAL(version)
    FIELD(idle_mib) FIELD(compute_mode) FIELD(virtualization) FIELD(recovery_action) FIELD(fail_code)
    FIELD(device.card) FIELD(device.uuid) FIELD(name) FIELD(fail) FIELD(hang) FIELD(profile_names)
    FIELD(total_mib) FIELD(reserved_mib) FIELD(minor) FIELD(mig) FIELD(lost) FIELD(remap_failed)
    FIELD(ci_names_slice) FIELD(switch_links) FIELD(switch_type) FIELD(p2p_status) FIELD(links_to)
    FIELD(pcie_level) FIELD(process_count) FIELD(event_count) FIELD(profiles) FIELD(processes)
    FIELD(events)
    abort();
}

static nvmlReturn_t enter(volatile struct card *c, const char *call) {
    while (strstr((char *)c->hang, call)) usleep(20000);
    S->calls++;
    if (!S->clients) abort(); /* the real library has freed what a handle points to */
    if (S->down) return NVML_ERROR_UNKNOWN;
    if (strstr((char *)c->fail, call)) return c->fail_code ? c->fail_code : NVML_ERROR_UNKNOWN;
    return c->lost ? NVML_ERROR_GPU_IS_LOST : OK;
}
#define ON_CARD(index) struct card *c = &S->cards[index]; { nvmlReturn_t r = enter(c, __func__); if (r) return r; }
#define REQUIRE(condition, error) if (!(condition)) return NVML_ERROR_##error

/* ---- identity and memory */

static int device_file = -1; /* a client holds the card's device file open */
nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    if (!S && getenv("NVML_DOUBLE_STATE")) double_open(getenv("NVML_DOUBLE_STATE"));
    REQUIRE(S && !S->down, DRIVER_NOT_LOADED);
    S->clients += !S->init_code;
    if (getenv("NVML_DOUBLE_DEVICE")) device_file = open(getenv("NVML_DOUBLE_DEVICE"), O_RDONLY);
    return S->init_code;
}
nvmlReturn_t nvmlShutdown(void) { REQUIRE(S->clients, UNINITIALIZED); S->clients--; close(device_file); return OK; }
nvmlReturn_t nvmlSystemGetDriverVersion(char *out, unsigned n) { snprintf(out, n, "%s", S->version); return OK; }
nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *version) { *version = 13040; return OK; }
const char *nvmlErrorString(nvmlReturn_t code) { return "error from the test library"; }
nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *n) { REQUIRE(!S->down, UNKNOWN); *n = S->count; return OK; }
nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned i, nvmlDevice_t *d) { ON_CARD(i) *d = &c->device; return OK; }
nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t d, char *out, unsigned n) { ON_CARD(d->card) snprintf(out, n, "%s", d->uuid); return OK; }
nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t d, char *out, unsigned n) { ON_CARD(d->card) snprintf(out, n, "%s", c->name); return OK; }
nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t d, unsigned *minor) { ON_CARD(d->card) REQUIRE(c->minor >= 0, NOT_SUPPORTED); *minor = c->minor; return OK; }
nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t d, nvmlComputeMode_t *mode) { ON_CARD(d->card) *mode = c->compute_mode; return OK; }
nvmlReturn_t nvmlDeviceGetVirtualizationMode(nvmlDevice_t d, nvmlGpuVirtualizationMode_t *mode) { ON_CARD(d->card) *mode = c->virtualization; return OK; }

static void address(nvmlPciInfo_t *pci, int bus) {
    memset(pci, 0, sizeof *pci);
    pci->bus = bus;
    snprintf(pci->busId, sizeof pci->busId, "00000000:%02X:00.0", bus);
}
nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t d, nvmlPciInfo_t *pci) { ON_CARD(d->card) address(pci, 0x0A + d->card); return OK; }

static unsigned long long used(struct card *c) {
    unsigned long long sum = c->idle_mib * MIB;
    for (int i = 0; i < c->process_count; i++) sum += c->processes[i].mib * MIB;
    return sum;
}
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t d, nvmlMemory_t *m) {
    ON_CARD(d->card) REQUIRE(c->total_mib, NOT_SUPPORTED);
    m->total = (c->total_mib - c->reserved_mib) * MIB, m->used = used(c), m->free = m->total - m->used;
    return OK;
}

/* ---- topology */

/* The far end of a link: a card's index, CARDS for a switch, or -1 if there is no such link. */
static int far_end(struct card *c, int link) {
    for (int peer = 0; peer < CARDS; peer++) if ((link -= c->links_to[peer]) < 0) return peer;
    return link < c->switch_links ? CARDS : -1;
}
nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t d, unsigned link, nvmlEnableState_t *state) {
    ON_CARD(d->card) REQUIRE(link < 18, INVALID_ARGUMENT); REQUIRE(far_end(c, 0) >= 0, NOT_SUPPORTED);
    *state = far_end(c, link) >= 0;
    return OK;
}
nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t d, unsigned link, nvmlPciInfo_t *pci) {
    ON_CARD(d->card) address(pci, far_end(c, link) == CARDS ? 0xC0 + link % 4 : 0x0A + far_end(c, link));
    return OK;
}
nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t a, nvmlDevice_t b, nvmlGpuP2PCapsIndex_t what, nvmlGpuP2PStatus_t *status) {
    ON_CARD(a->card) REQUIRE(what == NVML_P2P_CAPS_INDEX_NVLINK, INVALID_ARGUMENT);
    *status = c->p2p_status;
    return OK;
}
nvmlReturn_t nvmlDeviceGetTopologyCommonAncestor(nvmlDevice_t a, nvmlDevice_t b, nvmlGpuTopologyLevel_t *level) {
    ON_CARD(a->card) *level = c->pcie_level[b->card];
    return OK;
}

/* ---- health */

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) { *set = calloc(1, sizeof **set); return OK; }
nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) { free(set); return OK; }
nvmlReturn_t nvmlDeviceGetSupportedEventTypes(nvmlDevice_t d, unsigned long long *types) { *types = 0x1f; return OK; }
nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t d, unsigned long long types, nvmlEventSet_t set) {
    ON_CARD(d->card) set->mask[d->card] = types, set->seen[d->card] = c->event_count;
    return OK;
}
nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *out, unsigned ms) {
    for (unsigned waited = 0; waited <= ms; waited += 10) {
        if (waited) usleep(10000);
        if (!S->clients) abort();
        REQUIRE(!S->down, UNKNOWN);
        for (int i = 0; i < S->count; i++)
            while (set->seen[i] < S->cards[i].event_count) {
                struct event e = S->cards[i].events[set->seen[i]++];
                if (!(e.type & set->mask[i])) continue;
                *out = (nvmlEventData_t){&S->cards[i].device, e.type, e.xid, -1, -1};
                return OK;
            }
        /* The header allows this, and does not say that it ever stops. */
        for (int i = 0; i < S->count; i++) REQUIRE(!set->mask[i] || !S->cards[i].lost, GPU_IS_LOST);
    }
    return NVML_ERROR_TIMEOUT;
}
nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t d, unsigned *fixed, unsigned *unfixed, unsigned *pending, unsigned *failed) {
    ON_CARD(d->card) *fixed = *unfixed = *pending = 0, *failed = c->remap_failed;
    return OK;
}

/* ---- processes */

/* The first process also draws, so it can be listed twice. Drivers 535.43 to 535.86 write longer
 * records than the header's: https://github.com/XuehaiPan/nvitop/issues/79 */
static nvmlReturn_t list_processes(struct card *c, int graphics, unsigned *n, nvmlProcessInfo_t *out) {
    unsigned room = *n, stride = strncmp(S->version, "535.54", 6) ? sizeof *out : 32;
    *n = 0;
    for (struct process *p = c->processes; p < c->processes + c->process_count; p++) {
        if (graphics ? !p->graphics && p != c->processes : p->graphics) continue;
        if (*n < room) *(nvmlProcessInfo_t *)((char *)out + *n * stride) = (nvmlProcessInfo_t){p->pid, p->mib * MIB, -1, -1};
        ++*n;
    }
    return room >= *n ? OK : NVML_ERROR_INSUFFICIENT_SIZE;
}
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t d, unsigned *n, nvmlProcessInfo_t *out) { ON_CARD(d->card) return list_processes(c, 0, n, out); }
nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v3(nvmlDevice_t d, unsigned *n, nvmlProcessInfo_t *out) { ON_CARD(d->card) return list_processes(c, 1, n, out); }
nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t d, nvmlUtilization_t *rates) {
    ON_CARD(d->card) REQUIRE(!c->mig, NOT_SUPPORTED);
    rates->gpu = rates->memory = 0;
    for (int i = 0; i < c->process_count; i++) rates->gpu += utilization_of(&c->processes[i]);
    return OK;
}
nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t d, nvmlProcessUtilizationSample_t *out, unsigned *n, unsigned long long since) {
    ON_CARD(d->card) REQUIRE(!c->mig, NOT_SUPPORTED);
    /* By nvml.h, it has only the processes "that had some non-zero utilization". */
    *n = 0;
    for (struct process *p = c->processes; p < c->processes + c->process_count; p++)
        if (utilization_of(p)) { if (out) out[*n] = (nvmlProcessUtilizationSample_t){p->pid, since + 1, p->utilization}; ++*n; }
    REQUIRE(*n, NOT_FOUND); REQUIRE(out, INSUFFICIENT_SIZE);
    return OK;
}

/* ---- MIG */

static int by_id(struct card *c, unsigned id) {
    for (int i = 0; i < PROFILES; i++) if (c->profiles[i].slices && c->profiles[i].id == id) return i;
    return -1;
}
#define PROFILE(id) REQUIRE(by_id(c, id) >= 0, NOT_SUPPORTED); struct profile *p = &c->profiles[by_id(c, id)]
#define ON_INSTANCE(gi) ON_CARD(gi->card) REQUIRE(gi->live, INVALID_ARGUMENT); struct profile *p = &c->profiles[gi->profile]
static const int CI_SLICES[] = {1, 2, 3, 4, 7};
enum { CI_ID_BASE = 40, GI_ID_BASE = 3 }; /* so that an ID is never mistaken for an index */

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t d, unsigned *current, unsigned *pending) {
    ON_CARD(d->card) REQUIRE(c->profiles[0].slices, NOT_SUPPORTED);
    *current = c->mig, *pending = 1;
    return OK;
}
#define FILL_PROFILE(number, info) \
    ON_CARD(d->card) REQUIRE(number < 17, INVALID_ARGUMENT); struct profile *p = &c->profiles[number]; \
    REQUIRE(c->mig && p->slices, NOT_SUPPORTED); \
    info->id = p->id, info->sliceCount = p->slices, info->instanceCount = p->max, info->memorySizeMB = p->mib
nvmlReturn_t nvmlDeviceGetGpuInstanceProfileInfo(nvmlDevice_t d, unsigned number, nvmlGpuInstanceProfileInfo_t *info) { FILL_PROFILE(number, info); return OK; }
nvmlReturn_t nvmlDeviceGetGpuInstancePossiblePlacements_v2(nvmlDevice_t d, unsigned id, nvmlGpuInstancePlacement_t *out, unsigned *n) {
    ON_CARD(d->card) PROFILE(id);
    *n = 0;
    for (int start = 0; start < SLOTS; start++)
        if (p->start_mask >> start & 1) { if (out) out[*n] = (nvmlGpuInstancePlacement_t){start, p->size}; ++*n; }
    return OK;
}
nvmlReturn_t nvmlDeviceGetGpuInstances(nvmlDevice_t d, unsigned id, nvmlGpuInstance_t *out, unsigned *n) {
    ON_CARD(d->card) PROFILE(id);
    *n = 0;
    for (int i = 0; i < SLOTS; i++) if (c->gi[i].live && &c->profiles[c->gi[i].profile] == p) out[(*n)++] = &c->gi[i];
    return OK;
}
nvmlReturn_t nvmlDeviceGetGpuInstanceById(nvmlDevice_t d, unsigned id, nvmlGpuInstance_t *out) {
    ON_CARD(d->card) REQUIRE(id - GI_ID_BASE < SLOTS && c->gi[id - GI_ID_BASE].live, NOT_FOUND);
    *out = &c->gi[id - GI_ID_BASE];
    return OK;
}
nvmlReturn_t nvmlGpuInstanceGetInfo(nvmlGpuInstance_t gi, nvmlGpuInstanceInfo_t *info) {
    ON_INSTANCE(gi);
    *info = (nvmlGpuInstanceInfo_t){&c->device, GI_ID_BASE + gi->start, p->id, {gi->start, p->size}};
    return OK;
}
nvmlReturn_t nvmlDeviceCreateGpuInstanceWithPlacement(nvmlDevice_t d, unsigned id, const nvmlGpuInstancePlacement_t *at, nvmlGpuInstance_t *out) {
    ON_CARD(d->card) PROFILE(id);
    REQUIRE(at->start < SLOTS && p->start_mask >> at->start & 1 && at->size == p->size, INVALID_ARGUMENT);
    int alike = 0;
    for (unsigned i = 0; i < SLOTS; i++) {
        struct profile *other = &c->profiles[c->gi[i].profile];
        if (!c->gi[i].live) continue;
        REQUIRE(i + other->size <= at->start || at->start + at->size <= i, INSUFFICIENT_RESOURCES);
        alike += other == p;
    }
    REQUIRE(alike < p->max, INSUFFICIENT_RESOURCES);
    *(*out = &c->gi[at->start]) = (struct nvmlGpuInstance_st){1, d->card, by_id(c, id), at->start};
    return OK;
}
nvmlReturn_t nvmlGpuInstanceDestroy(nvmlGpuInstance_t gi) {
    ON_CARD(gi->card)
    for (int i = 0; i < SLOTS; i++) REQUIRE(!gi->ci[i].live, IN_USE);
    gi->live = 0;
    return OK;
}
nvmlReturn_t nvmlGpuInstanceGetComputeInstanceProfileInfo(nvmlGpuInstance_t gi, unsigned number, unsigned engines, nvmlComputeInstanceProfileInfo_t *info) {
    ON_INSTANCE(gi); REQUIRE(number < 5 && !engines && CI_SLICES[number] <= p->slices, NOT_SUPPORTED);
    *info = (nvmlComputeInstanceProfileInfo_t){CI_ID_BASE + number, CI_SLICES[number], p->slices / CI_SLICES[number], 14 * CI_SLICES[number]};
    return OK;
}
nvmlReturn_t nvmlGpuInstanceGetComputeInstances(nvmlGpuInstance_t gi, unsigned id, nvmlComputeInstance_t *out, unsigned *n) {
    ON_CARD(gi->card) *n = 0;
    for (int i = 0; i < SLOTS; i++) if (gi->ci[i].live && gi->ci[i].profile + CI_ID_BASE == id) out[(*n)++] = &gi->ci[i];
    return OK;
}
nvmlReturn_t nvmlGpuInstanceCreateComputeInstance(nvmlGpuInstance_t gi, unsigned id, nvmlComputeInstance_t *out) {
    ON_INSTANCE(gi); REQUIRE(id - CI_ID_BASE < 5, INVALID_ARGUMENT);
    int taken = CI_SLICES[id - CI_ID_BASE], vacant = 0;
    for (int i = SLOTS - 1; i >= 0; i--) if (gi->ci[i].live) taken += CI_SLICES[gi->ci[i].profile]; else vacant = i;
    REQUIRE(taken <= p->slices, INSUFFICIENT_RESOURCES);
    *(*out = &gi->ci[vacant]) = (struct nvmlComputeInstance_st){1, id - CI_ID_BASE, {gi->card, 1, gi->start, vacant}};
    snprintf((*out)->device.uuid, TEXT, "MIG-%08x-0000-5000-8000-000000000000", ++S->serial);
    return OK;
}
nvmlReturn_t nvmlComputeInstanceGetInfo_v2(nvmlComputeInstance_t ci, nvmlComputeInstanceInfo_t *info) {
    ON_CARD(ci->device.card)
    *info = (nvmlComputeInstanceInfo_t){c->ci_names_slice ? &ci->device : &c->device, &c->gi[ci->device.gi], ci->device.ci, CI_ID_BASE + ci->profile};
    return OK;
}
nvmlReturn_t nvmlComputeInstanceDestroy(nvmlComputeInstance_t ci) {
    ON_CARD(ci->device.card)
    for (int i = 0; i < c->process_count; i++) REQUIRE(c->processes[i].slice_start != ci->device.gi, IN_USE);
    ci->live = 0;
    return OK;
}
nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t d, unsigned *n) { *n = SLOTS; return OK; }
nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t d, unsigned i, nvmlDevice_t *out) {
    ON_CARD(d->card) /* indices shift as slices come and go */
    for (int at = 0; at < SLOTS * SLOTS; at++)
        if (c->gi[at / SLOTS].ci[at % SLOTS].live && !i--) return *out = &c->gi[at / SLOTS].ci[at % SLOTS].device, OK;
    return NVML_ERROR_NOT_FOUND;
}
nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t d, unsigned *id) { REQUIRE(d->is_slice, NOT_SUPPORTED); *id = GI_ID_BASE + d->gi; return OK; }
nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t d, unsigned *id) { REQUIRE(d->is_slice, NOT_SUPPORTED); *id = d->ci; return OK; }

/* ---- what an old driver lacks */
#ifndef OLD_DRIVER

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t d, nvmlMemory_v2_t *m) {
    ON_CARD(d->card) REQUIRE(m->version == nvmlMemory_v2, ARGUMENT_VERSION_MISMATCH); REQUIRE(c->total_mib, NOT_SUPPORTED);
    m->total = c->total_mib * MIB, m->reserved = c->reserved_mib * MIB - 4096, m->used = used(c);
    m->free = m->total - m->reserved - m->used;
    return OK;
}
nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t d, unsigned link, nvmlIntNvLinkDeviceType_t *type) {
    ON_CARD(d->card) *type = far_end(c, link) == CARDS ? c->switch_type : NVML_NVLINK_DEVICE_TYPE_GPU;
    return OK;
}
nvmlReturn_t nvmlDeviceGetGpuInstanceProfileInfoV(nvmlDevice_t d, unsigned number, nvmlGpuInstanceProfileInfo_v2_t *info) {
    REQUIRE(info->version == nvmlGpuInstanceProfileInfo_v2, ARGUMENT_VERSION_MISMATCH);
    FILL_PROFILE(number, info);
    snprintf(info->name, sizeof info->name, "MIG %.60s", c->profile_names[number]);
    return OK;
}
nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t d, int n, nvmlFieldValue_t *values) {
    ON_CARD(d->card)
    for (nvmlFieldValue_t *v = values; v < values + n; v++) {
        int known = v->fieldId == NVML_FI_DEV_GET_GPU_RECOVERY_ACTION && c->recovery_action >= 0;
        v->nvmlReturn = known ? OK : NVML_ERROR_NOT_SUPPORTED, v->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
        v->value.ullVal = -1; /* the header: undefined unless the field's own code is success */
        if (known) v->value.uiVal = c->recovery_action;
    }
    return OK;
}

/* Memory limits follow memacctGetLimits and memacctSetLimits in
 * https://github.com/NVIDIA/open-gpu-kernel-modules/blob/615.71.09/src/nvidia/src/kernel/mem_mgr/memacct.c
 * A read gives the nearest limit at or above the cgroup, or NotSupported, and the root takes none. */
static int file_has(const char *folder, const char *name, const char *word) {
    char path[1024], text[256] = "";
    snprintf(path, sizeof path, "%s/%s", folder, name);
    int fd = open(path, O_RDONLY), found = fd >= 0 && read(fd, text, sizeof text - 1) >= 0 && strstr(text, word);
    if (fd >= 0) close(fd);
    return found;
}
static struct limit *limit_of(struct card *c, const char *cgroup) {
    struct limit *limit = c->limits;
    while (limit < c->limits + ROOM - 1 && limit->bytes && strcmp(limit->cgroup, cgroup)) limit++;
    return limit;
}
nvmlReturn_t nvmlDeviceSetMemoryLimits_v1(nvmlDevice_t d, nvmlSetMemoryLimits_v1_t *wanted) {
    const char *cgroup = wanted->nameSpace;
    ON_CARD(d->card) REQUIRE(S->limits && c->total_mib, NOT_SUPPORTED); REQUIRE(!access(cgroup, F_OK), OPERATING_SYSTEM);
    REQUIRE(!file_has(cgroup, "cgroup.controllers", "") || file_has(cgroup, "../cgroup.controllers", ""), NOT_SUPPORTED);
    REQUIRE(S->limits != DMEM || file_has(cgroup, "../cgroup.subtree_control", "dmem"), OPERATING_SYSTEM);
    REQUIRE(!wanted->softLimit, INVALID_ARGUMENT);
    REQUIRE(wanted->hardLimit <= c->total_mib * MIB || wanted->hardLimit == NVML_DEVICE_MEMORY_LIMIT_MAX, INVALID_ARGUMENT);
    struct limit *limit = limit_of(c, cgroup);
    snprintf(limit->cgroup, sizeof limit->cgroup, "%s", cgroup);
    limit->bytes = wanted->hardLimit;
    return OK;
}
nvmlReturn_t nvmlDeviceGetMemoryLimits_v1(nvmlDevice_t d, nvmlGetMemoryLimits_v1_t *out) {
    ON_CARD(d->card) REQUIRE(S->limits, NOT_SUPPORTED); REQUIRE(!access(out->nameSpace, F_OK), OPERATING_SYSTEM);
    char cgroup[512], *end;
    snprintf(cgroup, sizeof cgroup, "%s", out->nameSpace);
    while (!limit_of(c, cgroup)->bytes) {
        REQUIRE(end = strrchr(cgroup, '/'), NOT_SUPPORTED);
        *end = 0;
    }
    out->hardLimit = limit_of(c, cgroup)->bytes;
    return OK;
}

/* Older names, which HAMi-core calls. */
#undef nvmlDeviceGetHandleByIndex
nvmlReturn_t nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned i, nvmlDevice_t *d) { ON_CARD(i) *d = &c->device; return OK; }
#undef nvmlDeviceGetComputeRunningProcesses
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t d, unsigned *n, nvmlProcessInfo_v1_t *out) {
    nvmlProcessInfo_t all[ROOM];
    nvmlReturn_t result = nvmlDeviceGetComputeRunningProcesses_v3(d, n, all);
    for (unsigned i = 0; !result && i < *n; i++) out[i] = (nvmlProcessInfo_v1_t){all[i].pid, all[i].usedGpuMemory};
    return result;
}

/* How many limits are in force on a card. */
int double_limit_count(int index) {
    int count = 0;
    for (struct limit *l = S->cards[index].limits; l->bytes; l++) count += l->bytes != NVML_DEVICE_MEMORY_LIMIT_MAX;
    return count;
}

/* For the stand-in for CUDA: the card's memory, or the limit of a cgroup that lists this process.
 * A process is charged to its own cgroup only if that has the driver's controller: see os_cgroup_for_pid in
 * kernel-open/nvidia/os-interface.c. */
int double_total_mib(int index) {
    struct card *c = &S->cards[index];
    char pid[16];
    snprintf(pid, sizeof pid, "%d", getpid());
    for (struct limit *l = c->limits; l->bytes; l++)
        if (l->bytes != NVML_DEVICE_MEMORY_LIMIT_MAX && file_has(l->cgroup, "cgroup.procs", pid) &&
            file_has(l->cgroup, "../cgroup.subtree_control", S->limits == DMEM ? "dmem" : "misc"))
            return l->bytes / MIB;
    return c->total_mib - c->reserved_mib;
}

/* For the stand-in for CUDA: this process now holds `mib` more and keeps the card that busy.
 * It returns 0 if there is no room. */
int double_use(int index, int mib, int utilization) {
    struct card *c = &S->cards[index];
    struct process *p = c->processes;
    while (p < c->processes + c->process_count && p->pid != getpid()) p++;
    if (p == c->processes + c->process_count) *p = (struct process){getpid(), 0, 0, -1, 0}, c->process_count++;
    if (p->mib + mib > double_total_mib(index)) return 0;
    p->mib += mib, p->utilization = utilization, p->used_at_ms = utilization ? now_ms() : 0;
    if (!p->mib) *p = c->processes[--c->process_count];
    return 1;
}
#endif
