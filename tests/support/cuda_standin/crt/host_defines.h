/* The runtime wheel's driver_types.h includes this header of the CUDA compiler, which the wheel does not ship. */
#define __host__
#define __device__
#define __device_builtin__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
#define CUDARTAPI
#define CUDART_CB
