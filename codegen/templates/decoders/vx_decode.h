/* From a model's outputs to objects. `package/decoders/` of tvm-vx has the same steps, and says what each field means.
 */
#ifndef VX_DECODE_H_
#define VX_DECODE_H_

#include <math.h>

#include "vx_fit.h"

/* A table of one output's elements. One that is absent has no columns. */
typedef struct {
  int output;
  size_t start;
  int rows;
  size_t row_step;
  int columns;
  size_t column_step;
} vx_view;

typedef struct vx_scene vx_scene;

typedef struct {
  int (*decode)(vx_scene* scene, const void* decoder);
  const void* decoder;
  const char* const* names;
  int name_count;
} vx_task;

extern const vx_task vx_the_task;

/* One picture's results, as they are decoded. */
struct vx_scene {
  const vx_task* task;
  const vx_port* ports;
  void* const* values;
  vx_span axes[2]; /* Of the picture, in the model's own pixels. */
  vx_model_thresholds thresholds;
  vx_model_object* objects;
  int count, capacity;
};

typedef struct {
  int depth, score, has_logits, y_first; /* `score` is -1 for none. */
  double gain, offset;
} vx_points;

typedef struct {
  vx_view box, scores, objectness, extras;
  int grid_width;
  double stride, origin, step[2], size[2];
} vx_level;

typedef enum { VX_CORNERS, VX_CENTRE, VX_LOG_SIZE, VX_SQUARED, VX_DISTANCES } vx_coding;

typedef struct {
  const vx_level* levels;
  int level_count;
  vx_coding coding;
  double overlap;
  int has_logits, y_first;
  double growth;
  const double* anchor_table;
  int first_class;
  vx_view classes, count;
  vx_points points;
  vx_view prototypes;
  int prototype_width;
} vx_boxes;

typedef struct {
  vx_view values;
  vx_points points;
  double step[2];
  vx_view presence;
  int has_logit;
} vx_landmarks;

typedef struct {
  vx_view values;
  int has_logits;
} vx_scores;

typedef struct {
  vx_scores scores;
} vx_classes;

typedef struct {
  vx_scores scores;
  int blank;
} vx_text;

typedef struct {
  vx_scores scores;
  int width, holds_classes;
} vx_class_map;

int vx_decode_boxes(vx_scene* scene, const void* decoder);
int vx_decode_landmarks(vx_scene* scene, const void* decoder);
int vx_decode_classes(vx_scene* scene, const void* decoder);
int vx_decode_text(vx_scene* scene, const void* decoder);
int vx_decode_class_map(vx_scene* scene, const void* decoder);

/* Reading the outputs. */

static inline double vx_real(const vx_scene* scene, const vx_view* view, int row, int column) {
  const vx_encoding* held = &scene->ports[view->output].inside;
  const void* data = scene->values[scene->ports[view->output].value];
  const size_t at = view->start + (size_t)row * view->row_step + (size_t)column * view->column_step;
  float real;
  switch (held->type) {
    case VX_MODEL_UINT8: return (float)(((const uint8_t*)data)[at] - held->zero_point) * held->scale;
    case VX_MODEL_INT16: return (float)(((const int16_t*)data)[at] - held->zero_point) * held->scale;
    case VX_MODEL_FLOAT16: return vx_from_half(((const uint16_t*)data)[at]);
    case VX_MODEL_FLOAT32: return ((const float*)data)[at];
    default:
      vx_convert((const char*)data + at * vx_size_of(held->type), *held, &real, (vx_encoding){VX_MODEL_FLOAT32, 1, 0},
                 1);
  }
  return real;
}

static inline double vx_sigmoid(double x) { return 0.5 + 0.5 * tanh(x / 2); }

/* Marks every row in which a value may reach `least`, by comparing the codes as they are stored. */
void vx_mark_rows(const vx_scene* scene, const vx_view* view, double least, unsigned char* marks);

/* The first column with a row's largest value. */
int vx_best_column(const vx_scene* scene, const vx_view* view, int row);

/* Making objects. */

typedef struct {
  double score;
  int row, class_id;
} vx_candidate;

/* Best first, and of equals the first row. */
void vx_rank(vx_candidate* candidates, int count);

/* The next one, with its label, or NULL without the memory. The caller checks that there is room. */
vx_model_object* vx_add_object(vx_scene* scene, double score, int class_id);

/* Memory that is freed with the object. */
void* vx_object_memory(vx_model_object* object, size_t bytes);

/* In the picture's pixels, and cut to what the model saw of it. Returns whether anything is left. */
int vx_box_in_picture(const vx_scene* scene, const double corners[4], double box[4]);
void vx_set_box(vx_model_object* object, const double box[4]);

/* From `values`, whose rows hold whole points. `anchor` is a place and a step. */
int vx_set_points(const vx_scene* scene, vx_model_object* object, const vx_points* how, const vx_view* values,
                  const double anchor[4]);

/* An image that covers the model's input, and is above zero in a mask. */
typedef struct {
  double (*at)(const vx_scene* scene, const void* context, int cell);
  const void* context;
  int size[2];
} vx_mask_source;

int vx_set_mask(const vx_scene* scene, vx_model_object* object, const vx_mask_source* source, const double box[4]);

#endif /* VX_DECODE_H_ */
