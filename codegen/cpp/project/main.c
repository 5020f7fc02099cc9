/* Runs the model on raw binary files, each of which holds one or more samples of a tensor. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vx_model.h"

static const vx_model_tensor* tensor_at(int index) {
  const int inputs = vx_model_input_count();
  return index < inputs ? vx_model_input(index) : vx_model_output(index - inputs);
}

static int fail(const char* what, const char* name) {
  fprintf(stderr, "error: %s%s\n", what, name);
  return 2;
}

int main(int argc, char** argv) {
  const int inputs = vx_model_input_count(), count = inputs + vx_model_output_count();
  if (argc != count + 1) {
    fprintf(stderr, "usage: %s INPUT... OUTPUT...   (- carries a state input, or drops an output)\n", argv[0]);
    for (int i = 0; i < count; ++i) {
      fprintf(stderr, "  %s %s: %zu bytes\n", i < inputs ? "input" : "output", tensor_at(i)->name, tensor_at(i)->bytes);
    }
    return 2;
  }
  FILE** files = calloc(count, sizeof *files);
  void** data = calloc(count, sizeof *data);
  int open_inputs = 0;
  for (int i = 0; i < count; ++i) {
    if (strcmp(argv[i + 1], "-") == 0) continue;
    if (!(files[i] = fopen(argv[i + 1], i < inputs ? "rb" : "wb"))) return fail("cannot open ", argv[i + 1]);
    data[i] = malloc(tensor_at(i)->bytes);
    open_inputs += i < inputs;
  }
  vx_model* model = vx_model_create();
  if (!model) return fail("the driver could not compile the model", "");
  for (int sample = 0; open_inputs || !sample; ++sample) {
    int ended = 0;
    for (int i = 0; i < inputs; ++i) {
      const size_t got = files[i] ? fread(data[i], 1, tensor_at(i)->bytes, files[i]) : tensor_at(i)->bytes;
      if (got != tensor_at(i)->bytes && (got || !sample)) return fail("no whole sample in ", argv[i + 1]);
      ended += !got;
    }
    if (ended && ended != open_inputs) return fail("the inputs hold different numbers of samples", "");
    if (ended) break;
    if (vx_model_run(model, (const void* const*)data, data + inputs)) return fail("the model failed to run", "");
    for (int i = inputs; i < count; ++i) {
      if (files[i] && !fwrite(data[i], tensor_at(i)->bytes, 1, files[i])) return fail("cannot write ", argv[i + 1]);
    }
  }
  vx_model_destroy(model);
  for (int i = 0; i < count; ++i) {
    if (files[i] && fclose(files[i])) return fail("cannot write ", argv[i + 1]);
  }
  return 0;
}
