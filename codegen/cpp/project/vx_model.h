/* The C API of a model exported by tvm-vx. Tensors have the source model's order, shapes and types. */
#ifndef VX_MODEL_H_
#define VX_MODEL_H_

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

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

typedef struct vx_model vx_model;

int vx_model_input_count(void);
int vx_model_output_count(void);
const vx_model_tensor* vx_model_input(int index);
const vx_model_tensor* vx_model_output(int index);

/* Readies the NPU graphs. Returns NULL on failure. Call these functions from one thread at a time. */
vx_model* vx_model_create(void);
void vx_model_destroy(vx_model* model);

/* Returns 0 on success. A state input may be NULL, and then keeps the value that the last run gave it.
   An output may be NULL if it is not wanted. */
int vx_model_run(vx_model* model, const void* const* inputs, void* const* outputs);

/* Returns all state to its first value. */
void vx_model_reset(vx_model* model);

/* Why the latest failure happened, and what to do about it. */
const char* vx_model_error(void);

#ifdef __cplusplus
}
#endif

#endif /* VX_MODEL_H_ */
