#include "forward.hpp"

#include <algorithm>
#include <cstring>

namespace crosslane {

namespace {

// A group reads every weight once, so larger is better until its activations leave L2.
constexpr int kGroupTokens = 256;
// After a longer sequence a thread gives its memory back. Or each in turn would come to hold
// enough for the longest, which can be gigabytes.
constexpr size_t kMostTokensKept = 2048;

constexpr size_t round_up(size_t a, size_t b) { return ceil_div(a, b) * b; }

// Of a Batch or a Group.
size_t count(Height rows, const auto& all) {
  if (rows.of == Rows::picks) return all.paging.pick_count;
  if (rows.of == Rows::tokens) return all.offsets[all.sequences] - all.offsets[0];
  return size_t(all.sequences) * rows.each;
}

size_t count_before(Height rows, const Batch& batch, int sequence) {
  return rows.of == Rows::tokens ? batch.offsets[sequence] : size_t(sequence) * rows.each;
}

std::vector<Sequences> cut_evenly(size_t sequences, size_t count) {
  std::vector<Sequences> groups;
  for (size_t i = 0; i < count; ++i) {
    groups.push_back({int(sequences * i / count), int(sequences * (i + 1) / count)});
  }
  return groups;
}

void call(const Kernels& k, const EmbedStep& step, const Task& task) { k.embed(step, task); }
void call(const Kernels& k, const InputStep& step, const Task& task) { k.input(step, task); }
void call(const Kernels& k, const NormStep& step, const Task& task) { k.norm(step, task); }
void call(const Kernels& k, const ConvertStep& step, const Task& task) { k.convert(step, task); }
void call(const Kernels& k, const LinearStep& step, const Task& task) {
  (step.weight.format == Format::dense ? k.linear : k.quantized_linear)(step, task);
}
void call(const Kernels& k, const LookupStep& step, const Task& task) { k.lookup(step, task); }
void call(const Kernels& k, const RopeStep& step, const Task& task) { k.rope(step, task); }
void call(const Kernels& k, const RememberStep& step, const Task& task) { k.remember(step, task); }
void call(const Kernels& k, const PagedStep& step, const Task& task) {
  k.paged_attention(step, task);
}
void call(const Kernels& k, const PickStep& step, const Task& task) { k.pick(step, task); }
void call(const Kernels& k, const AttentionStep& step, const Task& task) {
  k.attention(step, task);
}
void call(const Kernels& k, const PoolStep& step, const Task& task) { k.pool(step, task); }
void call(const Kernels& k, const FeedStep& step, const Task& task) { k.items->feed(step, task); }
void call(const Kernels& k, const ConvStep& step, const Task& task) { k.items->conv(step, task); }
void call(const Kernels& k, const DepthwiseStep& step, const Task& task) {
  k.items->depthwise(step, task);
}
void call(const Kernels& k, const WindowPoolStep& step, const Task& task) {
  k.items->window_pool(step, task);
}
void call(const Kernels& k, const ScaleStep& step, const Task& task) { k.items->scale(step, task); }
void call(const Kernels& k, const SoftmaxStep& step, const Task& task) {
  k.items->softmax(step, task);
}
void call(const Kernels& k, const JoinStep& step, const Task& task) { k.items->join(step, task); }
void call(const Kernels& k, const PatchesStep& step, const Task& task) {
  k.items->patches(step, task);
}

}  // namespace

const LinearStep* as_multiply(const Step& step) {
  if (auto* conv = std::get_if<ConvStep>(&step)) return conv;
  return std::get_if<LinearStep>(&step);
}

int Forward::group_tokens() const { return std::max(items_.group_tokens, kGroupTokens); }

std::vector<Sequences> Forward::cut_into_groups(const Batch& batch, int threads) const {
  if (item_bytes()) {
    const size_t items = batch.sequences,
                 most = group_tokens() / std::min(max_length_, group_tokens());
    const size_t worthwhile = std::min(items, ceil_div(items * max_length_, kSmallestGroup));
    return cut_evenly(items, std::min(round_up(ceil_div(items, most), threads), worthwhile));
  }
  const int32_t* offsets = batch.offsets;
  std::vector<Sequences> groups;
  for (int begin = 0, end; begin < batch.sequences; begin = end) {
    const int left = offsets[batch.sequences] - offsets[begin];
    const int limit = std::clamp(left / threads, kSmallestGroup, group_tokens());
    for (end = begin + 1; end < batch.sequences && offsets[end + 1] - offsets[begin] <= limit;)
      ++end;
    groups.push_back({begin, end});
  }
  auto tokens = [&](Sequences group) { return offsets[group.end] - offsets[group.begin]; };
  std::sort(groups.begin(), groups.end(), [&](auto a, auto b) { return tokens(a) > tokens(b); });
  return groups;
}

void Forward::finish(Slot result, Height rows, int width, size_t arena_row_bytes) {
  result_ = result, result_rows_ = rows, result_width_ = width;
  // No matrix of a text has more columns than a row of the arena has bytes.
  Extents most{max_length_, item_bytes() ? items_.widest : int(arena_row_bytes), 0, 0, 0};
  size_t for_convs = 0;
  auto raise = [](int& extent, int to) { extent = std::max(extent, to); };
  for (const auto& [rows, any] : steps_) {
    if (auto* step = std::get_if<AttentionStep>(&any)) {
      raise(most.head_width, step->out.width / step->heads);
    } else if (auto* step = std::get_if<PagedStep>(&any)) {
      raise(most.paged_head_width, step->out.width / step->heads);
    } else if (auto* step = std::get_if<LinearStep>(&any)) {
      if (step->weight.format != Format::dense) raise(most.quantized_depth, step->weight.depth);
    } else if (auto* step = std::get_if<ConvStep>(&any)) {
      for_convs = std::max(for_convs, kernels_.items->conv_scratch(*step));
    }
  }
  scratch_bytes_ = round_up(std::max(kernels_.scratch_bytes(most), for_convs), 4096);
  const int tokens = is_paged() ? step_tokens_ : std::max(max_length_, group_tokens());
  arena_bytes_ = alone_offset_ = round_up(tokens, kBand) * arena_row_bytes;
  if (items_.steps_alone) arena_bytes_ += round_up(max_length_, kBand) * arena_row_bytes;
}

size_t Forward::result_rows(const Batch& batch) const { return count(result_rows_, batch); }

std::vector<Seat> Forward::make_seats(int count, Memory& memory) const {
  std::byte* scratch = memory.take(count * scratch_bytes_);
  std::byte* arenas = memory.take(count * arena_bytes_ + kLine);  // a gather reads past its end
  std::vector<Seat> seats;
  for (int i = 0; i < count; ++i) {
    seats.push_back({arenas + i * arena_bytes_, scratch + i * scratch_bytes_});
  }
  return seats;
}

Group Forward::group_of(const Batch& batch, Sequences sequences, std::byte* arena,
                        float* out) const {
  const auto [begin, end] = sequences;
  const int first = batch.offsets[begin];
  const auto* input = std::get_if<InputStep>(&steps_[0].step);
  const size_t rows_before = count_before(steps_[0].rows, batch, begin);
  return {{batch.tokens[0] + first, batch.tokens[1] + first, batch.tokens[2] + first},
          batch.offsets + begin,
          input ? batch.input + rows_before * input->width : nullptr,
          end - begin,
          batch.pool_from,
          arena,
          round_up(std::max(batch.offsets[end] - first, batch.paging.pick_count), kBand),
          batch.paging,
          reinterpret_cast<std::byte*>(out),
          batch.items + begin * item_bytes()};
}

Task Forward::task_of(const Entry& entry, const Group& group, int part, int parts,
                      const Seat& seat) {
  return {group, int(count(entry.rows, group)), part, parts, seat.scratch, seat.stop};
}

void Forward::run(const Entry& entry, const Task& task) const {
  std::visit([&](const auto& step) { call(kernels_, step, task); }, entry.step);
}

void Forward::run_whole(const Entry& entry, const Group& group, const Seat& seat) const {
  run(entry, task_of(entry, group, 0, 1, seat));
}

void Forward::copy_result(const Group& group, float* out, const Stop* stop) const {
  if (result_.outside) return;
  const std::byte* from = group.arena + result_.offset * group.capacity;
  const size_t rows = count(result_rows_, group);
  for (size_t row = 0; row < rows; ++row) {
    kernels_.give_way(stop);
    std::memcpy(out + row * result_width_, from + row * result_.lines * kLine,
                result_width_ * sizeof(float));
  }
}

void Forward::run_alone(const Batch& batch, int sequence, const Group& group, int index,
                        const Seat& seat) const {
  const Group item = group_of(batch, {sequence, sequence + 1}, seat.arena + alone_offset_, nullptr);
  for (int i = 0; i < items_.steps_alone; ++i) run_whole(steps_[i], item, seat);
  for (const auto& [slot, rows] : items_.carried) {
    const Task task{group, int(count(rows, item)), 0, 1, seat.scratch, seat.stop};
    kernels_.items->carry(slot, item, index, task);
  }
}

void Forward::run_group(const Batch& batch, Sequences sequences, const Seat& seat,
                        float* out) const {
  const Group group = group_of(batch, sequences, seat.arena, out);
  kernels_.enter();
  const size_t first = group.sequences > 1 ? items_.steps_alone : 0;
  for (int i = 0; first && i < group.sequences; ++i) {
    run_alone(batch, sequences.begin + i, group, i, seat);
  }
  for (size_t i = first; i < steps_.size(); ++i) run_whole(steps_[i], group, seat);
  const size_t rows_before = count_before(result_rows_, batch, sequences.begin);
  copy_result(group, out + rows_before * result_width_, seat.stop);
  kernels_.leave();
  if (group.capacity > kMostTokensKept) {
    discard(seat.arena, arena_bytes_), discard(seat.scratch, scratch_bytes_);
  }
}

}  // namespace crosslane
