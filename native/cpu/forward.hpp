// A forward pass: a list of steps with their weights. Once finished it never changes, so a model's
// online and offline lanes share one.
#pragma once

#include <variant>
#include <vector>

#include "item_steps.hpp"
#include "memory.hpp"

namespace crosslane {

using Step =
    std::variant<EmbedStep, LookupStep, InputStep, NormStep, ConvertStep, LinearStep, RopeStep,
                 AttentionStep, RememberStep, PagedStep, PoolStep, PickStep, FeedStep, ConvStep,
                 DepthwiseStep, WindowPoolStep, ScaleStep, SoftmaxStep, JoinStep, PatchesStep>;

// A Linear or a Conv, or else null.
const LinearStep* as_multiply(const Step& step);

// What a step, or the result, has a row for.
enum class Rows { tokens, sequences, picks };

// So many rows for each of those. An item is a sequence, with a row for each of its pixels.
struct Height {
  Height(Rows of = Rows::tokens, int each = 1) : of(of), each(each) {}

  Rows of;
  int each;
};

struct Carried {
  Slot slot;
  Height rows;
};

// How a Program that takes items goes through groups.
struct ItemPlan {
  size_t item_bytes;
  int widest;  // the most columns of any matrix
  int group_tokens;
  // Each item goes through so many steps alone, in an arena that stays in L2. Then what is still
  // live is carried to the group's, whose items share each reading of the larger weights.
  int steps_alone;
  std::vector<Carried> carried;
};

// It must be valid for the steps: backends/base.py checks that.
struct Batch {
  const int32_t* tokens[3];
  const int32_t* offsets;
  const float* input;
  int sequences;
  int pool_from;
  Paging paging;
  const std::byte* items = nullptr;
};

// When the work on a batch started and ended.
struct Worked {
  double started, ended;
  double deferred = 0;  // the seconds for which it waited while offline work had its turn
};

struct Sequences {
  int begin, end;
};

// What one thread works with.
struct Seat {
  std::byte *arena, *scratch;
  const Stop* stop = nullptr;
};

// Under this many tokens for each thread, a team is faster than groups.
constexpr int kSmallestGroup = 64;

constexpr size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }

class Forward {
 public:
  struct Entry {
    Height rows;
    Step step;
  };

  // `step_tokens` is the most in a step of a paged Program, and zero for any other.
  Forward(const Kernels& kernels, int max_length, int step_tokens)
      : kernels_(kernels), max_length_(max_length), step_tokens_(step_tokens) {}

  Memory& weights() { return weights_; }
  void add(Height rows, const Step& step) { steps_.push_back({rows, step}); }
  void take_items(const ItemPlan& plan) { items_ = plan; }
  // Name the result, which is plain f32 and `width` wide.
  void finish(Slot result, Height rows, int width, size_t arena_row_bytes);

  const Kernels& kernels() const { return kernels_; }
  const std::vector<Entry>& steps() const { return steps_; }
  bool is_paged() const { return step_tokens_; }
  size_t item_bytes() const { return items_.item_bytes; }  // zero if it takes tokens
  size_t result_rows(const Batch& batch) const;
  size_t result_width() const { return result_width_; }

  // Groups shrink towards the end, and the largest go first, so that the threads finish together.
  // Items all cost the same, so their groups are even, and as many for each thread.
  std::vector<Sequences> cut_into_groups(const Batch& batch, int threads) const;

  // Each arena holds any one group. They lie end to end, so that a team can use them all as one.
  std::vector<Seat> make_seats(int count, Memory& memory) const;

  // `out` is the whole batch's result, here and below.
  Group group_of(const Batch& batch, Sequences sequences, std::byte* arena, float* out) const;
  static Task task_of(const Entry& entry, const Group& group, int part, int parts,
                      const Seat& seat);
  void run(const Entry& entry, const Task& task) const;
  void copy_result(const Group& group, float* out, const Stop* stop = nullptr) const;

  // Take some sequences through every step on this thread.
  void run_group(const Batch& batch, Sequences sequences, const Seat& seat, float* out) const;

 private:
  int group_tokens() const;
  void run_alone(const Batch& batch, int sequence, const Group& group, int index,
                 const Seat& seat) const;
  void run_whole(const Entry& entry, const Group& group, const Seat& seat) const;

  const Kernels& kernels_;
  const int max_length_, step_tokens_;
  Memory weights_;
  std::vector<Entry> steps_;
  ItemPlan items_{};

  Slot result_{};
  Height result_rows_;
  size_t result_width_ = 0;
  size_t arena_bytes_ = 0, scratch_bytes_ = 0;  // of each seat
  size_t alone_offset_ = 0;                     // in an arena, of the part for one item
};

}  // namespace crosslane
