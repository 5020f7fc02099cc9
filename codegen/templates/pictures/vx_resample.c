/* Resizing the planes of an image, in whole numbers. */
#include <math.h>
#include <stdlib.h>

#include "vx_fit.h"

enum { WHOLE = 256, SMOOTH_BITS = 22 };

vx_range vx_covered(vx_span span, int spacing) {
  const vx_range inside = vx_inside(span);
  const int count = span.canvas / spacing;
  return (vx_range){(int)vx_clipped(ceil(vx_to_canvas(span, inside.first) / spacing - 0.5), 0, count),
                    (int)vx_clipped(ceil(vx_to_canvas(span, inside.end) / spacing - 0.5), 0, count)};
}

/* The two samples that one is mixed from, and the second's weight. */
typedef struct {
  int first, second, weight;
} tap;

static tap tap_at(vx_span span, int at, int read, int written) {
  const vx_range inside = vx_inside(span);
  const int first = inside.first / read, last = (inside.end - 1) / read;
  const double centre = vx_to_picture(span, (at + 0.5) * written) / read - 0.5;
  const int place = (int)vx_clipped(floor(centre * WHOLE + 0.5), first * WHOLE, last * WHOLE);
  return (tap){place / WHOLE, place / WHOLE < last ? place / WHOLE + 1 : last, place % WHOLE};
}

/* Rows are mixed first and whole, with all the colours that they hold, because vectors can do that. */
static void mix_rows(const vx_plane* from, vx_span across, tap rows, uint16_t* restrict mixed) {
  const unsigned char* upper = from->rows + (size_t)rows.first * from->stride;
  const unsigned char* lower = from->rows + (size_t)rows.second * from->stride;
  const uint16_t second = (uint16_t)rows.weight, first = (uint16_t)(WHOLE - rows.weight);
  const vx_range inside = vx_inside(across);
  const int pair_end = (inside.end + 1) / 2 * 2, bytes = from->step / from->spacing[0];
  const int end = (pair_end < across.picture ? pair_end : across.picture) * bytes;
  for (int i = inside.first / 2 * 2 * bytes; i < end; ++i) mixed[i] = (uint16_t)(upper[i] * first + lower[i] * second);
}

static void mix_columns(const uint16_t* mixed, const tap* taps, vx_range columns, const vx_target* to, int row) {
  unsigned char* restrict result = to->plane.rows + (size_t)row * to->plane.stride + to->plane.offset;
  const unsigned char* table = to->table;
  const ptrdiff_t step = to->plane.step;
  for (ptrdiff_t x = columns.first; x < columns.end; ++x) {
    const int first = mixed[taps[x].first], change = mixed[taps[x].second] - first;
    result[x * step] = table[(first * WHOLE + change * taps[x].weight + WHOLE * WHOLE / 2) >> 16];
  }
}

int vx_resample(const vx_plane from[3], const vx_span axes[2], const vx_target to[3]) {
  const size_t width = (size_t)axes[0].canvas;
  tap* taps = malloc(3 * width * sizeof *taps);
  uint16_t* mixed = malloc(3 * (size_t)axes[0].picture * sizeof *mixed);
  vx_range columns[3], rows[3];
  const int failed = (!taps || !mixed) && vx_board_out_of_memory();
  for (int c = 0; c < 3 && !failed; ++c) {
    columns[c] = vx_covered(axes[0], to[c].plane.spacing[0]);
    rows[c] = vx_covered(axes[1], to[c].plane.spacing[1]);
    for (int x = columns[c].first; x < columns[c].end; ++x) {
      const tap found = tap_at(axes[0], x, from[c].spacing[0], to[c].plane.spacing[0]);
      taps[c * width + x] =
          (tap){from[c].offset + found.first * from[c].step, from[c].offset + found.second * from[c].step, found.weight};
    }
  }
  for (int y = 0; y < axes[1].canvas && !failed; ++y) {
    for (int c = 0; c < 3; ++c) {
      const int down = to[c].plane.spacing[1], row = y / down;
      if (y % down || row < rows[c].first || row >= rows[c].end) continue;
      const int is_mixed = c && from[c].rows == from[c - 1].rows && down == to[c - 1].plane.spacing[1];
      if (!is_mixed) mix_rows(&from[c], axes[0], tap_at(axes[1], row, from[c].spacing[1], down), mixed);
      mix_columns(mixed, taps + c * width, columns[c], &to[c], row);
    }
  }
  free(taps);
  free(mixed);
  return failed;
}

