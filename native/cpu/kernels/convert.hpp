// Convert: copy a matrix to another type or layout. A Linear or an Attention never holds a whole
// row, so this is how its result is quantized.
#pragma once

#include "matrix.hpp"

namespace crosslane::CROSSLANE_ISA {

inline void convert(const ConvertStep& step, const Task& task) {
  const Slot slot = step.x;
  const Matrix x(slot, task.group);
  if (const Slot to = step.out.slots[0];
      slot.type == Type::bf16 && to.type == Type::i8 && step.out.count == 1) {
    const Matrix out(to, task.group);
    const auto [begin, end] = share(task.rows, task.part, task.parts);
    for (int row = begin; row < end; ++row) {
      give_way(task.stop);
      quantize<Type::bf16>(x[row], out[row], to, x[least(row + 1, end - 1)]);
    }
    return;
  }
  for_each_row(step.out, task, [&](int row, float* y) {
    const Row from = x[row];
    for (int i = 0; i < slot.width; i += kStrip) store_strip(y + i, from.read(slot.type, i));
  });
}

}  // namespace crosslane::CROSSLANE_ISA
