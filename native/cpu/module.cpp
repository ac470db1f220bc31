// The Python module. backends/cpu/lowering.py is its one caller, and _native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <optional>
#include <stdexcept>

#include "../clock.hpp"
#include "../unlocked.hpp"
#include "isa.hpp"
#include "lane.hpp"
#include "pack.hpp"

namespace nb = nanobind;

namespace crosslane {
namespace {

using Floats = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
using Ints = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Tokens = nb::ndarray<const int32_t, nb::shape<3, -1>, nb::device::cpu>;

// A lane, with the Python arrays that its steps point into.
struct BoundLane : Lane {
  using Lane::Lane;

  const float* keep(const Floats& array) { return arrays.emplace_back(array).data(); }

  std::vector<Floats> arrays;
};

Outputs outputs(const std::vector<Slot>& slots) {
  Outputs out{{}, int(slots.size())};
  if (slots.empty() || slots.size() > std::size(out.slots)) throw std::length_error("outputs");
  std::copy(slots.begin(), slots.end(), out.slots);
  return out;
}

void add_embed(BoundLane& lane, const std::vector<Slot>& out, Floats words, Floats types,
               Floats positions) {
  lane.add(Rows::tokens,
           EmbedStep{outputs(out), {lane.keep(words), lane.keep(types), lane.keep(positions)}});
}

void add_input(BoundLane& lane, Rows rows, const std::vector<Slot>& out, int width) {
  lane.add(rows, InputStep{outputs(out), width});
}

void add_norm(BoundLane& lane, Rows rows, const std::vector<Slot>& out, Slot x,
              std::optional<Slot> residual, int width, Floats weight, Floats bias, float epsilon) {
  lane.add(rows, NormStep{outputs(out), x, residual.value_or(x), residual.has_value(), width,
                          lane.keep(weight), lane.keep(bias), epsilon});
}

void add_convert(BoundLane& lane, Rows rows, const std::vector<Slot>& out, Slot x) {
  lane.add(rows, ConvertStep{outputs(out), x});
}

void add_linear(BoundLane& lane, Rows rows, Slot out, Slot x, Floats weight, Floats bias,
                Activation activation) {
  const float* kept_bias = lane.keep(bias);
  Unlocked unlocked;
  auto packed = pack(weight.data(), out.width, x.width, x.type, lane.kernels(), lane.weights());
  lane.add(rows, LinearStep{out, x, packed, kept_bias, activation});
}

void add_attention(BoundLane& lane, Slot out, Slot qkv, int heads, float scale,
                   std::optional<Floats> bias, int bias_centre) {
  lane.add(Rows::sequences,
           AttentionStep{out, qkv, heads, scale, bias ? lane.keep(*bias) + bias_centre : nullptr,
                         bias ? int(bias->shape(1)) : 0});
}

void add_pool(BoundLane& lane, const std::vector<Slot>& out, Slot x, int width,
              const std::vector<Pooling>& modes) {
  PoolStep step{outputs(out), x, width, {}, int(modes.size())};
  if (modes.size() > std::size(step.modes)) throw std::length_error("pooling modes");
  std::copy(modes.begin(), modes.end(), step.modes);
  lane.add(Rows::sequences, step);
}

// Returns the result, and when the work on it started and ended.
std::tuple<nb::ndarray<nb::numpy, float>, double, double> run(BoundLane& lane, Tokens tokens,
                                                              Ints offsets, int pool_from,
                                                              std::optional<Floats> input) {
  if (tokens.shape(1) > 1 && tokens.stride(1) != 1) {
    throw std::invalid_argument("each row of a batch's tokens must be contiguous");
  }
  const int32_t* ids = tokens.data();
  const Batch batch{{ids, ids + tokens.stride(0), ids + 2 * tokens.stride(0)},
                    offsets.data(),
                    input ? input->data() : nullptr,
                    int(offsets.size()) - 1,
                    pool_from};
  const size_t rows = lane.result_rows(batch), width = lane.result_width();
  float* out = new float[rows * width];
  nb::capsule owner(out, [](void* data) noexcept { delete[] static_cast<float*>(data); });
  double started, ended;
  {
    Unlocked unlocked;
    started = now();
    lane.run(batch, out);
    ended = now();
  }
  return {nb::ndarray<nb::numpy, float>(out, {rows, width}, owner), started, ended};
}

}  // namespace

NB_MODULE(_native, m) {
  // A daemon thread may still hold a lane when the interpreter exits.
  nb::set_leak_warnings(false);
  m.attr("LINE") = kLine;
  m.attr("WIDTH_MULTIPLE") = kWidthMultiple;

  nb::enum_<Type>(m, "Type")
      .value("I8", Type::i8)
      .value("BF16", Type::bf16)
      .value("F32", Type::f32);
  nb::enum_<Rows>(m, "Rows").value("TOKENS", Rows::tokens).value("SEQUENCES", Rows::sequences);
  nb::enum_<Activation>(m, "Activation")
      .value("NONE", Activation::none)
      .value("GELU", Activation::gelu)
      .value("GELU_TANH", Activation::gelu_tanh)
      .value("RELU", Activation::relu)
      .value("SILU", Activation::silu)
      .value("TANH", Activation::tanh);
  nb::enum_<Pooling>(m, "Pooling")
      .value("FIRST", Pooling::first)
      .value("LAST", Pooling::last)
      .value("MAX", Pooling::max)
      .value("MEAN", Pooling::mean)
      .value("MEAN_SQRT", Pooling::mean_sqrt)
      .value("WEIGHTED_MEAN", Pooling::weighted_mean);

  nb::class_<Kernels>(m, "Kernels")
      .def_ro("name", &Kernels::name)
      .def_ro("native_bf16", &Kernels::native_bf16);
  m.def("usable_kernels", usable_kernels, nb::rv_policy::reference);
  m.def("amx_withheld", amx_withheld);

  nb::class_<Slot>(m, "Slot").def(nb::init<Type, bool, int, int, size_t>());
  nb::class_<ThreadPool>(m, "ThreadPool", nb::is_weak_referenceable())
      .def(nb::init<int, std::vector<int>>());
  nb::class_<BoundLane>(m, "Lane")
      .def(nb::init<const Kernels&, std::shared_ptr<ThreadPool>, int>())
      .def("add_embed", add_embed)
      .def("add_input", add_input)
      .def("add_norm", add_norm, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg())
      .def("add_convert", add_convert)
      .def("add_linear", add_linear)
      .def("add_attention", add_attention, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none(), nb::arg())
      .def("add_pool", add_pool)
      .def("finish", &BoundLane::finish)
      .def("run", run, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace crosslane
