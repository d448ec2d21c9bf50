// One custom call, as handlers see it: buffers and options by name.
#pragma once

#include <initializer_list>
#include <string_view>
#include <vector>

#include "common/tensor.h"
#include "xla/ffi/api/ffi.h"

namespace jax_prune {

namespace ffi = xla::ffi;

// What a handler asks of one of a buffer's own axes.
struct Size {
  static constexpr int64_t kAny = -1;

  int64_t value = kAny;
  bool may_broadcast = false;

  Size() = default;
  Size(int64_t value) : value(value) {}
  static Size or_one(int64_t value) {
    Size size(value);
    size.may_broadcast = true;
    return size;
  }
};

// What a handler asks of a buffer's elements: nothing, or a type.
struct Element {
  DType dtype = DType::kNone;
  int itemsize = 0;

  static Element any() { return {}; }
  static Element boolean() { return {DType::kBool, 1}; }
  static Element int32() { return {DType::kSigned, 4}; }
  static Element of(const Tensor& like) { return {like.dtype, like.itemsize}; }
  static Element sum_of(const Tensor& terms) {
    return terms.dtype == DType::kF64 ? of(terms) : Element{DType::kF32, 4};
  }
};

// Every buffer begins with the batch axes. One that is smaller there is shared by the examples.
class Call {
 public:
  using Sizes = std::initializer_list<Size>;

  Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes);

  int64_t examples() const;

  // How many examples have their rows side by side in buffer `name`.
  int64_t interleaved(std::string_view name) const;

  // Checks and describes a buffer. Own axes beyond `sizes` are folded into the last of them.
  Tensor tensor(std::string_view name, Element element, Sizes sizes) const;

  Tensor optional(std::string_view name, Element element, Sizes sizes) const {
    return attributes_.contains(name) ? tensor(name, element, sizes) : Tensor{};
  }

  // The groups of examples that share result `name`.
  Groups groups(std::string_view name) const;

  Scratch scratch() const;

  template <class T>
  T option(std::string_view name) const {
    return value_of(attributes_.get<T>(name));
  }

 private:
  struct Buffer {
    ffi::AnyBuffer buffer;
    size_t inner_ndim;
  };

  template <class T>
  static T value_of(ffi::ErrorOr<T> result) {
    if (result.has_error()) throw std::invalid_argument(result.error().message());
    return result.value();
  }

  ffi::AnyBuffer at(size_t position) const;
  Buffer find(std::string_view name) const;

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary attributes_;
  std::vector<int64_t> batch_;
};

inline bool wants_full_precision(const Call& call) {
  return call.option<std::string_view>("precision") == "HIGHEST";
}

// The gradient of a matrix, if it is wanted.
inline Tensor optional_like(const Call& call, const char* name, const Tensor& like) {
  return call.optional(name, Element::of(like), {like.size[0], like.size[1]});
}

// The XLA handler for `void kFunction(const Call&, Context)`. `Key` names that context to XLA.
template <auto kFunction, class Key, ffi::Traits... kTraits>
XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  const auto run = [](typename ffi::CtxDecoding<Key>::Type context, ffi::RemainingArgs operands,
                      ffi::RemainingRets results, ffi::Dictionary attributes) {
    try {
      kFunction(Call(operands, results, attributes), context);
      return ffi::Error::Success();
    } catch (const std::invalid_argument& error) {
      return ffi::Error::InvalidArgument(error.what());
    } catch (const std::exception& error) {
      return ffi::Error::Internal(error.what());
    }
  };
  static auto* bound = ffi::Ffi::Bind()
                           .Ctx<Key>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs()
                           .To(run, {kTraits...})
                           .release();
  return bound->Call(frame);
}

}  // namespace jax_prune
