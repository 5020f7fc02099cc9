/* A stand-in for VIPLite on the simulator's OpenVX, built against the vip_lite.h of a board's SDK. It is not VIPLite,
   and shows only that a program keeps VIPLite's call order, flushes what it has to, and binds the right buffers.

   Each buffer has a copy for the CPU and one for the NPU, and only a flush moves data between them. */
#include <VX/vx.h>
#include <VX/vx_api.h>
#include <VX/vx_khr_import_kernel.h>
#include <VX/vx_khr_nn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vip_lite.h>

#define REQUIRE(condition) \
  if (!(condition)) (fprintf(stderr, "%s was called out of order: it needs %s\n", __func__, #condition), exit(4))

enum { SECTION_TABLE = 376, MOST_SLOTS = 64, MOST_AXES = 6 };

/* As an NBG describes an input or output. */
typedef struct {
  uint32_t rank, sizes[MOST_AXES], format, kind, scheme;
  int32_t fraction_bits;
  float scale;
  int32_t zero_point;
  char name[64];
} nbg_tensor;

struct _vip_buffer {
  vx_tensor tensor;
  vx_size rank, ends[MOST_AXES], strides[MOST_AXES], bytes;
  char cached[];
};

struct _vip_network {
  char* content;
  const nbg_tensor *inputs, *outputs;
  uint32_t input_count, slots;
  int is_prepared, is_verified;
  vx_kernel kernel;
  vx_graph graph;
  vx_node node;
  vip_buffer bound[MOST_SLOTS];
};

static vx_context context;
static int living, runs, flushes, invalidations, rebindings;

vip_uint32_t vip_get_version(void) { return 0; }

#ifdef VIPLITE_1_8
typedef vip_enum network_source;
#else
typedef vip_create_network_type_e network_source;
#endif

#ifdef VIPLITE_1_8
vip_status_e vip_init(vip_uint32_t memory) {
  REQUIRE(memory > 0);
#else
vip_status_e vip_init(void) {
#endif
  REQUIRE(!context);
  context = vxCreateContext();
  return VIP_SUCCESS;
}

vip_status_e vip_destroy(void) {
  REQUIRE(context && !living);
  vxReleaseContext(&context);
  fprintf(stderr, "adapter: %d runs, %d flushes, %d invalidations, %d rebindings\n", runs, flushes, invalidations,
          rebindings);
  return VIP_SUCCESS;
}

vip_status_e vip_query_hardware(vip_query_hardware_property_e property, vip_uint32_t size, void* value) {
  vx_hardware_caps_params_t caps = {0};
  REQUIRE(context && property == VIP_QUERY_HW_PROP_CID);
  vxQueryHardwareCaps(context, &caps, sizeof caps);
  memcpy(value, &caps.customerID, size);
  return VIP_SUCCESS;
}

vip_status_e vip_create_network(const void* data, vip_uint32_t size, network_source source, vip_network* made) {
  REQUIRE(context && source == VIP_CREATE_NETWORK_FROM_MEMORY);
  vip_network network = calloc(1, sizeof *network);
  network->content = memcpy(malloc(size), data, size);
  const uint32_t* table = (const uint32_t*)(network->content + SECTION_TABLE);
  network->inputs = (const nbg_tensor*)(network->content + table[0]);
  network->outputs = (const nbg_tensor*)(network->content + table[2]);
  network->input_count = table[1] / sizeof(nbg_tensor);
  network->slots = network->input_count + table[3] / sizeof(nbg_tensor);
  REQUIRE(network->slots <= MOST_SLOTS);
  network->kernel = vxImportKernelFromURL(context, VX_VIVANTE_IMPORT_KERNEL_FROM_POINTER, network->content);
  if (vxGetStatus((vx_reference)network->kernel) != VX_SUCCESS) return VIP_ERROR_NETWORK_INCOMPATIBLE;
  *made = network;
  ++living;
  return VIP_SUCCESS;
}

static vip_status_e describe(const nbg_tensor* tensor, vip_enum property, void* value) {
  if (property == VIP_BUFFER_PROP_DATA_FORMAT) memcpy(value, &tensor->format, 4);
  else if (property == VIP_BUFFER_PROP_NUM_OF_DIMENSION) memcpy(value, &tensor->rank, 4);
  else if (property == VIP_BUFFER_PROP_SIZES_OF_DIMENSION) memcpy(value, tensor->sizes, 4 * tensor->rank);
  else if (property == VIP_BUFFER_PROP_QUANT_FORMAT) memcpy(value, &tensor->scheme, 4);
  else return VIP_ERROR_NOT_SUPPORTED;
  return VIP_SUCCESS;
}

vip_status_e vip_query_input(vip_network network, vip_uint32_t index, vip_enum property, void* value) {
  REQUIRE(index < network->input_count);
  return describe(&network->inputs[index], property, value);
}

vip_status_e vip_query_output(vip_network network, vip_uint32_t index, vip_enum property, void* value) {
  REQUIRE(index < network->slots - network->input_count);
  return describe(&network->outputs[index], property, value);
}

static vx_enum type_of(vip_enum format, vx_size* width) {
  switch (format) {
    case VIP_BUFFER_FORMAT_UINT8: return *width = 1, VX_TYPE_UINT8;
    case VIP_BUFFER_FORMAT_INT16: return *width = 2, VX_TYPE_INT16;
    case VIP_BUFFER_FORMAT_FP16: return *width = 2, VX_TYPE_FLOAT16;
    case VIP_BUFFER_FORMAT_INT32: return *width = 4, VX_TYPE_INT32;
    default: return *width = 4, VX_TYPE_FLOAT32;
  }
}

vip_status_e vip_create_buffer(vip_buffer_create_params_t* wanted, vip_uint32_t size, vip_buffer* made) {
  struct _vip_buffer shape = {.rank = wanted->num_of_dims};
  vx_tensor_create_params_t tensor = {.num_of_dims = wanted->num_of_dims, .sizes = wanted->sizes};
  REQUIRE(context && size == sizeof *wanted);
  tensor.data_format = type_of(wanted->data_format, &shape.bytes);
  if (wanted->quant_format == VIP_BUFFER_QUANTIZE_DYNAMIC_FIXED_POINT) {
    tensor.quant_format = VX_QUANT_DYNAMIC_FIXED_POINT;
    tensor.quant_data.dfp.fixed_point_pos = (vx_int8)wanted->quant_data.dfp.fixed_point_pos;
  } else if (wanted->quant_format == VIP_BUFFER_QUANTIZE_TF_ASYMM) {
    tensor.quant_format = VX_QUANT_AFFINE_SCALE;
    tensor.quant_data.affine.scale = wanted->quant_data.affine.scale;
    tensor.quant_data.affine.zeroPoint = wanted->quant_data.affine.zeroPoint;
  }
  for (vx_size axis = 0; axis < shape.rank; ++axis) {
    shape.strides[axis] = shape.bytes;
    shape.bytes *= shape.ends[axis] = wanted->sizes[axis];
  }
  shape.tensor = vxCreateTensor2(context, &tensor, sizeof tensor);
  *made = memcpy(calloc(1, sizeof shape + shape.bytes), &shape, sizeof shape);
  ++living;
  return VIP_SUCCESS;
}

vip_uint32_t vip_get_buffer_size(vip_buffer buffer) { return (vip_uint32_t)buffer->bytes; }
void* vip_map_buffer(vip_buffer buffer) { return buffer->cached; }
vip_status_e vip_unmap_buffer(vip_buffer buffer) { return buffer ? VIP_SUCCESS : VIP_ERROR_INVALID_ARGUMENTS; }

vip_status_e vip_flush_buffer(vip_buffer buffer, vip_buffer_operation_type_e type) {
  const vx_size starts[MOST_AXES] = {0};
  const int to_the_npu = type == VIP_BUFFER_OPER_TYPE_FLUSH;
  ++*(to_the_npu ? &flushes : &invalidations);
  return vxCopyTensorPatch(buffer->tensor, buffer->rank, starts, buffer->ends, buffer->strides, buffer->cached,
                           to_the_npu ? VX_WRITE_ONLY : VX_READ_ONLY, VX_MEMORY_TYPE_HOST)
             ? VIP_ERROR_FAILURE
             : VIP_SUCCESS;
}

vip_status_e vip_destroy_buffer(vip_buffer buffer) {
  vxReleaseTensor(&buffer->tensor);
  free(buffer);
  --living;
  return VIP_SUCCESS;
}

vip_status_e vip_prepare_network(vip_network network) {
  REQUIRE(!network->is_prepared);
  network->graph = vxCreateGraph(context);
  network->node = vxCreateGenericNode(network->graph, network->kernel);
  network->is_prepared = 1;
  return VIP_SUCCESS;
}

static vip_status_e bind(vip_network network, uint32_t slot, vip_buffer buffer) {
  REQUIRE(network->is_prepared && slot < network->slots);
  rebindings += network->bound[slot] && network->bound[slot] != buffer;
  network->bound[slot] = buffer;
  return vxSetParameterByIndex(network->node, slot, (vx_reference)buffer->tensor) ? VIP_ERROR_FAILURE : VIP_SUCCESS;
}

vip_status_e vip_set_input(vip_network network, vip_uint32_t index, vip_buffer buffer) {
  return bind(network, index, buffer);
}

vip_status_e vip_set_output(vip_network network, vip_uint32_t index, vip_buffer buffer) {
  return bind(network, network->input_count + index, buffer);
}

vip_status_e vip_run_network(vip_network network) {
  for (uint32_t slot = 0; slot < network->slots; ++slot) {
    REQUIRE(network->bound[slot]);
    for (uint32_t other = 0; other < slot; ++other) REQUIRE(network->bound[other] != network->bound[slot]);
  }
  if (!network->is_verified++ && vxVerifyGraph(network->graph)) return VIP_ERROR_INVALID_NETWORK;
  ++runs;
  return vxProcessGraph(network->graph) ? VIP_ERROR_FAILURE : VIP_SUCCESS;
}

vip_status_e vip_finish_network(vip_network network) {
  REQUIRE(network->is_prepared);
  vxReleaseNode(&network->node);
  vxReleaseGraph(&network->graph);
  network->is_prepared = 0;
  return VIP_SUCCESS;
}

vip_status_e vip_destroy_network(vip_network network) {
  REQUIRE(!network->is_prepared);
  vxReleaseKernel(&network->kernel);
  free(network->content);
  free(network);
  --living;
  return VIP_SUCCESS;
}
