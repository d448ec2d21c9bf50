#include <nanobind/nanobind.h>

#include "cpu/attention/sparse_attention.h"
#include "cpu/common/instruction_set.h"
#include "cpu/select/select.h"
#include "ffi/attention.h"
#include "ffi/selection.h"

namespace jax_prune {
namespace {

namespace nb = nanobind;

cpu::Workers workers_of(ffi::ThreadPool& pool) {
  return {std::max<int64_t>(pool.num_threads(), 1),
          [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }};
}

template <auto kRead>
void select(const Call& call, ffi::ThreadPool pool) {
  cpu::select(kRead(call), workers_of(pool));
}

void sparse_attention(const Call& call, ffi::ThreadPool pool) {
  const Attention a = read_attention(call);
  cpu::sparse_attention(a, read_attention_results(call, a), workers_of(pool));
}

void sparse_attention_weights(const Call& call, ffi::ThreadPool pool) {
  const Attention a = read_attention(call);
  cpu::sparse_attention_weights(a, read_attention_weights(call, a), workers_of(pool));
}

void sparse_attention_grad(const Call& call, ffi::ThreadPool pool) {
  const Attention a = read_attention(call);
  cpu::sparse_attention_grad(a, read_attention_results(call, a), read_attention_gradients(call, a),
                             workers_of(pool));
}

template <auto kFunction>
nb::capsule capsule() {
  return nb::capsule(reinterpret_cast<void*>(&handler<kFunction, ffi::ThreadPool>));
}

nb::dict handlers() {
  nb::dict all;
  all["kthvalue"] = capsule<select<read_kthvalue>>();
  all["top_k"] = capsule<select<read_top_k>>();
  all["sparse_attention"] = capsule<sparse_attention>();
  all["sparse_attention_weights"] = capsule<sparse_attention_weights>();
  all["sparse_attention_grad"] = capsule<sparse_attention_grad>();
  return all;
}

}  // namespace

NB_MODULE(_jax_prune_cpu, module) {
  module.def("handlers", handlers);
  module.attr("instruction_set") =
      cpu::kInstructionSetNames[static_cast<int>(cpu::instruction_set())];
  // The buffers depend on the number of threads and on the data, so they come from the heap.
  module.def("select_scratch_bytes", [](nb::args) { return 0; });
  module.def("attention_scratch_bytes", [](nb::args) { return 0; });
}

}  // namespace jax_prune
