/* The demo's part for a model of sound. */
#ifndef PLAY_SOUND_H_
#define PLAY_SOUND_H_

/* Writes what the model makes of `given`, aligned with it. With no `made`, it prints each step's first output. */
int play_sound(const char* given, const char* made);

#endif /* PLAY_SOUND_H_ */
