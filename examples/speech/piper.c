/* Piper's vocoder, from the windows that `piper.py latent` saved to a WAV file: piper hello.bin hello.wav */
#include <string.h>

#include "example.h"
#include "vocoder_model.h"
#include "wav_files.h"

enum { RATE = 22050, MARGIN = 8 * 256, MIDDLE = 32 * 256 };

int main(int argc, char** argv) {
  static float made[MARGIN + MIDDLE + MARGIN];
  float* samples = NULL;
  size_t count = 0;
  const char* complaint;
  CHECK(argc == 3, "usage: piper LATENT.bin SPEECH.wav");
  FILE* file = fopen(argv[1], "rb");
  CHECK(file, "The file of windows cannot be opened.");
  void* window = allocated(vocoder_model_input(0)->bytes, 1);
  vocoder_model* vocoder = vocoder_model_create();
  CHECK(vocoder, vocoder_model_error());

  for (; fread(window, vocoder_model_input(0)->bytes, 1, file); count += MIDDLE) {
    CHECK(!vocoder_model_run(vocoder, (const void*[]){window}, (void*[]){made}), vocoder_model_error());
    CHECK(samples = realloc(samples, (count + MIDDLE) * sizeof(float)), "out of memory");
    memcpy(samples + count, made + MARGIN, MIDDLE * sizeof(float));
  }
  CHECK(!(complaint = write_wav(argv[2], RATE, samples, count)), complaint);
  vocoder_model_destroy(vocoder);
  fclose(file);
  free(window);
  free(samples);
  return 0;
}
