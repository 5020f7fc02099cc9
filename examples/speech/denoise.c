/* DTLN's two models, from a WAV file to a WAV file: denoise noisy.wav clean.wav */
#include <string.h>

#include "dtln_1_model.h"
#include "dtln_2_model.h"
#include "example.h"
#include "wav_files.h"

int main(int argc, char** argv) {
  const vx_model_sound_format* format = dtln_1_model_sound();
  float* heard;
  size_t count;
  const char* complaint;
  CHECK(argc == 3, "usage: denoise NOISY.wav CLEAN.wav");
  CHECK(!(complaint = read_wav(argv[1], format->rate, &heard, &count)), complaint);
  const size_t whole = count + (size_t)format->delay;
  float* samples = memcpy(allocated(whole + (size_t)format->step, sizeof(float)), heard, count * sizeof(float));
  dtln_1_model* first = dtln_1_model_create();
  CHECK(first, dtln_1_model_error());
  dtln_2_model* second = dtln_2_model_create();
  CHECK(second, dtln_2_model_error());

  for (size_t at = 0; at < whole; at += (size_t)format->step) {
    CHECK(!dtln_1_model_process(first, samples + at, NULL, NULL), dtln_1_model_error());
    CHECK(!dtln_2_model_process_frames(second, dtln_1_model_frames(first), samples + at, NULL), dtln_2_model_error());
  }
  CHECK(!(complaint = write_wav(argv[2], format->rate, samples + format->delay, count)), complaint);
  dtln_2_model_destroy(second);
  dtln_1_model_destroy(first);
  free(samples);
  free(heard);
  return 0;
}
