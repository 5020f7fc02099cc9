#include "wav_files.h"

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INTEGERS = 1, FLOATS = 3, EXTENSIBLE = 0xFFFE, FORMAT_BYTES = 40, WIDEST_FRAME = 1024 };

static uint32_t number(const unsigned char* bytes, int count) {
  uint32_t value = 0;
  while (count--) value = value << 8 | bytes[count];
  return value;
}

static double sample_at(const unsigned char* bytes, uint32_t kind, int width) {
  float single;
  double twice;
  if (kind == INTEGERS) return width == 1 ? *bytes / 128.0 - 1 : (int32_t)(number(bytes, width) << (32 - 8 * width)) / 2147483648.0;
  if (width == 4) return *(float*)memcpy(&single, bytes, 4);
  return *(double*)memcpy(&twice, bytes, 8);
}

static const char* read_samples(FILE* file, const unsigned char* format, uint32_t bytes, int rate, float** samples, size_t* count) {
  static char complaint[120];
  const uint32_t kind = number(format + (number(format, 2) == EXTENSIBLE ? 24 : 0), 2);
  const int channels = (int)number(format + 2, 2), width = ((int)number(format + 14, 2) + 7) / 8;
  const int is_known = kind == INTEGERS ? width >= 1 && width <= 4 : kind == FLOATS && (width == 4 || width == 8);
  if (!is_known || !channels || channels * width > WIDEST_FRAME) return "it is compressed or damaged. Save it as PCM";
  if (number(format + 4, 4) != (uint32_t)rate) {
    snprintf(complaint, sizeof complaint, "it has %lu Hz. Convert it with: sox IN.wav -r %d OUT.wav", (unsigned long)number(format + 4, 4), rate);
    return complaint;
  }
  /* A recorder that writes to a pipe cannot go back to state the length. */
  const size_t stated = bytes ? bytes / (size_t)(channels * width) : SIZE_MAX;
  unsigned char frame[WIDEST_FRAME];
  for (size_t room = 0; *count < stated && fread(frame, (size_t)(channels * width), 1, file); ++*count) {
    float* grown = *count < room ? *samples : realloc(*samples, (room = 2 * room + 4096) * sizeof(float));
    if (!grown) return "there is not enough memory for it";
    double sum = 0;
    for (int i = 0; i < channels; ++i) sum += sample_at(frame + i * width, kind, width);
    (*samples = grown)[*count] = (float)(sum / channels);
  }
  return *count ? NULL : "it is empty";
}

static const char* read_chunks(FILE* file, int rate, float** samples, size_t* count) {
  unsigned char header[12], format[FORMAT_BYTES] = {0};
  if (!fread(header, 12, 1, file) || memcmp(header, "RIFF", 4) || memcmp(header + 8, "WAVE", 4)) return "it is not a WAV file";
  while (fread(header, 8, 1, file)) {
    const uint32_t bytes = number(header + 4, 4);
    if (!memcmp(header, "data", 4)) return read_samples(file, format, bytes, rate, samples, count);
    int byte = 0;
    for (uint64_t i = 0; i < (uint64_t)bytes + bytes % 2 && (byte = getc(file)) != EOF; ++i) {
      if (i < FORMAT_BYTES && !memcmp(header, "fmt ", 4)) format[i] = (unsigned char)byte;
    }
  }
  return "it is truncated";
}

const char* read_wav(const char* path, int rate, float** samples, size_t* count) {
  FILE* file = fopen(path, "rb");
  *samples = NULL;
  *count = 0;
  if (!file) return "it cannot be opened";
  const char* complaint = read_chunks(file, rate, samples, count);
  fclose(file);
  return complaint;
}

static void put(FILE* file, size_t value, int bytes) {
  for (; bytes--; value >>= 8) putc((int)(value & 255), file);
}

const char* write_wav(const char* path, int rate, const float* samples, size_t count) {
  int is_too_loud = 0;
  for (size_t i = 0; i < count; ++i) is_too_loud |= fabsf(samples[i]) > 1;
  const size_t width = is_too_loud ? 4 : 2;
  FILE* file = fopen(path, "wb");
  if (!file) return "it cannot be created";
  fputs("RIFF", file);
  put(file, 36 + count * width, 4);
  fputs("WAVEfmt ", file);
  put(file, 16, 4);
  put(file, is_too_loud ? FLOATS : INTEGERS, 2);
  put(file, 1, 2);
  put(file, (size_t)rate, 4);
  put(file, (size_t)rate * width, 4);
  put(file, width, 2);
  put(file, 8 * width, 2);
  fputs("data", file);
  put(file, count * width, 4);
  if (is_too_loud) fwrite(samples, sizeof(float), count, file);
  for (size_t i = 0; i < count && !is_too_loud; ++i) put(file, (size_t)lrintf(fminf(samples[i] * 32768, 32767)), 2);
  return ferror(file) | fclose(file) ? "it could not be written whole" : NULL;
}
