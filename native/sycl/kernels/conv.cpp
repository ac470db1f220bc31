// Conv. Its weight is [taps * a group's channels, columns].
//
// A group is one tiled multiply, whose left operand is gathered as it is staged. Groups that would
// leave most of a tile empty, as depthwise ones do, get a work-item for each number instead.
#include "activation.hpp"
#include "matmul.hpp"
#include "pixels.hpp"
#include "rows.hpp"

namespace crosslane {
namespace {

// Unlike a Linear's, it adds the residual before the activation.
struct ConvEpilogue {
  Tensor out, residual;
  const float* bias;
  Activation activation;

  explicit ConvEpilogue(const Arguments& a)
      : out(a.tensor("out")),
        residual(a.tensor("residual")),
        bias(a.pointer("bias")),
        activation(a.whole<Activation>("activation")) {}

  void operator()(size_t row, size_t column, float sum) const {
    if (residual) sum += residual.load(row, column);
    out.store(row, column, activate(activation, sum + bias[column]));
  }
};

Launch conv(const Arguments& a) {
  const Tensor x = a.tensor("x"), weight = a.tensor("weight");
  const Window window(a);
  const ConvEpilogue epilogue(a);
  const Traits traits = a.traits;
  const size_t groups = a.whole("groups"), channels = x.width / groups;
  const size_t columns = weight.width / groups,
               depth = channels * window.down.size * window.across.size;
  // [3, depth]: how far down and across each k is from the corner, and its channel. It spares two
  // divisions for each number. There is none if each pixel sees only itself.
  const int32_t* places = a.pointer<const int32_t>("places");
  return [=](sycl::queue& queue, const Batch& batch) {
    for (size_t group = 0; group < groups; ++group) {
      const size_t channel = group * channels, first = group * columns;
      const auto gather = [=](size_t row, size_t k) {
        if (!places) return x.load(row, channel + k);
        const Window::Corner corner = window.corner(row);
        const int down = corner.y + places[k], across = corner.x + places[depth + k];
        if (!window.down.has(down) || !window.across.has(across)) return 0.f;
        const size_t pixel = corner.item_at + (down * window.across.from + across);
        return x.load(pixel, channel + places[2 * depth + k]);
      };
      multiply(
          queue, traits, epilogue.out.height(batch), columns, depth, gather,
          [=](size_t column, size_t k) { return weight.load(k, first + column); },
          [=](size_t row, size_t column, float sum) { epilogue(row, first + column, sum); });
    }
  };
}
const Kernel kConv("conv", conv);

Launch narrow_conv(const Arguments& a) {
  const Tensor x = a.tensor("x"), weight = a.tensor("weight");
  const Window window(a);
  const ConvEpilogue epilogue(a);
  const uint32_t groups = a.whole("groups");
  const uint32_t channels = x.width / groups, columns = weight.width / groups;
  return [=](sycl::queue& queue, const Batch& batch) {
    for_elements(queue, epilogue.out.height(batch), weight.width, [=](size_t row, size_t column) {
      float sum = 0;
      if (channels == 1 && columns == 1) {
        window.each_tap(row, [&](size_t tap, size_t pixel) {
          sum += x.load(pixel, column) * weight.load(tap, column);
        });
      } else {
        const size_t first = uint32_t(column) / columns * channels;
        window.each_tap(row, [&](size_t tap, size_t pixel) {
          for (size_t i = 0; i < channels; ++i) {
            sum += x.load(pixel, first + i) * weight.load(tap * channels + i, column);
          }
        });
      }
      epilogue(row, column, sum);
    });
  };
}
const Kernel kNarrowConv("narrow_conv", narrow_conv);

}  // namespace
}  // namespace crosslane
