/* A project's steps before and after its model, as two calls that need no driver. The compiler is given the encoding
   of the model's one output as OUTPUT. */
#include "vx_decode.h"

/* The library's own three would draw in the driver. */
const char vx_export = 0;
int vx_fail(const char* format, ...) { return format != NULL; }
vx_fitness vx_check_input(const vx_model_tensor* tensor, const void* data, const float* limits, vx_fitness so_far) {
  return vx_fitness_of(data, (vx_encoding){tensor->type, 1, 0}, tensor->bytes / sizeof(float), limits) | so_far;
}

int before(const void* data, int pixels, int width, int height, void* canvas, vx_placement* placed) {
  const vx_model_frame frame = {.data = data, .pixels = (vx_model_pixels)pixels, .width = width, .height = height};
  const vx_port input = {.limits = (const float[]){-INFINITY, INFINITY}};
  return vx_fit(&vx_the_canvas, &input, &frame, canvas, placed);
}

int after(void* output, const vx_placement* placed) {
  static vx_model_object objects[VX_MODEL_MOST_OBJECTS];
  const vx_port port = {.inside = OUTPUT};
  vx_scene scene = {&vx_the_task, &port,   &output, {placed->axes[0], placed->axes[1]},
                    {0.25, 0},    objects, 0,       VX_MODEL_MOST_OBJECTS};
  return vx_the_task.decode(&scene, vx_the_task.decoder) ? -1 : scene.count;
}
