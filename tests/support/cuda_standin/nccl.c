/* libnccl for the ranks of one machine, under torch's real ProcessGroupNCCL. The behaviour follows NCCL's manual:
   calls that do not match hang until the abort, and the end of a communicator waits for the machine's other ranks.
   A communicator is a file in the working directory, which its ranks map. */
#include "stream.h"
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

enum { SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4 };            /* ncclResult_t */
enum { NCCL_INT32 = 2, NCCL_INT64 = 4, NCCL_FLOAT32 = 7 };  /* ncclDataType_t */
enum { SUM, PRODUCT, MAX, MIN, AVERAGE };                   /* ncclRedOp_t */
enum { MOST_RANKS = 4, MOST_BYTES = 1 << 18 };
enum operation { ALL_REDUCE, BROADCAST, ALL_GATHER };
static const int element_size[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

typedef struct { char name[128]; } unique_id;

struct contribution { enum operation operation; size_t size; char data[MOST_BYTES]; };

struct member {
    _Atomic long calls;
    _Atomic int pid, has_left;
    struct contribution latest[2]; /* A rank can be one call ahead of the slowest. */
};

struct communicator {
    char opaque[1 << 22]; /* Functions of the real library that are not replaced may read this. */
    struct member *members;
    int rank, count;
    _Atomic int is_aborted;
};

struct call {
    struct communicator *comm;
    enum operation operation;
    const void *from;
    void *to;
    size_t elements;
    int type, reduction, root;
};

/* Communicators */

int ncclGetUniqueId(unique_id *id) {
    unsigned long number;
    getrandom(&number, sizeof number, 0);
    snprintf(id->name, sizeof id->name, "nccl-%lx.shared", number);
    return SUCCESS;
}

int ncclCommInitRankConfig(struct communicator **made, int count, unique_id id, int rank) {
    size_t size = count * sizeof(struct member);
    int file = open(id.name, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (count > MOST_RANKS || file < 0 || ftruncate(file, size)) return SYSTEM_ERROR;
    struct communicator *comm = *made = calloc(1, sizeof *comm);
    comm->members = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    comm->rank = rank;
    comm->count = count;
    comm->members[rank].pid = getpid();
    close(file);
    for (int other = 0; other < count; other++)
        while (!comm->members[other].pid) usleep(1000);
    return SUCCESS;
}

int ncclAllGather(const void *, void *, size_t, int, struct communicator *);

/* Each new communicator takes the id that the first rank of its colour has drawn. */
int ncclCommSplit(struct communicator *parent, int colour, int key, struct communicator **made) {
    struct { int colour, key; unique_id id; } own = {colour, key}, all[MOST_RANKS], *first = NULL;
    int count = 0, rank = 0;
    ncclGetUniqueId(&own.id);
    ncclAllGather(&own, all, sizeof own / sizeof(int), NCCL_INT32, parent);
    drain();
    for (int other = 0; other < parent->count; other++)
        if (all[other].colour == colour) {
            first = first ?: &all[other];
            count++;
            rank += all[other].key < key;
        }
    return colour < 0 ? (*made = NULL, SUCCESS) : ncclCommInitRankConfig(made, count, first->id, rank);
}

int ncclCommAbort(struct communicator *comm) {
    comm->is_aborted = comm->members[comm->rank].has_left = 1;
    return SUCCESS;
}

int ncclCommFinalize(struct communicator *comm) {
    drain();
    comm->members[comm->rank].has_left = 1;
    for (struct member *other = comm->members; other < comm->members + comm->count; other++)
        while (!setting("STANDIN_RANK_PER_NODE", 0) && !other->has_left && !comm->is_aborted && !kill(other->pid, 0))
            usleep(1000);
    return SUCCESS;
}

int ncclCommDestroy(struct communicator *comm) { return comm->members[comm->rank].has_left ? SUCCESS : ncclCommFinalize(comm); }
int ncclCommGetAsyncError(struct communicator *comm, int *error) { *error = setting("STANDIN_NCCL_ERROR", 0); return SUCCESS; }
int ncclCommCount(struct communicator *comm, int *count) { *count = comm->count; return SUCCESS; }
int ncclCommUserRank(struct communicator *comm, int *rank) { *rank = comm->rank; return SUCCESS; }
int ncclCommRegister(struct communicator *comm, void *buffer, size_t size, void **handle) { *handle = buffer; return SUCCESS; }
int ncclCommDeregister(struct communicator *comm, void *handle) { return SUCCESS; }
int ncclGroupStart(void) { return SUCCESS; }
int ncclGroupEnd(void) { return SUCCESS; }

/* Collectives */

static double element(const void *array, int type, size_t index) {
    if (type == NCCL_INT32) return ((const int32_t *)array)[index];
    return type == NCCL_INT64 ? ((const int64_t *)array)[index] : ((const float *)array)[index];
}

static void reduce(const struct call *call, struct contribution **parts) {
    if (call->type != NCCL_INT32 && call->type != NCCL_INT64 && call->type != NCCL_FLOAT32) return;
    for (size_t index = 0; index < call->elements; index++) {
        double result = element(parts[0]->data, call->type, index);
        for (int rank = 1; rank < call->comm->count; rank++) {
            double value = element(parts[rank]->data, call->type, index);
            if (call->reduction == MAX) result = value > result ? value : result;
            else if (call->reduction == MIN) result = value < result ? value : result;
            else result = call->reduction == PRODUCT ? result * value : result + value;
        }
        if (call->reduction == AVERAGE) result /= call->comm->count;
        if (call->type == NCCL_INT32) ((int32_t *)call->to)[index] = result;
        else if (call->type == NCCL_INT64) ((int64_t *)call->to)[index] = result;
        else ((float *)call->to)[index] = result;
    }
}

static void perform(void *argument) {
    const struct call *call = argument;
    struct communicator *comm = call->comm;
    struct member *self = &comm->members[comm->rank];
    struct contribution *parts[MOST_RANKS];
    size_t size = call->elements * element_size[call->type];
    long number = self->calls + 1;
    if (comm->is_aborted) return;

    for (int rank = 0; rank < comm->count; rank++) parts[rank] = &comm->members[rank].latest[number % 2];
    parts[comm->rank]->operation = call->operation;
    parts[comm->rank]->size = size;
    if (call->operation != BROADCAST || call->root == comm->rank) memcpy(parts[comm->rank]->data, call->from, size);
    self->calls = number;

    for (int rank = 0; rank < comm->count; rank++)
        while (comm->members[rank].calls < number || parts[rank]->operation != call->operation || parts[rank]->size != size) {
            if (comm->is_aborted) return;
            usleep(500);
        }

    if (call->operation == ALL_REDUCE) reduce(call, parts);
    if (call->operation == BROADCAST) memcpy(call->to, parts[call->root]->data, size);
    if (call->operation == ALL_GATHER)
        for (int rank = 0; rank < comm->count; rank++) memcpy((char *)call->to + rank * size, parts[rank]->data, size);
}

static int start(struct call call) {
    if (call.elements * element_size[call.type] > MOST_BYTES) return INVALID_ARGUMENT;
    enqueue(perform, &call, sizeof call);
    return SUCCESS;
}

int ncclAllReduce(const void *from, void *to, size_t elements, int type, int reduction, struct communicator *comm) {
    return start((struct call){comm, ALL_REDUCE, from, to, elements, type, .reduction = reduction});
}

int ncclBroadcast(const void *from, void *to, size_t elements, int type, int root, struct communicator *comm) {
    return start((struct call){comm, BROADCAST, from, to, elements, type, .root = root});
}

int ncclBcast(void *buffer, size_t elements, int type, int root, struct communicator *comm) {
    return ncclBroadcast(buffer, buffer, elements, type, root, comm);
}

int ncclAllGather(const void *from, void *to, size_t elements, int type, struct communicator *comm) {
    return start((struct call){comm, ALL_GATHER, from, to, elements, type});
}
