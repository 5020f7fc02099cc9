// Loads a precompiled graph through plain OpenVX. TIM-VX's own NBG operation aborts on several chips.
#include <VX/vx.h>
#include <VX/vx_api.h>
#include <VX/vx_compatibility.h>
#include <VX/vx_khr_import_kernel.h>
#include <VX/vx_khr_nn.h>

#include <map>
#include <memory>
#include <sstream>

#include "vx_loader.h"

namespace tvm_vx {
namespace {

vx_context SharedContext() {
  static vx_context context = (SetDriverFlags(), vxCreateContext());
  return context;
}

template <typename T>
bool Valid(T object) {
  return vxGetStatus(reinterpret_cast<vx_reference>(object)) == VX_SUCCESS;
}

class Tensor {
 public:
  // Reads a type, a rank, the sizes, and "plain", "fixed <bits>" or "affine <scale> <zero point>".
  explicit Tensor(std::istream& words) {
    static const std::map<std::string, std::pair<vx_enum, size_t>> types = {
        {"bool", {VX_TYPE_BOOL8, 1}},  {"uint8", {VX_TYPE_UINT8, 1}},     {"int16", {VX_TYPE_INT16, 2}},
        {"int32", {VX_TYPE_INT32, 4}}, {"float16", {VX_TYPE_FLOAT16, 2}}, {"float32", {VX_TYPE_FLOAT32, 4}}};
    std::string type, scheme;
    vx_tensor_create_params_t parameters = {};
    words >> type >> parameters.num_of_dims;
    std::vector<vx_uint32> sizes(parameters.num_of_dims);
    size_t stride = types.at(type).second;
    for (vx_uint32& size : sizes) {
      words >> size;
      ends_.push_back(size);
      strides_.push_back(stride);
      stride *= size;
    }
    parameters.sizes = sizes.data();
    parameters.data_format = types.at(type).first;
    words >> scheme;
    if (scheme == "affine") {
      parameters.quant_format = VX_QUANT_AFFINE_SCALE;
      words >> parameters.quant_data.affine.scale >> parameters.quant_data.affine.zeroPoint;
    } else if (scheme == "fixed") {
      int bits = 0;
      words >> bits;
      parameters.quant_format = VX_QUANT_DYNAMIC_FIXED_POINT;
      parameters.quant_data.dfp.fixed_point_pos = bits;
    }
    handle = vxCreateTensor2(SharedContext(), &parameters, sizeof parameters);
  }
  ~Tensor() { vxReleaseTensor(&handle); }

  bool Copy(void* data, vx_enum usage) {
    const std::vector<vx_size> starts(ends_.size());
    return vxCopyTensorPatch(handle, ends_.size(), starts.data(), ends_.data(), strides_.data(), data, usage,
                             VX_MEMORY_TYPE_HOST) == VX_SUCCESS;
  }

  vx_tensor handle;

 private:
  std::vector<vx_size> ends_, strides_;
};

class Precompiled final : public Region {
 public:
  ~Precompiled() override {
    if (node_) vxReleaseNode(&node_);
    if (graph_) vxReleaseGraph(&graph_);
    if (kernel_) vxReleaseKernel(&kernel_);
  }

  bool Load(std::istream& words, const char* binary) {
    size_t outputs = 0, size = 0;
    words >> inputs_ >> outputs >> size;
    binary_.assign(binary, binary + size);
    kernel_ = vxImportKernelFromURL(SharedContext(), VX_VIVANTE_IMPORT_KERNEL_FROM_POINTER, binary_.data());
    if (!Valid(kernel_)) return false;
    graph_ = vxCreateGraph(SharedContext());
    node_ = vxCreateGenericNode(graph_, kernel_);
    for (size_t i = 0; i < inputs_ + outputs; ++i) {
      vx_tensor tensor = tensors_.emplace_back(std::make_unique<Tensor>(words))->handle;
      if (vxSetParameterByIndex(node_, i, reinterpret_cast<vx_reference>(tensor)) != VX_SUCCESS) return false;
    }
    return Compile();
  }

  bool Compile() override { return vxVerifyGraph(graph_) == VX_SUCCESS; }

  bool Run(const void* const* inputs, void* const* outputs) override {
    for (size_t i = 0; i < inputs_; ++i) {
      if (!tensors_[i]->Copy(const_cast<void*>(inputs[i]), VX_WRITE_ONLY)) return false;
    }
    if (vxProcessGraph(graph_) != VX_SUCCESS) return false;
    for (size_t i = inputs_; i < tensors_.size(); ++i) {
      if (!tensors_[i]->Copy(outputs[i - inputs_], VX_READ_ONLY)) return false;
    }
    return true;
  }

 private:
  std::vector<char> binary_;
  std::vector<std::unique_ptr<Tensor>> tensors_;
  size_t inputs_ = 0;
  vx_kernel kernel_ = nullptr;
  vx_graph graph_ = nullptr;
  vx_node node_ = nullptr;
};

}  // namespace
}  // namespace tvm_vx

extern "C" tvm_vx::Region* vx_load(const char* description, const char* binary) {
  auto region = std::make_unique<tvm_vx::Precompiled>();
  std::istringstream words(description);
  return region->Load(words, binary) ? region.release() : nullptr;
}
