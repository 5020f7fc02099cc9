/* Scores for each class: of a whole picture, of each step along a line of text, or of each pixel. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vx_decode.h"

/* A logit that is this far under the best one adds nothing that a float would show. */
static const double NEGLIGIBLE = -25;

/* A single column is the score of class 1 against class 0. */
static double second_of_two(const vx_scene* scene, const vx_scores* scores, int row) {
  const double value = vx_real(scene, &scores->values, row, 0);
  return scores->has_logits ? vx_sigmoid(value) : value;
}

static vx_candidate best_of(const vx_scene* scene, const vx_scores* scores, int row) {
  const vx_view* values = &scores->values;
  if (values->columns == 1) {
    const double second = second_of_two(scene, scores, row);
    return (vx_candidate){fmax(second, 1 - second), row, second > 1 - second};
  }
  const int best = vx_best_column(scene, values, row);
  const double most = vx_real(scene, values, row, best);
  double sum = 0;
  for (int column = 0; scores->has_logits && column < values->columns; ++column) {
    const double lower = vx_real(scene, values, row, column) - most;
    if (lower > NEGLIGIBLE) sum += exp(lower);
  }
  return (vx_candidate){scores->has_logits ? 1 / sum : most, row, best};
}

int vx_decode_classes(vx_scene* scene, const void* decoder) {
  const vx_scores* scores = &((const vx_classes*)decoder)->scores;
  const vx_view* values = &scores->values;
  const vx_candidate best = best_of(scene, scores, 0);
  const int classes = values->columns > 1 ? values->columns : 2;
  vx_candidate* found = malloc((size_t)classes * sizeof *found);
  int count = 0, failed = !found && vx_board_out_of_memory();
  for (int i = 0; i < classes && !failed; ++i) {
    double score = values->columns > 1  ? vx_real(scene, values, 0, i)
                   : i == best.class_id ? best.score
                                        : 1 - best.score;
    if (values->columns > 1 && scores->has_logits)
      score = exp(score - vx_real(scene, values, 0, best.class_id)) * best.score;
    if (score >= scene->thresholds.min_score) found[count++] = (vx_candidate){score, i, i};
  }
  if (!failed) vx_rank(found, count);
  for (int i = 0; i < count && i < scene->capacity && !failed; ++i)
    failed = !vx_add_object(scene, found[i].score, found[i].class_id);
  free(found);
  return failed;
}

/* With no room, it only counts the bytes. */
static size_t spell(const vx_task* task, const vx_candidate* characters, int count, char* text, size_t room) {
  size_t length = 0;
  for (int i = 0; i < count; ++i) {
    const int number = characters[i].class_id;
    char* end = room ? text + length : NULL;
    length += (size_t)(number < task->name_count ? snprintf(end, room ? room - length : 0, "%s", task->names[number])
                                                 : snprintf(end, room ? room - length : 0, i ? " %d" : "%d", number));
  }
  return length + 1;
}

int vx_decode_text(vx_scene* scene, const void* decoder) {
  const vx_text* how = decoder;
  vx_candidate* kept = malloc((size_t)how->scores.values.rows * sizeof *kept);
  int count = 0, last = -1, failed = 0;
  double sum = 0;
  if (!kept) return vx_board_out_of_memory();
  for (int row = 0; row < how->scores.values.rows; ++row) {
    const vx_candidate best = best_of(scene, &how->scores, row);
    if (best.class_id != last && best.class_id != how->blank) sum += (kept[count++] = best).score;
    last = best.class_id;
  }
  if (count && sum / count >= scene->thresholds.min_score) {
    const size_t bytes = spell(scene->task, kept, count, NULL, 0);
    vx_model_object* object = vx_add_object(scene, sum / count, 0);
    char* text = object ? vx_object_memory(object, bytes) : NULL;
    if (text) spell(scene->task, kept, count, text, bytes), object->label = text;
    failed = !text;
  }
  free(kept);
  return failed;
}

typedef struct {
  const vx_class_map* how;
  const vx_candidate* cells;
  int class_id;
} one_class;

