/* Searching a model's outputs without converting them. */
#include <string.h>

#include "vx_decode.h"

/* A half's bits, as a whole number that has the halves' order. */
#define HALF_ORDER(bits) ((int16_t)((bits) ^ ((bits) >> 15 & 0x7FFF)))
#define AS_IT_IS(code) (code)
#define EACH_ORDERED(DO)           \
  DO(UINT8, uint8_t, AS_IT_IS)     \
  DO(INT8, int8_t, AS_IT_IS)       \
  DO(INT16, int16_t, AS_IT_IS)     \
  DO(FLOAT16, int16_t, HALF_ORDER) \
  DO(FLOAT32, float, AS_IT_IS)

/* Each loop runs along the axis whose codes lie side by side, so that vectors can do it. */
#define MARKER(NAME, TYPE, ORDER)                                                                                     \
  static void mark_##NAME(const TYPE* codes, const vx_view* view, const void* bound, unsigned char* restrict marks) { \
    const size_t rows = (size_t)view->rows, columns = (size_t)view->columns;                                          \
    TYPE least;                                                                                                       \
    memcpy(&least, bound, sizeof least);                                                                              \
    least = ORDER(least);                                                                                             \
    for (size_t column = 0; view->row_step == 1 && column < columns; ++column) {                                      \
      const TYPE* line = codes + column * view->column_step;                                                          \
      for (size_t row = 0; row < rows; ++row) marks[row] |= ORDER(line[row]) >= least;                                \
    }                                                                                                                 \
    for (size_t row = 0; view->row_step != 1 && row < rows; ++row) {                                                  \
      const TYPE* line = codes + row * view->row_step;                                                                \
      unsigned char found = 0;                                                                                        \
      for (size_t column = 0; column < columns; ++column) found |= ORDER(line[column * view->column_step]) >= least;  \
      marks[row] = found;                                                                                             \
    }                                                                                                                 \
  }
EACH_ORDERED(MARKER)

#define CHOOSER(NAME, TYPE, ORDER)                                \
  static int best_##NAME(const TYPE* line, const vx_view* view) { \
    TYPE most = ORDER(line[0]);                                   \
    int best = 0;                                                 \
    for (int column = 1; column < view->columns; ++column) {      \
      const TYPE code = ORDER(line[column * view->column_step]);  \
      if (code > most) most = code, best = column;                \
    }                                                             \
    return best;                                                  \
  }
EACH_ORDERED(CHOOSER)

void vx_mark_rows(const vx_scene* scene, const vx_view* view, double least, unsigned char* marks) {
  const vx_port* port = &scene->ports[view->output];
  const void* data = scene->values[port->value];
  /* Rounding keeps the order, so whatever reaches `least` has at least the nearest code to a little less. */
  const float real = (float)(least - 1e-6 * (1 + fabs(least)));
  double bound;
  vx_convert(&real, (vx_encoding){VX_MODEL_FLOAT32, 1, 0}, &bound, port->inside, 1);
  memset(marks, 0, (size_t)view->rows);
  switch (port->inside.type) {
#define MARK(NAME, TYPE, ORDER) \
  case VX_MODEL_##NAME: mark_##NAME((const TYPE*)data + view->start, view, &bound, marks); break;
    EACH_ORDERED(MARK)
    default: memset(marks, 1, (size_t)view->rows);
  }
}

int vx_best_column(const vx_scene* scene, const vx_view* view, int row) {
  const vx_port* port = &scene->ports[view->output];
  const void* data = scene->values[port->value];
  int best = 0;
  switch (port->inside.type) {
#define CHOOSE(NAME, TYPE, ORDER) \
  case VX_MODEL_##NAME: return best_##NAME((const TYPE*)data + view->start + row * view->row_step, view);
    EACH_ORDERED(CHOOSE)
    default: break;
  }
  for (int column = 1; column < view->columns; ++column) {
    if (vx_real(scene, view, row, column) > vx_real(scene, view, row, best)) best = column;
  }
  return best;
}
