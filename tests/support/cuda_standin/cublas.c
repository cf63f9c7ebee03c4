/* cuBLAS and cuBLASLt. Products are really computed, on the host. */
#include "standin.h"

enum { CUBLAS_NOT_INITIALIZED = 1, CUBLAS_EXECUTION_FAILED = 13 };

#define CAN_FAIL(when_dead) do { int status = injected(__func__); if (status) return status; if (use_context()) return when_dead; } while (0)
#define ACCEPTS(name) int name() { return SUCCESS; }
#define FREES(name) int name(void *object) { free(object); return SUCCESS; }

/* A batch of column-major matrices. */
struct matrix { void *data; int type; long leading, stride; int transposed; };

static long offset(struct matrix m, long batch, long row, long column) {
    return batch * m.stride + (m.transposed ? column + row * m.leading : row + column * m.leading);
}

static double element(struct matrix m, long batch, long row, long column) { return load(m.data, m.type, offset(m, batch, row, column)); }

/* out = alpha * a @ b + beta * c + bias */
static int multiply(long batches, long rows, long columns, long inner, double alpha, struct matrix a, struct matrix b,
                    double beta, struct matrix c, struct matrix out, void *bias) {
    double error = setting("STANDIN_WRONG_BY", 0);
    for (long n = 0; n < batches; n++)
        for (long column = 0; column < columns; column++)
            for (long row = 0; row < rows; row++) {
                double sum = 0;
                for (long k = 0; k < inner; k++) sum += element(a, n, row, k) * element(b, n, k, column);
                double added = (beta ? beta * element(c, n, row, column) : 0) + (bias ? load(bias, out.type, row) : 0);
                store(out.data, out.type, offset(out, n, row, column), alpha * sum + added + error);
            }
    return SUCCESS;
}

int cublasCreate_v2(void **handle) { CAN_FAIL(CUBLAS_NOT_INITIALIZED); *handle = malloc(1); return SUCCESS; }
int cublasLtCreate(void **handle) { CAN_FAIL(CUBLAS_NOT_INITIALIZED); *handle = malloc(1); return SUCCESS; }
int cublasGetMathMode(void *handle, int *mode) { *mode = 0; return SUCCESS; }
int cublasGetPointerMode_v2(void *handle, int *mode) { *mode = 0; return SUCCESS; }
ACCEPTS(cublasDestroy_v2)
ACCEPTS(cublasLtDestroy)
ACCEPTS(cublasSetMathMode)
ACCEPTS(cublasSetPointerMode_v2)
ACCEPTS(cublasSetStream_v2)
ACCEPTS(cublasSetWorkspace_v2)

/* The classic routines differ only in how they spell their arguments. */

#define SIZES void *handle, int transpose_a, int transpose_b, int m, int n, int k
#define PRODUCT(batches, scalar, in_type, out_type, stride_a, stride_b, stride_c)                                      \
    CAN_FAIL(CUBLAS_EXECUTION_FAILED);                                                                                 \
    struct matrix out = {c, out_type, ldc, stride_c};                                                                  \
    return multiply(batches, m, n, k, load(alpha, scalar, 0), (struct matrix){a, in_type, lda, stride_a, transpose_a}, \
                    (struct matrix){b, in_type, ldb, stride_b, transpose_b}, load(beta, scalar, 0), out, out, NULL)

#define PLAIN(name, type) \
    int name(SIZES, void *alpha, void *a, int lda, void *b, int ldb, void *beta, void *c, int ldc) { PRODUCT(1, type, type, type, 0, 0, 0); }
#define BATCHED(name, type)                                                                                        \
    int name(SIZES, void *alpha, void *a, int lda, long stride_a, void *b, int ldb, long stride_b, void *beta,     \
             void *c, int ldc, long stride_c, int batches) { PRODUCT(batches, type, type, type, stride_a, stride_b, stride_c); }
#define TYPED(name)                                                                                                \
    int name(SIZES, void *alpha, void *a, int type_a, int lda, void *b, int type_b, int ldb, void *beta, void *c,  \
             int type_c, int ldc) { PRODUCT(1, FLOAT32, type_a, type_c, 0, 0, 0); }

