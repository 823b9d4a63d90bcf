/* For a container without Python: prints the card's size, tries each argument's MiB, and stays. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuMemGetInfo_v2(size_t *free, size_t *total);
int cuMemAlloc_v2(unsigned long long *pointer, size_t bytes);

int main(int count, char **arguments) {
    void *context;
    size_t free, total;
    unsigned long long pointer;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
    if (cuMemGetInfo_v2(&free, &total)) return 1;
    printf("%s of %zu MiB", getenv("GPUCTL_MEMORY_FRACTION"), total >> 20);
    for (int i = 1; i < count; i++) {
        int code = cuMemAlloc_v2(&pointer, atoll(arguments[i]) << 20);
        printf(", %s %s", arguments[i], code == 2 ? "refused" : code ? "failed" : "granted");
    }
    puts("");
    fflush(stdout);
    return pause();
}
