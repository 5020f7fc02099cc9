/* Giving a frame the size and the numbers of the canvas, which is the image that the compiled code takes.
   `package/fitting.py` and `package/cameras.py` of tvm-vx do the same sums. */
#ifndef VX_FIT_H_
#define VX_FIT_H_

#include "vx_instance.h"

typedef enum { VX_STRETCH, VX_LETTERBOX, VX_CROP } vx_fit_kind;

typedef struct {
  vx_model_pixels pixels;
  int width, height;
  int is_planar; /* Whether each channel is an image of its own. */
  vx_fit_kind fit;
  int pad_value;
  size_t value_bytes;
  const void*
      values; /* For R, G and B in turn, or for grey, what each of the 256 levels is stored as. NULL keeps them. */
  const float* reals; /* The same as real numbers, if some lie outside the range that the model was compiled for. */
  int frame_width, frame_height, model_width,
      model_height; /* The camera's and the model's. The canvas has one of them. */
} vx_canvas;

extern const vx_canvas vx_the_canvas;

/* One colour of an image. A sample stands for `spacing` pixels across and down. */
typedef struct {
  unsigned char* rows;
  size_t stride;
  int offset, step; /* Of its samples in a row, in bytes. */
  int spacing[2];
} vx_plane;

/* A plane that is written, with what each level becomes, or NULL to keep them. */
typedef struct {
  vx_plane plane;
  const unsigned char* table;
} vx_target;

typedef struct {
  int first, end;
} vx_range;

static inline double vx_clipped(double x, double low, double high) { return x > high ? high : x > low ? x : low; }
static inline double vx_to_picture(vx_span span, double x) {
  return (x - span.at) * span.length / span.placed + span.start;
}
static inline double vx_to_canvas(vx_span span, double x) {
  return (x - span.start) * span.placed / span.length + span.at;
}

/* The pixels of a span that the picture has. */
static inline vx_range vx_inside(vx_span span) {
  const int end = span.start + span.length;
  return (vx_range){span.start > 0 ? span.start : 0, end < span.picture ? end : span.picture};
}

/* The canvas's samples whose centres lie on the picture. */
vx_range vx_covered(vx_span span, int spacing);

vx_placement vx_place(vx_fit_kind fit, const int region[4], int width, int height, int canvas_width, int canvas_height);

/* These write the covered samples. The first mixes the four nearest, and the second all that a sample stands for. */
int vx_resample(const vx_plane from[3], const vx_span axes[2], const vx_target to[3]);
int vx_resample_smoothly(const vx_plane from[3], const vx_span axes[2], const vx_target to[3]);

/* Fills the canvas. `port` is the input that it is. The result may be VX_MODEL_BAD_INPUT. */
int vx_fit(const vx_canvas* canvas, const vx_port* port, const vx_model_frame* frame, void* result,
           vx_placement* placed);

#endif /* VX_FIT_H_ */
