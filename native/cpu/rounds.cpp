#include "rounds.hpp"

#include <algorithm>
#include <array>

namespace crosslane {

namespace {

// Addresses this far apart compete for the same set of an L2 of 2 MiB and 16 ways.
constexpr size_t kWayBytes = 128 << 10;
constexpr size_t kGrain = 1024;  // bytes that are counted together

bool overlap(const Slot& a, const Slot& b) {
  return a.offset < b.offset + b.lines * kLine && b.offset < a.offset + a.lines * kLine;
}

// One sequence of one band.
Group query() {
  static constexpr int32_t offsets[] = {0, kBand};
  Group group{};
  group.offsets = offsets, group.sequences = 1, group.paging.pick_count = 1;
  return group;
}

}  // namespace

Rounds::Rounds(const Forward& forward, int seats) : forward_(forward), seats_(seats) {
  rounds_.resize(forward.steps().size());
  for (size_t step = 0; step < rounds_.size(); ++step) rounds_[step].step = step;
}

Rounds Rounds::for_queries(const Forward& forward, int seats) {
  Rounds made(forward, seats);
  made.rounds_.clear();
  for (size_t step = 0; step < forward.steps().size(); ++step) {
    const int head_runs = made.count_head_runs(step);
    made.rounds_.push_back({int(step), head_runs});
    if (head_runs) ++step;
  }
  made.spread_over_sets();
  return made;
}

// Zero, unless the heads can be shared out as evenly as the Linear's panels.
int Rounds::count_head_runs(size_t step) const {
  const auto& steps = forward_.steps();
  if (step + 1 == steps.size() || forward_.item_bytes()) return 0;
  const auto* linear = std::get_if<LinearStep>(&steps[step].step);
  const auto* attention = std::get_if<AttentionStep>(&steps[step + 1].step);
  if (!linear || !attention || attention->heads != attention->kv_heads) return 0;
  const bool makes_all =
      linear->out.offset == attention->qkv.offset && linear->weight.columns == attention->qkv.width;
  // One thread writes its heads' results while another still reads the Linear's inputs.
  const bool is_safe =
      !overlap(linear->x, attention->out) && !linear->has_gate && !linear->has_residual;
  const int runs = ceil_div(attention->heads, ceil_div(attention->heads, seats_));
  const size_t panels = linear->weight.columns / forward_.kernels().panel_width;
  const bool is_even = attention->heads % runs == 0 && panels / runs <= ceil_div(panels, seats_);
  return makes_all && is_safe && is_even ? runs : 0;
}

// Layers are alike, so a seat's parts of them all would crowd the same sets of its cache, and leave
// others empty. Each round is turned to where its weights meet the fewest of the rounds before.
void Rounds::spread_over_sets() {
  std::vector<std::array<int, kWayBytes / kGrain>> loads(seats_);
  auto for_each_load = [&](const Round& round, auto use) {
    for (int seat = 0; seat < seats_; ++seat) {
      const Weights weights = weights_of(round, query(), seat);
      for (int i = 0; i < weights.count; ++i) {
        for (auto [at, end] = weights.each[i]; at < end; at += kGrain) {
          use(loads[seat][reinterpret_cast<uintptr_t>(at) % kWayBytes / kGrain]);
        }
      }
    }
  };
  for (Round& round : rounds_) {
    std::vector<size_t> meetings(seats_);
    for (round.turn = 0; round.turn < seats_; ++round.turn) {
      for_each_load(round, [&](int load) { meetings[round.turn] += load; });
    }
    round.turn = std::ranges::min_element(meetings) - meetings.begin();
    for_each_load(round, [](int& load) { ++load; });
  }
}

void Rounds::for_each_task(const Round& round, const Group& group, int member, const Seat& seat,
                           auto use) const {
  const Forward::Entry* entry = &forward_.steps()[round.step];
  const int part = (member + round.turn) % seats_, runs = round.head_runs;
  if (!runs) return use(*entry, Forward::task_of(*entry, group, part, seats_, seat));
  if (part >= runs) return;
  for (int third = 0; third < 3; ++third) {
    Task task = Forward::task_of(*entry, group, third * runs + part, 3 * runs, seat);
    task.by_columns = true, task.has_read_x = third > 0;
    use(*entry, task);
  }
  use(entry[1], Forward::task_of(entry[1], group, part, runs, seat));
}

Rounds::Weights Rounds::weights_of(const Round& round, const Group& group, int member) const {
  Weights weights;
  for_each_task(round, group, member, {}, [&](const Forward::Entry& entry, const Task& task) {
    if (const LinearStep* linear = as_multiply(entry.step)) {
      weights.each[weights.count++] = forward_.kernels().linear_weights(*linear, task);
    }
  });
  return weights;
}

Bytes Rounds::next_weights(size_t first, const Group& group, int member) const {
  for (size_t index = first; index < rounds_.size(); ++index) {
    const Weights weights = weights_of(rounds_[index], group, member);
    if (weights.count) return weights.each[0];
  }
  return {};
}

std::vector<Bytes> Rounds::weights(int seat) const {
  std::vector<Bytes> all;
  for (const Round& round : rounds_) {
    const Weights weights = weights_of(round, query(), seat);
    all.insert(all.end(), weights.each, weights.each + weights.count);
  }
  return all;
}

void Rounds::run(const Group& group, Team& team, int member, const Seat& seat) const {
  const Kernels& kernels = forward_.kernels();
  kernels.enter();
  // A query is bound by reading weights, so a thread that waits fetches its next ones into L2.
  Bytes ahead{};
  auto wait = [&] {
    if (seat.stop) kernels.give_way(seat.stop);
    if (ahead.begin >= ahead.end) return false;
    for (int i = 0; i < 16; ++i, ahead.begin += kLine) __builtin_prefetch(ahead.begin, 0, 2);
    return true;
  };
  for (size_t index = 0; index < rounds_.size(); ++index) {
    if (index == 0 || as_multiply(forward_.steps()[rounds_[index].step].step)) {
      ahead = next_weights(index + 1, group, member);
    }
    auto work = [&](int owner) {
      for_each_task(
          rounds_[index], group, owner, seat,
          [&](const Forward::Entry& entry, const Task& task) { forward_.run(entry, task); });
    };
    team.step(index, member, work, wait);
  }
  kernels.leave();
}

}  // namespace crosslane
