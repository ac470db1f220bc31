// Writes a batch into a port, in the layout that backends/cuda/staging.py draws.
#pragma once

#include <algorithm>
#include <optional>

#include "../unlocked.hpp"
#include "../view.hpp"

namespace crosslane {

class Stager {
 public:
  using Array = nanobind::handle;

  Stager(Array counts, Array tokens, Array offsets, Array tiles, int tile_rows)
      : counts_(counts), tokens_(tokens), offsets_(offsets), tiles_(tiles), tile_rows_(tile_rows) {
    require(counts_.width >= 4 && tokens_.rows == 3 && tiles_.rows == 3 && tile_rows > 0,
            "not a bucket's fields");
  }

  void stage(Array tokens_in, Array offsets_in, int pool_from) const {
    const View<const int32_t> tokens(tokens_in), offsets(offsets_in);
    require(tokens.rows == 3 && tokens.width <= tokens_.width && offsets.width > 0 &&
                offsets.width <= offsets_.width,
            "the batch is larger than its bucket");
    std::optional<Unlocked> unlocked;
    if (tokens.width > kManyTokens) unlocked.emplace();
    for (int kind = 0; kind < 3; ++kind) std::copy_n(tokens[kind], tokens.width, tokens_[kind]);
    std::copy_n(offsets[0], offsets.width, offsets_[0]);

    size_t tile = 0;
    for (size_t i = 1; i < offsets.width; ++i) {
      const int32_t begin = offsets[0][i - 1], end = offsets[0][i];
      for (int32_t first = begin; first < end; first += tile_rows_, ++tile) {
        require(tile < tiles_.width, "the batch has more tiles than its bucket");
        tiles_[0][tile] = begin, tiles_[1][tile] = end, tiles_[2][tile] = first;
      }
    }
    int32_t* counts = counts_[0];
    counts[0] = tokens.width, counts[1] = offsets.width - 1, counts[2] = tile,
    counts[3] = pool_from;
  }

 private:
  static constexpr size_t kManyTokens = 4096;  // that are worth giving up the GIL for

  const View<int32_t> counts_, tokens_, offsets_, tiles_;
  const int tile_rows_;
};

}  // namespace crosslane
