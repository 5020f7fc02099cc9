// What a caller can do with an NPU region, and the settings that its driver needs.
#ifndef TVM_VX_REGION_H_
#define TVM_VX_REGION_H_

#include <cstdlib>
#include <string>
#include <vector>

namespace tvm_vx {

class Region {
 public:
  virtual ~Region() = default;
  virtual bool Compile() = 0;
  virtual bool Run(const void* const* inputs, void* const* outputs) = 0;
  virtual const std::vector<char>* Export() { return nullptr; }
};

// Why regions refuse to compile, where that is known.
inline std::string& Complaint() {
  static std::string sentence;
  return sentence;
}

// The driver reads its graph transforms from the environment. Four give wrong answers with no error:
// software pipelining hands every branch of a Split or Slice the same data, conv2fc moves a convolution
// to the TP engine, which reads uninitialised memory, merging transposes across a slice drops one, and
// deleting a reshape leaves some of its readers with nothing.
inline void SetDriverFlags() {
  const char* name = "VIV_VX_ENABLE_GRAPH_TRANSFORM";
  std::string flags = std::getenv(name) ? std::getenv(name) : "";
  for (const std::string option : {"-swPipeline:", "-conv2fc:", "-mergeTranspose:", "-deleteReshape:"}) {
    size_t found = flags.find(option);
    if (found == std::string::npos) {
      flags += (flags.empty() ? "" : " ") + option + "0";
    } else {
      flags.replace(found + option.size(), 1, "0");
    }
  }
  setenv(name, flags.c_str(), 1);
  // By default a process can hold 1,024 shader kernels, and closing a graph frees none.
  setenv("VIV_VX_DYNAMIC_KERNEL_COUNT", "16384", 0);
}

}  // namespace tvm_vx

#endif  // TVM_VX_REGION_H_
