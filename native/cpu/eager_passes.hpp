// Single ops that are bound by memory.
#pragma once

#include "eager_job.hpp"
#include "item_steps.hpp"

namespace crosslane::eager {

constexpr size_t kPieceFloats = 4096;  // so that a piece's spares stay near L1
constexpr size_t kSummedRows = 256, kSummedColumns = 1024;

inline size_t rows_per_piece(size_t width) {
  return std::max<size_t>(1, kPieceFloats / padded(width));
}

inline void scale(const Machine& machine, Array out, Array x, Maybe residual, Maybe gate,
                  Vector scale, Vector shift, Activation activation) {
  const auto by = floats_of(machine, scale, x.width), plus = floats_of(machine, shift, x.width);
  const size_t rows = rows_per_piece(x.width);
  Job job(machine);
  Slot spares[4];
  for (Slot& spare : spares) spare = job.spare(rows, x.width);
  job.run(ceil_div(x.rows, rows), x.rows * x.width, [&](size_t piece, const Bench& bench) {
    const Array y = piece_of(out, piece * rows, rows);
    ScaleStep step{};
    step.x = bench.read(piece_of(x, piece * rows, rows), spares[0], true);
    step.residual = bench.read(piece_of(residual, piece * rows, rows), spares[1], true);
    step.gate = bench.read(piece_of(gate, piece * rows, rows), spares[2], true);
    step.has_residual = residual.has_value(), step.has_gate = gate.has_value();
    step.scale = by.data(), step.shift = plus.data();
    step.activation = activation, step.rows_per_gate = 1;
    bench.write(y, spares[3], [&](Slot slot) {
      step.out = {{slot}, 1};
      machine.kernels.items->scale(step, bench.task(y.rows));
    });
  });
}

inline void norm(const Machine& machine, Array out, Array x, Maybe residual, Vector weight,
                 Vector bias, float epsilon, bool centred) {
  const auto by = floats_of(machine, weight, x.width), plus = floats_of(machine, bias, x.width);
  const size_t rows = rows_per_piece(x.width);
  Job job(machine);
  Slot spares[3];
  for (Slot& spare : spares) spare = job.spare(rows, x.width);
  const size_t scratch = job.reserve(padded(x.width) * sizeof(float));
  job.run(ceil_div(x.rows, rows), x.rows * x.width, [&](size_t piece, const Bench& bench) {
    const Array y = piece_of(out, piece * rows, rows);
    const Slot input = bench.read(piece_of(x, piece * rows, rows), spares[0]);
    const Slot added = bench.read(piece_of(residual, piece * rows, rows), spares[1]);
    bench.write(y, spares[2], [&](Slot slot) {
      machine.kernels.norm({{{slot}, 1},
                            input,
                            added,
                            residual.has_value(),
                            int(x.width),
                            by.data(),
                            plus.data(),
                            epsilon,
                            centred},
                           bench.task(y.rows, scratch));
    });
  });
}

// `out` has a column for each kLongestRun of those of `x`.
inline void sum_rows(const Machine& machine, Array out, Array x) {
  const size_t rows = rows_per_piece(x.width);
  const size_t pieces = ceil_div(x.rows, rows) * out.width;
  Job(machine).run(pieces, x.rows * x.width, [&](size_t piece, const Bench&) {
    const size_t row = piece / out.width * rows, run = piece % out.width;
    machine.arrays.sum_rows(piece_of(x, row, rows, run * kLongestRun, kLongestRun),
                            piece_of(out, row, rows, run));
  });
}

// `x` is sequences of `length` rows. `out` has a row for each kSummedRows of each of them.
inline void sum_columns(const Machine& machine, Array out, Array x, size_t length) {
  const size_t runs = ceil_div(length, kSummedRows), across = ceil_div(x.width, kSummedColumns);
  const size_t width = std::min(x.width, kSummedColumns);
  Job job(machine);
  const Slot spares[] = {job.spare(kSummedRows, width), job.spare(1, width)};
  const size_t scratch = job.reserve(padded(width) * sizeof(float));
  job.run(out.rows * across, x.rows * x.width, [&](size_t piece, Bench& bench) {
    const size_t row = piece / across, column = piece % across * width;
    const size_t begin = row % runs * kSummedRows, rows = std::min(kSummedRows, length - begin);
    const Array y = piece_of(out, row, 1, column, width);
    const Slot from = bench.read(piece_of(x, row / runs * length + begin, rows, column, width),
                                 narrowed(spares[0], y.width));
    const int32_t ends[] = {0, int32_t(rows)};
    bench.group.offsets = ends;
    bench.write(y, narrowed(spares[1], y.width), [&](Slot slot) {
      machine.kernels.pool({{{slot}, 1}, from, int(y.width), {Pooling::sum}, 1},
                           bench.task(1, scratch));
    });
  });
}

}  // namespace crosslane::eager
