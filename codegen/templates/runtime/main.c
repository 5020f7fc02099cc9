/* Runs the model on raw binary files, each of which holds one or more samples of a tensor, or runs its self-test.
   A model with a task also takes pictures, and a model of sound WAV files. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "self_test.h"
#include "vx_model.h"
#ifdef HAS_TASK
#include "show_objects.h"
#endif
#ifdef HAS_SOUND
#include "play_sound.h"
#endif

static const vx_model_tensor* tensor_at(int index) {
  const int inputs = vx_model_input_count();
  return index < inputs ? vx_model_input(index) : vx_model_output(index - inputs);
}

static int fail(const char* what, const char* name) {
  fprintf(stderr, "error: %s%s\n", what, name);
  return 2;
}

static int usage(const char* program, int inputs, int count) {
  fprintf(stderr, "usage: %s --self-test\n", program);
#ifdef HAS_TASK
  fprintf(stderr, "       %s " PICTURE_USAGE "\n", program);
#endif
#ifdef HAS_SOUND
  fprintf(stderr, "       %s IN.wav [OUT.wav]\n", program);
#endif
  fprintf(stderr, "       %s INPUT... OUTPUT...   (- carries a state input, or drops an output)\n", program);
  for (int i = 0; i < count; ++i) {
    fprintf(stderr, "  %s %s: %zu bytes\n", i < inputs ? "input" : "output", tensor_at(i)->name, tensor_at(i)->bytes);
  }
  return 2;
}

/* Opening an output empties it. */
static const char* named_twice(char** names, int inputs, int count) {
  for (int i = inputs; i < count; ++i) {
    struct stat output, other;
    if (strcmp(names[i], "-") == 0) continue;
    const int exists = stat(names[i], &output) == 0;
    if (exists && !S_ISREG(output.st_mode)) continue;
    for (int k = 0; k < i; ++k) {
      const int is_linked = exists && !stat(names[k], &other) && other.st_dev == output.st_dev && other.st_ino == output.st_ino;
      if (is_linked || strcmp(names[k], names[i]) == 0) return names[i];
    }
  }
  return NULL;
}

static int run_samples(vx_model* model, char** names, FILE** files, void** data, int inputs, int count) {
  int open_inputs = 0, wrong = 0;
  for (int i = 0; i < inputs; ++i) open_inputs += files[i] != NULL;
  for (int sample = 0; open_inputs || !sample; ++sample) {
    int ended = 0;
    for (int i = 0; i < inputs; ++i) {
      const size_t got = files[i] ? fread(data[i], 1, tensor_at(i)->bytes, files[i]) : tensor_at(i)->bytes;
      if (got != tensor_at(i)->bytes && (got || !sample)) return fail("no whole sample in ", names[i]);
      ended += !got;
    }
    if (ended && ended != open_inputs) return fail("the inputs hold different numbers of samples", "");
    if (ended) break;
    const int status = vx_model_run(model, (const void* const*)data, data + inputs);
    if (status && status != VX_MODEL_BAD_INPUT) return fail(vx_model_error(), "");
    if (status && !wrong++) fprintf(stderr, "error: Sample %d: %s\n", sample, vx_model_error());
    for (int i = inputs; i < count; ++i) {
      if (files[i] && !fwrite(data[i], tensor_at(i)->bytes, 1, files[i])) return fail("cannot write ", names[i]);
    }
  }
  return wrong > 0;
}

/* Taken for tensors, the photos after the first would be outputs, and be lost. */
static int names_pictures(int argc, char** argv) {
  static const char* const suffixes[] = {".ppm", ".pgm", ".pnm", ".jpg", ".jpeg", ".png", ".bmp"};
  const char* suffix = strrchr(argv[1], '.');
  int found = 0;
  for (int i = 1; i < argc && argc > 2; ++i) found |= strncmp(argv[i], "--", 2) == 0;
  for (size_t i = 0; suffix && i < sizeof suffixes / sizeof *suffixes; ++i) found |= strcasecmp(suffix, suffixes[i]) == 0;
#ifdef HAS_TASK
  found |= names_frames(argv[1]) && names_frames(argv[argc - 1]);
#endif
  return found;
}

static int is_a_sound(const char* name) { return strrchr(name, '.') && strcasecmp(strrchr(name, '.'), ".wav") == 0; }

static int run_sound(int count, char** names) {
#ifdef HAS_SOUND
  if (count > 2 || !is_a_sound(names[count - 1])) return fail("give one WAV file, and perhaps one to write", "");
  if (named_twice(names, 1, count)) return fail("this file is named twice, and would be lost: ", names[0]);
  return play_sound(names[0], count > 1 ? names[1] : NULL);
#else
  (void)count;
  return fail("this model was compiled without --sample-rate, so it cannot take ", names[0]);
#endif
}

int main(int argc, char** argv) {
  const int inputs = vx_model_input_count(), count = inputs + vx_model_output_count();
  if (argc == 2 && strcmp(argv[1], "--self-test") == 0) return self_test();
  if (argc > 1 && is_a_sound(argv[1])) return run_sound(argc - 1, argv + 1);
  if (argc > 1 && names_pictures(argc, argv)) {
#ifdef HAS_TASK
    return show_objects(argc, argv);
#else
    return fail("this model has no task, so it takes only raw tensors. Compile it with --task and its photos' flags.", "");
#endif
  }
  if (argc != count + 1) return usage(argv[0], inputs, count);
  char** names = argv + 1;
  const char* twice = named_twice(names, inputs, count);
  if (twice) return fail("this file is named twice, and would be lost: ", twice);
  FILE** files = calloc((size_t)count, sizeof *files);
  void** data = calloc((size_t)count, sizeof *data);
  vx_model* model = files && data ? vx_model_create() : NULL;
  int status = model ? 0 : fail(files && data ? vx_model_error() : "out of memory", "");
  for (int i = 0; i < count && !status; ++i) {
    if (strcmp(names[i], "-") == 0) continue;
    if (!(files[i] = fopen(names[i], i < inputs ? "rb" : "wb"))) status = fail("cannot open ", names[i]);
    if (!(data[i] = malloc(tensor_at(i)->bytes + 1))) status = fail("out of memory", "");
  }
  if (!status) status = run_samples(model, names, files, data, inputs, count);
  vx_model_destroy(model);
  for (int i = 0; files && data && i < count; ++i) {
    if (files[i] && fclose(files[i])) status = fail("cannot write ", names[i]);
    free(data[i]);
  }
  free(files);
  free(data);
  return status;
}
