/* All that a model needs of a board's library. OpenVX, VIPLite and TIM-VX each have a file that provides it.
   A function that returns an int returns 0 on success, and otherwise leaves a sentence for vx_model_error(). */
#ifndef VX_BOARD_H_
#define VX_BOARD_H_

#include "vx_convert.h"
#include "vx_driver.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { VX_BOARD_RANK = 6 };

typedef struct {
  vx_encoding encoding;
  int fraction_bits; /* Of int16, which is fixed point. */
  size_t bytes;
  unsigned rank, sizes[VX_BOARD_RANK]; /* The innermost axis is first. */
} vx_board_tensor;

/* One graph for the NPU. Its slots are numbered through its inputs, and then its outputs. */
typedef struct vx_board_region {
  int inputs, slots;
  const vx_board_tensor* tensors;
  void* (*create)(void); /* Builds it with TIM-VX. The rest is for a graph that is precompiled instead. */
  const unsigned char *content, *end;
  uint32_t crc, version;
  const struct vx_board_region* stand_in; /* For the simulator, if that cannot read this one. */
} vx_board_region;

typedef struct vx_board_graph vx_board_graph;

/* vx_driver_open(), with any settings that this library needs first. */
const vx_driver* vx_board_open_driver(void);

/* Sets `*graph` even when it fails, for vx_board_unload(). */
int vx_board_load(const vx_driver* driver, const vx_board_region* region, vx_board_graph** graph);
void vx_board_unload(vx_board_graph* graph);

int vx_board_write(vx_board_graph* graph, int slot, const void* data);
int vx_board_run(vx_board_graph* graph);
int vx_board_read(vx_board_graph* graph, int slot, void* data);

/* The slot gets a buffer that the host can use too, until the graph is unloaded. It starts as a copy of `content`. */
int vx_board_lend(vx_board_graph* graph, int slot, const void* content, void** buffer);

/* For a slot that is lent: lets the NPU see what the host wrote to an input, or the host what the NPU wrote. */
int vx_board_pass(vx_board_graph* graph, int slot);

/* The two slots, which hold like tensors, exchange their buffers. */
int vx_board_swap(vx_board_graph* graph, int first, int second);

static inline int vx_board_rejected(const vx_board_region* nbg) {
  return vx_fail("The driver rejected the precompiled graph, most likely for its version, 0x%X. Compile the model "
                 "again with an earlier --nbg-version.", (unsigned)nbg->version);
}

static inline int vx_board_out_of_memory(void) { return vx_fail("There is not enough memory for the model."); }

#ifdef __cplusplus
}
#endif

#endif /* VX_BOARD_H_ */
