// How kernels see a buffer: a batch of strided examples. Nothing here knows of XLA.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HOST_DEVICE inline
#endif

#ifdef __CUDA_ARCH__
#define NO_UNROLL _Pragma("unroll 1")
#else
#define NO_UNROLL
#endif

namespace jax_prune {

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

template <class T, class U>
HOST_DEVICE constexpr T ceil_div(T a, U b) {
  return (a + b - 1) / b;
}

template <class T, class U>
HOST_DEVICE constexpr T round_up(T a, U b) {
  return ceil_div(a, b) * b;
}

HOST_DEVICE constexpr int ceil_log2(int64_t n) {
  int log = 0;
  while (int64_t{1} << log < n) ++log;
  return log;
}

// Divides numbers below 2^31 in three instructions, where a GPU's own division takes twenty.
class Divisor {
 public:
  Divisor() = default;
  HOST_DEVICE constexpr explicit Divisor(int64_t value)
      : value_(value < 1     ? 1
               : value >> 31 ? 1u << 31
                             : value),
        shift_(ceil_log2(value_)) {
    magic_ = (((uint64_t{1} << shift_) - value_) << 32) / value_ + 1;
  }

  HOST_DEVICE uint32_t value() const { return value_; }

  HOST_DEVICE friend uint32_t operator/(uint32_t n, const Divisor& by) {
    return (static_cast<uint32_t>(uint64_t{n} * by.magic_ >> 32) + n) >> by.shift_;
  }

  HOST_DEVICE friend uint32_t operator%(uint32_t n, const Divisor& by) {
    return n - n / by * by.value_;
  }

 private:
  uint32_t value_ = 1, shift_ = 0, magic_ = 1;
};

enum class DType : uint8_t { kNone, kBool, kSigned, kUnsigned, kF16, kBF16, kF32, kF64, kOther };

// Maps an example's number to an offset. An axis that is broadcast has stride 0.
struct BatchMap {
  static constexpr int kMaxAxes = 6;
  struct Axis {
    int64_t stride = 0, size = 1;
  };

  int last = 0;
  Divisor by_fastest;
  Axis axes[kMaxAxes];  // the fastest first

  HOST_DEVICE int64_t operator()(int64_t example) const {
    if (last == 0) return example * axes[0].stride;
    if (last == 1 && example >> 31 == 0) {
      const uint32_t number = example;
      return number % by_fastest * axes[0].stride + number / by_fastest * axes[1].stride;
    }
    int64_t offset = 0;
    NO_UNROLL for (int a = 0; a != last; ++a) {
      const int64_t rest = static_cast<uint64_t>(example) / axes[a].size;
      offset += (example - rest * axes[a].size) * axes[a].stride;
      example = rest;
    }
    return offset + example * axes[last].stride;
  }

  // Adds a slower axis. Axes that continue each other become one, which spares a division.
  void add_axis(int64_t size, int64_t stride) {
    Axis& axis = axes[last];
    if (size <= 1) return;
    if (axis.size == 1) {
      axis = {stride, size};
    } else if (stride == axis.stride * axis.size) {
      axis.size *= size;
    } else {
      require(last + 1 < kMaxAxes, "too many batch axes that broadcast in different ways");
      axes[++last] = {stride, size};
      by_fastest = Divisor(axes[0].size);
    }
  }
};

struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kNone;  // kNone for an optional buffer that was left out
  int itemsize = 0;
  int64_t elements = 0;  // in the whole buffer
  int64_t size[3] = {1, 1, 1};
  int64_t stride[3] = {0, 0, 0};  // in elements; 0 on an axis of size 1
  BatchMap batch;

  HOST_DEVICE explicit operator bool() const { return dtype != DType::kNone; }

  template <class T>
  HOST_DEVICE T* example(int64_t number) const {
    return static_cast<T*>(data) + batch(number);
  }
};

// The examples, in groups that add to the same result because they share an operand.
struct Groups {
  int64_t count = 1, members = 1;
  BatchMap first, member_offset;

  // Each example on its own.
  static Groups singles(int64_t examples) {
    Groups groups{examples};
    groups.first.add_axis(examples, 1);
    return groups;
  }

  HOST_DEVICE int64_t example(int64_t group, int64_t member) const {
    return first(group) + member_offset(member);
  }

  // A sum over groups has a copy for each shard of the batch. Kernels write only the first.
  bool has_spare_copies(const Tensor& sums) const {
    return sums.elements > count * sums.size[0] * sums.size[1] * sums.size[2];
  }
};

// Uninitialised memory for one call, aligned to 16 bytes.
struct Scratch {
  char* data = nullptr;
  int64_t bytes = 0;

  // Cuts an array off the front. If it does not fit, `bytes` becomes negative.
  template <class T>
  T* take(int64_t count) {
    T* taken = reinterpret_cast<T*>(data);
    const int64_t size = round_up(count * sizeof(T), 16);
    bytes -= size;
    if (bytes >= 0) data += size;
    return taken;
  }
};

// Calls `visit` with a value of the unsigned type that has `bytes` bytes.
template <class Visitor>
void visit_width(int bytes, Visitor&& visit) {
  switch (bytes) {
    case 1:
      return visit(uint8_t{});
    case 2:
      return visit(uint16_t{});
    case 4:
      return visit(uint32_t{});
    case 8:
      return visit(uint64_t{});
  }
  throw std::invalid_argument("no kernel for elements of " + std::to_string(bytes) + " bytes");
}

}  // namespace jax_prune
