/* cuDNN's version 7 interface, which TORCH_CUDNN_V8_API_DISABLED selects: dense 2-D convolutions, unpadded. The shapes give the stride. */
#include "standin.h"

enum { CUDNN_BFLOAT16 = 9, CUDNN_EXECUTION_FAILED = 5000 };
enum pass { FORWARD, TO_INPUT, TO_WEIGHT };
struct shape { int type, count, channels, height, width; };
struct candidate { int algorithm, status; float time; size_t memory; int deterministic, math, reserved[3]; };

#define ACCEPTS(name) int name() { return SUCCESS; }
#define MAKES(name) int name(void **made) { *made = calloc(1, sizeof(struct shape)); return SUCCESS; }
#define OFFERS_ONE(name)                                                                                          \
    int name(void *handle, void *a, void *b, void *c, void *d, int wanted, int *found, struct candidate *best) { \
        *found = 1;                                                                                               \
        *best = (struct candidate){.deterministic = 1};                                                           \
        return SUCCESS;                                                                                           \
    }
#define NEEDS_NO_WORKSPACE(name) \
    int name(void *handle, void *a, void *b, void *c, void *d, int algorithm, size_t *size) { *size = 0; return SUCCESS; }

MAKES(cudnnCreate)
MAKES(cudnnCreateConvolutionDescriptor)
MAKES(cudnnCreateFilterDescriptor)
MAKES(cudnnCreateTensorDescriptor)
ACCEPTS(cudnnDestroyConvolutionDescriptor)
ACCEPTS(cudnnDestroyFilterDescriptor)
ACCEPTS(cudnnDestroyTensorDescriptor)
ACCEPTS(cudnnGetFilterNdDescriptor)
ACCEPTS(cudnnGetTensorNdDescriptor)
ACCEPTS(cudnnSetConvolutionGroupCount)
ACCEPTS(cudnnSetConvolutionMathType)
ACCEPTS(cudnnSetConvolutionNdDescriptor)
ACCEPTS(cudnnSetStream)
OFFERS_ONE(cudnnGetConvolutionForwardAlgorithm_v7)
OFFERS_ONE(cudnnGetConvolutionBackwardDataAlgorithm_v7)
OFFERS_ONE(cudnnGetConvolutionBackwardFilterAlgorithm_v7)
NEEDS_NO_WORKSPACE(cudnnGetConvolutionForwardWorkspaceSize)
NEEDS_NO_WORKSPACE(cudnnGetConvolutionBackwardDataWorkspaceSize)
NEEDS_NO_WORKSPACE(cudnnGetConvolutionBackwardFilterWorkspaceSize)

int cudnnSetTensorNdDescriptor(struct shape *shape, int type, int rank, int *sizes) {
    *shape = (struct shape){type == CUDNN_BFLOAT16 ? BFLOAT16 : type, sizes[0], sizes[1], sizes[2], sizes[3]};
    return SUCCESS;
}

int cudnnSetFilterNdDescriptor(struct shape *shape, int type, int format, int rank, int *sizes) {
    return cudnnSetTensorNdDescriptor(shape, type, rank, sizes);
}

static long at(struct shape *s, int n, int channel, int row, int column) {
    return ((n * (long)s->channels + channel) * s->height + row) * s->width + column;
}

/* All three passes visit the same (input, weight, output) triples; each multiplies two and adds into the third. */
static int convolve(const char *function, enum pass pass, struct shape *xs, void *x, struct shape *ws, void *w, struct shape *ys, void *y) {
    int status = injected(function) ?: use_context() ? CUDNN_EXECUTION_FAILED : SUCCESS, type = xs->type;
    if (status) return status;
    struct shape *result = pass == FORWARD ? ys : pass == TO_INPUT ? xs : ws;
    long size = at(result, result->count, 0, 0, 0);
    int stride = ys->height > 1 ? (xs->height - ws->height) / (ys->height - 1) : 1;
    double *sums = calloc(size, sizeof *sums);
    for (int n = 0; n < ys->count; n++)
        for (int out = 0; out < ys->channels; out++)
            for (int in = 0; in < xs->channels; in++)
                for (int pixel = 0; pixel < ys->height * ys->width; pixel++)
                    for (int tap = 0; tap < ws->height * ws->width; tap++) {
                        int row = pixel / ys->width, column = pixel % ys->width, down = tap / ws->width, right = tap % ws->width;
                        long xi = at(xs, n, in, stride * row + down, stride * column + right), wi = at(ws, out, in, down, right), yi = at(ys, n, out, row, column);
                        if (pass == FORWARD) sums[yi] += load(x, type, xi) * load(w, type, wi);
                        if (pass == TO_INPUT) sums[xi] += load(y, type, yi) * load(w, type, wi);
                        if (pass == TO_WEIGHT) sums[wi] += load(y, type, yi) * load(x, type, xi);
                    }
    for (long i = 0; i < size; i++) store(pass == FORWARD ? y : pass == TO_INPUT ? x : w, type, i, sums[i]);
    free(sums);
    return SUCCESS;
}

#define SETTINGS void *convolution, int algorithm, void *workspace, size_t workspace_size, void *beta

int cudnnConvolutionForward(void *handle, void *alpha, void *xs, void *x, void *ws, void *w, SETTINGS, void *ys, void *y) {
    return convolve(__func__, FORWARD, xs, x, ws, w, ys, y);
}

int cudnnConvolutionBackwardData(void *handle, void *alpha, void *ws, void *w, void *ys, void *y, SETTINGS, void *xs, void *x) {
    return convolve(__func__, TO_INPUT, xs, x, ws, w, ys, y);
}

int cudnnConvolutionBackwardFilter(void *handle, void *alpha, void *xs, void *x, void *ys, void *y, SETTINGS, void *ws, void *w) {
    return convolve(__func__, TO_WEIGHT, xs, x, ws, w, ys, y);
}
