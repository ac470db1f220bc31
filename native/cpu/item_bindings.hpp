// The Python module's part for Programs that take items.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bound_forward.hpp"

namespace crosslane {

inline void bind_items(nanobind::module_& m, nanobind::class_<BoundForward>& forward) {
  namespace nb = nanobind;
  using Floats = BoundForward::Floats;
  using Slots = const std::vector<Slot>&;
  using Maybe = std::optional<Slot>;
  const auto a = nb::arg();
  const auto maybe = nb::arg().none();

  nb::class_<Axis>(m, "Axis").def(nb::init<int, int, int, int, int, int>());
  nb::class_<Window>(m, "Window").def(nb::init<Axis, Axis>());
  nb::class_<Part>(m, "Part").def(nb::init<Slot, int, int>());
  nb::class_<Carried>(m, "Carried").def(nb::init<Slot, Height>());
  nb::class_<ItemPlan>(m, "ItemPlan").def(nb::init<size_t, int, int, int, std::vector<Carried>>());

  forward.def("take_items", &BoundForward::take_items);
  forward.def("add_feed", [](BoundForward& f, Height rows, Slots out, size_t item_bytes,
                             size_t offset, bool is_bytes, bool planar, int pixels, int channels,
                             int run, Floats scale, Floats shift) {
    f.add(rows, FeedStep{outputs(out), item_bytes, offset, is_bytes, planar, pixels, channels, run,
                         f.keep(scale), f.keep(shift)});
  });
  forward.def(
      "add_conv",
      [](BoundForward& f, Height rows, Slot out, Slot x, Maybe residual, const PackedWeight& weight,
         Floats bias, Activation activation, Window window, int span, int bundle_columns,
         const std::vector<int>& starts, int run, int channels, std::optional<Floats> x_zeros,
         std::optional<Floats> out_zeros) {
        const LinearStep linear{out,          x,
                                weight,       0,
                                f.keep(bias), activation,
                                out,          residual.value_or(out),
                                false,        residual.has_value()};
        f.add(rows,
              ConvStep{linear, window, span, bundle_columns, f.keep(starts), run, channels,
                       x_zeros ? reinterpret_cast<const std::byte*>(f.keep(*x_zeros)) : nullptr,
                       out_zeros ? f.keep(*out_zeros) : nullptr});
      },
      a, a, a, maybe, a, a, a, a, a, a, a, a, a, maybe, maybe);
  forward.def(
      "add_depthwise",
      [](BoundForward& f, Height rows, Slots out, Slot x, Maybe residual, Floats weight,
         Floats bias, Activation activation, Window window) {
        f.add(rows, DepthwiseStep{outputs(out), x, residual.value_or(x), residual.has_value(),
                                  window, f.keep(weight), f.keep(bias), activation});
      },
      a, a, a, maybe, a, a, a, a);
  forward.def("add_window_pool", [](BoundForward& f, Height rows, Slots out, Slot x, Window window,
                                    Pooling mode, bool counts_padding) {
    f.add(rows, WindowPoolStep{outputs(out), x, window, mode, counts_padding});
  });
  forward.def(
      "add_scale",
      [](BoundForward& f, Height rows, Slots out, Slot x, Maybe residual, Maybe gate,
         int rows_per_gate, Floats scale, Floats shift, Activation activation) {
        f.add(rows, ScaleStep{outputs(out), x, residual.value_or(x), gate.value_or(x),
                              residual.has_value(), gate.has_value(), rows_per_gate, f.keep(scale),
                              f.keep(shift), activation});
      },
      a, a, a, maybe, maybe, a, a, a, a);
  forward.def("add_softmax",
              [](BoundForward& f, Height rows, Slots out, Slot x, int width, bool log) {
                f.add(rows, SoftmaxStep{outputs(out), x, width, log});
              });
  forward.def("add_join",
              [](BoundForward& f, Height rows, Slots out, const std::vector<Part>& parts) {
                f.add(rows, JoinStep{outputs(out), f.keep(parts), int(parts.size())});
              });
  forward.def("add_patches", [](BoundForward& f, Slots out, Slot x, int pixels, Floats table) {
    f.add(Rows::tokens, PatchesStep{outputs(out), x, pixels, int(table.shape(0)), f.keep(table)});
  });
}

}  // namespace crosslane
