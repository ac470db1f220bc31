#include "lane.hpp"

#include <algorithm>
#include <climits>
#include <cstring>

#include "../clock.hpp"
#include "team.hpp"

namespace crosslane {

namespace {

// A group reads every weight once, so larger is better until its activations leave L2.
constexpr int kGroupTokens = 256;
// Under this many tokens for each thread, a team is faster.
constexpr int kSmallestGroup = 64;
// A team grows beyond a query's by one thread for this many rows.
constexpr int kRowsPerSeat = 8;
// The weights that a core can keep: the L2 of a Xeon with AMX.
constexpr size_t kCachedBytes = 2 << 20;

constexpr size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }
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

void Lane::finish(Slot result, Rows rows, int width, size_t arena_row_bytes) {
  result_ = result, result_rows_ = rows, result_width_ = width;
  int head_width = 0, panels = INT_MAX;
  for (const Entry& entry : steps_) {
    if (auto* linear = std::get_if<LinearStep>(&entry.step); linear && entry.rows == Rows::tokens) {
      panels = std::min(panels, linear->out.width / kernels_.panel_width);
    }
    if (auto* attention = std::get_if<AttentionStep>(&entry.step)) {
      head_width = std::max(head_width, attention->out.width / attention->heads);
    }
  }
  // The fewest threads that get through the narrowest Linear as soon as all would. More would gain
  // little on the wider ones, and slow the rest wherever two share a core.
  if (panels != INT_MAX) query_seats_ = ceil_div(panels, ceil_div(panels, pool_->size()));
  // No matrix has more columns than a row of the arena has bytes.
  scratch_bytes_ = round_up(kernels_.scratch_bytes(max_length_, arena_row_bytes, head_width), 4096);
  arena_bytes_ = round_up(std::max(max_length_, kGroupTokens), kBand) * arena_row_bytes;
  scratch_ = working_.take(pool_->size() * scratch_bytes_);
  arenas_ = working_.take(pool_->size() * arena_bytes_);
  drill_ = make_drill();
}

std::shared_ptr<const Drill> Lane::make_drill() const {
  Drill drill{{}, kernels_.exercise};
  const Group group{};
  size_t bytes = 0;
  for (int seat = 0; seat < query_seats_; ++seat) {
    auto& weights = drill.weights.emplace_back();
    for (const Entry& entry : steps_) {
      if (auto* linear = std::get_if<LinearStep>(&entry.step)) {
        weights.push_back(
            kernels_.linear_weights(*linear, {group, kBand, seat, query_seats_, nullptr}));
        bytes += weights.back().end - weights.back().begin;
      }
    }
  }
  const bool fits = bytes > 0 && bytes <= query_seats_ * kCachedBytes;
  return fits ? std::make_shared<Drill>(std::move(drill)) : nullptr;
}

size_t Lane::result_rows(const Batch& batch) const {
  return count(result_rows_, batch.offsets, batch.sequences);
}

// A batch that goes to a team has under `max_length` or under a group's tokens for each thread, and
// so fits in the arenas.
double Lane::run(const Batch& batch, float* out) {
  const auto turn = pool_->take_turn();
  const double started = now();
  int longest = 0;
  for (int i = 0; i < batch.sequences; ++i) {
    longest = std::max(longest, batch.offsets[i + 1] - batch.offsets[i]);
  }
  const int per_thread = batch.offsets[batch.sequences] / pool_->size();
  if (per_thread >= std::max(longest, kSmallestGroup)) {
    run_in_groups(batch, out);
  } else {
    run_as_team(batch, out);
  }
  return started;
}

Group Lane::group_of(const Batch& batch, int begin, int end, std::byte* arena) const {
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

void Lane::run_as_team(const Batch& batch, float* out) {
  const Group group = group_of(batch, 0, batch.sequences, arenas_);
  const int seats = std::clamp<int>(group.capacity / kRowsPerSeat, query_seats_, pool_->size());
  Team team(seats);
  pool_->run(seats, [&](int seat) {
    kernels_.enter();
    // A query is bound by reading weights, so a thread that waits fetches its next ones into L2.
    Bytes ahead{};
    auto prefetch = [&] {
      if (ahead.begin >= ahead.end) return false;
      for (int i = 0; i < 16; ++i, ahead.begin += kLine) __builtin_prefetch(ahead.begin, 0, 2);
      return true;
    };
    for (size_t i = 0; i < steps_.size(); ++i) {
      if (i == 0 || std::holds_alternative<LinearStep>(steps_[i].step)) {
        ahead = next_weights(i + 1, group, seat, seats);
      }
      team.step(
          i, seat, [&](int part) { run_step(steps_[i], group, part, seats, seat); }, prefetch);
    }
    kernels_.leave();
  });
  copy_result(group, out);
}

// What a part will read in the first Linear from step `first` on.
Bytes Lane::next_weights(size_t first, const Group& group, int part, int parts) const {
  for (size_t i = first; i < steps_.size(); ++i) {
    if (auto* linear = std::get_if<LinearStep>(&steps_[i].step)) {
      const int rows = count(steps_[i].rows, group.offsets, group.sequences);
      return kernels_.linear_weights(*linear, {group, rows, part, parts, nullptr});
    }
  }
  return {};
}

void Lane::run_in_groups(const Batch& batch, float* out) {
  const std::vector<Sequences> groups = cut_into_groups(batch);
  std::atomic<size_t> next = 0;
  pool_->run(pool_->size(), [&](int seat) {
    kernels_.enter();
    for (size_t i = next++; i < groups.size(); i = next++) {
      const auto [begin, end] = groups[i];
      const Group group = group_of(batch, begin, end, arenas_ + seat * arena_bytes_);
      for (const Entry& entry : steps_) run_step(entry, group, 0, 1, seat);
      copy_result(group, out + count(result_rows_, batch.offsets, begin) * result_width_);
    }
    kernels_.leave();
  });
}

// Groups shrink towards the end, and the largest go first, so that the threads finish together.
std::vector<Lane::Sequences> Lane::cut_into_groups(const Batch& batch) const {
  const int32_t* offsets = batch.offsets;
  std::vector<Sequences> groups;
  for (int begin = 0, end; begin < batch.sequences; begin = end) {
    const int left = offsets[batch.sequences] - offsets[begin];
    const int limit = std::clamp(left / pool_->size(), kSmallestGroup, kGroupTokens);
    for (end = begin + 1; end < batch.sequences && offsets[end + 1] - offsets[begin] <= limit;)
      ++end;
    groups.push_back({begin, end});
  }
  auto tokens = [&](Sequences group) { return offsets[group.end] - offsets[group.begin]; };
  std::sort(groups.begin(), groups.end(), [&](auto a, auto b) { return tokens(a) > tokens(b); });
  return groups;
}

void Lane::run_step(const Entry& entry, const Group& group, int part, int parts, int seat) const {
  const Task task{group, count(entry.rows, group.offsets, group.sequences), part, parts,
                  scratch_ + seat * scratch_bytes_};
  std::visit([&](const auto& step) { call(kernels_, step, task); }, entry.step);
}

void Lane::copy_result(const Group& group, float* out) const {
  const std::byte* from = group.arena + result_.offset * group.capacity;
  for (size_t row = 0, rows = count(result_rows_, group.offsets, group.sequences); row < rows;
       ++row) {
    std::memcpy(out + row * result_width_, from + row * result_.lines * kLine,
                result_width_ * sizeof(float));
  }
}

}  // namespace crosslane
