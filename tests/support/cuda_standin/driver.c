/* libcuda.so.1. Like the real one, it reads CUDA_VISIBLE_DEVICES once and refuses to work in a fork after that. */
#include "standin.h"
#include <dlfcn.h>
#include <unistd.h>

static pid_t owner;
static int visible;
static int has_context[16];
static __thread void *current_context;

#define REQUIRE_INITIALISED if (owner != getpid() || !visible) return NOT_INITIALIZED

/* The truth, for tests. */
int standin_is_initialised(void) { return owner != 0; }
int standin_has_context(int device) { return owner == getpid() && has_context[device]; }

static int count_visible(void) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list) return installed_gpus();
    int count = 0, index, length;
    while (sscanf(list, "%d%n", &index, &length) == 1 && index >= 0 && index < installed_gpus()) {
        count++;
        list += length + (list[length] == ',');
    }
    return count;
}

int cuInit(unsigned flags) {
    if (!owner) {
        owner = getpid();
        visible = count_visible();
    }
    if (owner != getpid()) return NOT_INITIALIZED;
    return visible ? SUCCESS : NO_DEVICE;
}

int cuDriverGetVersion(int *version) { *version = 13000; return SUCCESS; }
int cuDeviceGetCount(int *count) { REQUIRE_INITIALISED; *count = visible; return SUCCESS; }
int cuDeviceGet(int *device, int index) { REQUIRE_INITIALISED; *device = index; return index < visible ? SUCCESS : INVALID_DEVICE; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { REQUIRE_INITIALISED; *value = 0; return SUCCESS; }
int cuCtxGetCurrent(void **context) { REQUIRE_INITIALISED; *context = current_context; return SUCCESS; }
int cuCtxSetCurrent(void *context) { REQUIRE_INITIALISED; current_context = context; return SUCCESS; }
int cuGetErrorString(int error, const char **text) { *text = error == NOT_INITIALIZED ? "initialization error" : "stand-in error"; return SUCCESS; }

int cuDevicePrimaryCtxRetain(void **context, int device) {
    REQUIRE_INITIALISED;
    has_context[device] = 1;
    *context = &has_context[device];
    return SUCCESS;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    REQUIRE_INITIALISED;
    *flags = 0;
    *active = has_context[device];
    return SUCCESS;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *missing) {
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *function = dlsym(self, strcmp(name, "cuGetProcAddress") ? name : "cuGetProcAddress_v2");
    if (missing) *missing = !*function;
    return SUCCESS;
}
