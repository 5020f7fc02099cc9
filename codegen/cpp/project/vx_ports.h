// Converting inputs and outputs between the source model's types and the NPU's number formats.
#ifndef VX_PORTS_H_
#define VX_PORTS_H_

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <vector>

#include "vx_model.h"

namespace tvm_vx {

using Bytes = std::vector<char>;

// real = scale * (code - zero_point)
struct Encoding {
  vx_model_type type;
  float scale;
  int zero_point;
  bool operator==(const Encoding& other) const {
    return type == other.type && scale == other.scale && zero_point == other.zero_point;
  }
};

struct Port {
  vx_model_tensor tensor;
  size_t count;
  Encoding outside, inside;
  std::vector<float> initial;
};

// IEEE half precision, since not every compiler has a type for it.
struct Half {
  uint16_t bits;
  explicit Half(float value) {
    const float size = std::min(std::fabs(value), 65504.0f);
    const int exponent = size < 0x1p-14f ? -14 : std::isnan(size) ? 0 : std::ilogb(size);
    const float steps = std::nearbyint(std::ldexp(size, 10 - exponent));
    bits = std::isnan(value) ? 0x7e00 : (std::signbit(value) << 15) | (((exponent + 14) << 10) + int(steps));
  }
  explicit operator float() const {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                      : std::ldexp(float(fraction + (exponent ? 1024 : 0)), std::max(exponent, 1) - 25);
    return bits >> 15 ? -size : size;
  }
};

// Calls `visit` with a null pointer of the C++ type that stores `type`.
template <typename Visitor>
void WithType(vx_model_type type, Visitor visit) {
  switch (type) {
    case VX_MODEL_BOOL:
    case VX_MODEL_UINT8: return visit(static_cast<uint8_t*>(nullptr));
    case VX_MODEL_INT8: return visit(static_cast<int8_t*>(nullptr));
    case VX_MODEL_INT16: return visit(static_cast<int16_t*>(nullptr));
    case VX_MODEL_UINT16: return visit(static_cast<uint16_t*>(nullptr));
    case VX_MODEL_INT32: return visit(static_cast<int32_t*>(nullptr));
    case VX_MODEL_UINT32: return visit(static_cast<uint32_t*>(nullptr));
    case VX_MODEL_INT64: return visit(static_cast<int64_t*>(nullptr));
    case VX_MODEL_UINT64: return visit(static_cast<uint64_t*>(nullptr));
    case VX_MODEL_FLOAT16: return visit(static_cast<Half*>(nullptr));
    case VX_MODEL_FLOAT32: return visit(static_cast<float*>(nullptr));
    case VX_MODEL_FLOAT64: return visit(static_cast<double*>(nullptr));
  }
}

inline size_t SizeOf(vx_model_type type) {
  size_t size = 0;
  WithType(type, [&](auto* typed) { size = sizeof *typed; });
  return size;
}

// Rounds to the nearest code, ties to even, saturating.
template <typename T>
T Encode(float real, const Encoding& to) {
  if constexpr (std::is_integral_v<T>) {
    const double code = double(std::nearbyint(real / to.scale)) + to.zero_point;
    return T(std::fmin(std::fmax(code, std::numeric_limits<T>::min()), std::numeric_limits<T>::max()));
  } else {
    return T(real);
  }
}

inline void Convert(const void* source, const Encoding& from, void* result, const Encoding& to, size_t count) {
  if (from == to) {
    std::memcpy(result, source, count * SizeOf(to.type));
    return;
  }
  WithType(from.type, [&](auto* read) {
    WithType(to.type, [&](auto* written) {
      const auto* codes = static_cast<const std::remove_pointer_t<decltype(read)>*>(source);
      written = static_cast<decltype(written)>(result);
      for (size_t i = 0; i < count; ++i) {
        const float real = (float(codes[i]) - from.zero_point) * from.scale;
        written[i] = Encode<std::remove_pointer_t<decltype(written)>>(real, to);
      }
    });
  });
}

}  // namespace tvm_vx

#endif  // VX_PORTS_H_
