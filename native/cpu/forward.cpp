#include "forward.hpp"

#include <algorithm>
#include <cstring>

namespace crosslane {

namespace {

// A group reads every weight once, so larger is better until its activations leave L2.
constexpr int kGroupTokens = 256;

constexpr size_t round_up(size_t a, size_t b) { return ceil_div(a, b) * b; }

int count(Rows rows, const int32_t* offsets, int sequences) {
  return rows == Rows::tokens ? offsets[sequences] - offsets[0] : sequences;
}

void call(const Kernels& k, const EmbedStep& step, const Task& task) { k.embed(step, task); }
void call(const Kernels& k, const InputStep& step, const Task& task) { k.input(step, task); }
void call(const Kernels& k, const NormStep& step, const Task& task) { k.norm(step, task); }
void call(const Kernels& k, const ConvertStep& step, const Task& task) { k.convert(step, task); }
void call(const Kernels& k, const LinearStep& step, const Task& task) { k.linear(step, task); }
void call(const Kernels& k, const AttentionStep& step, const Task& task) {
  k.attention(step, task);
}
void call(const Kernels& k, const PoolStep& step, const Task& task) { k.pool(step, task); }

}  // namespace

std::vector<Sequences> cut_into_groups(const Batch& batch, int threads) {
  const int32_t* offsets = batch.offsets;
  std::vector<Sequences> groups;
  for (int begin = 0, end; begin < batch.sequences; begin = end) {
    const int left = offsets[batch.sequences] - offsets[begin];
    const int limit = std::clamp(left / threads, kSmallestGroup, kGroupTokens);
    for (end = begin + 1; end < batch.sequences && offsets[end + 1] - offsets[begin] <= limit;)
      ++end;
    groups.push_back({begin, end});
  }
  auto tokens = [&](Sequences group) { return offsets[group.end] - offsets[group.begin]; };
  std::sort(groups.begin(), groups.end(), [&](auto a, auto b) { return tokens(a) > tokens(b); });
  return groups;
}

void Forward::finish(Slot result, Rows rows, int width, size_t arena_row_bytes) {
  result_ = result, result_rows_ = rows, result_width_ = width;
  int head_width = 0;
  for (const Entry& entry : steps_) {
    if (auto* attention = std::get_if<AttentionStep>(&entry.step)) {
      head_width = std::max(head_width, attention->out.width / attention->heads);
    }
  }
  // No matrix has more columns than a row of the arena has bytes.
  scratch_bytes_ = round_up(kernels_.scratch_bytes(max_length_, arena_row_bytes, head_width), 4096);
  arena_bytes_ = round_up(std::max(max_length_, kGroupTokens), kBand) * arena_row_bytes;
}

size_t Forward::result_rows(const Batch& batch) const {
  return count(result_rows_, batch.offsets, batch.sequences);
}

std::vector<Seat> Forward::make_seats(int count, Memory& memory) const {
  std::byte* scratch = memory.take(count * scratch_bytes_);
  std::byte* arenas = memory.take(count * arena_bytes_);
  std::vector<Seat> seats;
  for (int i = 0; i < count; ++i) {
    seats.push_back({arenas + i * arena_bytes_, scratch + i * scratch_bytes_});
  }
  return seats;
}

Group Forward::group_of(const Batch& batch, Sequences sequences, std::byte* arena) const {
  const auto [begin, end] = sequences;
  const int first = batch.offsets[begin];
  const auto* input = std::get_if<InputStep>(&steps_[0].step);
  const size_t rows_before = count(steps_[0].rows, batch.offsets, begin);
  return {{batch.tokens[0] + first, batch.tokens[1] + first, batch.tokens[2] + first},
          batch.offsets + begin,
          input ? batch.input + rows_before * input->width : nullptr,
          end - begin,
          batch.pool_from,
          arena,
          round_up(batch.offsets[end] - first, kBand)};
}

void Forward::run_step(const Entry& entry, const Group& group, int part, int parts,
                       const Seat& seat) const {
  const Task task{group,        count(entry.rows, group.offsets, group.sequences),
                  part,         parts,
                  seat.scratch, seat.stop};
  std::visit([&](const auto& step) { call(kernels_, step, task); }, entry.step);
}

Bytes Forward::next_weights(size_t first, const Group& group, int part, int parts) const {
  for (size_t i = first; i < steps_.size(); ++i) {
    if (auto* linear = std::get_if<LinearStep>(&steps_[i].step)) {
      const int rows = count(steps_[i].rows, group.offsets, group.sequences);
      return kernels_.linear_weights(*linear, {group, rows, part, parts, nullptr});
    }
  }
  return {};
}

void Forward::copy_result(const Group& group, float* out, const Stop* stop) const {
  const std::byte* from = group.arena + result_.offset * group.capacity;
  const size_t rows = count(result_rows_, group.offsets, group.sequences);
  for (size_t row = 0; row < rows; ++row) {
    kernels_.give_way(stop);
    std::memcpy(out + row * result_width_, from + row * result_.lines * kLine,
                result_width_ * sizeof(float));
  }
}

void Forward::run_group(const Batch& batch, Sequences sequences, const Seat& seat,
                        float* out) const {
  const Group group = group_of(batch, sequences, seat.arena);
  kernels_.enter();
  for (const Entry& entry : steps_) run_step(entry, group, 0, 1, seat);
  const size_t rows_before = count(result_rows_, batch.offsets, sequences.begin);
  copy_result(group, out + rows_before * result_width_, seat.stop);
  kernels_.leave();
}

}  // namespace crosslane
