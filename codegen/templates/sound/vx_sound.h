/* What a model of sound takes and gives. Samples are real numbers from -1 to 1, of one channel. */
#ifndef VX_SOUND_H_
#define VX_SOUND_H_

typedef struct {
  int rate;        /* In hertz. */
  int step;        /* The samples that one call takes, and gives. */
  int delay;       /* By how many samples the result is late. */
  int frames;      /* In one step. */
  int frame_size;  /* In samples. */
  int gives_sound; /* Otherwise it only listens, as for a wake word. */
} vx_model_sound_format;

#endif /* VX_SOUND_H_ */
