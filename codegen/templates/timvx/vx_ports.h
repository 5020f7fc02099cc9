// A model's inputs and outputs, as the caller and as the compiled code have them.
#ifndef VX_PORTS_H_
#define VX_PORTS_H_

#include <cstring>
#include <vector>

#include "vx_convert.h"

namespace tvm_vx {

using Bytes = std::vector<char>;

struct Port {
  vx_model_tensor tensor;
  size_t count;
  vx_encoding outside, inside;
  std::vector<float> initial;
  std::vector<float> limits;  // Of an input that is checked.
};

}  // namespace tvm_vx

#endif  // VX_PORTS_H_