/* A triangle's weights for each covered sample. Places count from the first pixel that the picture has. */
typedef struct {
  vx_range covered;
  vx_range* read;
  int* weights;
  int most;
} filter;

/* The photos that calibrated the model were shrunk by Pillow, so these round as its weights do. */
static int make_filter(vx_span span, filter* made) {
  const vx_range inside = vx_inside(span), covered = made->covered = vx_covered(span, 1);
  const int count = covered.end - covered.first, extent = inside.end - inside.first;
  const float low = (float)(vx_clipped(vx_to_picture(span, covered.first), inside.first, inside.end) - inside.first);
  const float high = (float)(vx_clipped(vx_to_picture(span, covered.end), inside.first, inside.end) - inside.first);
  const double scale = count ? (double)(high - low) / count : 1, reach = scale > 1 ? scale : 1, slope = 1 / reach;
  made->most = 2 * (int)ceil(reach) + 1;
  made->read = malloc((size_t)count * sizeof *made->read + 1);
  made->weights = malloc((size_t)count * (size_t)made->most * sizeof *made->weights + 1);
  if (!made->read || !made->weights) return vx_board_out_of_memory();
  for (int i = 0; i < count; ++i) {
    const double centre = low + (i + 0.5) * scale;
    const vx_range read = made->read[i] = (vx_range){(int)vx_clipped(centre - reach + 0.5, 0, extent),
                                                     (int)vx_clipped(centre + reach + 0.5, 0, extent)};
    double sum = 0;
    for (int at = read.first; at < read.end; ++at) sum += fmax(1 - fabs((at - centre + 0.5) * slope), 0);
    for (int at = read.first; at < read.end; ++at) {
      const double weight = fmax(1 - fabs((at - centre + 0.5) * slope), 0) / (sum ? sum : 1);
      made->weights[(size_t)i * made->most + at - read.first] = (int)(0.5 + weight * (1 << SMOOTH_BITS));
    }
  }
  return 0;
}

static int filtered(const filter* by, int i, const unsigned char* line, size_t step) {
  const int* weight = by->weights + (size_t)i * by->most;
  int sum = 1 << (SMOOTH_BITS - 1);
  for (int at = by->read[i].first; at < by->read[i].end; ++at) sum += line[at * step] * *weight++;
  return sum >> SMOOTH_BITS < 255 ? sum >> SMOOTH_BITS : 255;
}

int vx_resample_smoothly(const vx_plane from[3], const vx_span axes[2], const vx_target to[3]) {
  filter across = {0}, down = {0};
  const vx_range columns = vx_inside(axes[0]), rows = vx_inside(axes[1]);
  const size_t width = (size_t)axes[0].canvas;
  unsigned char* narrow = malloc(width * (size_t)(rows.end - rows.first));
  const int failed = narrow ? make_filter(axes[0], &across) || make_filter(axes[1], &down) : vx_board_out_of_memory();
  const int count = across.covered.end - across.covered.first;
  for (int c = 0; c < 3 && !failed; ++c) {
    const vx_plane *read = &from[c], *written = &to[c].plane;
    for (int y = rows.first; y < rows.end; ++y) {
      const unsigned char* line = read->rows + y * read->stride + read->offset + columns.first * read->step;
      unsigned char* result = narrow + (y - rows.first) * width;
      for (int x = 0; x < count; ++x) result[x] = (unsigned char)filtered(&across, x, line, (size_t)read->step);
    }
    for (int y = down.covered.first; y < down.covered.end; ++y) {
      unsigned char* line = written->rows + y * written->stride + written->offset + across.covered.first * written->step;
      for (int x = 0; x < count; ++x) {
        line[x * written->step] = to[c].table[filtered(&down, y - down.covered.first, narrow + x, width)];
      }
    }
  }
  free(across.read);
  free(across.weights);
  free(down.read);
  free(down.weights);
  free(narrow);
  return failed;
}
