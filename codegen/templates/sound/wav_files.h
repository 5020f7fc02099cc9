/* WAV files for a demo, with no library, since a stock image has none's headers. */
#ifndef WAV_FILES_H_
#define WAV_FILES_H_

#include <stddef.h>

/* Both return NULL on success, and otherwise why they failed. */

/* Gives the mean of the channels, which the caller frees. The file has to have this rate. */
const char* read_wav(const char* path, int rate, float** samples, size_t* count);

/* In 16 bits, or as floats if those would clip it. */
const char* write_wav(const char* path, int rate, const float* samples, size_t count);

#endif /* WAV_FILES_H_ */
