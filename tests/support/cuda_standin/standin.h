/* A stand-in for an NVIDIA driver and its libraries, under the real CUDA build of torch. See __init__.py. */
#pragma once
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101, DEVICE_ASSERT = 710, NOT_SUPPORTED = 801 };
enum { FLOAT32 = 0, FLOAT64 = 1, FLOAT16 = 2, BFLOAT16 = 14 }; /* cudaDataType */

#define MEBIBYTE (1L << 20)
#define TOTAL_MEMORY (16384 * MEBIBYTE)

/* Read at every call, so that a test can change it in the middle of a run. */
static inline long setting(const char *name, long fallback) {
    const char *text = getenv(name);
    return text ? atol(text) : fallback;
}

static inline int installed_gpus(void) { return setting("STANDIN_GPUS", 2); }
static inline int capability(void) { return setting("STANDIN_CAPABILITY", 80); }
static inline long held_by_others(void) { return setting("STANDIN_OTHERS_MIB", 0) * MEBIBYTE; }

/* driver.c */
int cuInit(unsigned flags);
int cuDeviceGetCount(int *count);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);

/* faults.c */
int injected(const char *function);
int context_error(void);

/* runtime.c */
int use_context(void);

/* numbers.c */
double load(const void *array, int type, long index);
void store(void *array, int type, long index, double value);
