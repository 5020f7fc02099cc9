/* Takes raw RGB frames of 96x64 through every way of running, and prints the objects that each way gives. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vx_model.h"

#define CHECK(holds) ((holds) ? 0 : (printf("line %d: %s\n", __LINE__, vx_model_error()), exit(1), 0))
enum { FRAMES = 3 };

static unsigned char pixels[FRAMES][64][96][3];
static vx_model_object objects[8];

static vx_model_frame frame_of(int at) {
  return (vx_model_frame){.data = pixels[at], .pixels = VX_MODEL_RGB, .width = 96, .height = 64};
}

static void show(const char* way, int at, int count) {
  CHECK(count >= 0);
  for (int i = 0; i < count; ++i)
    printf("%s %d %d %.4f %.2f\n", way, at, objects[i].class_id, objects[i].score, objects[i].box[0]);
  vx_model_free_objects(objects, count);
}

int main(int argc, char** argv) {
  FILE* file = fopen(argv[argc - 1], "rb");
  CHECK(fread(pixels, sizeof pixels, 1, file) && !fclose(file));
  vx_model *model = vx_model_create(), *other = vx_model_create();
  vx_model_frame frame = frame_of(0);
  vx_model_buffer input, output, copy;
  CHECK(model && other && vx_model_start(model) && vx_model_wait(model) &&
        vx_model_objects(model, NULL, objects, 8) < 0);

  CHECK(!vx_model_set_frame(model, &frame));
  for (int at = 0; at < FRAMES; ++at) {
    frame = frame_of((at + 1) % FRAMES);
    CHECK(!vx_model_start(model) && !vx_model_set_frame(model, &frame));
    CHECK(vx_model_start(model) && vx_model_output_buffer(model, 0, &output) && !vx_model_wait(model));
    show("overlapped", at, vx_model_objects(model, NULL, objects, 8));
  }
  for (int at = 0; at < FRAMES; ++at) {
    frame = frame_of(at);
    show("find", at, vx_model_find(model, &frame, NULL, objects, 8));
  }

  CHECK(!vx_model_input_buffer(model, 0, &input) && !vx_model_input_buffer(other, 0, &copy) && input.is_shared);
  memcpy(copy.data, input.data, input.bytes);
  CHECK(!vx_model_start(other) && !vx_model_wait(other));
  CHECK(!vx_model_output_buffer(model, 0, &output) && !vx_model_output_buffer(other, 0, &copy));
  CHECK(output.data != copy.data && !memcmp(output.data, copy.data, output.bytes));
  CHECK(!vx_model_start(other));
  vx_model_destroy(other);
  vx_model_destroy(model);
}
