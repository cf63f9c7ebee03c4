/* The CUDA runtime. Device memory is host memory, and a kernel launch does nothing. */
#include "standin.h"
#include <dlfcn.h>
#include <driver_types.h>
#include <malloc.h>

static __thread int current_device, last_error;
static long allocated;

int use_context(void) {
    void *context;
    int error = cuInit(0);
    if (error) return error;
    cuDevicePrimaryCtxRetain(&context, current_device);
    cuCtxSetCurrent(context);
    return context_error();
}

#define CHECK(status) do { int error = (status); if (error) return last_error = error; } while (0)
#define NEEDS_DRIVER CHECK(cuInit(0))
#define NEEDS_CONTEXT CHECK(injected(__func__)); CHECK(use_context())
#define DOES_NOTHING(name) int name() { NEEDS_CONTEXT; return SUCCESS; }
#define MAKES_A_HANDLE(name) int name(void **handle) { NEEDS_CONTEXT; *handle = malloc(1); return SUCCESS; }
#define COPIES(name) int name(void *to, void *from, size_t size) { NEEDS_CONTEXT; memmove(to, from, size); return SUCCESS; }
#define IS_NOT_CAPTURING(name) int name(void *stream, int *status) { NEEDS_DRIVER; *status = 0; return SUCCESS; }

/* Errors and devices */

int cudaPeekAtLastError(void) { return context_error() ?: last_error; }
int cudaGetLastError(void) { int error = cudaPeekAtLastError(); last_error = SUCCESS; return error; }
int cudaDriverGetVersion(int *version) { *version = 13000; return SUCCESS; }
int cudaGetDeviceCount(int *count) { NEEDS_DRIVER; return cuDeviceGetCount(count); }
int cudaGetDevice(int *device) { NEEDS_DRIVER; *device = current_device; return SUCCESS; }
int cudaDeviceCanAccessPeer(int *can) { NEEDS_DRIVER; *can = 0; return SUCCESS; }

int cudaSetDevice(int device) {
    int count;
    CHECK(cudaGetDeviceCount(&count));
    CHECK(device < count ? SUCCESS : INVALID_DEVICE);
    current_device = device;
    return use_context();
}

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
    NEEDS_DRIVER;
    *value = attribute == cudaDevAttrMultiProcessorCount ? 8 : 1024;
    return SUCCESS;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    NEEDS_DRIVER;
    *properties = (struct cudaDeviceProp){
        .name = "Stand-in GPU",
        .uuid.bytes[15] = device + 1,
        .major = capability() / 10,
        .minor = capability() % 10,
        .totalGlobalMem = TOTAL_MEMORY,
        .warpSize = 32,
        .multiProcessorCount = 8,
        .maxBlocksPerMultiProcessor = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535},
        .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536,
        .sharedMemPerBlock = 48 * 1024,
        .sharedMemPerBlockOptin = 96 * 1024,
        .sharedMemPerMultiprocessor = 96 * 1024,
    };
    return SUCCESS;
}

/* Its name in CUDA 12. */
int cudaGetDeviceProperties_v2(struct cudaDeviceProp *properties, int device) { return cudaGetDeviceProperties(properties, device); }

/* Memory */

static long free_memory(void) { return TOTAL_MEMORY - held_by_others() - allocated; }

int cudaMalloc(void **pointer, size_t size) {
    NEEDS_CONTEXT;
    CHECK((long)size > free_memory() ? cudaErrorMemoryAllocation : SUCCESS);
    *pointer = memset(aligned_alloc(512, (size + 511) / 512 * 512), 0, size);
    allocated += malloc_usable_size(*pointer);
    return SUCCESS;
}

int cudaFree(void *pointer) { NEEDS_CONTEXT; allocated -= malloc_usable_size(pointer); free(pointer); return SUCCESS; }
int cudaHostAlloc(void **pointer, size_t size) { NEEDS_CONTEXT; *pointer = calloc(1, size); return SUCCESS; }
int cudaFreeHost(void *pointer) { NEEDS_CONTEXT; free(pointer); return SUCCESS; }
int cudaMemGetInfo(size_t *available, size_t *total) { NEEDS_CONTEXT; *available = free_memory(); *total = TOTAL_MEMORY; return SUCCESS; }
int cudaMemsetAsync(void *to, int byte, size_t size) { NEEDS_CONTEXT; memset(to, byte, size); return SUCCESS; }
int cudaMemcpyPeerAsync(void *to, int to_device, void *from, int from_device, size_t size) { NEEDS_CONTEXT; memmove(to, from, size); return SUCCESS; }
int cudaPointerGetAttributes(struct cudaPointerAttributes *found) { NEEDS_DRIVER; memset(found, 0, sizeof *found); return SUCCESS; }
COPIES(cudaMemcpy)
COPIES(cudaMemcpyAsync)

/* Streams, events and kernels */

MAKES_A_HANDLE(cudaStreamCreateWithPriority)
MAKES_A_HANDLE(cudaEventCreate)
MAKES_A_HANDLE(cudaEventCreateWithFlags)
IS_NOT_CAPTURING(cudaStreamIsCapturing)
IS_NOT_CAPTURING(cudaStreamGetCaptureInfo)
IS_NOT_CAPTURING(cudaStreamGetCaptureInfo_v2)
DOES_NOTHING(cudaDeviceSynchronize)
DOES_NOTHING(cudaEventDestroy)
DOES_NOTHING(cudaEventQuery)
DOES_NOTHING(cudaEventRecord)
DOES_NOTHING(cudaEventRecordWithFlags)
DOES_NOTHING(cudaEventSynchronize)
DOES_NOTHING(cudaFuncSetAttribute)
DOES_NOTHING(cudaLaunchKernel)
DOES_NOTHING(cudaLaunchKernelExC)
DOES_NOTHING(cudaStreamQuery)
DOES_NOTHING(cudaStreamSynchronize)
DOES_NOTHING(cudaStreamWaitEvent)

int cudaThreadExchangeStreamCaptureMode(int *mode) { return SUCCESS; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { NEEDS_CONTEXT; *least = 0; *greatest = -3; return SUCCESS; }
int cudaEventElapsedTime(float *milliseconds) { NEEDS_CONTEXT; *milliseconds = 0; return SUCCESS; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { NEEDS_CONTEXT; *blocks = 1; return SUCCESS; }

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
    NEEDS_CONTEXT;
    *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = 80, .binaryVersion = 80};
    return SUCCESS;
}

/* torch reaches the driver through these. */

static int not_supported(void) { return NOT_SUPPORTED; }

int cudaGetDriverEntryPoint(const char *name, void **function, uint64_t flags, int *status) {
    *function = dlsym(RTLD_DEFAULT, name) ?: not_supported;
    if (status) *status = SUCCESS;
    return SUCCESS;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, uint64_t flags, int *status) {
    return cudaGetDriverEntryPoint(name, function, flags, status);
}
