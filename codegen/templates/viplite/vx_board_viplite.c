/* Precompiled graphs through VIPLite. The board's SDK has its header. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vip_lite.h>

#include "vx_board.h"

struct vx_board_graph {
  const vx_board_region* nbg;
  vip_network network;
  int is_prepared;
  vip_buffer buffers[];
};

static int check(vip_status_e status, const char* action) {
  return status != VIP_SUCCESS && vx_fail("VIPLite could not %s (status %d).", action, (int)status);
}

#ifdef VX_VIPLITE_MEMORY /* The V853's library sets its memory aside at the start, for every model. */
__attribute__((constructor)) static void claim_memory(void) { vx_process_2.memory += VX_VIPLITE_MEMORY; }
#endif

int vx_driver_start(vx_driver* driver) {
  const unsigned version = vip_get_version();
  vip_uint32_t chip_id = 0;
  snprintf(driver->version, sizeof driver->version, "VIPLite %u.%u.%u", version >> 16, version >> 8 & 255, version & 255);
  if (vx_check_device_node("/dev/vipcore", "vipcore", "/dev/galcore")) return 1;
#ifdef VX_VIPLITE_MEMORY
  if (check(vip_init((vip_uint32_t)vx_process_2.memory), "start")) return 1;
#else
  if (check(vip_init(), "start")) return 1;
#endif
  if (vip_query_hardware(VIP_QUERY_HW_PROP_CID, sizeof chip_id, &chip_id) == VIP_SUCCESS) driver->chip_id = chip_id;
  return 0;
}

void vx_driver_stop(vx_driver* driver) {
  (void)driver;
  vip_destroy();
}

static int query(vx_board_graph* graph, int slot, vip_enum property, void* value) {
  const int output = slot - graph->nbg->inputs;
  return check(output < 0 ? vip_query_input(graph->network, (vip_uint32_t)slot, property, value)
                          : vip_query_output(graph->network, (vip_uint32_t)output, property, value),
               "describe a tensor");
}

static int create_buffer(vx_board_graph* graph, int slot) {
  vip_buffer_create_params_t wanted;
  memset(&wanted, 0, sizeof wanted);
  if (query(graph, slot, VIP_BUFFER_PROP_DATA_FORMAT, &wanted.data_format) ||
      query(graph, slot, VIP_BUFFER_PROP_NUM_OF_DIMENSION, &wanted.num_of_dims) ||
      query(graph, slot, VIP_BUFFER_PROP_SIZES_OF_DIMENSION, wanted.sizes) ||
      query(graph, slot, VIP_BUFFER_PROP_QUANT_FORMAT, &wanted.quant_format)) {
    return 1;
  }
  const vx_board_tensor* tensor = &graph->nbg->tensors[slot];
  if (wanted.quant_format == VIP_BUFFER_QUANTIZE_DYNAMIC_FIXED_POINT) {
    wanted.quant_data.dfp.fixed_point_pos = tensor->fraction_bits;
  } else if (wanted.quant_format == VIP_BUFFER_QUANTIZE_TF_ASYMM) {
    wanted.quant_data.affine.scale = tensor->encoding.scale;
    wanted.quant_data.affine.zeroPoint = tensor->encoding.zero_point;
  }
  if (check(vip_create_buffer(&wanted, sizeof wanted, &graph->buffers[slot]), "make a buffer")) return 1;
  return vip_get_buffer_size(graph->buffers[slot]) < tensor->bytes && vx_fail("VIPLite made too small a buffer.");
}

static int bind(vx_board_graph* graph, int slot) {
  const int output = slot - graph->nbg->inputs;
  return check(output < 0 ? vip_set_input(graph->network, (vip_uint32_t)slot, graph->buffers[slot])
                          : vip_set_output(graph->network, (vip_uint32_t)output, graph->buffers[slot]),
               "bind a buffer");
}

const vx_driver* vx_board_open_driver(void) { return vx_driver_open(); }

int vx_board_load(const vx_driver* driver, const vx_board_region* nbg, vx_board_graph** loaded) {
  vx_board_graph* graph = *loaded = calloc(1, sizeof *graph + (size_t)nbg->slots * sizeof(vip_buffer));
  vip_network network = NULL;
  (void)driver;
  if (!graph) return vx_board_out_of_memory();
  graph->nbg = nbg;
  const vip_uint32_t bytes = (vip_uint32_t)(nbg->end - nbg->content);
  const vip_status_e status = vip_create_network(nbg->content, bytes, VIP_CREATE_NETWORK_FROM_MEMORY, &network);
  if (status == VIP_ERROR_OUT_OF_MEMORY) return vx_board_out_of_memory();
  if (status != VIP_SUCCESS) return vx_board_rejected(nbg);
  graph->network = network;
  for (int slot = 0; slot < nbg->slots; ++slot) {
    if (create_buffer(graph, slot)) return 1;
  }
  if (check(vip_prepare_network(network), "prepare the graph")) return 1;
  graph->is_prepared = 1;
  for (int slot = 0; slot < nbg->slots; ++slot) {
    if (bind(graph, slot)) return 1;
  }
  return 0;
}

void vx_board_unload(vx_board_graph* graph) {
  if (!graph) return;
  for (int slot = 0; slot < graph->nbg->slots; ++slot) {
    if (graph->buffers[slot]) vip_destroy_buffer(graph->buffers[slot]);
  }
  if (graph->is_prepared) vip_finish_network(graph->network);
  if (graph->network) vip_destroy_network(graph->network);
  free(graph);
}

/* The NPU does not see the CPU's cache. Without a flush after writing, or before reading, data is silently stale. */
int vx_board_write(vx_board_graph* graph, int slot, const void* data) {
  void* memory = vip_map_buffer(graph->buffers[slot]);
  if (!memory) return vx_fail("VIPLite could not map a buffer.");
  memcpy(memory, data, graph->nbg->tensors[slot].bytes);
  vip_unmap_buffer(graph->buffers[slot]);
  return check(vip_flush_buffer(graph->buffers[slot], VIP_BUFFER_OPER_TYPE_FLUSH), "flush a buffer");
}

int vx_board_read(vx_board_graph* graph, int slot, void* data) {
  if (check(vip_flush_buffer(graph->buffers[slot], VIP_BUFFER_OPER_TYPE_INVALIDATE), "refresh a buffer")) return 1;
  const void* memory = vip_map_buffer(graph->buffers[slot]);
  if (!memory) return vx_fail("VIPLite could not map a buffer.");
  memcpy(data, memory, graph->nbg->tensors[slot].bytes);
  vip_unmap_buffer(graph->buffers[slot]);
  return 0;
}

int vx_board_lend(vx_board_graph* graph, int slot, const void* content, void** buffer) {
  if (vx_board_write(graph, slot, content)) return 1;
  return !(*buffer = vip_map_buffer(graph->buffers[slot])) && vx_fail("VIPLite could not map a buffer.");
}

int vx_board_pass(vx_board_graph* graph, int slot) {
  const int is_input = slot < graph->nbg->inputs;
  return check(vip_flush_buffer(graph->buffers[slot], is_input ? VIP_BUFFER_OPER_TYPE_FLUSH : VIP_BUFFER_OPER_TYPE_INVALIDATE),
               "pass a buffer on");
}

int vx_board_run(vx_board_graph* graph) { return check(vip_run_network(graph->network), "run the graph"); }

int vx_board_swap(vx_board_graph* graph, int first, int second) {
  vip_buffer held = graph->buffers[first];
  graph->buffers[first] = graph->buffers[second];
  graph->buffers[second] = held;
  return bind(graph, first) || bind(graph, second);
}
