/* Making objects, in the picture's own pixels. */
#include <stdio.h>
#include <stdlib.h>

#include "vx_decode.h"

static int by_rank(const void* first, const void* second) {
  const vx_candidate *a = first, *b = second;
  return a->score != b->score ? (a->score < b->score) - (a->score > b->score) : (a->row > b->row) - (a->row < b->row);
}

void vx_rank(vx_candidate* candidates, int count) { qsort(candidates, (size_t)count, sizeof *candidates, by_rank); }

void* vx_object_memory(vx_model_object* object, size_t bytes) {
  void** memory = &object->memory[object->memory[0] != NULL];
  if (!(*memory = malloc(bytes + 1))) vx_board_out_of_memory();
  return *memory;
}

vx_model_object* vx_add_object(vx_scene* scene, double score, int class_id) {
  enum { DIGITS = 12 };
  vx_model_object* object = &scene->objects[scene->count++];
  *object = (vx_model_object){.score = (float)score, .class_id = class_id};
  if (class_id >= 0 && class_id < scene->task->name_count) {
    object->label = scene->task->names[class_id];
    return object;
  }
  char* number = vx_object_memory(object, DIGITS);
  if (number) snprintf(number, DIGITS, "%d", class_id);
  object->label = number;
  return number ? object : NULL;
}

int vx_box_in_picture(const vx_scene* scene, const double corners[4], double box[4]) {
  for (int i = 0; i < 4; ++i) {
    const vx_range inside = vx_inside(scene->axes[i % 2]);
    if (isnan(corners[i])) return 0;
    box[i] = vx_clipped(vx_to_picture(scene->axes[i % 2], corners[i]), inside.first, inside.end);
  }
  return box[0] < box[2] && box[1] < box[3];
}

void vx_set_box(vx_model_object* object, const double box[4]) {
  object->has_box = 1;
  for (int i = 0; i < 4; ++i) object->box[i] = (float)box[i];
}

int vx_set_points(const vx_scene* scene, vx_model_object* object, const vx_points* how, const vx_view* values,
                  const double anchor[4]) {
  const int in_a_row = values->columns / how->depth, count = values->rows * in_a_row;
  vx_model_point* points = vx_object_memory(object, (size_t)count * sizeof *points);
  if (!points) return 1;
  for (int i = 0; i < count; ++i) {
    const int row = i / in_a_row, first = i % in_a_row * how->depth;
    const double score = how->score < 0 ? object->score : vx_real(scene, values, row, first + how->score);
    double place[2];
    for (int axis = 0; axis < 2; ++axis) {
      const double value = vx_real(scene, values, row, first + (axis != how->y_first));
      const double in_the_model = anchor[axis] + anchor[2 + axis] * (how->gain * value + how->offset);
      place[axis] = vx_clipped(vx_to_picture(scene->axes[axis], in_the_model), 0, scene->axes[axis].picture);
    }
    points[i] = (vx_model_point){(float)place[0], (float)place[1],
                                 (float)(how->score >= 0 && how->has_logits ? vx_sigmoid(score) : score)};
  }
  object->points = points;
  object->point_count = count;
  return 0;
}

/* Where a pixel's centre lies among an image's `extent` cells. */
static double among_cells(vx_span span, int pixel, int extent) {
  return vx_clipped(vx_to_canvas(span, pixel + 0.5) * extent / span.canvas - 0.5, 0, extent - 1);
}

/* One row of the source, at each of the mask's columns. Only the cells under the box are computed. */
static void stretch_row(const vx_scene* scene, const vx_mask_source* source, const vx_model_mask* mask, int row,
                        double* line) {
  const int width = source->size[0];
  int held = -2;
  double first = 0, second = 0;
  for (int x = 0; x < mask->width; ++x) {
    const double place = among_cells(scene->axes[0], mask->left + x, width);
    const int cell = (int)place;
    if (cell != held) {
      first = cell == held + 1 ? second : source->at(scene, source->context, row * width + cell);
      second = source->at(scene, source->context, row * width + (cell + 1 < width ? cell + 1 : cell));
      held = cell;
    }
    line[x] = first * (1 - (place - cell)) + second * (place - cell);
  }
}

int vx_set_mask(const vx_scene* scene, vx_model_object* object, const vx_mask_source* source, const double box[4]) {
  const int left = (int)ceil(box[0] - 0.5), top = (int)ceil(box[1] - 0.5), rows = source->size[1];
  vx_model_mask mask = {left, top, (int)ceil(box[2] - 0.5) - left, (int)ceil(box[3] - 0.5) - top, NULL};
  unsigned char* pixels = vx_object_memory(object, (size_t)mask.width * (size_t)mask.height);
  double* lines = pixels ? malloc(2 * (size_t)mask.width * sizeof *lines + 1) : NULL;
  int held[2] = {-1, -1}; /* An even row of the source is kept in the first line, and an odd one in the second. */
  if (!lines) return vx_board_out_of_memory();
  for (int y = 0; y < mask.height; ++y) {
    const double place = among_cells(scene->axes[1], top + y, rows), share = place - (int)place;
    const int needed[2] = {(int)place, (int)place + 1 < rows ? (int)place + 1 : (int)place};
    for (int i = 0; i < 2; ++i) {
      if (held[needed[i] % 2] != needed[i])
        stretch_row(scene, source, &mask, needed[i], lines + needed[i] % 2 * mask.width);
      held[needed[i] % 2] = needed[i];
    }
    const double *upper = lines + needed[0] % 2 * mask.width, *lower = lines + needed[1] % 2 * mask.width;
    for (int x = 0; x < mask.width; ++x) pixels[y * mask.width + x] = upper[x] * (1 - share) + lower[x] * share > 0;
  }
  free(lines);
  mask.pixels = pixels;
  object->mask = mask;
  return 0;
}
