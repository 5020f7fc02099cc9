/* From a detector's candidates to its objects: boxes, suppression, and any key points or masks. */
#include <stdlib.h>

#include "vx_decode.h"

enum { MOST_CANDIDATES = 3000 };

typedef struct {
  const vx_level* level;
  int row;          /* In its level. */
  double anchor[6]; /* A place, a step and a size. */
} located;

static located locate(const vx_boxes* how, int candidate) {
  located found = {how->levels, candidate, {0}};
  for (; found.row >= found.level->box.rows; ++found.level) found.row -= found.level->box.rows;
  const vx_level* level = found.level;
  const double* own = how->anchor_table ? how->anchor_table + 4 * candidate : NULL;
  const int cell[2] = {found.row % level->grid_width, found.row / level->grid_width};
  for (int axis = 0; axis < 2; ++axis) {
    found.anchor[axis] = own ? own[axis] : (cell[axis] + level->origin) * level->stride;
    found.anchor[2 + axis] = own ? own[2 + axis] * level->step[axis] : level->step[axis];
    found.anchor[4 + axis] = own ? own[2 + axis] : level->size[axis];
  }
  return found;
}

/* One of a box's four values, which may be the mean of its bins. */
static double box_value(const vx_scene* scene, const located* at, int side) {
  const vx_view* box = &at->level->box;
  const int bins = box->columns / 4;
  double most = -INFINITY, sum = 0, moment = 0;
  if (bins == 1) return vx_real(scene, box, at->row, side);
  for (int bin = 0; bin < bins; ++bin) most = fmax(most, vx_real(scene, box, at->row, side * bins + bin));
  for (int bin = 0; bin < bins; ++bin) {
    const double power = exp(vx_real(scene, box, at->row, side * bins + bin) - most);
    sum += power;
    moment += power * bin;
  }
  return moment / sum;
}

static void corners_of(const vx_scene* scene, const vx_boxes* how, const located* at, double corners[4]) {
  for (int axis = 0; axis < 2; ++axis) {
    const double place = at->anchor[axis], step = at->anchor[2 + axis], size = at->anchor[4 + axis];
    double first = box_value(scene, at, axis != how->y_first),
           second = box_value(scene, at, 2 + (axis != how->y_first));
    if (how->coding == VX_SQUARED) {
      first = 2 * (how->has_logits ? vx_sigmoid(first) : first) - 0.5;
      second = 2 * (how->has_logits ? vx_sigmoid(second) : second);
      second *= second;
    }
    if (how->coding == VX_CORNERS) {
      corners[axis] = place - size / 2 + step * first;
      corners[2 + axis] = place + size / 2 + step * second;
    } else if (how->coding == VX_DISTANCES) {
      corners[axis] = place - step * first;
      corners[2 + axis] = place + step * second;
    } else {
      const double half = size * (how->coding == VX_LOG_SIZE ? exp(how->growth * second) : second) / 2;
      corners[axis] = place + step * first - half;
      corners[2 + axis] = place + step * first + half;
    }
  }
}

/* The intersection over the union. */
static double overlap_of(const double a[4], const double b[4]) {
  double shared = 1, areas[2] = {1, 1};
  for (int axis = 0; axis < 2; ++axis) {
    const double low = fmax(fmin(a[axis], a[axis + 2]), fmin(b[axis], b[axis + 2]));
    const double high = fmin(fmax(a[axis], a[axis + 2]), fmax(b[axis], b[axis + 2]));
    if (!(high > low)) return 0;
    shared *= high - low;
    areas[0] *= fabs(a[axis + 2] - a[axis]);
    areas[1] *= fabs(b[axis + 2] - b[axis]);
  }
  return shared / (areas[0] + areas[1] - shared);
}

static double score_of(const vx_scene* scene, const vx_boxes* how, const vx_view* view, int row, int column) {
  const double value = vx_real(scene, view, row, column);
  return how->has_logits ? vx_sigmoid(value) : value;
}

