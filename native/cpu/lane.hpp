// A lane: a list of steps with their weights and arena, and the two ways to run a batch through it.
//
// A small batch is run by a team, which splits every step, for latency. A large one is cut into
// groups of whole sequences that each go through all the steps on one thread, with no waiting, and
// with their activations in that thread's cache.
#pragma once

#include <memory>
#include <variant>
#include <vector>

#include "memory.hpp"
#include "steps.hpp"
#include "thread_pool.hpp"

namespace crosslane {

using Step =
    std::variant<EmbedStep, InputStep, NormStep, ConvertStep, LinearStep, AttentionStep, PoolStep>;

// What a step, or the result, has a row for.
enum class Rows { tokens, sequences };

struct Batch {
  const int32_t* tokens[3];
  const int32_t* offsets;
  const float* input;
  int sequences;
  int pool_from;
};

class Lane {
 public:
  Lane(const Kernels& kernels, std::shared_ptr<ThreadPool> pool, int max_length)
      : kernels_(kernels), pool_(std::move(pool)), max_length_(max_length) {}

  const Kernels& kernels() const { return kernels_; }
  Memory& weights() { return weights_; }

  void add(Rows rows, const Step& step) { steps_.push_back({rows, step}); }

  // Name the result, which is plain f32 and `width` wide, and set all the working memory aside.
  void finish(Slot result, Rows rows, int width, size_t arena_row_bytes);

  size_t result_rows(const Batch& batch) const;
  size_t result_width() const { return result_width_; }

  // The batch must be valid for the steps: backends/base.py checks that. Callers take turns.
  // Returns when this one's began.
  double run(const Batch& batch, float* out);

  // Keep a query's team ready for so long, if its caches can hold the weights.
  void stand_by(double seconds) {
    if (drill_) pool_->stand_by(seconds, drill_);
  }

 private:
  struct Entry {
    Rows rows;
    Step step;
  };
  struct Sequences {
    int begin, end;
  };

  std::shared_ptr<const Drill> make_drill() const;
  Group group_of(const Batch& batch, int begin, int end, std::byte* arena) const;
  void run_as_team(const Batch& batch, float* out);
  Bytes next_weights(size_t first, const Group& group, int part, int parts) const;
  void run_in_groups(const Batch& batch, float* out);
  std::vector<Sequences> cut_into_groups(const Batch& batch) const;
  void run_step(const Entry& entry, const Group& group, int part, int parts, int seat) const;
  void copy_result(const Group& group, float* out) const;

  const Kernels& kernels_;
  const std::shared_ptr<ThreadPool> pool_;
  const int max_length_;
  Memory weights_, working_;
  std::vector<Entry> steps_;

  int query_seats_ = 1;
  std::shared_ptr<const Drill> drill_;

  Slot result_{};
  Rows result_rows_{};
  size_t result_width_ = 0;

  // Each seat has a stretch of both. A team uses all the arenas as one.
  std::byte *arenas_ = nullptr, *scratch_ = nullptr;
  size_t arena_bytes_ = 0, scratch_bytes_ = 0;
};

}  // namespace crosslane
