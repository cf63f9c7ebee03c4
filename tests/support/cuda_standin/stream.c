/* One queue for all streams, worked off by a thread, so that a collective returns before it is done, as on a GPU.
   This library is loaded ahead of the runtime's stand-in, and makes the calls that wait for the GPU wait for it. */
#include "stream.h"
#include <dlfcn.h>
#include <driver_types.h>
#include <pthread.h>
#include <time.h>
#include <unistd.h>

#define RUNTIME(name) ((int (*)())dlsym(RTLD_NEXT, #name))

enum { CAPACITY = 1 << 14 };

static struct task { void (*run)(void *); void *argument; } tasks[CAPACITY];
static _Atomic long queued, finished;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void *work(void *unused) {
    for (;; finished++) {
        while (finished == queued) usleep(500);
        struct task task = tasks[finished % CAPACITY];
        task.run(task.argument);
        free(task.argument);
    }
}

void enqueue(void (*run)(void *), const void *argument, size_t size) {
    pthread_t thread;
    pthread_mutex_lock(&lock);
    if (queued == 0) pthread_create(&thread, NULL, work, NULL);
    tasks[queued % CAPACITY] = (struct task){run, memcpy(malloc(size), argument, size)};
    queued++;
    pthread_mutex_unlock(&lock);
}

static void wait_for(long position) { while (finished < position && !context_error()) usleep(200); }
void drain(void) { wait_for(queued); }

/* An event holds the position in the queue at which it was recorded. One for timing also holds when that was reached. */

enum { POSITION, IS_TIMED, MICROSECONDS, FIELDS };

static void stamp(void *argument) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    (*(long **)argument)[MICROSECONDS] = now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

int cudaEventCreateWithFlags(long **event, unsigned flags) {
    return use_context() ?: (*event = calloc(FIELDS, sizeof(long)), (*event)[IS_TIMED] = !(flags & cudaEventDisableTiming), SUCCESS);
}

int cudaEventRecord(long *event) {
    if (event[IS_TIMED]) finished < queued ? enqueue(stamp, &event, sizeof event) : stamp(&event);
    return use_context() ?: (event[POSITION] = queued, SUCCESS);
}

int cudaEventElapsedTime(float *milliseconds, long *start, long *end) {
    *milliseconds = (end[MICROSECONDS] - start[MICROSECONDS]) / 1000.0;
    return use_context();
}

int cudaEventRecordWithFlags(long *event) { return cudaEventRecord(event); }
int cudaEventQuery(long *event) { return use_context() ?: finished < *event ? cudaErrorNotReady : SUCCESS; }
int cudaStreamQuery(void) { return use_context() ?: finished < queued ? cudaErrorNotReady : SUCCESS; }

int cudaEventSynchronize(long *event) { wait_for(*event); return RUNTIME(cudaEventSynchronize)(); }
int cudaStreamSynchronize(void) { drain(); return RUNTIME(cudaStreamSynchronize)(); }
int cudaDeviceSynchronize(void) { drain(); return RUNTIME(cudaDeviceSynchronize)(); }
int cudaFree(void *pointer) { drain(); return RUNTIME(cudaFree)(pointer); }

struct copy { void *to, *from; size_t size; };
static void run_copy(void *argument) { struct copy *copy = argument; memmove(copy->to, copy->from, copy->size); }

static struct { char *start, *end; } pinned[CAPACITY];
static _Atomic int pinned_count;

int cudaHostAlloc(void **pointer, size_t size) {
    int status = RUNTIME(cudaHostAlloc)(pointer, size);
    if (status == SUCCESS && pinned_count < CAPACITY) {
        int place = pinned_count++;
        pinned[place].start = *pointer, pinned[place].end = (char *)*pointer + size;
    }
    return status;
}

static int is_pinned(char *pointer) {
    for (int place = 0; place < pinned_count; place++)
        if (pinned[place].start <= pointer && pointer < pinned[place].end) return 1;
    return 0;
}

/* A copy within the GPU, or from it to pinned memory, takes its turn. Any other waits. */
int cudaMemcpyAsync(void *to, void *from, size_t size, int kind) {
    int takes_its_turn = kind == cudaMemcpyDeviceToDevice || (kind == cudaMemcpyDeviceToHost && is_pinned(to));
    if (takes_its_turn && finished < queued && !context_error()) {
        enqueue(run_copy, &(struct copy){to, from, size}, sizeof(struct copy));
        return SUCCESS;
    }
    drain();
    return RUNTIME(cudaMemcpyAsync)(to, from, size);
}
