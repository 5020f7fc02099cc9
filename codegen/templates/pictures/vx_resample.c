/* Resizing the planes of an image, in whole numbers. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "vx_fit.h"

enum { WHOLE = 256, LONGEST_WORD = 4, SMOOTH_BITS = 22 };

vx_range vx_covered(vx_span span, int spacing) {
  const vx_range inside = vx_inside(span);
  const int count = span.canvas / spacing;
  return (vx_range){(int)vx_clipped(ceil(vx_to_canvas(span, inside.first) / spacing - 0.5), 0, count),
                    (int)vx_clipped(ceil(vx_to_canvas(span, inside.end) / spacing - 0.5), 0, count)};
}

/* Where a covered sample lies among those that are read, in 256ths. It never lies past the last one. */
static int place_of(vx_span span, int at, int read, int written) {
  const vx_range inside = vx_inside(span);
  const double centre = vx_to_picture(span, (at + 0.5) * written) / read - 0.5;
  return (int)vx_clipped(floor(centre * WHOLE + 0.5), inside.first / read * WHOLE, (inside.end - 1) / read * WHOLE);
}

static unsigned char mix(unsigned char first, unsigned char second, uint16_t weight) {
  return (unsigned char)((uint16_t)(first * (uint16_t)(WHOLE - weight) + second * weight + WHOLE / 2) / WHOLE);
}

/* Rows are mixed first and whole, with all the colours that they hold. */
static void mix_rows(const vx_plane* from, vx_span across, int place, unsigned char* restrict mixed) {
  const uint16_t weight = (uint16_t)(place % WHOLE);
  const unsigned char* upper = from->rows + (size_t)(place / WHOLE) * from->stride;
  const vx_range inside = vx_inside(across);
  const int pair_end = (inside.end + 1) / 2 * 2, bytes = from->step / from->spacing[0];
  const size_t first = (size_t)(inside.first / 2 * 2 * bytes), down = from->stride;
  const size_t end = (size_t)((pair_end < across.picture ? pair_end : across.picture) * bytes);
  if (!weight) memcpy(mixed + first, upper + first, end - first);
  for (size_t i = first; weight && i < end; ++i) mixed[i] = mix(upper[i], upper[i + down], weight);
}

/* Colours that lie in the same rows with the same spacing. A word of 1, 2 or 4 bytes holds one sample of them all. */
typedef struct {
  const vx_plane* from;
  const vx_target* to;
  size_t colours, first, count; /* The last two are of the covered columns. */
  uint32_t* places;             /* For each of those, where its first word lies in a row. */
  uint16_t* weights;            /* For each byte of their words. */
  unsigned char *row, *left, *right;
} group;

/* Only the first loop picks single words. Vectors can do the others, once `word` is a constant. */
static inline __attribute__((always_inline)) void mix_columns(const group* own, int y, size_t word) {
  const unsigned char *row = own->row, *next = row + own->from->step;
  unsigned char* restrict left = own->left, * restrict right = own->right;
  const uint32_t* places = own->places;
  const uint16_t* weights = own->weights;
  const size_t count = own->count;
  for (size_t x = 0; x < count; ++x) {
    const size_t place = places[x];
    memcpy(left + x * word, row + place, word);
    memcpy(right + x * word, next + place, word);
  }
  for (size_t i = 0; i < count * word; ++i) left[i] = mix(left[i], right[i], weights[i]);
  for (size_t c = 0; c < own->colours; ++c) {
    const vx_plane* to = &own->to[c].plane;
    const size_t step = (size_t)to->step;
    const unsigned char *levels = left + own->from[c].offset, *table = own->to[c].table;
    unsigned char* restrict result = to->rows + (size_t)y * to->stride + to->offset + own->first * step;
    if (table) {
      for (size_t x = 0; x < count; ++x) result[x * step] = table[levels[x * word]];
    } else if (step == 1) {
      for (size_t x = 0; x < count; ++x) result[x] = levels[x * word];
    } else {
      for (size_t x = 0; x < count; ++x) result[x * step] = levels[x * word];
    }
  }
}

static void resample_group(group* own, const vx_span axes[2]) {
  const int *read = own->from->spacing, *written = own->to->plane.spacing, step = own->from->step;
  const vx_range columns = vx_covered(axes[0], written[0]), rows = vx_covered(axes[1], written[1]);
  const size_t word = step > 2 ? LONGEST_WORD : (size_t)step;
  own->first = (size_t)columns.first;
  own->count = (size_t)(columns.end - columns.first);
  for (size_t x = 0; x < own->count; ++x) {
    const int place = place_of(axes[0], columns.first + (int)x, read[0], written[0]);
    own->places[x] = (uint32_t)(place / WHOLE * step);
    for (size_t i = 0; i < word; ++i) own->weights[x * word + i] = (uint16_t)(place % WHOLE);
  }
  for (int y = rows.first; y < rows.end; ++y) {
    mix_rows(own->from, axes[0], place_of(axes[1], y, read[1], written[1]), own->row);
    if (word == 1) mix_columns(own, y, 1);
    if (word == 2) mix_columns(own, y, 2);
    if (word == LONGEST_WORD) mix_columns(own, y, LONGEST_WORD);
  }
}

int vx_resample(const vx_plane from[3], const vx_span axes[2], const vx_target to[3]) {
  const int is_yuv = from[1].spacing[0] > 1;
  const size_t width = (size_t)axes[0].canvas;
  group own = {
      .from = from,
      .to = to,
      .colours = is_yuv ? 1 : 3,
      .places = malloc(width * sizeof(uint32_t)),
      .weights = malloc(width * LONGEST_WORD * sizeof(uint16_t)),
      .row =
          calloc((size_t)axes[0].picture + 2, LONGEST_WORD), /* The word after the last is read, and has no weight. */
      .left = malloc(width * LONGEST_WORD),
      .right = malloc(width * LONGEST_WORD),
  };
  const int failed = !(own.places && own.weights && own.row && own.left && own.right) && vx_board_out_of_memory();
  if (!failed) resample_group(&own, axes);
  own.from = from + 1;
  own.to = to + 1;
  own.colours = 2;
  if (!failed && is_yuv) resample_group(&own, axes);
  free(own.places);
  free(own.weights);
  free(own.row);
  free(own.left);
  free(own.right);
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
    const vx_range read = made->read[i] =
        (vx_range){(int)vx_clipped(centre - reach + 0.5, 0, extent), (int)vx_clipped(centre + reach + 0.5, 0, extent)};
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
      unsigned char* line =
          written->rows + y * written->stride + written->offset + across.covered.first * written->step;
      for (int x = 0; x < count; ++x) {
        const int level = filtered(&down, y - down.covered.first, narrow + x, width);
        line[x * written->step] = to[c].table ? to[c].table[level] : (unsigned char)level;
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
