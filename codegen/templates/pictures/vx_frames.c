/* The C API for frames. */
#include "vx_frames.h"

static const vx_program* const program = &vx_the_program;
static const vx_canvas* const canvas = &vx_the_canvas;

static vx_placement camera_placement(void) {
  const int width = canvas->frame_width, height = canvas->frame_height;
  return vx_place(canvas->fit, (int[]){0, 0, width, height}, width, height, canvas->model_width, canvas->model_height);
}

vx_placement vx_in_model_pixels(vx_placement placed) {
  const vx_placement inner = camera_placement();
  if (!placed.is_known) return inner;
  if (canvas->width == canvas->model_width && canvas->height == canvas->model_height) return placed;
  for (int axis = 0; axis < 2; ++axis) {
    vx_span* span = &placed.axes[axis];
    span->at = vx_to_canvas(inner.axes[axis], span->at);
    span->placed = span->placed * inner.axes[axis].placed / inner.axes[axis].length;
    span->canvas = inner.axes[axis].canvas;
  }
  return placed;
}

int vx_fit_camera_frame(const void* data, void* result) {
  const vx_model_frame frame = {
      .data = data, .pixels = canvas->pixels, .width = canvas->frame_width, .height = canvas->frame_height};
  vx_placement placed;
  return vx_fit(canvas, &program->inputs[program->picture], &frame, result, &placed);
}

int vx_set_frame(vx_model* model, const vx_model_frame* frame) {
  void* room = vx_input_room(model, program->picture);
  const int status = room ? vx_fit(canvas, &program->inputs[program->picture], frame, room, &model->next_placed) : 1;
  model->next[program->picture].was_given = !status;
  return status;
}

int vx_model_set_frame(vx_model* model, const vx_model_frame* frame) {
  return vx_enter(model) ? 1 : vx_leave(model, vx_set_frame(model, frame));
}
