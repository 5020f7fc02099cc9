/* From a frame to the canvas: its place there, its colours, and the model's numbers. */
#include "vx_fit.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { LEVELS = 256, LARGEST_SIDE = 16384, CHECKED_VALUES = 4096 };

/* BT.601 in limited range, in units of 2^-16. */
static const int TO_YUV[3][3] = {{16829, 33039, 6416}, {-9714, -19071, 28784}, {28784, -24103, -4681}};
static const int LUMA[3] = {19595, 38470, 7471}, YUV_OF_BLACK[3] = {16, 128, 128};
enum { HALF = 1 << 15 };
/* The way back has units of 2^-13, so that vectors can multiply in 16 bits. */
enum { Y_GAIN = 9539, V_TO_R = 13075, U_TO_G = -3209, V_TO_G = -6660, U_TO_B = 16525, BACK_BITS = 13 };

static int is_yuv(vx_model_pixels pixels) { return pixels == VX_MODEL_NV12 || pixels == VX_MODEL_YUYV; }
static int bytes_of(vx_model_pixels pixels) { return pixels <= VX_MODEL_BGR ? 3 : pixels == VX_MODEL_YUYV ? 2 : 1; }
static unsigned char byte_of(int16_t x) {
  const int16_t lifted = x > 0 ? x : 0;
  return (unsigned char)(lifted < 255 ? lifted : 255);
}

/* R, G and B, or else Y, U and V. */
static vx_plane plane_of(const vx_model_frame* frame, int c) {
  const size_t stride = frame->stride ? frame->stride : (size_t)frame->width * (size_t)bytes_of(frame->pixels);
  unsigned char* rows = (unsigned char*)frame->data;
  switch (frame->pixels) {
    case VX_MODEL_RGB: return (vx_plane){rows, stride, c, 3, {1, 1}};
    case VX_MODEL_BGR: return (vx_plane){rows, stride, 2 - c, 3, {1, 1}};
    case VX_MODEL_YUYV:
      return c ? (vx_plane){rows, stride, 2 * c - 1, 4, {2, 1}} : (vx_plane){rows, stride, 0, 2, {1, 1}};
    default: break;
  }
  if (frame->pixels == VX_MODEL_GRAY || !c) return (vx_plane){rows, stride, 0, 1, {1, 1}};
  return (vx_plane){
      frame->chroma ? (unsigned char*)frame->chroma : rows + stride * frame->height, stride, c - 1, 2, {2, 2}};
}

/* For values of one byte. */
static vx_plane plane_of_canvas(const vx_canvas* canvas, void* result, int c) {
  const vx_model_frame frame = {
      .data = result, .pixels = canvas->pixels, .width = canvas->width, .height = canvas->height};
  const vx_plane mixed = plane_of(&frame, c);
  if (!canvas->is_planar) return mixed;
  return (vx_plane){mixed.rows, (size_t)canvas->width, mixed.offset * canvas->width * canvas->height, 1, {1, 1}};
}

static int check_frame(const vx_model_frame* frame, int region[4]) {
  if (!frame || !frame->data || (unsigned)frame->pixels > VX_MODEL_YUYV)
    return vx_fail("The frame has no data, or no known pixels.");
  const int width = frame->width, height = frame->height;
  int is_whole = 1, is_sound = 1;
  if (width < 1 || height < 1 || width > LARGEST_SIDE || height > LARGEST_SIDE) {
    return vx_fail("A frame of %dx%d is past the limits. Give sides from 1 to %d.", width, height, LARGEST_SIDE);
  }
  if ((is_yuv(frame->pixels) && width % 2) || (frame->pixels == VX_MODEL_NV12 && height % 2)) {
    return vx_fail("NV12 and YUYV need an even size, and this one is %dx%d.", width, height);
  }
  if (frame->stride && frame->stride < (size_t)(width * bytes_of(frame->pixels))) {
    return vx_fail("The stride is %zu, and a row has %d bytes. Give the stride in bytes.", frame->stride,
                   width * bytes_of(frame->pixels));
  }
  for (int i = 0; i < 4; ++i) {
    is_whole &= frame->region[i] == 0;
    is_sound &= fabsf(frame->region[i]) <= 4 * LARGEST_SIDE;
    region[i] = is_sound ? (int)nearbyintf(frame->region[i]) : 0;
  }
  if (is_whole) memcpy(region, (int[]){0, 0, width, height}, 4 * sizeof *region);
  is_sound &= fmax(region[0], 0) < fmin(region[2], width) && fmax(region[1], 0) < fmin(region[3], height);
  return !is_sound && vx_fail(
                          "The region holds nothing of a picture of %dx%d, or is too large. Give its left, top, "
                          "right and bottom in the picture's pixels.",
                          width, height);
}

