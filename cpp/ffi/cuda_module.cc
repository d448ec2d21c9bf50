#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include "cuda/attention/sparse_attention.h"
#include "cuda/scores/qk_scores.h"
#include "cuda/scores/token_scores.h"
#include "cuda/select/select.h"
#include "ffi/cuda_handlers.h"

namespace jax_prune {
namespace {

namespace nb = nanobind;

template <auto kFunction>
nb::capsule capsule() {
  return nb::capsule(reinterpret_cast<void*>(
      &handler<kFunction, ffi::PlatformStream<cudaStream_t>, ffi::Traits::kCmdBufferCompatible>));
}

nb::dict handlers() {
  using namespace cuda_handlers;
  nb::dict all;
  all["kthvalue"] = capsule<kthvalue>();
  all["top_k"] = capsule<top_k>();
  all["take_rows"] = capsule<take_rows>();
  all["place_rows"] = capsule<place_rows>();
  all["prune_tokens"] = capsule<prune_tokens>();
  all["match_tokens"] = capsule<match_tokens>();
  all["assign_tokens"] = capsule<assign_tokens>();
  all["mean_tokens"] = capsule<mean_tokens>();
  all["pack"] = capsule<pack>();
  all["unpack"] = capsule<unpack>();
  all["rebuild_padding"] = capsule<rebuild_padding>();
  all["rebuild_by_offsets"] = capsule<rebuild_by_offsets>();
  all["token_scores"] = capsule<token_scores>();
  all["token_scores_from_qk"] = capsule<token_scores_from_qk>();
  all["token_scores_from_qk_grad"] = capsule<token_scores_from_qk_grad>();
  all["sparse_attention"] = capsule<sparse_attention>();
  all["sparse_attention_weights"] = capsule<sparse_attention_weights>();
  all["sparse_attention_weights_grad"] = capsule<sparse_attention_weights_grad>();
  all["sparse_attention_grad"] = capsule<sparse_attention_grad>();
  all["rank_offsets"] = capsule<rank_offsets>();
  all["rank_attention"] = capsule<rank_attention>();
  all["rank_attention_grad"] = capsule<rank_attention_grad>();
  return all;
}

// Why this machine's GPUs cannot run the kernels. A machine without any may lower for another.
std::string device_problem() {
  int driver = 0, devices = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "";
  const cudaError_t status = cudaGetDeviceCount(&devices);
  if (status == cudaErrorNoDevice) return "";
  if (status != cudaSuccess) return cudaGetErrorString(status);
  for (int device = 0; device < devices; ++device) {
    int major = 0;
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
    if (major < 8) return "GPU " + std::to_string(device) + " is older than compute capability 8.0";
  }
  return "";
}

}  // namespace

NB_MODULE(_jax_prune_cuda, module) {
  module.def("handlers", handlers);
  module.def("device_problem", device_problem);
  module.def("select_scratch_bytes", cuda::select_scratch_bytes);
  module.def("attention_scratch_bytes", cuda::attention_scratch_bytes);
  module.def("qk_scores_scratch_bytes", cuda::qk_scores_scratch_bytes);
  module.def("token_scores_scratch_bytes", cuda::token_scores_scratch_bytes);
}

}  // namespace jax_prune
