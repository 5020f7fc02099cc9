// Builds and runs one TIM-VX graph. Shapes here are in TIM-VX's order, innermost axis first.
#ifndef TVM_VX_GRAPH_H_
#define TVM_VX_GRAPH_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <vector>

#include "tim/vx/builtin_op.h"
#include "tim/vx/context.h"
#include "tim/vx/graph.h"
#include "tim/vx/operation.h"
#include "tim/vx/tensor.h"
#include "vx_flag_check.h"
#include "vx_region.h"

namespace tvm_vx {

using tim::vx::DataType;

// A borrowed list. Unlike a vector it has no destructor, which keeps large graphs quick to compile.
template <typename T>
struct List {
  List() = default;
  List(const std::initializer_list<T>& values) : data(values.begin()), size(values.size()) {}
  List(const std::vector<T>& values) : data(values.data()), size(values.size()) {}
  template <typename U>
  std::vector<U> As() const { return std::vector<U>(data, data + size); }
  std::array<uint32_t, 2> Pair() const { return {uint32_t(data[0]), uint32_t(data[1])}; }
  std::array<uint32_t, 4> Quad() const {
    return {uint32_t(data[0]), uint32_t(data[1]), uint32_t(data[2]), uint32_t(data[3])};
  }
  const T* data = nullptr;
  size_t size = 0;
};
using Ints = List<int>;

struct Format {
  DataType type;
  tim::vx::QuantType scheme = tim::vx::QuantType::NONE;
  float scale = 0;
  int parameter = 0;  // The zero point, the fraction bits, or the axis of the channels.
  List<float> scales = {};
};

inline Format Plain(DataType type) { return {type}; }
inline Format Affine(DataType type, float scale, int zero_point) {
  return {type, tim::vx::QuantType::ASYMMETRIC, scale, zero_point};
}
inline Format FixedPoint(DataType type, int fraction_bits) {
  return {type, tim::vx::QuantType::DYNAMIC_FIXED_POINT, 0, fraction_bits};
}

// An operation of ovxlib, by its number, with its default parameters.
class Builtin final : public tim::vx::BuiltinOp {
 public:
  Builtin(tim::vx::Graph* graph, uint32_t kind) : BuiltinOp(graph, kind), kind_(kind) {}
  std::shared_ptr<tim::vx::Operation> Clone(std::shared_ptr<tim::vx::Graph>& graph) const override {
    return graph->CreateOperation<Builtin>(kind_);
  }

 private:
  uint32_t kind_;
};

class Graph final : public Region {
 public:
  // `weights` has to stay valid until the graph is compiled.
  explicit Graph(const char* weights) : weights_(weights), graph_(SharedContext()->CreateGraph()) {}

  void Input(int id, Format format, Ints shape) {
    inputs_.push_back(Add(id, format, shape, tim::vx::TensorAttribute::INPUT));
  }
  void Output(int id, Format format, Ints shape) {
    outputs_.push_back(Add(id, format, shape, tim::vx::TensorAttribute::OUTPUT));
  }
  void Transient(int id, Format format, Ints shape) {
    Add(id, format, shape, tim::vx::TensorAttribute::TRANSIENT);
  }
  void Constant(int id, Format format, Ints shape, size_t offset) {
    Add(id, format, shape, tim::vx::TensorAttribute::CONSTANT, weights_ + offset);
  }

  template <typename Op, typename... Parameters>
  void Apply(Ints inputs, Ints outputs, Parameters... parameters) {
    Bind(*graph_->CreateOperation<Op>(parameters...), inputs, outputs);
  }

  void ApplyBuiltin(uint32_t kind, Ints inputs, Ints outputs, Ints absent) {
    auto operation = graph_->CreateOperation<Builtin>(kind);
    for (size_t at = 0, given = 0; given < inputs.size; ++at) {
      const bool skipped = std::count(absent.data, absent.data + absent.size, int(at));
      operation->BindInput(skipped ? graph_->CreateTensorPlaceHolder() : tensors_[inputs.data[given++]]);
    }
    Bind(*operation, {}, outputs);
  }

  // The check comes second. After its graph, the driver left part of a large graph's output unwritten.
  bool Compile() override {
    return compiled_ = compiled_ || (graph_->Compile() && DriverHasItsFlags(*SharedContext()));
  }

  bool Run(const void* const* inputs, void* const* outputs) override {
    if (!Compile()) return false;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (!inputs_[i]->CopyDataToTensor(inputs[i], inputs_[i]->GetSpec().GetByteSize())) return false;
    }
    if (!graph_->Run()) return false;
    for (size_t i = 0; i < outputs_.size(); ++i) {
      if (!outputs_[i]->CopyDataFromTensor(outputs[i])) return false;
    }
    return true;
  }

  // The driver crashes if it is asked for the binary of a graph that has run.
  const std::vector<char>* Export() override {
    size_t size = 0;
    if (compiled_ || !DriverHasItsFlags(*SharedContext()) || !graph_->CompileToBinary(nullptr, &size)) return nullptr;
    binary_.resize(size);
    return graph_->CompileToBinary(binary_.data(), &size) ? &binary_ : nullptr;
  }

 private:
  using Tensor = std::shared_ptr<tim::vx::Tensor>;

  // Never released: the driver may be gone before static destructors run.
  static tim::vx::Context* SharedContext() {
    static auto* context = (SetDriverFlags(), new auto(tim::vx::Context::Create()));
    return context->get();
  }

  static tim::vx::Quantization Describe(const Format& format) {
    switch (format.scheme) {
      case tim::vx::QuantType::ASYMMETRIC:
        return {format.scheme, format.scale, format.parameter};
      case tim::vx::QuantType::DYNAMIC_FIXED_POINT:
        return {format.scheme, int8_t(format.parameter)};
      case tim::vx::QuantType::SYMMETRIC_PER_CHANNEL:
        return {format.scheme, format.parameter, format.scales.As<float>(), std::vector<int32_t>(format.scales.size)};
      default:
        return {};
    }
  }

  Tensor Add(size_t id, const Format& format, Ints shape, tim::vx::TensorAttribute role,
             const void* data = nullptr) {
    if (tensors_.size() <= id) tensors_.resize(id + 1);
    tim::vx::TensorSpec spec(format.type, shape.As<uint32_t>(), role, Describe(format));
    return tensors_[id] = graph_->CreateTensor(spec, data);
  }

  void Bind(tim::vx::Operation& operation, Ints inputs, Ints outputs) {
    for (size_t i = 0; i < inputs.size; ++i) operation.BindInput(tensors_[inputs.data[i]]);
    for (size_t i = 0; i < outputs.size; ++i) operation.BindOutput(tensors_[outputs.data[i]]);
  }

  const char* weights_;
  std::shared_ptr<tim::vx::Graph> graph_;
  std::vector<Tensor> tensors_, inputs_, outputs_;
  std::vector<char> binary_;
  bool compiled_ = false;
};

}  // namespace tvm_vx

#endif  // TVM_VX_GRAPH_H_
