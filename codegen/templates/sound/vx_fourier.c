/* Cooley and Tukey's transform, which splits a size by its least factor. */
#include <math.h>

#include "vx_stream.h"

void vx_fourier_turns(vx_complex* turns, int size) {
  const double angle = -8 * atan(1) / size;
  for (int i = 0; i < size; ++i) turns[i] = (vx_complex){cos(angle * i), sin(angle * i)};
}

static vx_complex times(vx_complex a, vx_complex b) {
  return (vx_complex){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

/* Of `count` values that lie `stride` apart. */
static void transform(const vx_complex* given, vx_complex* made, vx_complex* spare, const vx_complex* turns, int count,
                      int stride) {
  if (count == 1) {
    *made = *given;
    return;
  }
  int factor = 2;
  while (count % factor) ++factor;
  const int part = count / factor;
  for (int i = 0; i < factor; ++i) transform(given + i * stride, made + i * part, spare, turns, part, stride * factor);
  for (int k = 0; k < part; ++k) {
    for (int i = 0; i < factor; ++i) spare[i] = made[i * part + k];
    for (int bin = k; bin < count; bin += part) {
      made[bin] = spare[0];
      for (int i = 1; i < factor; ++i) {
        const vx_complex term = times(spare[i], turns[i * bin % count * stride]);
        made[bin].re += term.re;
        made[bin].im += term.im;
      }
    }
  }
}

void vx_fourier(const vx_complex* given, vx_complex* made, vx_complex* spare, const vx_complex* turns, int size) {
  transform(given, made, spare, turns, size, 1);
}
