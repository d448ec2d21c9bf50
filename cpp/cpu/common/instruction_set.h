#pragma once

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace jax_prune::cpu {

// Vector code is compiled once for each of these. The baseline is SSE2 or Neon.
enum class InstructionSet { kBaseline, kAvx2, kAvx512 };

inline constexpr const char* kInstructionSetNames[] = {"baseline", "avx2", "avx512"};

// The widest that the processor has, and that JAX_PRUNE_MAX_ISA allows.
inline InstructionSet choose_instruction_set() {
  int widest = 0;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) widest = 1;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    widest = 2;
  }
#endif
  const char* limit = std::getenv("JAX_PRUNE_MAX_ISA");
  if (!limit) return static_cast<InstructionSet>(widest);
  for (int set = 0; const std::string name : kInstructionSetNames) {
    if (name == limit) return static_cast<InstructionSet>(set < widest ? set : widest);
    ++set;
  }
  throw std::invalid_argument("JAX_PRUNE_MAX_ISA must be baseline, avx2 or avx512");
}

inline InstructionSet instruction_set() {
  static const InstructionSet chosen = choose_instruction_set();
  return chosen;
}

// Calls `visit` with the chosen set as a constant.
template <class Visitor>
auto for_instruction_set(Visitor visit) {
  using enum InstructionSet;
#ifdef __x86_64__
  if (instruction_set() == kAvx512) return visit(std::integral_constant<InstructionSet, kAvx512>());
  if (instruction_set() == kAvx2) return visit(std::integral_constant<InstructionSet, kAvx2>());
#endif
  return visit(std::integral_constant<InstructionSet, kBaseline>());
}

}  // namespace jax_prune::cpu
