/* Precompiled graphs through OpenVX. */
#define _POSIX_C_SOURCE 200809L
#include <VX/vx.h>
#include <VX/vx_api.h>
#include <VX/vx_khr_import_kernel.h>
#include <VX/vx_khr_nn.h>
#include <stdlib.h>
#include <string.h>

#include "vx_board.h"

/* Drivers that lack this do the same when a tensor is asked for its memory. */
extern vx_status vxInvalidateHandleVSI(vx_reference tensor) __attribute__((weak));

enum { PAGE_BYTES = 4096 };

struct vx_board_graph {
  vx_context context;
  void** lent; /* For each slot, the host's memory that its tensor wraps, if any. */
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

/* Around `memory`, if that is given. */
static vx_tensor create_tensor(vx_context context, const vx_board_region* nbg, int slot, void* memory) {
  const vx_board_tensor* tensor = &nbg->tensors[slot];
  vx_tensor_create_params_t parameters;
  __typeof__(*parameters.sizes) sizes[VX_BOARD_RANK], strides[VX_BOARD_RANK]; /* Their width depends on how the driver was built. */
  memset(&parameters, 0, sizeof parameters);
  for (unsigned axis = 0; axis < tensor->rank; ++axis) {
    sizes[axis] = tensor->sizes[axis];
    strides[axis] = axis ? strides[axis - 1] * sizes[axis - 1] : vx_size_of(tensor->encoding.type);
  }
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
  if (!memory) return vxCreateTensor2(context, &parameters, sizeof parameters);
  vx_tensor_addressing layout = vxCreateTensorAddressing(context, sizes, strides, (vx_uint8)tensor->rank);
  if (!is_valid(layout)) return NULL;
  vx_tensor made = vxCreateTensorFromHandle2(context, &parameters, sizeof parameters, layout, memory, VX_MEMORY_TYPE_HOST);
  vxReleaseTensorAddressing(&layout);
  return made;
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
  graph->context = driver->context;
  graph->lent = calloc((size_t)nbg->slots, sizeof *graph->lent);
  if (!graph->lent || !(graph->content = malloc(bytes))) return vx_board_out_of_memory();
  memcpy(graph->content, nbg->content, bytes);
  graph->kernel = vxImportKernelFromURL(driver->context, VX_VIVANTE_IMPORT_KERNEL_FROM_POINTER, graph->content);
  if (!is_valid(graph->kernel)) return vx_board_rejected(nbg);
  graph->graph = vxCreateGraph(driver->context);
  graph->node = vxCreateGenericNode(graph->graph, graph->kernel);
  for (int slot = 0; slot < nbg->slots; ++slot) {
    graph->tensors[slot] = create_tensor(driver->context, nbg, slot, NULL);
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
    if (graph->lent) free(graph->lent[slot]);
  }
  free(graph->lent);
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

/* vxMapTensorPatch() would give a copy. Whole pages share no line of the CPU's cache with anything else. */
int vx_board_lend(vx_board_graph* graph, int slot, const void* content, void** buffer) {
  const size_t bytes = graph->nbg->tensors[slot].bytes;
  if (posix_memalign(buffer, PAGE_BYTES, (bytes / PAGE_BYTES + 1) * PAGE_BYTES)) return vx_board_out_of_memory();
  memcpy(*buffer, content, bytes);
  vx_tensor own = graph->tensors[slot], wrapping = create_tensor(graph->context, graph->nbg, slot, *buffer);
  if (!is_valid(wrapping)) {
    free(*buffer);
    return vx_fail("OpenVX could not share a buffer with the NPU. Use vx_model_run, which copies.");
  }
  graph->lent[slot] = *buffer;
  graph->tensors[slot] = wrapping;
  const int failed = check(vxFlushHandle((vx_reference)wrapping), "flush a buffer") || bind(graph, slot);
  vxReleaseTensor(&own);
  return failed;
}

int vx_board_pass(vx_board_graph* graph, int slot) {
  vx_tensor tensor = graph->tensors[slot];
  void* memory;
  if (slot < graph->nbg->inputs) return check(vxFlushHandle((vx_reference)tensor), "flush a buffer");
  return check(vxInvalidateHandleVSI ? vxInvalidateHandleVSI((vx_reference)tensor) : vxSwapTensorHandle(tensor, NULL, &memory),
               "refresh a buffer");
}

int vx_board_swap(vx_board_graph* graph, int first, int second) {
  vx_tensor held = graph->tensors[first];
  graph->tensors[first] = graph->tensors[second];
  graph->tensors[second] = held;
  return bind(graph, first) || bind(graph, second);
}
