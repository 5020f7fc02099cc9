/* Precompiled graphs through OpenVX. */
#include <VX/vx.h>
#include <VX/vx_api.h>
#include <VX/vx_khr_import_kernel.h>
#include <VX/vx_khr_nn.h>
#include <stdlib.h>
#include <string.h>

#include "vx_board.h"

struct vx_board_graph {
  const vx_board_region* nbg;
  char* content; /* The driver keeps it, and may write to it. */
  vx_kernel kernel;
  vx_graph graph;
  vx_node node;
  vx_tensor tensors[];
};

static int is_valid(void* object) { return object && vxGetStatus(object) == VX_SUCCESS; }

static int check(vx_status status, const char* action) {
  return status != VX_SUCCESS && vx_fail("OpenVX could not %s (status %d).", action, (int)status);
}

/* Up to version 0x10014, an NBG calls them uint8. Versions differ only in this byte. */
static int has_booleans(const vx_board_region* nbg) { return nbg->content[4] > 0x14; }

static vx_enum type_of(vx_model_type type, const vx_board_region* nbg) {
  switch (type) {
    case VX_MODEL_BOOL: return has_booleans(nbg) ? VX_TYPE_BOOL8 : VX_TYPE_UINT8;
    case VX_MODEL_UINT8: return VX_TYPE_UINT8;
    case VX_MODEL_INT16: return VX_TYPE_INT16;
    case VX_MODEL_INT32: return VX_TYPE_INT32;
    case VX_MODEL_FLOAT16: return VX_TYPE_FLOAT16;
    default: return VX_TYPE_FLOAT32;
  }
}

static vx_tensor create_tensor(vx_context context, const vx_board_region* nbg, int slot) {
  const vx_board_tensor* tensor = &nbg->tensors[slot];
  vx_tensor_create_params_t parameters;
  __typeof__(*parameters.sizes) sizes[VX_BOARD_RANK]; /* Their width depends on how the driver was built. */
  memset(&parameters, 0, sizeof parameters);
  for (unsigned axis = 0; axis < tensor->rank; ++axis) sizes[axis] = tensor->sizes[axis];
  parameters.num_of_dims = tensor->rank;
  parameters.sizes = sizes;
  parameters.data_format = type_of(tensor->encoding.type, nbg);
  if (tensor->encoding.type == VX_MODEL_UINT8) {
    parameters.quant_format = VX_QUANT_AFFINE_SCALE;
    parameters.quant_data.affine.scale = tensor->encoding.scale;
    parameters.quant_data.affine.zeroPoint = tensor->encoding.zero_point;
  } else if (tensor->encoding.type == VX_MODEL_INT16) {
    parameters.quant_format = VX_QUANT_DYNAMIC_FIXED_POINT;
    parameters.quant_data.dfp.fixed_point_pos = (vx_int8)tensor->fraction_bits;
  }
  return vxCreateTensor2(context, &parameters, sizeof parameters);
}

static int bind(vx_board_graph* graph, int slot) {
  return check(vxSetParameterByIndex(graph->node, (vx_uint32)slot, (vx_reference)graph->tensors[slot]), "bind a tensor");
}

const vx_driver* vx_board_open_driver(void) { return vx_driver_open(); }

int vx_board_load(const vx_driver* driver, const vx_board_region* nbg, vx_board_graph** loaded) {
  vx_board_graph* graph = *loaded = calloc(1, sizeof *graph + (size_t)nbg->slots * sizeof(vx_tensor));
  const size_t bytes = (size_t)(nbg->end - nbg->content);
  if (!graph) return vx_board_out_of_memory();
  graph->nbg = nbg;
  if (!(graph->content = malloc(bytes))) return vx_board_out_of_memory();
  memcpy(graph->content, nbg->content, bytes);
  graph->kernel = vxImportKernelFromURL(driver->context, VX_VIVANTE_IMPORT_KERNEL_FROM_POINTER, graph->content);
  if (!is_valid(graph->kernel)) return vx_board_rejected(nbg);
  graph->graph = vxCreateGraph(driver->context);
  graph->node = vxCreateGenericNode(graph->graph, graph->kernel);
  for (int slot = 0; slot < nbg->slots; ++slot) {
    graph->tensors[slot] = create_tensor(driver->context, nbg, slot);
    if (!is_valid(graph->tensors[slot])) return vx_board_out_of_memory();
    if (bind(graph, slot)) return 1;
  }
  return check(vxVerifyGraph(graph->graph), "prepare the graph");
}

void vx_board_unload(vx_board_graph* graph) {
  if (!graph) return;
  if (is_valid(graph->node)) vxReleaseNode(&graph->node);
  if (is_valid(graph->graph)) vxReleaseGraph(&graph->graph);
  if (is_valid(graph->kernel)) vxReleaseKernel(&graph->kernel);
  for (int slot = 0; slot < graph->nbg->slots; ++slot) {
    if (is_valid(graph->tensors[slot])) vxReleaseTensor(&graph->tensors[slot]);
  }
  free(graph->content);
  free(graph);
}

static int copy(vx_board_graph* graph, int slot, void* data, vx_enum usage) {
  const vx_board_tensor* tensor = &graph->nbg->tensors[slot];
  vx_size starts[VX_BOARD_RANK] = {0}, ends[VX_BOARD_RANK] = {0}, strides[VX_BOARD_RANK] = {0};
  for (unsigned axis = 0; axis < tensor->rank; ++axis) {
    ends[axis] = tensor->sizes[axis];
    strides[axis] = axis ? strides[axis - 1] * ends[axis - 1] : vx_size_of(tensor->encoding.type);
  }
  return check(vxCopyTensorPatch(graph->tensors[slot], tensor->rank, starts, ends, strides, data, usage,
                                 VX_MEMORY_TYPE_HOST), "copy a tensor");
}

int vx_board_write(vx_board_graph* graph, int slot, const void* data) {
  return copy(graph, slot, (void*)data, VX_WRITE_ONLY);
}

int vx_board_read(vx_board_graph* graph, int slot, void* data) { return copy(graph, slot, data, VX_READ_ONLY); }

int vx_board_run(vx_board_graph* graph) { return check(vxProcessGraph(graph->graph), "run the graph"); }

int vx_board_swap(vx_board_graph* graph, int first, int second) {
  vx_tensor held = graph->tensors[first];
  graph->tensors[first] = graph->tensors[second];
  graph->tensors[second] = held;
  return bind(graph, first) || bind(graph, second);
}
