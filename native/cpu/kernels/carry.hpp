// Copying one item's rows of a matrix from its own arena to their place in its group's.
#pragma once

#include "gather.hpp"

namespace crosslane::CROSSLANE_ISA {

inline void carry(const Slot& slot, const Group& item, int index, const Task& task) {
  const Matrix from(slot, item), to(slot, task.group);
  const int lines = slot.lines, first = index * task.rows;
  for (int band = 0; band < task.rows; band += kBand) {
    give_way(task.stop);
    const int end = least(band + kBand, task.rows);
    for (int line = 0; line < lines; ++line) {
      for (int row = band; row < end; ++row) {
        copy_line(to[first + row].at(line * kLine), from[row].at(line * kLine));
      }
    }
  }
}

}  // namespace crosslane::CROSSLANE_ISA
