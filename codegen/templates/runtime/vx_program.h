/* What `vx_program.c`, which is generated for each model, gives to `vx_model.c`. */
#ifndef VX_PROGRAM_H_
#define VX_PROGRAM_H_

#include "vx_board.h"

typedef struct {
  int is_normal; /* Or else uniform. */
  double offset, gain;
} vx_noise;

typedef struct {
  vx_model_tensor tensor;
  size_t count;
  vx_encoding outside, inside; /* As the caller has it, and as the program does. */
  int value;                   /* The host's buffer for it. */
  const float* initial;        /* Of state that does not start at zero. */
  const float* limits;         /* Of an input that is checked. */
  const vx_noise* noise;       /* Of one that stands for a random operator. */
} vx_port;

/* An output that is an input's next value. Where one graph takes and gives it, it stays in two of that graph's
   buffers, which change places after each run. Otherwise `region` is -1, and two of the host's buffers do. */
typedef struct {
  int input, output, region, input_slot, output_slot;
  int spare_value;
} vx_state;

/* A step of the host program: a function on the CPU, or else a region. */
typedef struct {
  void (*function)(void* const* values);
  int region;
  const int* values; /* The host's buffer for each of the region's slots, or -1 for state that stays in the graph. */
} vx_call;

typedef struct {
  const char* target;
  unsigned chip_id;
  int input_count, output_count; /* Those that the caller sees. State inside the model follows them. */
  int state_count, call_count, region_count, value_count;
  const vx_port *inputs, *outputs;
  const vx_state* states;
  const vx_call* calls;
  const vx_board_region* regions;
  const size_t* value_bytes;
  int picture;                                 /* The input that takes pictures, or -1. */
  int (*fit)(const void* frame, void* canvas); /* For one that takes a camera's frames, which the host fits. */
} vx_program;

int vx_fit_camera_frame(const void* frame, void* canvas);

extern const vx_program vx_the_program;

#endif /* VX_PROGRAM_H_ */
