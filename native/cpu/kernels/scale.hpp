// Scale: activation(x * scale + shift + residual) * gate, in one pass and in fp32.
#pragma once

#include "../item_steps.hpp"
#include "matrix.hpp"

namespace crosslane::CROSSLANE_ISA {

// As `for_each_row`, but `compute(index, row, type)` writes straight to the result if it can.
CROSSLANE_INLINE void for_each_pixel(const Outputs& out, const Task& task, auto compute) {
  const bool direct = out.count == 1 && out.slots[0].type != Type::i8;
  const Matrix result(out.slots[0], task.group);
  const Type type = direct ? out.slots[0].type : Type::f32;
  auto [begin, end] = share(task.rows, task.part, task.parts);
  for (int index = begin; index < end; ++index) {
    give_way(task.stop);
    compute(index, direct ? result[index] : Row{task.scratch, kLine}, type);
    if (!direct) write_outputs(out, task.group, index, reinterpret_cast<float*>(task.scratch));
  }
}

inline void scale(const ScaleStep& shared, const Task& task) {
  const ScaleStep step = shared;  // which no store can alias
  const Matrix x(step.x, task.group), residual(step.residual, task.group);
  const Matrix gate(step.gate, task.group);
  for_each_pixel(shared.out, task, [&](int row, const Row to, Type type) {
    const Row from = x[row], added = residual[row];
    const Row gating = gate[step.has_gate ? row / step.rows_per_gate : 0];
    for (int i = 0; i < step.x.width; i += kStrip) {
      const Strip by = load_strip(step.scale + i), shift = load_strip(step.shift + i);
      Strip y = from.read(step.x.type, i);
      y = {y.low * by.low + shift.low, y.high * by.high + shift.high};
      if (step.has_residual) {
        const Strip r = added.read(step.residual.type, i);
        y = {y.low + r.low, y.high + r.high};
      }
      y = {activate<Type::f32>(step.activation, y.low),
           activate<Type::f32>(step.activation, y.high)};
      if (step.has_gate) {
        const Strip g = gating.read(step.gate.type, i);
        y = {y.low * g.low, y.high * g.high};
      }
      to.write(type, i, y);
    }
  });
}

}  // namespace crosslane::CROSSLANE_ISA
