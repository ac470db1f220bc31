#include "lane.hpp"

#include <algorithm>
#include <climits>

#include "../clock.hpp"

namespace crosslane {

namespace {

// A team grows beyond a query's by one thread for this many rows.
constexpr int kRowsPerSeat = 8;
// With more, it may pay to share out a Linear's rows as well as its columns.
constexpr size_t kMostQueryRows = 2 * kBlockRows;
// Less than this in a step takes a thread about as long as hearing from the others.
constexpr size_t kProductsPerSeat = 1 << 18;
// The weights that a core can keep: the L2 of a Xeon with AMX.
constexpr size_t kCachedBytes = 2 << 20;

}  // namespace

Lane::Lane(std::shared_ptr<const Forward> forward, std::shared_ptr<ThreadPool> pool,
           std::shared_ptr<Gate> gate)
    : forward_(std::move(forward)),
      pool_(std::move(pool)),
      gate_(std::move(gate)),
      seats_(forward_->make_seats(pool_->size(), working_)),
      query_seats_(count_query_seats()),
      cached_rounds_(plan_cached_rounds()),
      drill_(make_drill()) {}

// The fewest threads that get through the narrowest Linear as soon as all would. More would gain
// little on the wider ones, and slow the rest wherever two share a core. A decoder's weights
// come from memory, which takes every thread to read at its full rate.
int Lane::count_query_seats() const {
  if (forward_->is_paged()) return pool_->size();
  int panels = INT_MAX;
  for (const auto& [rows, step] : forward_->steps()) {
    if (auto* linear = std::get_if<LinearStep>(&step); linear && rows.of == Rows::tokens) {
      panels = std::min(panels, linear->out.width / forward_->kernels().panel_width);
    }
  }
  if (panels == INT_MAX) return forward_->item_bytes() ? count_item_seats() : 1;
  return ceil_div(panels, ceil_div(panels, pool_->size()));
}

// An item's pixels are shared out too, so what counts is the work in an average step.
int Lane::count_item_seats() const {
  size_t products = 0;
  for (const auto& [rows, step] : forward_->steps()) {
    if (const LinearStep* multiply = as_multiply(step)) {
      products +=
          size_t(multiply->weight.columns) * multiply->weight.depth * std::max(rows.each, kBand);
    }
  }
  return std::clamp<size_t>(products / forward_->steps().size() / kProductsPerSeat, 1,
                            pool_->size());
}

std::optional<Rounds> Lane::plan_cached_rounds() const {
  size_t bytes = 0;
  for (const auto& entry : forward_->steps()) {
    if (const LinearStep* linear = as_multiply(entry.step)) {
      const PackedWeight& weight = linear->weight;
      bytes += weight.columns / forward_->kernels().panel_width * weight.panel_bytes;
    }
  }
  if (bytes == 0 || bytes > query_seats_ * kCachedBytes) return std::nullopt;
  return Rounds::for_queries(*forward_, query_seats_);
}

std::shared_ptr<const Drill> Lane::make_drill() const {
  if (!cached_rounds_) return nullptr;
  auto is_off = [gate = gate_] { return gate->page.is_wanted(now()); };
  Drill drill{{}, forward_->kernels().exercise, is_off};
  for (int seat = 0; seat < query_seats_; ++seat) {
    drill.weights.push_back(cached_rounds_->weights(seat));
  }
  return std::make_shared<Drill>(std::move(drill));
}

// A batch that goes to a team has under `max_length` or under a group's tokens for each thread, and
// so fits in the arenas.
Worked Lane::run(const Batch& batch, float* out) {
  // The gate is down between two turns. A caller that yielded its core to offline work then would
  // lose it for a time slice, while one that sleeps takes it back on waking.
  const auto turn = pool_->take_turn(/*spin=*/!gate_->page.is_wanted(now()));
  const double ready = now();
  const Gate::Hold hold(*gate_);
  const double started = now();
  int longest = 0;
  for (int i = 0; i < batch.sequences; ++i) {
    longest = std::max(longest, batch.offsets[i + 1] - batch.offsets[i]);
  }
  const int per_thread = batch.offsets[batch.sequences] / pool_->size();
  if (!forward_->is_paged() && per_thread >= std::max(longest, kSmallestGroup)) {
    run_in_groups(batch, out);
  } else {
    run_as_team(batch, out);
  }
  return {started, now(), started - ready};
}

void Lane::run_as_team(const Batch& batch, float* out) {
  const Forward& forward = *forward_;
  const Group group = forward.group_of(batch, {0, batch.sequences}, seats_[0].arena, out);
  const int seats = std::clamp<int>(group.capacity / kRowsPerSeat, query_seats_, pool_->size());
  const bool is_cached =
      cached_rounds_ && seats == query_seats_ && group.capacity <= kMostQueryRows;
  std::optional<Rounds> plain;
  const Rounds& rounds = is_cached ? *cached_rounds_ : plain.emplace(forward, seats);
  Team team(seats);
  auto job = [&](int seat) { rounds.run(group, team, seat, seats_[seat]); };
  pool_->run(seats, job, /*fills_caches=*/is_cached);
  forward.copy_result(group, out);
}

void Lane::run_in_groups(const Batch& batch, float* out) {
  const std::vector<Sequences> groups = forward_->cut_into_groups(batch, pool_->size());
  std::atomic<size_t> next = 0;
  pool_->run(pool_->size(), [&](int seat) {
    for (size_t i = next++; i < groups.size(); i = next++) {
      forward_->run_group(batch, groups[i], seats_[seat], out);
    }
  });
}

}  // namespace crosslane
