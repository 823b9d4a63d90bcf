/* A stand-in for libcuda.so.1, with the calls of cuda_process.py and those that HAMi-core adds.
 * What a process uses goes to the stand-in for NVML.
 * The types have the sizes of those in NVIDIA's cuda.h. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE = 100, INVALID_CONTEXT = 201, NOT_FOUND = 500 };
enum { CONTEXT_MIB = 420, MODULE_MIB = 100, CARDS = 16 };
#define REQUIRE(condition, error) if (!(condition)) return error

void double_open(const char *path);
void *double_field(int index, const char *name);
int double_use(int index, int mib, int utilization);
int double_total_mib(int index);

/* Handles point here, above 32 bits, so that one cut to an int is noticed. */
static char context, module, function, *current;
static const char *source;
static int card, held_mib, launches;

static int use(int mib, int utilization) {
    REQUIRE(double_use(card, mib, utilization), OUT_OF_MEMORY);
    held_mib += mib;
    return OK;
}
int cuInit(unsigned flags) {
    double_open(getenv("NVML_DOUBLE_STATE"));
    const char *wanted = getenv("CUDA_VISIBLE_DEVICES");
    while (wanted && card < CARDS && strcmp(double_field(card, "device.uuid"), wanted)) card++;
    return card < CARDS ? OK : NO_DEVICE;
}
int cuGetErrorName(int code, const char **name) { *name = "CUDA_ERROR_FROM_THE_STAND_IN"; return OK; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return OK; }
int cuDeviceGetCount(int *count) { *count = 1; return OK; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 1024; return OK; }
int cuCtxGetDevice(int *device) { *device = 0; return OK; }
int cuCtxGetCurrent(void **out) { *out = current; return OK; }
int cuDevicePrimaryCtxRetain(void **out, int device) { *out = &context; return use(CONTEXT_MIB, 0); }
int cuDevicePrimaryCtxRelease_v2(int device) { return use(-held_mib, 0); }
int cuCtxSetCurrent(void *wanted) { REQUIRE(wanted == &context, INVALID_CONTEXT); current = wanted; return OK; }
int cuCtxSynchronize(void) { usleep(5000); return current ? OK : INVALID_CONTEXT; }
/* HAMi-core passes this call on and counts nothing for it (src/cuda/event.c there). */
int cuModuleLoadData(void **out, const void *image) { *out = &module, source = strdup(image); return use(MODULE_MIB, 0); }
int cuModuleGetFunction(void **out, void *from, const char *name) {
    REQUIRE(from == &module && strstr(source, name), NOT_FOUND);
    *out = &function;
    return OK;
}
int cuMemAlloc_v2(unsigned long long *pointer, size_t bytes) { *pointer = 1ull << 40; return use(bytes >> 20, 0); }
int cuMemsetD8_v2(unsigned long long pointer, unsigned char value, size_t n) { return pointer == 1ull << 40 ? OK : INVALID_VALUE; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = *total = (size_t)double_total_mib(card) << 20; return OK; }
int cuLaunchKernel(void *f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared,
                   void *stream, void **parameters, void **extra) {
    REQUIRE(f == &function && gx && gy && gz && bx && by && bz && !stream && !extra, INVALID_VALUE);
    REQUIRE(*(unsigned long long *)parameters[0], INVALID_VALUE);
    return use(0, launches++ ? 95 : 0);
}
