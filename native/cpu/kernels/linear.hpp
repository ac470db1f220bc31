// Linear: x (tiled) times a packed weight, with the scales, the bias and the activation applied to
// each 32-row block while it is still in L1.
//
// A block of x stays in L2 while the panels stream past it once. A deep x is cut along its depth,
// and the partial sums of a group of panels wait in scratch. The order of each sum never changes,
// so a row's result does not depend on what shares its batch, or on the number of threads.
#pragma once

#include "multiply.hpp"

namespace crosslane::CROSSLANE_ISA {

constexpr size_t kLinearScratch = sizeof(float) * kMaxRowBlock * kMaxColumnBlock;

template <Type type>
CROSSLANE_INLINE void finish_rows(const LinearStep& step, const Matrix x, const Matrix out,
                                  const float* sums, int first, int rows, int column,
                                  Activation activation, Type out_type) {
  const Slot x_slot = step.x;
  const Strip bias = load_strip(step.bias + column);
  Strip scale{}, total{};
  if (type == Type::i8) {
    scale = load_strip(step.weight.scales + column);
    total = load_strip(step.weight.sums + column);
  }
  for (int band = 0; band < rows; band += kBand) {
    Row to = out[first + band], from = x[first + band];
    for (int left = least(kBand, rows - band); left > 0; --left, sums += kStrip) {
      Strip y = load_strip(sums);
      if constexpr (type == Type::i8) {
        Range range = range_of(from, x_slot);
        auto restore = [&](Floats sum, Floats scale, Floats total, Floats bias) {
          Floats coded = __builtin_convertvector(Ints(sum), Floats);
          return coded * (scale * range.step) + (total * range.low + bias);
        };
        y = {restore(y.low, scale.low, total.low, bias.low),
             restore(y.high, scale.high, total.high, bias.high)};
      } else {
        y = {y.low + bias.low, y.high + bias.high};
      }
      y = {activate<type>(activation, y.low), activate<type>(activation, y.high)};
      to.write(out_type, column, y);
      to.data += out.row_step, from.data += x.row_step;
    }
  }
}

// The common activations get loops of their own, with no branch inside.
template <Type type>
void finish(const LinearStep& step, const Matrix& x, const Matrix& out, const float* sums,
            int first, int rows, int column) {
  auto with = [&](Activation activation) __attribute__((always_inline)) {
    if (step.out.type == Type::f32) {
      finish_rows<type>(step, x, out, sums, first, rows, column, activation, Type::f32);
    } else {
      finish_rows<type>(step, x, out, sums, first, rows, column, activation, Type::bf16);
    }
  };
  if (step.activation == Activation::none) return with(Activation::none);
  if (step.activation == Activation::gelu) return with(Activation::gelu);
  with(step.activation);
}

template <Type type>
void linear_block(const LinearStep& step, const Task& task, Span rows, Span panels) {
  const Matrix x(step.x, task.group), out(step.out, task.group);
  const int lines = ceil_div(step.x.width * int(type), kLine);
  const bool few = rows.end - rows.begin <= kBlockRows;
  const int depth = few ? lines : ceil_div(lines, ceil_div(lines, tuning.depth));
  const int group = tuning.columns / kStrip;
  const int prefetch_lines = ceil_div(kPanelLine / kLine, passes<type>(rows.end - rows.begin));
  const bool prefetch = few ? tuning.query_prefetch : tuning.prefetch;
  auto panel_at = [&](size_t panel, int line) {
    return step.weight.panels + (panel * lines + line) * kPanelLine;
  };

  for (int first = panels.begin; first < panels.end; first += group) {
    const int last = least(first + group, panels.end) - 1;
    for (int line = 0; line < lines; line += depth) {
      const int count = least(depth, lines - line);
      const bool finishing = line + count == lines;
      float* sums = reinterpret_cast<float*>(task.scratch);
      for (int panel = first; panel <= last; ++panel) {
        const byte* next = panel < last ? panel_at(panel + 1, line)
                           : finishing  ? panel_at(panel + 1, 0)
                                        : panel_at(first, line + depth);
        const bool ours = task.parts == 1 || !finishing || panel + 1 < panels.end;
        Prefetcher prefetcher{next, prefetch && ours ? next + depth * kPanelLine : next,
                              prefetch_lines};
        for (int row = rows.begin; row < rows.end; row += kBlockRows) {
          const int height = least(kBlockRows, rows.end - row);
          multiply<type>({x[row].at(line * kLine), x.band_step, panel_at(panel, line), height,
                          count, sums, kStrip, line > 0},
                         prefetcher, tuning.stream);
          if (finishing) finish<type>(step, x, out, sums, row, height, panel * kStrip);
          if (depth < lines) sums += kBlockRows * kStrip;
        }
      }
    }
  }
}

// Threads form a grid over rows and panels. For a query that is one row of threads, and each gets
// the same panels every time, so that they stay in its L2.
inline int choose_row_parts(int blocks, int panels, int parts) {
  constexpr int kFetchCost = 4;  // of bringing in a panel or a block, in multiplies
  int best = 1, best_cost = INT32_MAX;
  for (int row_parts = 1; row_parts <= least(parts, blocks); ++row_parts) {
    int height = ceil_div(blocks, row_parts), width = ceil_div(panels, parts / row_parts);
    int cost = height * width + kFetchCost * (height + width);
    if (cost < best_cost) best = row_parts, best_cost = cost;
  }
  return best;
}

inline void linear(const LinearStep& step, const Task& task) {
  const int block_count = ceil_div(task.rows, kBlockRows), panel_count = step.out.width / kStrip;
  const int row_parts = choose_row_parts(block_count, panel_count, task.parts);
  const int column_parts = task.parts / row_parts;
  if (task.part >= row_parts * column_parts) return;
  const Span blocks = share(block_count, task.part / column_parts, row_parts);
  const Span panels = share(panel_count, task.part % column_parts, column_parts);

  const int pieces = ceil_div(blocks.end - blocks.begin, tuning.rows / kBlockRows);
  for (int piece = 0; piece < pieces; ++piece) {
    const auto [begin, end] = share(blocks.end - blocks.begin, piece, pieces);
    const Span rows{(blocks.begin + begin) * kBlockRows,
                    least((blocks.begin + end) * kBlockRows, task.rows)};
    if (step.x.type == Type::f32) linear_block<Type::f32>(step, task, rows, panels);
    if (step.x.type == Type::bf16) linear_block<Type::bf16>(step, task, rows, panels);
    if (step.x.type == Type::i8) linear_block<Type::i8>(step, task, rows, panels);
  }
}

}  // namespace crosslane::CROSSLANE_ISA
