/* Whisper-tiny, from up to 30 s of English speech to the numbers of its tokens: whisper heard.wav */
#include <stdint.h>
#include <string.h>

#include "decoder_model.h"
#include "encoder_model.h"
#include "example.h"
#include "wav_files.h"

enum { PROMPT_LENGTH = 4, END = 50257, LONGEST_TEXT = 128, HEARD = 8, FIRST_HEARD = 2 };
static const int64_t prompt[PROMPT_LENGTH] = {50258, 50259, 50359, 50363};

/* The keys and values are converted once, and stay in the NPU's memory for every token. */
static void hear(const char* path, decoder_model* decoder) {
  const vx_model_sound_format* format = encoder_model_sound();
  float* samples;
  size_t count;
  const char* complaint;
  void* heard[HEARD];
  CHECK(!(complaint = read_wav(path, format->rate, &samples, &count)), complaint);
  CHECK(count <= (size_t)format->step, "The sound is longer than 30 s. Cut it in parts.");
  float* padded = memcpy(allocated((size_t)format->step, sizeof(float)), samples, count * sizeof(float));
  for (int i = 0; i < HEARD; ++i) heard[i] = allocated(encoder_model_output(i)->bytes, 1);
  encoder_model* encoder = encoder_model_create();
  CHECK(encoder && !encoder_model_process(encoder, padded, NULL, heard), encoder_model_error());
  for (int i = 0; i < HEARD; ++i) {
    CHECK(!decoder_model_set_input(decoder, FIRST_HEARD + i, heard[i]), decoder_model_error());
    free(heard[i]);
  }
  encoder_model_destroy(encoder);
  free(padded);
  free(samples);
}

int main(int argc, char** argv) {
  CHECK(argc == 2, "usage: whisper HEARD.wav");
  decoder_model* decoder = decoder_model_create();
  CHECK(decoder, decoder_model_error());
  hear(argv[1], decoder);
  for (int64_t position = 0, token = 0; position < LONGEST_TEXT; ++position) {
    if (position < PROMPT_LENGTH) token = prompt[position];
    const void* inputs[FIRST_HEARD + HEARD] = {&token, &position};
    CHECK(!decoder_model_run(decoder, inputs, (void*[]){NULL}), decoder_model_error());
    if (position < PROMPT_LENGTH - 1) continue;
    if ((token = decoder_model_best(decoder, 0)) == END) break;
    printf("%d\n", (int)token);
  }
  decoder_model_destroy(decoder);
  return 0;
}
