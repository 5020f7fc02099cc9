// The driver reads its flags when a process opens its first context, and cannot be asked which it has. So a tiny
// graph, which it gets wrong without them, has to tell.
#ifndef TVM_VX_FLAG_CHECK_H_
#define TVM_VX_FLAG_CHECK_H_

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <vector>

#include "tim/vx/context.h"
#include "tim/vx/graph.h"
#include "tim/vx/ops.h"
#include "tim/vx/tensor.h"
#include "vx_region.h"

namespace tvm_vx {

class FlagCheck {
 public:
  explicit FlagCheck(tim::vx::Context& context) : graph_(context.CreateGraph()), codes_(kWidth * kRows) {
    for (size_t at = 0; at < codes_.size(); ++at) codes_[at] = uint8_t(at + 1);
    ConvolveEachRow();
    TransposeAndBackTwice();
  }

  bool Passes() {
    if (!graph_->Compile()) return false;
    for (const Tensor& input : inputs_) {
      if (!input->CopyDataToTensor(codes_.data(), input->GetSpec().GetByteSize())) return false;
    }
    if (!graph_->Run()) return false;
    for (const auto& [tensor, expected] : outputs_) {
      Codes result(expected.size());
      if (!tensor->CopyDataFromTensor(result.data()) || result != expected) return false;
    }
    return true;
  }

 private:
  using Codes = std::vector<uint8_t>;
  using Role = tim::vx::TensorAttribute;
  using Shape = tim::vx::ShapeType;
  using Tensor = std::shared_ptr<tim::vx::Tensor>;
  static constexpr uint32_t kWidth = 64, kRows = 3, kPicked = 8;

  Tensor Make(Shape shape, Role role, const void* data = nullptr, tim::vx::DataType type = tim::vx::DataType::UINT8) {
    // With a zero point of 0, the driver would leave the ReLUs out.
    const tim::vx::Quantization whole_numbers(tim::vx::QuantType::ASYMMETRIC, 1.0f, role == Role::CONSTANT ? 0 : 1);
    return graph_->CreateTensor(tim::vx::TensorSpec(type, shape, role, whole_numbers), data);
  }

  template <typename Op, typename... Parameters>
  Tensor Apply(std::vector<Tensor> inputs, Shape shape, Role role, Parameters... parameters) {
    Tensor result = Make(shape, role);
    graph_->CreateOperation<Op>(parameters...)->BindInputs(inputs).BindOutput(result);
    return result;
  }

  void ConvolveEachRow() {
    namespace ops = tim::vx::ops;
    for (uint32_t at = 0; at < kPicked; ++at) weights_[at * kWidth + at] = 1;
    inputs_.push_back(Make({kWidth, kRows}, Role::INPUT));
    const Tensor whole = Apply<ops::Relu>({inputs_.back()}, {kWidth, kRows}, Role::TRANSIENT);
    const Shape pixel = {1, 1, kWidth, 1};
    const std::array<uint32_t, 2> ones = {1, 1};
    for (int32_t row = 0; row < int32_t(kRows); ++row) {
      const std::vector<int32_t> start = {0, row}, length = {kWidth, 1};
      Tensor part = Apply<ops::Slice>({whole}, {kWidth, 1}, Role::TRANSIENT, 2u, start, length);
      part = Apply<ops::Reshape>({part}, pixel, Role::TRANSIENT, pixel);
      const std::vector<Tensor> operands = {part, Make({1, 1, kWidth, kPicked}, Role::CONSTANT, weights_),
                                            Make({kPicked}, Role::CONSTANT, biases_, tim::vx::DataType::INT32)};
      part = Apply<ops::Conv2d>(operands, {1, 1, kPicked, 1}, Role::OUTPUT, std::array<uint32_t, 4>{}, ones, ones);
      outputs_.emplace_back(part, Codes(&codes_[row * kWidth], &codes_[row * kWidth + kPicked]));
    }
  }

  void TransposeAndBackTwice() {
    namespace ops = tim::vx::ops;
    const std::vector<uint32_t> swapped = {1, 0};
    inputs_.push_back(Make({4, 8}, Role::INPUT));
    const Tensor turned = Apply<ops::Transpose>({inputs_.back()}, {8, 4}, Role::TRANSIENT, swapped);
    for (int reader = 0; reader < 2; ++reader) {
      const Tensor back = Apply<ops::Transpose>({turned}, {4, 8}, Role::TRANSIENT, swapped);
      outputs_.emplace_back(Apply<ops::Relu>({back}, {4, 8}, Role::OUTPUT), Codes(&codes_[0], &codes_[4 * 8]));
    }
  }

  uint8_t weights_[kWidth * kPicked] = {};
  int32_t biases_[kPicked] = {};
  std::shared_ptr<tim::vx::Graph> graph_;
  Codes codes_;
  std::vector<Tensor> inputs_;
  std::vector<std::pair<Tensor, Codes>> outputs_;
};

inline bool DriverHasItsFlags(tim::vx::Context& context) {
  // The process that `vxc` starts for the driver holds nothing else, and its log should show only the model.
  static const bool passed = std::getenv("TVM_VX_OWN_PROCESS") || FlagCheck(context).Passes();
  if (!passed && Complaint().empty()) {
    Complaint() = "The NPU's driver was started without the flags that keep its answers right, probably because this "
                  "program opened another TIM-VX or OpenVX context first. Create the model before that, or start the "
                  "program with VIV_VX_ENABLE_GRAPH_TRANSFORM=\"" +
                  std::string(std::getenv("VIV_VX_ENABLE_GRAPH_TRANSFORM")) + "\".";
    std::fprintf(stderr, "%s\n", Complaint().c_str());
  }
  return passed;
}

}  // namespace tvm_vx

#endif  // TVM_VX_FLAG_CHECK_H_