PLAIN(cublasSgemm_v2, FLOAT32)
PLAIN(cublasDgemm_v2, FLOAT64)
BATCHED(cublasSgemmStridedBatched, FLOAT32)
BATCHED(cublasDgemmStridedBatched, FLOAT64)
TYPED(cublasSgemmEx)

/* Newer torch calls the next two in float32 too. Those calls keep their old names in the log and in FAIL_<function>. */

int cublasGemmEx(SIZES, void *alpha, void *a, int type_a, int lda, void *b, int type_b, int ldb, void *beta, void *c,
                 int type_c, int ldc) {
    if (type_a == FLOAT32) return cublasSgemm_v2(handle, transpose_a, transpose_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
    PRODUCT(1, FLOAT32, type_a, type_c, 0, 0, 0);
}

int cublasGemmStridedBatchedEx(SIZES, void *alpha, void *a, int type_a, int lda, long stride_a, void *b, int type_b, int ldb,
                               long stride_b, void *beta, void *c, int type_c, int ldc, long stride_c, int batches) {
    if (type_a == FLOAT32)
        return cublasSgemmStridedBatched(handle, transpose_a, transpose_b, m, n, k, alpha, a, lda, stride_a, b, ldb, stride_b,
                                         beta, c, ldc, stride_c, batches);
    PRODUCT(batches, FLOAT32, type_a, type_c, stride_a, stride_b, stride_c);
}

/* cuBLASLt, which torch uses for a Linear with a bias */

enum { TRANSPOSE_A = 3, TRANSPOSE_B = 4, BIAS_POINTER = 8, BATCH_COUNT = 5, BATCH_STRIDE = 6 };
struct operation { int scalar, transpose_a, transpose_b; void *bias; };
struct layout { int type; long rows, columns, leading, stride, batches; };

int cublasLtMatmulDescCreate(struct operation **made, int compute, int scalar) {
    *made = calloc(1, sizeof **made);
    (*made)->scalar = scalar;
    return SUCCESS;
}

int cublasLtMatmulDescSetAttribute(struct operation *operation, int attribute, void *value) {
    if (attribute == TRANSPOSE_A) operation->transpose_a = *(int *)value;
    if (attribute == TRANSPOSE_B) operation->transpose_b = *(int *)value;
    if (attribute == BIAS_POINTER) operation->bias = *(void **)value;
    return SUCCESS;
}

int cublasLtMatrixLayoutCreate(struct layout **made, int type, long rows, long columns, long leading) {
    *made = malloc(sizeof **made);
    **made = (struct layout){type, rows, columns, leading, .batches = 1};
    return SUCCESS;
}

int cublasLtMatrixLayoutSetAttribute(struct layout *layout, int attribute, void *value) {
    if (attribute == BATCH_COUNT) layout->batches = *(int *)value;
    if (attribute == BATCH_STRIDE) layout->stride = *(long *)value;
    return SUCCESS;
}

int cublasLtMatmulPreferenceCreate(void **preference) { *preference = malloc(1); return SUCCESS; }
ACCEPTS(cublasLtMatmulPreferenceSetAttribute)
FREES(cublasLtMatmulDescDestroy)
FREES(cublasLtMatmulPreferenceDestroy)
FREES(cublasLtMatrixLayoutDestroy)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
    *found = 1;
    return SUCCESS;
}

static struct matrix laid_out(void *data, struct layout *layout, int transposed) {
    return (struct matrix){data, layout->type, layout->leading, layout->stride, transposed};
}

int cublasLtMatmul(void *handle, struct operation *operation, void *alpha, void *a, struct layout *of_a, void *b,
                   struct layout *of_b, void *beta, void *c, struct layout *of_c, void *d, struct layout *of_d) {
    CAN_FAIL(CUBLAS_EXECUTION_FAILED);
    long inner = operation->transpose_a ? of_a->rows : of_a->columns;
    return multiply(of_d->batches, of_d->rows, of_d->columns, inner, load(alpha, operation->scalar, 0),
                    laid_out(a, of_a, operation->transpose_a), laid_out(b, of_b, operation->transpose_b),
                    load(beta, operation->scalar, 0), laid_out(c, of_c, 0), laid_out(d, of_d, 0), operation->bias);
}
