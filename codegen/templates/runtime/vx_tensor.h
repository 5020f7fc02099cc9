/* The types that every model exported by tvm-vx shares. */
#ifndef VX_TENSOR_H_
#define VX_TENSOR_H_

#include <stddef.h>

typedef enum {
  VX_MODEL_BOOL,
  VX_MODEL_INT8,
  VX_MODEL_UINT8,
  VX_MODEL_INT16,
  VX_MODEL_UINT16,
  VX_MODEL_INT32,
  VX_MODEL_UINT32,
  VX_MODEL_INT64,
  VX_MODEL_UINT64,
  VX_MODEL_FLOAT16,
  VX_MODEL_FLOAT32,
  VX_MODEL_FLOAT64
} vx_model_type;

typedef struct {
  const char* name;
  vx_model_type type;
  size_t bytes;
  int rank;
  int shape[12];
} vx_model_tensor;

/* An input or output as the compiled code holds it, in its tensor's order: real = scale * (code - zero_point). */
typedef struct {
  void* data;
  size_t bytes;
  vx_model_type type;
  float scale;
  int zero_point;
  int is_shared; /* Whether a graph uses this very memory. Otherwise the CPU does, or it is copied. */
} vx_model_buffer;

/* What a run returns for an input that holds a NaN, or that is far outside the range that the model was compiled for.
   The outputs are written, and are wrong. */
enum { VX_MODEL_BAD_INPUT = 3 };

#endif /* VX_TENSOR_H_ */
