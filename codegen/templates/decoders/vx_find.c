/* The C API for a task's results. */
#include <stdlib.h>

#include "vx_decode.h"
#include "vx_frames.h"

void vx_model_free_objects(vx_model_object* objects, int count) {
  for (int i = 0; i < count; ++i) {
    free(objects[i].memory[0]);
    free(objects[i].memory[1]);
    objects[i] = (vx_model_object){0};
  }
}

static int check_thresholds(const vx_model_thresholds* given) {
  if (!given || (given->min_score >= 0 && given->min_score <= 1 && given->max_overlap >= 0 && given->max_overlap <= 1))
    return 0;
  return vx_fail("The thresholds are %g and %g. Give numbers from 0 to 1.", given->min_score, given->max_overlap);
}

static int decoded(vx_model* model, const vx_model_thresholds* thresholds, vx_model_object* objects, int capacity) {
  const vx_placement placed = vx_in_model_pixels(model->placed);
  vx_scene scene = {
      .task = &vx_the_task,
      .ports = vx_the_program.outputs,
      .values = model->values,
      .axes = {placed.axes[0], placed.axes[1]},
      .thresholds = thresholds ? *thresholds : (vx_model_thresholds){0.25, 0},
      .objects = objects,
      .capacity = capacity < VX_MODEL_MOST_OBJECTS ? capacity : VX_MODEL_MOST_OBJECTS,
  };
  if (capacity < 1 || !vx_the_task.decode(&scene, vx_the_task.decoder)) return scene.count;
  vx_model_free_objects(objects, scene.count);
  return -1;
}

int vx_model_objects(vx_model* model, const vx_model_thresholds* thresholds, vx_model_object* objects, int capacity) {
  if (check_thresholds(thresholds) || vx_enter(model)) return -1;
  const int failed =
      vx_check_idle(model) || (!model->has_outputs && vx_fail("There are no results yet. Run the model first."));
  return vx_leave(model, failed ? -1 : decoded(model, thresholds, objects, capacity));
}

int vx_model_find(vx_model* model, const vx_model_frame* frame, const vx_model_thresholds* thresholds,
                  vx_model_object* objects, int capacity) {
  if (check_thresholds(thresholds) || vx_enter(model)) return -1;
  int status = vx_check_idle(model) ? 1 : vx_set_frame(model, frame);
  if (!status) status = vx_ready_inputs(model) || vx_run_in_place(model);
  return vx_leave(model, status ? -status : decoded(model, thresholds, objects, capacity));
}
