/* Converting inputs and outputs between the source model's types and the NPU's number formats. */
#ifndef VX_CONVERT_H_
#define VX_CONVERT_H_

#include <stdint.h>

#include "vx_names.h"

#ifdef __cplusplus
extern "C" {
#endif

/* real = scale * (code - zero_point) */
typedef struct {
  vx_model_type type;
  float scale;
  int zero_point;
} vx_encoding;

size_t vx_size_of(vx_model_type type);
int vx_are_alike(vx_encoding a, vx_encoding b);

/* Rounds to the nearest code, ties to even, saturating. */
void vx_convert(const void* source, vx_encoding from, void* result, vx_encoding to, size_t count);

/* An input saturates if cutting it to its limits leaves it under 20 dB. */
typedef enum { VX_FITS, VX_SATURATES, VX_HOLDS_NAN } vx_fitness;
vx_fitness vx_fitness_of(const void* source, vx_encoding from, size_t count, const float limits[2]);

/* IEEE half precision, since not every compiler has a type for it. What is too large becomes infinite. */
uint16_t vx_to_half(float value);
float vx_from_half(uint16_t bits);

#ifdef __cplusplus
}
#endif

#endif /* VX_CONVERT_H_ */
