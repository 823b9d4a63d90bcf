/* A stand-in for HAMi-core. It keeps that library's contract with its installer, and no more:
 * limits come from variables, and the processes of a container share one mapped file, which starts
 * as shared_region_t does in src/multiprocess/multiprocess_memory_limit.h of
 * https://github.com/Project-HAMi/HAMi-core. Memory is never given back. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OUT_OF_MEMORY = 2, CARDS = 16, CONTEXT_BYTES = 420 << 20 };
static struct {
    int32_t initialized;
    uint32_t major, minor;
    int32_t sm_flag;
    size_t owner;
    sem_t lock;
    uint64_t count;
    char uuids[CARDS][96];
    uint64_t limit[CARDS], sm_limit[CARDS], used;
} *region;

static void *look_up(void *handle, const char *name) {
    void *(*real)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    if (!real) real = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.17"); /* on arm64 */
    return real(handle, name);
}
#define DRIVER(name) ((__typeof__(&name))look_up(dlopen("libcuda.so.1", RTLD_LAZY), #name))
static uint64_t number(const char *name) { return getenv(name) ? atoll(getenv(name)) : 0; }

int cuInit(unsigned flags) {
    int fd = open(getenv("CUDA_DEVICE_MEMORY_SHARED_CACHE"), O_RDWR | O_CREAT, 0666);
    if (fd < 0 || ftruncate(fd, sizeof *region)) exit(1);
    region = mmap(NULL, sizeof *region, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    for (int i = 0; i < CARDS && !region->initialized; i++) {
        region->limit[i] = number(i ? "CUDA_DEVICE_MEMORY_LIMIT" : "CUDA_DEVICE_MEMORY_LIMIT_0") << 20;
        region->sm_limit[i] = number("CUDA_DEVICE_SM_LIMIT") ?: 100;
    }
    region->major = 1, region->minor = 2, region->initialized = 19920718;
    region->used += CONTEXT_BYTES;
    return DRIVER(cuInit)(flags);
}
int cuMemAlloc_v2(unsigned long long *pointer, size_t bytes) {
    if (region->limit[0] && region->used + bytes > region->limit[0]) return OUT_OF_MEMORY;
    region->used += bytes;
    return DRIVER(cuMemAlloc_v2)(pointer, bytes);
}
int cuMemGetInfo_v2(size_t *free, size_t *total) {
    *total = region->limit[0], *free = *total - region->used;
    return 0;
}
int cuCtxSynchronize(void) {
    usleep(500000 / region->sm_limit[0] - 5000); /* the stand-in for CUDA takes 5 ms */
    return DRIVER(cuCtxSynchronize)();
}

/* Frameworks find the driver's functions by name, which a preload alone would not catch. */
void *dlsym(void *handle, const char *name) {
#define HOOK(function) if (!strcmp(name, #function)) return function;
    HOOK(cuInit) HOOK(cuMemAlloc_v2) HOOK(cuMemGetInfo_v2) HOOK(cuCtxSynchronize)
    return look_up(handle, name);
}
