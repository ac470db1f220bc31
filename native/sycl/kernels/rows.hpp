// The two ways to go over a matrix: by element, and by row.
#pragma once

#include "../step.hpp"

namespace crosslane {

// body(row, column). Neighbouring work-items take neighbouring columns.
template <class Body>
void for_elements(sycl::queue& queue, size_t rows, size_t columns, Body body) {
  const size_t across = columns > 32 ? 64 : columns > 16 ? 32 : 16, down = 256 / across;
  const Tiling tiling{ceil_div(rows, down), uint32_t(ceil_div(columns, across))};
  queue.parallel_for(tiling.range(down, across), [=](sycl::nd_item<2> item) {
    const size_t row = tiling.row(item) * down + item.get_local_id(0);
    const size_t column = tiling.column(item) * across + item.get_local_id(1);
    if (row < rows && column < columns) body(row, column);
  });
}

// The work-items that share a row: a sub-group, of whatever size the device chose.
struct Team {
  sycl::sub_group group;
  size_t lane() const { return group.get_local_linear_id(); }
  size_t size() const { return group.get_max_local_range()[0]; }
  float sum(float x) const { return sycl::reduce_over_group(group, x, sycl::plus<float>()); }
  float max(float x) const { return sycl::reduce_over_group(group, x, sycl::maximum<float>()); }

  // visit(column), for this work-item's share. The loop itself does not diverge.
  template <class Visit>
  void each(size_t columns, Visit visit) const {
    for (size_t from = 0; from < columns; from += size()) {
      if (from + lane() < columns) visit(from + lane());
    }
  }
};

// body(row, team). The sub-groups of a work-group share out its rows.
template <class Body>
void for_rows(sycl::queue& queue, size_t rows, Body body) {
  constexpr size_t kGroup = 128, kRows = 8;  // whole sub-groups of any size up to 64
  const sycl::nd_range<1> range(ceil_div(rows, kRows) * kGroup, kGroup);
  queue.parallel_for(range, [=](sycl::nd_item<1> item) {
    const sycl::sub_group group = item.get_sub_group();
    const size_t top = item.get_group(0) * kRows, end = sycl::min(top + kRows, rows);
    for (size_t row = top + group.get_group_linear_id(); row < end;
         row += group.get_group_linear_range()) {
      body(row, Team{group});
    }
  });
}

}  // namespace crosslane
