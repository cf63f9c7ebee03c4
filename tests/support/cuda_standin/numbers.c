/* Reads and writes an element of any floating-point type. */
#include "standin.h"

union bits { float number; uint32_t word; };

double load(const void *array, int type, long index) {
    switch (type) {
    case FLOAT64: return ((const double *)array)[index];
    case FLOAT16: return ((const _Float16 *)array)[index];
    case BFLOAT16: return (union bits){.word = (uint32_t)((const uint16_t *)array)[index] << 16}.number;
    default: return ((const float *)array)[index];
    }
}

void store(void *array, int type, long index, double value) {
    switch (type) {
    case FLOAT64: ((double *)array)[index] = value; break;
    case FLOAT16: ((_Float16 *)array)[index] = value; break;
    case BFLOAT16: ((uint16_t *)array)[index] = (union bits){.number = value}.word >> 16; break;
    default: ((float *)array)[index] = value;
    }
}