vx_placement vx_place(vx_fit_kind fit, const int region[4], int width, int height, int canvas_width,
                      int canvas_height) {
  const int lengths[2] = {region[2] - region[0], region[3] - region[1]};
  const int picture[2] = {width, height}, canvas[2] = {canvas_width, canvas_height};
  const double ratio =
      (fit == VX_LETTERBOX ? fmin : fmax)((double)canvas[0] / lengths[0], (double)canvas[1] / lengths[1]);
  vx_placement placed = {.is_known = 1};
  for (int axis = 0; axis < 2; ++axis) {
    const double size = fit == VX_STRETCH ? canvas[axis] : fmax(nearbyint(lengths[axis] * ratio), 1);
    placed.axes[axis] =
        (vx_span){region[axis], lengths[axis], trunc((canvas[axis] - size) / 2), size, picture[axis], canvas[axis]};
  }
  return placed;
}

static void fill(unsigned char* row, int step, int first, int end, unsigned char value) {
  if (step == 1 && first < end) memset(row + first, value, (size_t)(end - first));
  for (int x = first; step > 1 && x < end; ++x) row[x * step] = value;
}

/* Whatever the picture does not cover. */
static void pad(const vx_plane* plane, const vx_span axes[2], unsigned char value) {
  const vx_range columns = vx_covered(axes[0], plane->spacing[0]), rows = vx_covered(axes[1], plane->spacing[1]);
  for (int y = 0; y < axes[1].canvas / plane->spacing[1]; ++y) {
    unsigned char* row = plane->rows + y * plane->stride + plane->offset;
    const int is_covered = y >= rows.first && y < rows.end;
    fill(row, plane->step, 0, is_covered ? columns.first : 0, value);
    fill(row, plane->step, is_covered ? columns.end : 0, axes[0].canvas / plane->spacing[0], value);
  }
}

static int mixed(const int weights[3], const int sums[3], int count) {
  return (weights[0] * sums[0] + weights[1] * sums[1] + weights[2] * sums[2] + count * HALF) >> (16 + count / 2);
}

static void from_yuv(unsigned char* restrict first, unsigned char* restrict second, unsigned char* restrict third,
                     int count) {
  for (int i = 0; i < count; ++i) {
    const int16_t y = (int16_t)(first[i] - 16), u = (int16_t)(second[i] - 128), v = (int16_t)(third[i] - 128);
    const int grey = y * Y_GAIN + (1 << (BACK_BITS - 1));
    first[i] = byte_of((int16_t)((grey + V_TO_R * v) >> BACK_BITS));
    second[i] = byte_of((int16_t)((grey + U_TO_G * u + V_TO_G * v) >> BACK_BITS));
    third[i] = byte_of((int16_t)((grey + U_TO_B * u) >> BACK_BITS));
  }
}

/* One plane, each of whose samples is mixed from the colours of its pixels. */
static void recolour(const unsigned char* rgb, const vx_canvas* canvas, const int weights[3], int offset, vx_plane to) {
  const int across = to.spacing[0], down = to.spacing[1], width = canvas->width;
  for (int y = 0; y < canvas->height / down; ++y) {
    for (int x = 0; x < width / across; ++x) {
      int sums[3] = {0};
      for (int i = 0; i < across * down; ++i) {
        const unsigned char* pixel = rgb + (y * down + i / across) * width + x * across + i % across;
        for (int c = 0; c < 3; ++c) sums[c] += pixel[c * width * canvas->height];
      }
      to.rows[y * to.stride + to.offset + x * to.step] =
          byte_of((int16_t)(mixed(weights, sums, across * down) + offset));
    }
  }
}

static void store(const unsigned char* levels, const vx_canvas* canvas, int c, const unsigned char* table,
                  void* result) {
  const vx_plane to = plane_of_canvas(canvas, result, c);
  const size_t count = (size_t)canvas->width * canvas->height, bytes = canvas->value_bytes, step = to.step * bytes;
  unsigned char* first = (unsigned char*)result + to.offset * bytes;
  for (size_t i = 0; !table && i < count; ++i) first[i * step] = levels[i];
  if (!table) return;
#define STORE(BYTES) \
  for (size_t i = 0; i < count; ++i) memcpy(first + i * step, table + levels[i] * BYTES, BYTES)
  switch (bytes) {
    case 1: STORE(1); break;
    case 2: STORE(2); break;
    default: STORE(bytes);
  }
}

/* On an even sample of the values. */
static int check_range(const unsigned char* levels, const vx_canvas* canvas, int channels, const vx_port* port) {
  const size_t area = (size_t)canvas->width * canvas->height, step = (channels * area / CHECKED_VALUES + 1) | 1;
  vx_model_tensor tensor = {.name = port->tensor.name, .type = VX_MODEL_FLOAT32};
  float reals[CHECKED_VALUES];
  size_t count = 0;
  for (size_t at = 0; at < channels * area; at += step) reals[count++] = canvas->reals[at / area * LEVELS + levels[at]];
  tensor.bytes = count * sizeof *reals;
  return vx_check_input(&tensor, reals, port->limits, VX_FITS) == VX_FITS ? 0 : VX_MODEL_BAD_INPUT;
}

typedef struct {
  const vx_canvas* canvas;
  const vx_model_frame* frame;
  const vx_span* axes;
  const unsigned char* tables[3]; /* For each colour, what its levels are stored as, or NULL. */
} fitting;

