// The C functions through which the Python runtime drives a region. Include it in one file only.
#ifndef TVM_VX_LOADER_H_
#define TVM_VX_LOADER_H_

#include "vx_region.h"

extern "C" {

int vx_compile(tvm_vx::Region* region) { return region->Compile(); }

int vx_run(tvm_vx::Region* region, const void* const* inputs, void* const* outputs) {
  return region->Run(inputs, outputs);
}

const char* vx_export(tvm_vx::Region* region, size_t* size) {
  const std::vector<char>* binary = region->Export();
  if (!binary) return nullptr;
  *size = binary->size();
  return binary->data();
}

void vx_close(tvm_vx::Region* region) { delete region; }

}  // extern "C"

#endif  // TVM_VX_LOADER_H_
