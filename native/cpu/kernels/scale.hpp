// Scale: activation(x * scale + shift + residual) * gate, in one pass and in fp32.
#pragma once

#include "pixels.hpp"

namespace crosslane::CROSSLANE_ISA {

inline void scale(const ScaleStep& shared, const Task& task) {
  const ScaleStep step = shared;  // which no store can alias
  const Matrix x(step.x, task.group), residual(step.residual, task.group);
  const Matrix gate(step.gate, task.group);
  for_each_pixel(shared.out, task, [&](int row, const Row to, Type type) {
    const Row from = x[row], added = residual[row];
    const Row gating = gate[step.has_gate ? row / step.rows_per_gate : 0];
    for (int i = 0; i < step.x.width; i += kStrip) {
      Strip y = from.read(step.x.type, i) * load_strip(step.scale + i) + load_strip(step.shift + i);
      if (step.has_residual) y = y + added.read(step.residual.type, i);
      y = activate<Type::f32>(step.activation, y);
      if (step.has_gate) y = y * gating.read(step.gate.type, i);
      to.write(type, i, y);
    }
  });
}

}  // namespace crosslane::CROSSLANE_ISA
