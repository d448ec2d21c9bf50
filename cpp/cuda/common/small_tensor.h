// A kernel that runs for a few microseconds waits for each cache line of its code and arguments.
// This view of a vector in each example has a fifth of a Tensor's bytes, and needs no branch.
#pragma once

#include "common/tensor.h"

namespace jax_prune::cuda {

struct SmallTensor {
  void* data;  // null for an optional buffer that was left out
  uint32_t stride[1], batch_strides[2];
  Divisor by_fastest;

  // Whether a view can stand for so many examples of `tensor`.
  static bool suits(const Tensor& tensor, int64_t examples) {
    const int64_t end = tensor.batch(examples - 1) + tensor.size[0] * tensor.stride[0];
    return tensor.batch.last < 2 && examples <= INT32_MAX && end <= INT32_MAX;
  }

  SmallTensor(const Tensor& tensor)
      : data(tensor.data),
        stride{static_cast<uint32_t>(tensor.stride[0])},
        by_fastest(tensor.batch.last ? tensor.batch.axes[0].size : INT64_MAX) {
    for (int axis : {0, 1}) batch_strides[axis] = tensor.batch.axes[axis].stride;
  }

  HOST_DEVICE explicit operator bool() const { return data; }

  template <class T>
  HOST_DEVICE T* example(uint32_t number) const {
    return static_cast<T*>(data) +
           (number % by_fastest * batch_strides[0] + number / by_fastest * batch_strides[1]);
  }
};

}  // namespace jax_prune::cuda
