#include "play_sound.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vx_stream.h"
#include "wav_files.h"

enum { MOST_PRINTED = 16 };

static int fail(const char* path, const char* why) {
  fprintf(stderr, "error: %s: %s\n", path, why);
  return 2;
}

static void print_step(double seconds, const void* output) {
  const vx_port* port = &vx_the_program.outputs[0];
  const size_t count = port->count < MOST_PRINTED ? port->count : MOST_PRINTED;
  float values[MOST_PRINTED];
  vx_convert(output, port->outside, values, (vx_encoding){VX_MODEL_FLOAT32, 1, 0}, count);
  printf("%.3f s:", seconds);
  for (size_t i = 0; i < count; ++i) printf(" %.4g", values[i]);
  puts(count < port->count ? " ..." : "");
}

/* The result takes the samples' place. */
static int run_steps(const char* given, float* samples, size_t count, int prints) {
  const vx_model_sound_format* format = vx_model_sound();
  void** outputs = calloc((size_t)vx_model_output_count(), sizeof *outputs);
  if (!outputs || !(outputs[0] = malloc(vx_model_output(0)->bytes + 1))) return free(outputs), fail(given, "out of memory");
  vx_model* model = vx_model_create();
  int status = model ? 0 : fail(given, vx_model_error());
  for (size_t at = 0; at < count && status < 2; at += (size_t)format->step) {
    const int failure = vx_model_process(model, samples + at, samples + at, outputs);
    if (failure && (!status || failure != VX_MODEL_BAD_INPUT)) status = fail(given, vx_model_error()) - (failure == VX_MODEL_BAD_INPUT);
    if (prints && status < 2) print_step((double)at / format->rate, outputs[0]);
  }
  vx_model_destroy(model);
  free(outputs[0]);
  free(outputs);
  return status;
}

int play_sound(const char* given, const char* made) {
  const vx_model_sound_format* format = vx_model_sound();
  if (made && !format->gives_sound) return fail(made, "no sound comes out of this model. Give one file alone.");
  float* samples;
  size_t count;
  const char* complaint = read_wav(given, format->rate, &samples, &count);
  /* A result is late, and needs a little silence to come out whole. */
  const size_t delay = made ? (size_t)format->delay : 0;
  float* padded = complaint ? NULL : calloc(count + delay + (size_t)format->step, sizeof(float));
  if (padded) memcpy(padded, samples, count * sizeof(float));
  free(samples);
  if (!padded) return fail(given, complaint ? complaint : "out of memory");
  int status = run_steps(given, padded, count + delay, !made);
  if (made && status < 2 && (complaint = write_wav(made, format->rate, padded + delay, count))) status = fail(made, complaint);
  free(padded);
  return status;
}
