#include <nanobind/nanobind.h>

#include "cpu/attention/sparse_attention.h"
#include "cpu/common/instruction_set.h"
#include "cpu/merge/merge_tokens.h"
#include "cpu/rank/rank_attention.h"
#include "cpu/rows/rows.h"
#include "cpu/scores/scores.h"
#include "cpu/select/select.h"
#include "ffi/attention.h"
#include "ffi/merging.h"
#include "ffi/ranking.h"
#include "ffi/rows.h"
#include "ffi/scores.h"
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

void take_rows(const Call& call, ffi::ThreadPool pool) {
  const RowCopy copy = read_row_copy(call);
  cpu::take_rows(copy, call.tensor("indices", Element::int32(), {copy.rows.size[0]}),
                 workers_of(pool));
}

void place_rows(const Call& call, ffi::ThreadPool pool) {
  const RowCopy copy = read_row_copy(call);
  cpu::place_rows(copy, read_placing(call, copy), workers_of(pool));
}

void pack(const Call& call, ffi::ThreadPool pool) {
  const RowCopy copy = read_row_copy(call);
  cpu::pack(copy, read_labelled_packing(call, copy), workers_of(pool));
}

void unpack(const Call& call, ffi::ThreadPool pool) {
  const RowCopy copy = read_row_copy(call);
  cpu::unpack(copy, read_packing(call, copy.rows), workers_of(pool));
}

void rebuild_padding(const Call& call, ffi::ThreadPool pool) {
  cpu::rebuild_padding(read_row_copy(call), read_rebuilding(call), workers_of(pool));
}

void match_tokens(const Call& call, ffi::ThreadPool pool) {
  cpu::match_tokens(read_match_task(call), workers_of(pool));
}

void assign_tokens(const Call& call, ffi::ThreadPool) {
  const Tensor assignment = read_assignment(call);
  const Merges merges = read_merges(call, assignment.size[0]);
  cpu::assign_tokens(read_matches(call, merges), merges, assignment);
}

void mean_tokens(const Call& call, ffi::ThreadPool pool) {
  const Means p = read_means(call);
  cpu::mean_tokens(read_merges(call, p.x.size[0]), p, workers_of(pool));
}

void token_scores(const Call& call, ffi::ThreadPool pool) {
  cpu::token_scores(read_token_scores(call), workers_of(pool));
}

void token_scores_from_qk(const Call& call, ffi::ThreadPool pool) {
  cpu::qk_scores(read_qk_scores(call), workers_of(pool));
}

void token_scores_from_qk_grad(const Call& call, ffi::ThreadPool pool) {
  const QkScores p = read_qk_operands(call);
  cpu::qk_scores_grad(p, read_qk_gradients(call, p.attention), workers_of(pool));
}

void rank_offsets(const Call& call, ffi::ThreadPool) { cpu::rank_offsets(read_rank_offsets(call)); }

void rank_attention(const Call& call, ffi::ThreadPool pool) {
  Tensor out;
  const RankAttention p = read_rank_attention(call, "out", out);
  cpu::rank_attention(p, out, workers_of(pool));
}

void rank_attention_grad(const Call& call, ffi::ThreadPool pool) {
  RankGradients g;
  const RankAttention p = read_rank_gradients(call, g);
  cpu::rank_attention_grad(p, g, workers_of(pool));
}

void sparse_attention(const Call& call, ffi::ThreadPool pool) {
  const Attention a = read_attention(call);
  cpu::sparse_attention(a, read_attention_results(call, a), workers_of(pool));
}

void sparse_attention_weights(const Call& call, ffi::ThreadPool pool) {
  const Attention a = read_attention(call);
  cpu::sparse_attention_weights(a, read_attention_weights(call, a), workers_of(pool));
}

void sparse_attention_weights_grad(const Call& call, ffi::ThreadPool pool) {
  const Attention a = read_attention(call);
  cpu::sparse_attention_weights_grad(a, read_attention_weights(call, a),
                                     read_attention_gradients(call, a), workers_of(pool));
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
  all["take_rows"] = capsule<take_rows>();
  all["place_rows"] = capsule<place_rows>();
  all["pack"] = capsule<pack>();
  all["unpack"] = capsule<unpack>();
  all["rebuild_padding"] = capsule<rebuild_padding>();
  all["match_tokens"] = capsule<match_tokens>();
  all["assign_tokens"] = capsule<assign_tokens>();
  all["mean_tokens"] = capsule<mean_tokens>();
  all["token_scores"] = capsule<token_scores>();
  all["token_scores_from_qk"] = capsule<token_scores_from_qk>();
  all["token_scores_from_qk_grad"] = capsule<token_scores_from_qk_grad>();
  all["rank_offsets"] = capsule<rank_offsets>();
  all["rank_attention"] = capsule<rank_attention>();
  all["rank_attention_grad"] = capsule<rank_attention_grad>();
  all["sparse_attention"] = capsule<sparse_attention>();
  all["sparse_attention_weights"] = capsule<sparse_attention_weights>();
  all["sparse_attention_weights_grad"] = capsule<sparse_attention_weights_grad>();
  all["sparse_attention_grad"] = capsule<sparse_attention_grad>();
  return all;
}

}  // namespace

NB_MODULE(_jax_prune_cpu, module) {
  module.def("handlers", handlers);
  module.attr("instruction_set") =
      cpu::kInstructionSetNames[static_cast<int>(cpu::instruction_set())];
}

}  // namespace jax_prune
