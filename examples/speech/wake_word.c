/* openWakeWord's three models, step by step as on a microphone: wake_word heard.wav */
#include <string.h>

#include "embedding_model.h"
#include "example.h"
#include "mel_model.h"
#include "wav_files.h"
#include "word_model.h"

enum { STEP = 1280, BANDS = 32, NEW_MELS = 8 * BANDS, MELS = 76 * BANDS, WIDTH = 96, EMBEDDINGS_SEEN = 16 };

/* Drops the oldest values, and returns where the new ones go. */
static float* shifted(float* values, int count, int fresh) {
  memmove(values, values + fresh, (size_t)(count - fresh) * sizeof(float));
  return values + count - fresh;
}

int main(int argc, char** argv) {
  static float mels[MELS], embeddings[EMBEDDINGS_SEEN * WIDTH];
  float *samples, score;
  size_t count;
  const char* complaint;
  CHECK(argc == 2, "usage: wake_word HEARD.wav");
  CHECK(!(complaint = read_wav(argv[1], mel_model_sound()->rate, &samples, &count)), complaint);
  mel_model* mel = mel_model_create();
  CHECK(mel, mel_model_error());
  embedding_model* embedding = embedding_model_create();
  CHECK(embedding, embedding_model_error());
  word_model* word = word_model_create();
  CHECK(word, word_model_error());
  for (size_t i = 0; i < count; ++i) samples[i] *= 32768;
  for (int i = 0; i < MELS; ++i) mels[i] = 1;

  for (size_t step = 1; step * STEP <= count; ++step) {
    float* fresh = shifted(mels, MELS, NEW_MELS);
    CHECK(!mel_model_process(mel, samples + (step - 1) * STEP, NULL, (void*[]){fresh}), mel_model_error());
    for (int i = 0; i < NEW_MELS; ++i) fresh[i] = fresh[i] / 10 + 2;
    fresh = shifted(embeddings, EMBEDDINGS_SEEN * WIDTH, WIDTH);
    CHECK(!embedding_model_run(embedding, (const void*[]){mels}, (void*[]){fresh}), embedding_model_error());
    CHECK(!word_model_run(word, (const void*[]){embeddings}, (void*[]){&score}), word_model_error());
    if (score > 0.5 && step >= EMBEDDINGS_SEEN) printf("%.2f s: %.2f\n", (double)step * STEP / mel_model_sound()->rate, score);
  }
  word_model_destroy(word);
  embedding_model_destroy(embedding);
  mel_model_destroy(mel);
  free(samples);
  return 0;
}
