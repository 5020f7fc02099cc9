/* All that a model needs of a board's library. `vx_board_openvx.c` and `vx_board_viplite.c` each provide it.
   A function that returns an int returns 0 on success, and otherwise leaves a sentence for vx_model_error(). */
#ifndef VX_BOARD_H_
#define VX_BOARD_H_

#include "vx_convert.h"
#include "vx_driver.h"

enum { VX_BOARD_RANK = 6 };

typedef struct {
  vx_encoding encoding;
  int fraction_bits; /* Of int16, which is fixed point. */
  size_t bytes;
  unsigned rank, sizes[VX_BOARD_RANK]; /* The innermost axis is first. */
} vx_board_tensor;

/* A precompiled graph. Its slots are numbered through its inputs, and then its outputs. */
typedef struct vx_board_nbg {
  const unsigned char *content, *end;
  uint32_t crc, version;
  int inputs, slots;
  const vx_board_tensor* tensors;
  const struct vx_board_nbg* stand_in; /* For the simulator, if that cannot read this one. */
} vx_board_nbg;

typedef struct vx_board_graph vx_board_graph;

/* Sets `*graph` even when it fails, for vx_board_unload(). */
int vx_board_load(const vx_driver* driver, const vx_board_nbg* nbg, vx_board_graph** graph);
void vx_board_unload(vx_board_graph* graph);

int vx_board_write(vx_board_graph* graph, int slot, const void* data);
int vx_board_run(vx_board_graph* graph);
int vx_board_read(vx_board_graph* graph, int slot, void* data);

/* The two slots, which hold like tensors, exchange their buffers. */
int vx_board_swap(vx_board_graph* graph, int first, int second);

static inline int vx_board_rejected(const vx_board_nbg* nbg) {
  return vx_fail("The driver rejected the precompiled graph, most likely for its version, 0x%X. Compile the model "
                 "again with an earlier --nbg-version.", (unsigned)nbg->version);
}

static inline int vx_board_out_of_memory(void) { return vx_fail("There is not enough memory for the model."); }

#endif /* VX_BOARD_H_ */
