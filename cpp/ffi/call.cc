#include "ffi/call.h"

#include <functional>
#include <numeric>

namespace jax_prune {
namespace {

DType dtype_of(ffi::DataType type) {
  using enum ffi::DataType;
  switch (type) {
    case PRED:
      return DType::kBool;
    case S8:
    case S16:
    case S32:
    case S64:
      return DType::kSigned;
    case U8:
    case U16:
    case U32:
    case U64:
      return DType::kUnsigned;
    case F16:
      return DType::kF16;
    case BF16:
      return DType::kBF16;
    case F32:
      return DType::kF32;
    case F64:
      return DType::kF64;
    default:
      return DType::kOther;
  }
}

template <class Iterator>
int64_t product(Iterator first, Iterator last) {
  return std::accumulate(first, last, int64_t{1}, std::multiplies<>());
}

}  // namespace

Call::Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
    : operands_(operands), results_(results), attributes_(attributes) {
  batch_.assign(option<int64_t>("batch_ndim"), 1);
  for (size_t position = 0; position < operands.size() + results.size(); ++position) {
    const auto dims = at(position).dimensions();
    require(dims.size() >= batch_.size(), "a buffer lacks the batch axes");
    for (size_t axis = 0; axis < batch_.size(); ++axis) {
      int64_t& size = batch_[axis];
      size = size == 0 || dims[axis] == 0 ? 0 : std::max(size, dims[axis]);
    }
  }
}

ffi::AnyBuffer Call::at(size_t position) const {
  if (position < operands_.size()) return value_of(operands_.get<ffi::AnyBuffer>(position));
  return *value_of(results_.get<ffi::AnyBuffer>(position - operands_.size()));
}

Call::Buffer Call::find(std::string_view name) const {
  const auto place = option<ffi::Span<const int64_t>>(name);
  require(place.size() == 2 && static_cast<size_t>(place[1]) <= batch_.size(),
          "a buffer's attribute must hold its position and its inner axes");
  return {at(place[0]), static_cast<size_t>(place[1])};
}

int64_t Call::examples() const { return product(batch_.begin(), batch_.end()); }

int64_t Call::interleaved(std::string_view name) const {
  return product(batch_.end() - find(name).inner_ndim, batch_.end());
}

Tensor Call::tensor(std::string_view name, Element element, Sizes sizes) const {
  const auto [buffer, inner_ndim] = find(name);
  const auto check = [&](bool condition, const char* what) {
    if (!condition) throw std::invalid_argument(std::string(name) + " has the wrong " + what);
  };
  Tensor tensor{buffer.untyped_data(), dtype_of(buffer.element_type())};
  tensor.itemsize = std::max<int>(ffi::ByteWidth(buffer.element_type()), 1);
  tensor.elements = buffer.element_count();
  check(!element.itemsize || (tensor.dtype == element.dtype && tensor.itemsize == element.itemsize),
        "dtype");

  const auto dims = buffer.dimensions();
  const size_t rank = sizes.size();
  check(rank > 0 || dims.size() == batch_.size(), "number of axes");
  for (size_t axis = batch_.size(); axis < dims.size(); ++axis) {
    tensor.size[std::min(axis - batch_.size(), rank - 1)] *= dims[axis];
  }
  for (size_t axis = 0; axis < rank; ++axis) {
    const Size wanted = sizes.begin()[axis];
    const int64_t size = tensor.size[axis];
    check(wanted.value == Size::kAny || size == wanted.value || (wanted.may_broadcast && size == 1),
          "shape");
  }

  // From the fastest axis in memory to the slowest.
  int64_t stride = 1;
  const auto add_own_axis = [&](size_t axis) {
    tensor.stride[axis] = tensor.size[axis] == 1 ? 0 : stride;
    stride *= tensor.size[axis];
  };
  const auto add_batch_axes = [&](size_t end, size_t count) {
    for (size_t axis = end; axis-- > end - count; stride *= dims[axis]) {
      tensor.batch.add_axis(batch_[axis], dims[axis] == batch_[axis] ? stride : 0);
    }
  };
  for (size_t axis = rank; axis-- > 1;) add_own_axis(axis);
  add_batch_axes(batch_.size(), inner_ndim);
  add_own_axis(0);
  add_batch_axes(batch_.size() - inner_ndim, batch_.size() - inner_ndim);
  return tensor;
}

Groups Call::groups(std::string_view name) const {
  const auto dims = find(name).buffer.dimensions();
  Groups groups;
  int64_t stride = 1;
  for (size_t axis = batch_.size(); axis-- > 0; stride *= batch_[axis]) {
    const bool is_shared = dims[axis] != batch_[axis];
    (is_shared ? groups.member_offset : groups.first).add_axis(batch_[axis], stride);
    (is_shared ? groups.members : groups.count) *= batch_[axis];
  }
  return groups;
}

Scratch Call::scratch() const {
  if (!attributes_.contains("scratch")) return {};
  const ffi::AnyBuffer buffer = find("scratch").buffer;
  return {static_cast<char*>(buffer.untyped_data()), static_cast<int64_t>(buffer.size_bytes())};
}

}  // namespace jax_prune
