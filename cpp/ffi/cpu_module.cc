#include <nanobind/nanobind.h>

#include "cpu/common/instruction_set.h"
#include "cpu/select/select.h"
#include "ffi/selection.h"

namespace jax_prune {
namespace {

namespace nb = nanobind;

template <auto kRead>
void select(const Call& call, ffi::ThreadPool pool) {
  const auto schedule = [&](std::function<void()> task) { pool.Schedule(std::move(task)); };
  cpu::select(kRead(call), {std::max<int64_t>(pool.num_threads(), 1), schedule});
}

template <auto kFunction>
nb::capsule capsule() {
  return nb::capsule(reinterpret_cast<void*>(&handler<kFunction, ffi::ThreadPool>));
}

nb::dict handlers() {
  nb::dict all;
  all["kthvalue"] = capsule<select<read_kthvalue>>();
  all["top_k"] = capsule<select<read_top_k>>();
  return all;
}

}  // namespace

NB_MODULE(_jax_prune_cpu, module) {
  module.def("handlers", handlers);
  module.attr("instruction_set") =
      cpu::kInstructionSetNames[static_cast<int>(cpu::instruction_set())];
  // The buffers depend on the number of threads and on the data, so they come from the heap.
  module.def("select_scratch_bytes", [](nb::args) { return 0; });
}

}  // namespace jax_prune