/* A single score says where the edge lies between two cells. */
static double margin_at(const vx_scene* scene, const void* context, int cell) {
  const one_class* own = context;
  const vx_scores* scores = &own->how->scores;
  if (own->how->holds_classes || scores->values.columns > 1) return own->cells[cell].class_id == own->class_id ? 1 : -1;
  return vx_real(scene, &scores->values, cell, 0) - (scores->has_logits ? 0 : 0.5);
}

static void extend(double box[4], double left, double top, double right, double bottom) {
  if (left < box[0]) box[0] = left;
  if (top < box[1]) box[1] = top;
  if (right > box[2]) box[2] = right;
  if (bottom > box[3]) box[3] = bottom;
}

/* The latest object is dropped again if none of the picture's pixels is in its mask. */
static void fit_box_to_mask(vx_scene* scene) {
  vx_model_object* object = &scene->objects[scene->count - 1];
  const vx_model_mask* mask = &object->mask;
  double box[4] = {INFINITY, INFINITY, -INFINITY, -INFINITY};
  for (int y = 0; y < mask->height; ++y) {
    for (int x = 0; x < mask->width; ++x) {
      if (mask->pixels[y * mask->width + x])
        extend(box, mask->left + x, mask->top + y, mask->left + x + 1, mask->top + y + 1);
    }
  }
  vx_set_box(object, box);
  if (box[0] > box[2]) vx_model_free_objects(&scene->objects[--scene->count], 1);
}

static int add_class(vx_scene* scene, const one_class* own, double score) {
  const int width = own->how->width, height = own->how->scores.values.rows / width;
  const vx_mask_source source = {margin_at, own, {width, height}};
  double ends[4] = {INFINITY, INFINITY, -INFINITY, -INFINITY}, window[4];
  for (int cell = 0; cell < width * height; ++cell) {
    const int x = cell % width, y = cell / width; /* A mask may reach to the centres of the next cells. */
    if (own->cells[cell].class_id == own->class_id) extend(ends, x - 0.5, y - 0.5, x + 1.5, y + 1.5);
  }
  for (int i = 0; i < 4; ++i) ends[i] *= (double)scene->axes[i % 2].canvas / source.size[i % 2];
  if (!vx_box_in_picture(scene, ends, window)) return 0;
  vx_model_object* object = vx_add_object(scene, score, own->class_id);
  if (!object || vx_set_mask(scene, object, &source, window)) return 1;
  fit_box_to_mask(scene);
  return 0;
}

/* Each class that has cells, but the background, with their mean score. */
static int mean_scores(const vx_candidate* cells, int count, vx_candidate* means) {
  int found = 0;
  for (int done = 0;; ++found) {
    int next = 0, cells_of_it = 0;
    double sum = 0;
    for (int i = 0; i < count; ++i) {
      const int class_id = cells[i].class_id;
      if (class_id > done && (!next || class_id < next)) next = class_id, sum = 0, cells_of_it = 0;
      if (next && class_id == next) sum += cells[i].score, ++cells_of_it;
    }
    if (!next) return found;
    means[found] = (vx_candidate){sum / cells_of_it, next, next};
    done = next;
  }
}

int vx_decode_class_map(vx_scene* scene, const void* decoder) {
  const vx_class_map* how = decoder;
  const int count = how->scores.values.rows;
  vx_candidate *cells = malloc(2 * (size_t)count * sizeof *cells), *means = cells ? cells + count : NULL;
  int failed = 0;
  if (!cells) return vx_board_out_of_memory();
  for (int i = 0; i < count; ++i) {
    cells[i] = how->holds_classes
                   ? (vx_candidate){1, i, (int)vx_clipped(vx_real(scene, &how->scores.values, i, 0), 0, 1e9)}
                   : best_of(scene, &how->scores, i);
  }
  const int classes = mean_scores(cells, count, means);
  vx_rank(means, classes);
  for (int i = 0;
       i < classes && means[i].score >= scene->thresholds.min_score && scene->count < scene->capacity && !failed; ++i) {
    failed = add_class(scene, &(one_class){how, cells, means[i].class_id}, means[i].score);
  }
  free(cells);
  return failed;
}
