/* In place of a project's main.c: runs a model with float32 ports by vx_model_run(), and a second one through its
   buffers. Exits with 0 if they give the same. The first input is fed, and any others are state. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vx_convert.h"

enum { STEPS = 4, MOST_PORTS = 8, MOST_VALUES = 4096 };

int main(void) {
  static float given[MOST_VALUES], expected[MOST_VALUES], got[MOST_VALUES];
  const void* inputs[MOST_PORTS] = {given};
  void* outputs[MOST_PORTS] = {expected};
  const vx_encoding reals = {VX_MODEL_FLOAT32, 1, 0};
  const size_t read = vx_model_input(0)->bytes / sizeof(float), written = vx_model_output(0)->bytes / sizeof(float);
  vx_model *plain = vx_model_create(), *sharing = vx_model_create();
  vx_model_buffer in, out;
  int failed = !plain || !sharing;
  for (int step = 0; step < STEPS && !failed; ++step) {
    for (size_t i = 0; i < read; ++i) given[i] = (float)(rand() % 200 - 100) / 100;
    if ((failed = vx_model_run(plain, inputs, outputs) || vx_model_input_buffer(sharing, 0, &in))) break;
    vx_convert(given, reals, in.data, (vx_encoding){in.type, in.scale, in.zero_point}, read);
    if ((failed = vx_model_start(sharing) || vx_model_wait(sharing) || vx_model_output_buffer(sharing, 0, &out))) break;
    vx_convert(out.data, (vx_encoding){out.type, out.scale, out.zero_point}, got, reals, written);
    failed = !in.is_shared || !out.is_shared || memcmp(got, expected, written * sizeof(float));
  }
  if (failed) printf("The two differ. %s\n", vx_model_error());
  vx_model_destroy(plain);
  vx_model_destroy(sharing);
  return failed;
}
