#include "vx_convert.h"

#include <math.h>
#include <string.h>

/* Each integer type, with its limits. Those of 64 bits are the nearest doubles that convert back. */
#define EACH_INTEGER(DO)                          \
  DO(BOOL, uint8_t, 0, 1)                         \
  DO(INT8, int8_t, INT8_MIN, INT8_MAX)            \
  DO(UINT8, uint8_t, 0, UINT8_MAX)                \
  DO(INT16, int16_t, INT16_MIN, INT16_MAX)        \
  DO(UINT16, uint16_t, 0, UINT16_MAX)             \
  DO(INT32, int32_t, INT32_MIN, INT32_MAX)        \
  DO(UINT32, uint32_t, 0, UINT32_MAX)             \
  DO(INT64, int64_t, -0x1p63, 0x1p63 - 1024)      \
  DO(UINT64, uint64_t, 0, 0x1p64 - 2048)
#define EACH(STATEMENT)                           \
  for (size_t i = 0; i < count; ++i) STATEMENT;   \
  break;

enum { BLOCK = 256 };

size_t vx_size_of(vx_model_type type) {
  switch (type) {
#define SIZE(NAME, TYPE, LOW, HIGH) case VX_MODEL_##NAME: return sizeof(TYPE);
    EACH_INTEGER(SIZE)
    case VX_MODEL_FLOAT16: return 2;
    case VX_MODEL_FLOAT32: return 4;
    default: return 8;
  }
}

int vx_are_alike(vx_encoding a, vx_encoding b) {
  return a.type == b.type && a.scale == b.scale && a.zero_point == b.zero_point;
}

uint16_t vx_to_half(float value) {
  const float size = fabsf(value);
  const int sign = signbit(value) ? 0x8000 : 0;
  if (isnan(value)) return 0x7e00;
  if (size >= 65520.0f) return (uint16_t)(sign | 0x7c00);
  const int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
  return (uint16_t)(sign | (((exponent + 14) << 10) + (int)nearbyintf(ldexpf(size, 10 - exponent))));
}

float vx_from_half(uint16_t bits) {
  const uint32_t exponent = bits >> 10 & 31u, fraction = bits & 1023u;
  const uint32_t widened = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
  float size;
  memcpy(&size, &widened, sizeof size);
  if (!exponent) size = (float)fraction * 0x1p-24f;
  return bits >> 15 ? -size : size;
}

static void decode(const void* source, vx_encoding from, float* reals, size_t count) {
  switch (from.type) {
#define DECODE(NAME, TYPE, LOW, HIGH) \
  case VX_MODEL_##NAME: EACH(reals[i] = ((float)((const TYPE*)source)[i] - (float)from.zero_point) * from.scale)
    EACH_INTEGER(DECODE)
    case VX_MODEL_FLOAT16: EACH(reals[i] = vx_from_half(((const uint16_t*)source)[i]))
    case VX_MODEL_FLOAT32: EACH(reals[i] = ((const float*)source)[i])
    case VX_MODEL_FLOAT64: EACH(reals[i] = (float)((const double*)source)[i])
  }
}

/* NaN gives `low`. */
static double within(double value, double low, double high) { return value > high ? high : value > low ? value : low; }

static void encode(const float* reals, void* result, vx_encoding to, size_t count) {
  switch (to.type) {
#define ENCODE(NAME, TYPE, LOW, HIGH) \
  case VX_MODEL_##NAME: EACH(((TYPE*)result)[i] = (TYPE)within((double)rintf(reals[i] / to.scale) + to.zero_point, LOW, HIGH))
    EACH_INTEGER(ENCODE)
    case VX_MODEL_FLOAT16:
      EACH(((uint16_t*)result)[i] = vx_to_half(isfinite(reals[i]) ? (float)within(reals[i], -65504, 65504) : reals[i]))
    case VX_MODEL_FLOAT32: EACH(((float*)result)[i] = reals[i])
    case VX_MODEL_FLOAT64: EACH(((double*)result)[i] = reals[i])
  }
}

void vx_convert(const void* source, vx_encoding from, void* result, vx_encoding to, size_t count) {
  const size_t read = vx_size_of(from.type), written = vx_size_of(to.type);
  if (vx_are_alike(from, to)) {
    memcpy(result, source, count * written);
    return;
  }
  for (size_t done = 0; done < count; done += BLOCK) {
    const size_t size = count - done < BLOCK ? count - done : BLOCK;
    float reals[BLOCK];
    decode((const char*)source + done * read, from, reals, size);
    encode(reals, (char*)result + done * written, to, size);
  }
}

/* The sums are around the first value, so that a large offset does not drown the variance. */
vx_fitness vx_fitness_of(const void* source, vx_encoding from, size_t count, const float limits[2]) {
  const size_t width = vx_size_of(from.type);
  double first = 0, sum = 0, squares = 0, lost = 0;
  float reals[BLOCK];
  int outside = 0;
  for (size_t done = 0; done < count && !outside; done += BLOCK) {
    const size_t size = count - done < BLOCK ? count - done : BLOCK;
    decode((const char*)source + done * width, from, reals, size);
    for (size_t i = 0; i < size; ++i) outside |= !((reals[i] >= limits[0]) & (reals[i] <= limits[1]));
  }
  if (!outside) return VX_FITS;
  if (from.type != VX_MODEL_FLOAT32 && from.type != VX_MODEL_FLOAT16 && from.type != VX_MODEL_FLOAT64) {
    return VX_SATURATES; /* It is an index, which is right or wrong. */
  }
  for (size_t done = 0; done < count; done += BLOCK) {
    const size_t size = count - done < BLOCK ? count - done : BLOCK;
    decode((const char*)source + done * width, from, reals, size);
    if (!done) first = reals[0];
    for (size_t i = 0; i < size; ++i) {
      const double change = reals[i] - first, cut = reals[i] - within(reals[i], limits[0], limits[1]);
      if (isnan(reals[i])) return VX_HOLDS_NAN;
      sum += change;
      squares += change * change;
      lost += cut * cut;
    }
  }
  const int varies = count >= 3 && squares > 0;
  const double signal = varies ? squares - sum * sum / (double)count : squares + first * (2 * sum + first * (double)count);
  return isfinite(lost) && 100 * lost <= signal ? VX_FITS : VX_SATURATES;
}
