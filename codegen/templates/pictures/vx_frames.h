/* What `vx_frames.c` gives to the library's other files. */
#ifndef VX_FRAMES_H_
#define VX_FRAMES_H_

#include "vx_fit.h"

/* vx_model_set_frame(), for a caller that has entered the model. */
int vx_set_frame(vx_model* model, const vx_model_frame* frame);

/* From a place on the canvas. An input that was given as a tensor is its own picture. */
vx_placement vx_in_model_pixels(vx_placement placed);

#endif /* VX_FRAMES_H_ */