static int resample(const fitting* job, const vx_target to[3]) {
  const vx_plane from[3] = {plane_of(job->frame, 0), plane_of(job->frame, 1), plane_of(job->frame, 2)};
  return (job->frame->is_photo && !is_yuv(job->frame->pixels) ? vx_resample_smoothly : vx_resample)(from, job->axes,
                                                                                                    to);
}

/* The frame has the canvas's colours, so each sample goes straight to its place. */
static int fit_directly(const fitting* job, void* result) {
  const int grey = job->canvas->pad_value, greys[3] = {grey, grey, grey};
  vx_target to[3];
  for (int c = 0; c < 3; ++c) {
    const int level = is_yuv(job->canvas->pixels) ? mixed(TO_YUV[c], greys, 1) + YUV_OF_BLACK[c] : grey;
    to[c] = (vx_target){plane_of_canvas(job->canvas, result, c), job->tables[c]};
    pad(&to[c].plane, job->axes, job->tables[c] ? job->tables[c][level] : (unsigned char)level);
  }
  return resample(job, to);
}

/* `rgb` has room for three planes of the canvas's size, and may be the result itself. */
static int fit_through_rgb(const fitting* job, unsigned char* rgb, const vx_port* port, void* result) {
  const vx_canvas* canvas = job->canvas;
  const size_t width = (size_t)canvas->width, area = width * canvas->height;
  const vx_range columns = vx_covered(job->axes[0], 1), rows = vx_covered(job->axes[1], 1);
  const int channels = canvas->pixels == VX_MODEL_GRAY ? 1 : 3;
  vx_target to[3];
  for (int c = 0; c < 3; ++c) {
    to[c] = (vx_target){{rgb + c * area, width, 0, 1, {1, 1}}, NULL};
    pad(&to[c].plane, job->axes, (unsigned char)canvas->pad_value);
  }
  if (resample(job, to)) return 1;
  for (int y = rows.first; y < rows.end && is_yuv(job->frame->pixels); ++y) {
    unsigned char* first = rgb + y * width + columns.first;
    from_yuv(first, first + area, first + 2 * area, columns.end - columns.first);
  }
  if (channels == 1) recolour(rgb, canvas, LUMA, 0, to[0].plane);
  for (int c = 0; c < channels; ++c) {
    if (is_yuv(canvas->pixels)) {
      recolour(rgb, canvas, TO_YUV[c], YUV_OF_BLACK[c], plane_of_canvas(canvas, result, c));
    } else if (rgb != result || job->tables[c]) {
      store(rgb + c * area, canvas, c, job->tables[c], result);
    }
  }
  return canvas->reals ? check_range(rgb, canvas, channels, port) : 0;
}

/* A frame that the compiled code takes as it is needs only its rows copied. */
static int copied(const vx_canvas* canvas, const vx_model_frame* frame, const int region[4], unsigned char* result) {
  const size_t bytes = (size_t)frame->width * (size_t)bytes_of(frame->pixels);
  const int whole[4] = {0, 0, canvas->width, canvas->height},
            is_alike = !canvas->values && !canvas->reals && !canvas->is_planar && canvas->pixels == frame->pixels;
  if (!is_alike || frame->width != whole[2] || frame->height != whole[3] || memcmp(region, whole, sizeof whole))
    return 0;
  for (int c = 0; c <= (frame->pixels == VX_MODEL_NV12); ++c) {
    const vx_plane from = plane_of(frame, c);
    for (int y = 0; y < frame->height / from.spacing[1]; ++y, result += bytes)
      memcpy(result, from.rows + y * from.stride, bytes);
  }
  return 1;
}

int vx_fit(const vx_canvas* canvas, const vx_port* port, const vx_model_frame* frame, void* result,
           vx_placement* placed) {
  int region[4];
  if (check_frame(frame, region)) return 1;
  *placed = vx_place(canvas->fit, region, frame->width, frame->height, canvas->width, canvas->height);
  if (copied(canvas, frame, region, result)) return 0;
  fitting job = {.canvas = canvas, .frame = frame, .axes = placed->axes};
  const int is_grey = canvas->pixels == VX_MODEL_GRAY;
  for (int c = 0; canvas->values && c < (is_grey ? 1 : 3); ++c) {
    job.tables[c] = (const unsigned char*)canvas->values + c * LEVELS * canvas->value_bytes;
  }
  if (is_yuv(frame->pixels) == is_yuv(canvas->pixels) && !is_grey && canvas->value_bytes == 1 && !canvas->reals) {
    return fit_directly(&job, result);
  }
  if (canvas->is_planar && canvas->pixels == VX_MODEL_RGB && canvas->value_bytes == 1 && !canvas->reals) {
    return fit_through_rgb(&job, result, port, result);
  }
  unsigned char* rgb = malloc(3 * (size_t)canvas->width * canvas->height);
  const int status = rgb ? fit_through_rgb(&job, rgb, port, result) : vx_board_out_of_memory();
  free(rgb);
  return status;
}
