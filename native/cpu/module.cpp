// The Python module. backends/cpu/_native.pyi describes it.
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
#include "../view.hpp"
#include "isa.hpp"
#include "lane.hpp"
#include "offline_lane.hpp"
#include "pack.hpp"

namespace nb = nanobind;

namespace crosslane {
namespace {

using Floats = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;

// A forward pass, with the Python arrays that its steps point into.
struct BoundForward : Forward {
  using Forward::Forward;

  const float* keep(const Floats& array) { return arrays.emplace_back(array).data(); }

  std::vector<Floats> arrays;
};

Outputs outputs(const std::vector<Slot>& slots) {
  Outputs out{{}, int(slots.size())};
  if (slots.empty() || slots.size() > std::size(out.slots)) throw std::length_error("outputs");
  std::copy(slots.begin(), slots.end(), out.slots);
  return out;
}

void add_embed(BoundForward& forward, const std::vector<Slot>& out, Floats words, Floats types,
               Floats positions) {
  forward.add(
      Rows::tokens,
      EmbedStep{outputs(out), {forward.keep(words), forward.keep(types), forward.keep(positions)}});
}

void add_input(BoundForward& forward, Rows rows, const std::vector<Slot>& out, int width) {
  forward.add(rows, InputStep{outputs(out), width});
}

void add_norm(BoundForward& forward, Rows rows, const std::vector<Slot>& out, Slot x,
              std::optional<Slot> residual, int width, Floats weight, Floats bias, float epsilon) {
  forward.add(rows, NormStep{outputs(out), x, residual.value_or(x), residual.has_value(), width,
                             forward.keep(weight), forward.keep(bias), epsilon});
}

void add_convert(BoundForward& forward, Rows rows, const std::vector<Slot>& out, Slot x) {
  forward.add(rows, ConvertStep{outputs(out), x});
}

void add_linear(BoundForward& forward, Rows rows, Slot out, Slot x, Floats weight, Floats bias,
                Activation activation) {
  const float* kept_bias = forward.keep(bias);
  Unlocked unlocked;
  auto packed =
      pack(weight.data(), out.width, x.width, x.type, forward.kernels(), forward.weights());
  forward.add(rows, LinearStep{out, x, packed, kept_bias, activation});
}

void add_attention(BoundForward& forward, Slot out, Slot qkv, int heads, float scale,
                   std::optional<Floats> bias, int bias_centre) {
  forward.add(Rows::sequences, AttentionStep{out, qkv, heads, scale,
                                             bias ? forward.keep(*bias) + bias_centre : nullptr,
                                             bias ? int(bias->shape(1)) : 0});
}

void add_pool(BoundForward& forward, const std::vector<Slot>& out, Slot x, int width,
              const std::vector<Pooling>& modes) {
  PoolStep step{outputs(out), x, width, {}, int(modes.size())};
  if (modes.size() > std::size(step.modes)) throw std::length_error("pooling modes");
  std::copy(modes.begin(), modes.end(), step.modes);
  forward.add(Rows::sequences, step);
}

// Fills `result`. Returns when the batch was launched, and when the work on it started and ended.
template <class AnyLane>
std::tuple<double, double, double> run(AnyLane& lane, nb::handle tokens_in, nb::handle offsets_in,
                                       int pool_from, std::optional<Floats> input,
                                       nb::handle result) {
  const View<const int32_t> tokens(tokens_in), offsets(offsets_in);
  const View<float> out(result);
  require(tokens.rows == 3 && offsets.width > 1, "not a batch");
  const Batch batch{{tokens[0], tokens[1], tokens[2]},
                    offsets[0],
                    input ? input->data() : nullptr,
                    int(offsets.width) - 1,
                    pool_from};
  require(out.rows == lane.forward().result_rows(batch) &&
              out.width == lane.forward().result_width() &&
              (out.rows == 1 || out[1] == out[0] + out.width),
          "the result has another shape");
  Unlocked unlocked;
  const double launched = now();
  const auto [started, ended, deferred] = lane.run(batch, out[0]);
  return {launched + deferred, started, ended};
}

template <class AnyLane, class Pool>
nb::class_<AnyLane> bind_lane(nb::module_& m, const char* name, const char* pool_name) {
  nb::class_<Pool>(m, pool_name, nb::is_weak_referenceable())
      .def(nb::init<int, std::vector<int>>());
  return nb::class_<AnyLane>(m, name)
      .def(nb::init<std::shared_ptr<BoundForward>, std::shared_ptr<Pool>, std::shared_ptr<Gate>>())
      .def("run", run<AnyLane>, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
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
  nb::class_<BoundForward>(m, "Forward")
      .def(nb::init<const Kernels&, int>())
      .def("add_embed", add_embed)
      .def("add_input", add_input)
      .def("add_norm", add_norm, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg())
      .def("add_convert", add_convert)
      .def("add_linear", add_linear)
      .def("add_attention", add_attention, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none(), nb::arg())
      .def("add_pool", add_pool)
      .def("finish", &BoundForward::finish);
  bind_lane<Lane, ThreadPool>(m, "Lane", "ThreadPool").def("stand_by", &Lane::stand_by);
  bind_lane<OfflineLane, OfflinePool>(m, "OfflineLane", "OfflinePool");
}

}  // namespace crosslane
