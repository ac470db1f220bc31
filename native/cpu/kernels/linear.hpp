// Linear: x (tiled) times a packed weight, with the scales, the bias, the activation, the gate and
// the residual applied to each 32-row block while it is still in L1.
//
// Up to 256 rows of x stay in L2 while the panels stream past them once, each fetched during the
// one before. The order of a sum never changes, so a row's result does not depend on what shares
// its batch, or on the number of threads.
#pragma once

#include "multiply.hpp"

namespace crosslane::CROSSLANE_ISA {

constexpr int kResidentBlocks = 256 / kBlockRows;
// Two panels and the next two must leave room in L2 for the rows.
constexpr size_t kMostPairedBytes = 200 << 10;
constexpr size_t kMostKeptBytes = 48 << 10;     // of a panel in L1
constexpr size_t kMostFetchedBytes = 96 << 10;  // of x at once

template <Type type, bool combines>
CROSSLANE_INLINE void finish_rows(const LinearStep& step, const Task& task, const Matrix x,
                                  const Matrix out, const float* sums, int first, int rows,
                                  int panel, Activation activation, Type out_type) {
  const Slot x_slot = step.x;
  const Matrix gate(step.gate, task.group), residual(step.residual, task.group);
  const bool has_gate = combines && step.has_gate, has_residual = combines && step.has_residual;
  const int column = step.first_column + panel * kStrip;
  const Strip bias = load_strip(step.bias + column);
  Strip scale{}, total{};
  if (type == Type::i8) {
    scale = load_strip(step.weight.scales + panel * kStrip);
    total = load_strip(step.weight.sums + panel * kStrip);
  }
  for (int band = 0; band < rows; band += kBand) {
    Row to = out[first + band], from = x[first + band];
    const int end = first + least(band + kBand, rows);
    for (int row = first + band; row < end; ++row, sums += kStrip) {
      Strip y = load_strip(sums);
      if constexpr (type == Type::i8) {
        Range range = range_of(from, x_slot);
        auto restore = [&](Floats sum, Floats scale, Floats total, Floats bias) {
          return to_floats(Ints(sum)) * (scale * range.step) + (total * range.low + bias);
        };
        y = {restore(y.low, scale.low, total.low, bias.low),
             restore(y.high, scale.high, total.high, bias.high)};
      } else {
        y = {y.low + bias.low, y.high + bias.high};
      }
      y = {activate<type>(activation, y.low), activate<type>(activation, y.high)};
      if (has_gate) {
        const Strip by = gate[row].read(Type::f32, column);
        y = {y.low * by.low, y.high * by.high};
      }
      if (has_residual) {
        const Strip added = residual[row].read(Type::f32, column);
        y = {y.low + added.low, y.high + added.high};
      }
      to.write(out_type, column, y);
      to.data += out.row_step, from.data += x.row_step;
    }
  }
}

// The common activations get loops of their own, with no branch inside.
template <Type type>
void finish(const LinearStep& step, const Task& task, const Matrix& x, const Matrix& out,
            const float* sums, int first, int rows, int panel) {
  if (step.has_gate || step.has_residual) {
    return finish_rows<type, true>(step, task, x, out, sums, first, rows, panel, step.activation,
                                   step.out.type);
  }
  auto with = [&](Activation activation) __attribute__((always_inline)) {
    if (step.out.type == Type::f32) {
      finish_rows<type, false>(step, task, x, out, sums, first, rows, panel, activation, Type::f32);
    } else {
      finish_rows<type, false>(step, task, x, out, sums, first, rows, panel, activation,
                               Type::bf16);
    }
  };
  if (step.activation == Activation::none) return with(Activation::none);
  if (step.activation == Activation::gelu) return with(Activation::gelu);
  with(step.activation);
}

inline const byte* panel_at(const LinearStep& step, size_t panel) {
  return step.weight.panels + panel * step.weight.panel_bytes;
}

// The first `rows` rows of x by some panels, fetching ahead as far as `fetch_end`. Each block
// goes to `finish(sums, first row, rows, panel)`.
template <Type type, bool may_stream_x = false>
CROSSLANE_INLINE void sweep(const LinearStep& step, const Task& task, const Matrix x, int rows,
                            Span panels, int fetch_end, auto finish) {
  const size_t bytes = step.weight.panel_bytes;
  const int lines = bytes / kPanelLine;
  const bool pairs = kTakesPairs<type> && rows > kBand && bytes <= kMostPairedBytes;
  const bool streams_x = may_stream_x && rows > kBlockRows && bytes <= kMostKeptBytes;
  alignas(kLine) float sums[1 + kTakesPairs<type>][kBlockRows * kStrip];

  for (int panel = panels.begin, count; panel < panels.end; panel += count) {
    count = pairs ? least(2, panels.end - panel) : 1;
    Prefetcher prefetcher{panel_at(step, panel + count),
                          panel_at(step, least(panel + 2 * count, fetch_end)),
                          ceil_div(count * kPanelLine / kLine, passes<type>(rows, count))};
    for (int row = 0; row < rows; row += kBlockRows) {
      const int height = least(kBlockRows, rows - row);
      const Product product{x[row].data, x.band_step, panel_at(step, panel), height, lines, sums[0],
                            kStrip,      bytes};
      if (streams_x) {
        multiply<type, 1, Feeding::panel>(product, prefetcher, task.stop);
      } else if (count == 1) {
        multiply<type>(product, prefetcher, task.stop);
      } else if constexpr (kTakesPairs<type>) {
        multiply<type, 2>(product, prefetcher, task.stop);
      }
      for (int i = 0; i < count; ++i) finish(sums[i], row, height, panel + i);
    }
  }
}

// A query's rows are in the caches of the threads that made them. Asking for them all at once
// overlaps the waits, and each part starts at another place, so that they do not queue for a line.
CROSSLANE_INLINE void fetch_band(const Matrix& x, const Task& task) {
  const size_t start = share(x.band_step / kTile, task.part, task.parts).begin * kTile;
  for (size_t at = start; at < x.band_step; at += kLine) __builtin_prefetch(x.data + at, 0, 2);
  for (size_t at = 0; at < start; at += kLine) __builtin_prefetch(x.data + at, 0, 2);
}

template <Type type>
void linear_block(const LinearStep& step, const Task& task, Span rows, Span panels) {
  const Matrix x(step.x, task.group), out(step.out, task.group);
  Matrix piece = x;
  piece.data = x[rows.begin].data;
  const bool is_query = task.parts > 1 && task.rows <= kBand && x.band_step <= kMostFetchedBytes;
  if (kOnTiles<type> && is_query && !task.has_read_x) fetch_band(x, task);
  // After the last panel come another thread's or, for a thread on its own, the next Linear's.
  sweep<type, kOnTiles<type>>(
      step, task, piece, rows.end - rows.begin, panels, panels.end + (task.parts == 1),
      [&](const float* sums, int row, int height, int panel) {
        finish<type>(step, task, x, out, sums, rows.begin + row, height, panel);
      });
}

// Threads form a grid over rows and panels. For a query that is one row of threads, and each gets
// the same panels every time, so that they stay in its L2.
inline int choose_row_parts(int blocks, int panels, int parts) {
  // In multiplies: a block comes from another core's cache, and a panel from further away.
  constexpr int kBlockFetch = 4, kPanelFetch = 8;
  int best = 1, best_cost = INT32_MAX;
  for (int row_parts = 1; row_parts <= least(parts, blocks); ++row_parts) {
    int height = ceil_div(blocks, row_parts), width = ceil_div(panels, parts / row_parts);
    int cost = height * width + kBlockFetch * height + kPanelFetch * width;
    if (cost < best_cost) best = row_parts, best_cost = cost;
  }
  return best;
}

struct Share {
  Span blocks, panels;
};

inline Share share_of(const LinearStep& step, const Task& task) {
  const int blocks = ceil_div(task.rows, kBlockRows), panels = step.weight.columns / kStrip;
  if (task.by_columns) return {{0, blocks}, share(panels, task.part, task.parts)};
  const int row_parts = choose_row_parts(blocks, panels, task.parts);
  const int column_parts = task.parts / row_parts;
  // Panels seldom divide evenly. Narrowing layers give the odd ones to the other threads.
  const int part = step.x.width > step.out.width ? task.parts - 1 - task.part : task.part;
  if (part >= row_parts * column_parts) return {};
  return {share(blocks, part / column_parts, row_parts),
          share(panels, part % column_parts, column_parts)};
}

inline Bytes linear_weights(const LinearStep& step, const Task& task) {
  const Span panels = share_of(step, task).panels;
  return {panel_at(step, panels.begin), panel_at(step, panels.end)};
}

// Calls `run` on the thread's share, up to `resident` blocks of rows at a time.
inline void for_each_piece(const LinearStep& step, const Task& task, int resident,
                           void run(const LinearStep&, const Task&, Span rows, Span panels)) {
  const auto [blocks, panels] = share_of(step, task);
  const int pieces = ceil_div(blocks.end - blocks.begin, resident);
  for (int piece = 0; piece < pieces; ++piece) {
    const auto [begin, end] = share(blocks.end - blocks.begin, piece, pieces);
    const Span rows{(blocks.begin + begin) * kBlockRows,
                    least((blocks.begin + end) * kBlockRows, task.rows)};
    run(step, task, rows, panels);
  }
}

inline void linear(const LinearStep& step, const Task& task) {
  for_each_piece(step, task, kResidentBlocks,
                 step.x.type == Type::f32    ? linear_block<Type::f32>
                 : step.x.type == Type::bf16 ? linear_block<Type::bf16>
                                             : linear_block<Type::i8>);
}

}  // namespace crosslane::CROSSLANE_ISA
