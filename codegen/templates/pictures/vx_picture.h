/* Frames and the objects in them. Every model exported by tvm-vx shares these types. */
#ifndef VX_PICTURE_H_
#define VX_PICTURE_H_

#include <stddef.h>

/* NV12 and YUYV are in BT.601 with limited range. */
typedef enum { VX_MODEL_RGB, VX_MODEL_BGR, VX_MODEL_GRAY, VX_MODEL_NV12, VX_MODEL_YUYV } vx_model_pixels;

/* The fields after `height` may be left at zero. */
typedef struct {
  const void* data;
  vx_model_pixels pixels;
  int width, height;
  size_t stride;      /* The bytes from one row's start to the next one's, where rows are padded. */
  const void* chroma; /* NV12's second plane, where it does not follow the first. */
  float region[4];    /* The left, top, right and bottom of the part to look at. It may reach past the frame. */
  int is_photo;       /* RGB, BGR or grey is then shrunk as `vxc` shrinks a photo: more smoothly, and more slowly. */
} vx_model_frame;

typedef struct {
  double min_score;
  double max_overlap; /* The IoU from which the weaker of two boxes of a class is dropped. 0 is the model's usual. */
} vx_model_thresholds;

typedef struct {
  float x, y, score;
} vx_model_point;

/* A window of the frame, with a byte for each pixel, row by row. It is 1 inside the object. */
typedef struct {
  int left, top, width, height;
  const unsigned char* pixels;
} vx_model_mask;

/* Positions are in the whole frame's pixels. */
typedef struct {
  float score;
  int class_id;
  const char* label; /* For a line of text, that text. It is UTF-8. */
  int has_box;
  float box[4]; /* Left, top, right and bottom. */
  int point_count;
  const vx_model_point* points;
  vx_model_mask mask; /* Its pixels are NULL where the task has none. */
  void* memory[2];    /* The library's, until the objects are freed. */
} vx_model_object;

enum { VX_MODEL_MOST_OBJECTS = 300 };

#endif /* VX_PICTURE_H_ */
