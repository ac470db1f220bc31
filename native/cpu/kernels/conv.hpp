// Conv: an implicit GEMM. A piece of the result's rows is gathered into scratch, and multiplied as
// a Linear's rows are. A 1 x 1 window with stride 1 multiplies x where it lies.
//
// If a thread's weights stay in L2, a piece is one block, which is gathered into L1. If they must
// stream past, it is as many blocks as L2 has room for. In a grouped Conv each bundle of columns
// gathers only the channels that it reads. The order of a sum never changes.
#pragma once

#include "gather.hpp"
#include "linear.hpp"

namespace crosslane::CROSSLANE_ISA {

// Tiles come with 2 MiB of L2, and need each panel to serve more rows than vectors do.
constexpr size_t kCachedWeightBytes = (tiles::kPresent ? 640 : 320) << 10;
constexpr size_t kPieceBytes = (tiles::kPresent ? 1152 : 576) << 10;

inline int lines_of(const ConvStep& step) { return step.weight.panel_bytes / kPanelLine; }

inline bool gathers(const ConvStep& step) {
  auto stays = [](const Axis& axis) {
    return axis.size == 1 && axis.stride == 1 && axis.from == axis.to;
  };
  return !(step.x.tiled && stays(step.window.down) && stays(step.window.across) &&
           step.span == step.weight.depth);
}

inline int most_blocks(const ConvStep& step) {
  const int fitting = kPieceBytes / (size_t(lines_of(step)) * kBlockRows * kLine);
  return fitting ? least(fitting, kResidentBlocks) : 1;
}

inline size_t conv_scratch(const ConvStep& step) {
  if (!gathers(step)) return 0;
  const int lines = lines_of(step);
  return size_t(most_blocks(step)) * kBlockRows * lines * kLine + staging_bytes(lines);
}

// A shallow multiply is over too soon for the hardware to have fetched the next panels' lines.
CROSSLANE_INLINE void fetch_ahead(const Row row, Type type, int column) {
  const size_t at = (column + 2 * kStrip) * size_t(type);
  __builtin_prefetch(row.at(at), 0, 2);
  if (kStrip * int(type) > kLine) __builtin_prefetch(row.at(at + kLine), 0, 2);
}

template <Type type>
void finish_conv(const ConvStep& step, const Task& task, const float* sums, int first, int rows,
                 int column) {
  const Matrix out(step.out, task.group), residual(step.residual, task.group);
  const Strip bias = load_strip(step.bias + column);
  const Strip zero = step.out_zeros ? load_strip(step.out_zeros + column) : Strip{};
  auto with = [&](Activation activation, bool has_residual, Type residual_type, Type out_type)
                  __attribute__((always_inline)) {
                    for (int band = 0; band < rows; band += kBand) {
                      Row to = out[first + band], added = residual[first + band];
                      for (int left = least(kBand, rows - band); left > 0; --left, sums += kStrip) {
                        fetch_ahead(to, out_type, column);
                        if (has_residual) fetch_ahead(added, residual_type, column);
                        Strip y = load_strip(sums) + bias;
                        if (has_residual) y = y + added.read(residual_type, column);
                        y = activate<type>(activation, y);
                        to.write(out_type, column, type == Type::f32 ? y : y + zero);
                        to.data += out.row_step, added.data += residual.row_step;
                      }
                    }
                  };
  // The common endings get loops of their own, with no branch inside.
  if (step.out.type == type && (!step.has_residual || step.residual.type == type)) {
    if (step.activation == Activation::relu) {
      if (step.has_residual) return with(Activation::relu, true, type, type);
      return with(Activation::relu, false, type, type);
    }
    if (step.activation == Activation::none && !step.has_residual) {
      return with(Activation::none, false, type, type);
    }
  }
  with(step.activation, step.has_residual, step.residual.type, step.out.type);
}

// Some rows by some panels of one bundle.
template <Type type>
void conv_piece(const ConvStep& step, const Task& task, Span rows, Span panels, int channel,
                int fetch_end) {
  const Matrix x(step.x, task.group);
  const int lines = lines_of(step), count = rows.end - rows.begin;
  Matrix taps(task.scratch, lines, true);
  if (gathers(step)) {
    byte* staging = task.scratch + conv_scratch(step) - staging_bytes(lines);
    for (int row = 0; row < count; row += kBand) {
      give_way(task.stop);
      const Band band{rows.begin + row, least(kBand, count - row), channel, lines, taps[row].data};
      step.x.tiled ? gather_lines(step, x, band) : gather_bytes(step, x, band, staging);
    }
  } else {
    taps = x, taps.data = x[rows.begin].at(channel * int(type));
  }

  sweep<type>(step, task, taps, count, panels, fetch_end,
              [&](const float* sums, int row, int height, int panel) {
                finish_conv<type>(step, task, sums, rows.begin + row, height, panel * kStrip);
              });
}

inline void conv(const ConvStep& step, const Task& task) {
  const auto [blocks, panels] = share_of(step, task);
  const bool cached = (panels.end - panels.begin) * step.weight.panel_bytes <= kCachedWeightBytes;
  const int pieces = ceil_div(blocks.end - blocks.begin, cached ? 1 : most_blocks(step));
  const int bundle_panels = step.bundle_columns / kStrip;
  const auto run = step.x.type == Type::f32 ? conv_piece<Type::f32> : conv_piece<Type::bf16>;

  for (int piece = 0; piece < pieces; ++piece) {
    const auto [begin, end] = share(blocks.end - blocks.begin, piece, pieces);
    const Span rows{(blocks.begin + begin) * kBlockRows,
                    least((blocks.begin + end) * kBlockRows, task.rows)};
    // What is worth fetching ahead. A thread on its own goes on into the next step's.
    const bool goes_on = task.parts == 1 && piece + 1 == pieces;
    const int fetch_end = cached && piece ? 0 : panels.end + goes_on;
    for (int panel = panels.begin, stop; panel < panels.end; panel = stop) {
      const int bundle = panel / bundle_panels;
      stop = least((bundle + 1) * bundle_panels, panels.end);
      run(step, task, rows, {panel, stop}, step.starts[bundle], fetch_end);
    }
  }
}

}  // namespace crosslane::CROSSLANE_ISA
