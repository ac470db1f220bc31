#include "offline_lane.hpp"

#include "../clock.hpp"
#include "rounds.hpp"

namespace crosslane {

OfflineLane::OfflineLane(std::shared_ptr<const Forward> forward, std::shared_ptr<OfflinePool> pool,
                         std::shared_ptr<Gate> gate)
    : forward_(std::move(forward)),
      pool_(std::move(pool)),
      gate_(std::move(gate)),
      stops_(pool_->size(),
             {reinterpret_cast<const uint32_t*>(&gate_->page.word),
              [](void* gate) { OfflinePool::pass(*static_cast<Gate*>(gate)); }, gate_.get()}),
      seats_(forward_->make_seats(pool_->size(), working_)) {
  for (size_t i = 0; i < seats_.size(); ++i) seats_[i].stop = &stops_[i];
}

Worked OfflineLane::run(const Batch& batch, float* out) {
  const Gate::Watch watch(*gate_);
  if (forward_->is_paged()) return run_as_team(batch, out);
  const std::vector<Sequences> groups = forward_->cut_into_groups(batch, pool_->size());
  double started = 0;
  pool_->run(groups.size(), [&](int group, int seat) {
    if (group == 0) started = now();
    forward_->run_group(batch, groups[group], seats_[seat], out);
  });
  return {started, now()};
}

Worked OfflineLane::run_as_team(const Batch& batch, float* out) {
  const Group group = forward_->group_of(batch, {0, batch.sequences}, seats_[0].arena, out);
  const Rounds rounds(*forward_, pool_->size());
  Team team(pool_->size());
  double started = 0;
  pool_->run(
      team.size(),
      [&](int member, int seat) {
        if (member == 0) started = now();
        rounds.run(group, team, member, seats_[seat]);
        if (member == 0) forward_->copy_result(group, out);
      },
      /*cuts_in=*/true);
  return {started, now()};
}

}  // namespace crosslane