/* Those of the first `rows` that reach the threshold. Only a row whose codes may do so is converted. */
static int collect(const vx_scene* scene, const vx_boxes* how, int rows, unsigned char* marks, vx_candidate* found) {
  /* The margin is for scores that rounding has left a little over 1, by which an objectness is multiplied. */
  const double least = scene->thresholds.min_score, low = least * 0.98;
  int count = 0, first = 0;
  for (const vx_level* level = how->levels; level < how->levels + how->level_count; first += level++->box.rows) {
    const int has_objectness = level->objectness.columns;
    const double bound = how->has_logits ? log(low / (1 - low)) : low;
    vx_mark_rows(scene, has_objectness ? &level->objectness : &level->scores, bound, marks);
    for (int row = 0; row < level->box.rows && first + row < rows; ++row) {
      if (!marks[row]) continue;
      const int column = vx_best_column(scene, &level->scores, row);
      const double any = has_objectness ? score_of(scene, how, &level->objectness, row, 0) : 1;
      const double score = any * score_of(scene, how, &level->scores, row, column);
      const int listed =
          how->classes.columns ? (int)vx_clipped(vx_real(scene, &how->classes, row, 0), -1e9, 1e9) : column;
      if (score >= least) found[count++] = (vx_candidate){score, first + row, listed + how->first_class};
    }
  }
  return count;
}

typedef struct {
  const vx_view* prototypes;
  double* weights;
} weighted;

static double weighted_sum(const vx_scene* scene, const void* context, int cell) {
  const weighted* sum = context;
  double total = 0;
  for (int i = 0; i < sum->prototypes->columns; ++i)
    total += vx_real(scene, sum->prototypes, cell, i) * sum->weights[i];
  return total;
}

static int set_mask(const vx_scene* scene, const vx_boxes* how, const located* at, vx_model_object* object,
                    const double box[4]) {
  const weighted sum = {&how->prototypes, malloc((size_t)how->prototypes.columns * sizeof(double))};
  const vx_mask_source source = {
      weighted_sum, &sum, {how->prototype_width, how->prototypes.rows / how->prototype_width}};
  if (!sum.weights) return vx_board_out_of_memory();
  for (int i = 0; i < how->prototypes.columns; ++i) sum.weights[i] = vx_real(scene, &at->level->extras, at->row, i);
  const int failed = vx_set_mask(scene, object, &source, box);
  free(sum.weights);
  return failed;
}

static int add(vx_scene* scene, const vx_boxes* how, const vx_candidate* candidate, const located* at,
               const double corners[4]) {
  double box[4];
  if (!vx_box_in_picture(scene, corners, box)) return 0;
  vx_model_object* object = vx_add_object(scene, candidate->score, candidate->class_id);
  if (!object) return 1;
  vx_set_box(object, box);
  vx_view own = at->level->extras;
  own.start += (size_t)at->row * own.row_step;
  own.rows = 1;
  if (how->points.depth) return vx_set_points(scene, object, &how->points, &own, at->anchor);
  return how->prototypes.columns && set_mask(scene, how, at, object, box);
}

/* Each becomes an object, unless a better one of its class overlaps it. */
static int suppress(vx_scene* scene, const vx_boxes* how, const vx_candidate* candidates, int count) {
  const double overlap = scene->thresholds.max_overlap ? scene->thresholds.max_overlap : how->overlap;
  double kept[VX_MODEL_MOST_OBJECTS][4];
  int classes[VX_MODEL_MOST_OBJECTS], chosen = 0;
  for (int i = 0; i < count && i < MOST_CANDIDATES && chosen < VX_MODEL_MOST_OBJECTS && scene->count < scene->capacity;
       ++i) {
    const located at = locate(how, candidates[i].row);
    int is_apart = 1;
    corners_of(scene, how, &at, kept[chosen]);
    for (int k = 0; k < chosen && is_apart && overlap; ++k) {
      is_apart = classes[k] != candidates[i].class_id || overlap_of(kept[k], kept[chosen]) < overlap;
    }
    if (!is_apart) continue;
    classes[chosen] = candidates[i].class_id;
    if (add(scene, how, &candidates[i], &at, kept[chosen++])) return 1;
  }
  return 0;
}

int vx_decode_boxes(vx_scene* scene, const void* decoder) {
  const vx_boxes* how = decoder;
  int rows = 0, failed = 1;
  for (int i = 0; i < how->level_count; ++i) rows += how->levels[i].box.rows;
  vx_candidate* candidates = malloc((size_t)rows * sizeof *candidates);
  unsigned char* marks = malloc((size_t)rows);
  if (how->count.columns) rows = (int)vx_clipped(vx_real(scene, &how->count, 0, 0), 0, rows);
  if (candidates && marks) {
    const int count = collect(scene, how, rows, marks, candidates);
    vx_rank(candidates, count);
    failed = suppress(scene, how, candidates, count);
  } else {
    vx_board_out_of_memory();
  }
  free(candidates);
  free(marks);
  return failed;
}
