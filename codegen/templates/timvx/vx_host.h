// Runs the part of a model that stays on the CPU in TVM's virtual machine, which calls the NPU regions.
#ifndef VX_HOST_H_
#define VX_HOST_H_

#include <dlfcn.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include "vx_ports.h"
#include "vx_region.h"

namespace tvm_vx {

namespace ffi = tvm::ffi;

class Host {
 public:
  void Offer(const char* name, Region* region, int inputs) {
    auto call = [=](ffi::PackedArgs args, ffi::Any*) {
      std::vector<void*> data;
      for (int i = 0; i < args.size(); ++i) {
        const DLTensor* tensor = args[i].cast<DLTensor*>();
        data.push_back(static_cast<char*>(tensor->data) + tensor->byte_offset);
      }
      if (!region->Run(data.data(), data.data() + inputs)) TVM_FFI_THROW(RuntimeError) << name << " failed";
    };
    ffi::Function::SetGlobal(name, ffi::Function::FromPacked(call), /*override=*/true);
  }

  // Every region has to be offered first. `address` lies in the library of compiled CPU code.
  void Start(const void* address, const std::vector<Port>& inputs) {
    Dl_info library;
    dladdr(address, &library);
    ffi::Module code = ffi::Module::LoadFromFile(library.dli_fname);
    auto machine = code->GetFunction("vm_load_executable").value()().cast<ffi::Module>();
    const int pooled_allocator = 2;
    machine->GetFunction("vm_initialization").value()(int(kDLCPU), 0, pooled_allocator);
    main_ = machine->GetFunction("main").value();
    machine_ = machine;
    for (const Port& port : inputs) {
      const ffi::Shape shape(port.tensor.shape, port.tensor.shape + port.tensor.rank);
      inputs_.push_back(ffi::Tensor::FromNDAlloc(Aligned(), shape, TypeOf(port.inside.type), {kDLCPU, 0}));
    }
  }

  void Run(const std::vector<Bytes>& inputs, std::vector<Bytes>& outputs) {
    for (size_t i = 0; i < inputs_.size(); ++i) std::memcpy(inputs_[i].data_ptr(), inputs[i].data(), inputs[i].size());
    const std::vector<ffi::AnyView> args(inputs_.begin(), inputs_.end());
    ffi::Any returned;
    main_.CallPacked(args.data(), args.size(), &returned);
    const auto results = returned.cast<ffi::Array<ffi::Tensor>>();
    for (size_t i = 0; i < outputs.size(); ++i) {
      const ffi::Tensor result = results[i];
      std::memcpy(outputs[i].data(), static_cast<char*>(result.data_ptr()) + result.byte_offset(), outputs[i].size());
    }
  }

 private:
  struct Aligned {
    void AllocData(DLTensor* tensor) { tensor->data = std::aligned_alloc(64, ffi::GetDataSize(*tensor) / 64 * 64 + 64); }
    void FreeData(DLTensor* tensor) { std::free(tensor->data); }
  };

  static DLDataType TypeOf(vx_model_type type) {
    const bool is_signed =
        type == VX_MODEL_INT8 || type == VX_MODEL_INT16 || type == VX_MODEL_INT32 || type == VX_MODEL_INT64;
    const uint8_t integer = type == VX_MODEL_BOOL ? kDLBool : is_signed ? kDLInt : kDLUInt;
    return {type >= VX_MODEL_FLOAT16 ? uint8_t(kDLFloat) : integer, uint8_t(8 * vx_size_of(type)), 1};
  }

  ffi::Any machine_;
  ffi::Function main_;
  std::vector<ffi::Tensor> inputs_;
};

}  // namespace tvm_vx

#endif  // VX_HOST_H_
