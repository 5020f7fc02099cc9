/* Reading photos for the demo. */
#ifndef PICTURE_FILES_H_
#define PICTURE_FILES_H_

#include "vx_picture.h"

/* A binary PPM or PGM, or a JPEG if this was built with libjpeg, which is then turned upright. The caller frees the
   frame's data. Returns NULL, or else the cause of a failure. */
const char* read_photo(const char* path, vx_model_frame* frame);

#endif /* PICTURE_FILES_H_ */
