/* What `vx_stream_layout.c`, which is generated for each model, gives to `vx_sound.c`. */
#ifndef VX_STREAM_H_
#define VX_STREAM_H_

#include "vx_instance.h"

typedef enum { VX_NO_SOUND, VX_SAMPLES, VX_COMPLEX, VX_MAGNITUDES, VX_MASK } vx_sound_form;

/* An input or an output that holds frames. The steps say where each value lies in it. */
typedef struct {
  vx_sound_form form;
  int port, frame_step, bin_step, part_step;
} vx_sound_tensor;

typedef struct {
  vx_model_sound_format format;
  int hop;
  vx_sound_tensor input, output;
  const double *weights, *synthesis_weights;
} vx_stream_layout;

extern const vx_stream_layout vx_the_stream;

typedef struct {
  double re, im;
} vx_complex;

/* `turns` gets the `size` roots of unity that vx_fourier() needs. */
void vx_fourier_turns(vx_complex* turns, int size);

/* The discrete Fourier transform, of any size. `spare` has room for as many values. */
void vx_fourier(const vx_complex* given, vx_complex* made, vx_complex* spare, const vx_complex* turns, int size);

#endif /* VX_STREAM_H_ */
