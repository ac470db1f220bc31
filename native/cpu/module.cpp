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
#include "eager.hpp"
#include "isa.hpp"
#include "item_bindings.hpp"
#include "lane.hpp"
#include "offline_lane.hpp"
#include "pack.hpp"

namespace nb = nanobind;

namespace crosslane {
namespace {

using Floats = BoundForward::Floats;
using Items = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;
using Blocks = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

PackedWeight reserve_weight(BoundForward& forward, Format format, Type type, int columns,
                            int depth) {
  return reserve(format, type, columns, depth, forward.kernels(), forward.weights());
}

void pack_floats(BoundForward& forward, const PackedWeight& weight, int first, Floats rows) {
  const int count = rows.shape(0);
  require(weight.format == Format::dense && first + count <= weight.columns &&
              rows.size() == size_t(count) * weight.depth && (first | count) % kWidthMultiple == 0,
          "the rows do not fit the weight");
  Unlocked unlocked;
  fill_dense(weight, first, count, rows.data(), forward.kernels());
}

void pack_blocks(BoundForward& forward, const PackedWeight& weight, int first, Blocks rows) {
  const int count = rows.shape(0);
  require(weight.format != Format::dense && first + count <= weight.columns &&
              rows.shape(1) == file_bytes(weight.format, weight.depth),
          "the blocks do not fit the weight");
  Unlocked unlocked;
  fill_blocks(weight, first, count, rows.data(), forward.kernels().panel_width);
}

void reserve_cache(BoundForward& forward, size_t pages, size_t page_bytes, bool f16) {
  forward.cache = {forward.cache_memory.take(pages * page_bytes), page_bytes, f16};
}

void add_lookup(BoundForward& forward, const std::vector<Slot>& out, const PackedWeight& words) {
  forward.add(Rows::tokens, LookupStep{outputs(out), words});
}

void add_embed(BoundForward& forward, const std::vector<Slot>& out, Floats words, Floats types,
               Floats positions) {
  forward.add(
      Rows::tokens,
      EmbedStep{outputs(out), {forward.keep(words), forward.keep(types), forward.keep(positions)}});
}

void add_input(BoundForward& forward, Height rows, const std::vector<Slot>& out, int width) {
  forward.add(rows, InputStep{outputs(out), width});
}

void add_norm(BoundForward& forward, Height rows, const std::vector<Slot>& out, Slot x,
              std::optional<Slot> residual, int width, Floats weight, Floats bias, float epsilon,
              bool centred) {
  forward.add(rows, NormStep{outputs(out), x, residual.value_or(x), residual.has_value(), width,
                             forward.keep(weight), forward.keep(bias), epsilon, centred});
}

void add_convert(BoundForward& forward, Height rows, const std::vector<Slot>& out, Slot x) {
  forward.add(rows, ConvertStep{outputs(out), x});
}

void add_linear(BoundForward& forward, Height rows, Slot out, Slot x, const PackedWeight& weight,
                int first_column, Floats bias, Activation activation, std::optional<Slot> gate,
                std::optional<Slot> residual) {
  forward.add(rows, LinearStep{out, x, weight, first_column, forward.keep(bias), activation,
                               gate.value_or(out), residual.value_or(out), gate.has_value(),
                               residual.has_value()});
}

void add_rope(BoundForward& forward, const std::vector<Slot>& out, Slot qkv, int heads,
              int kv_heads, Floats frequencies, std::optional<Floats> norms, float magnitude,
              float epsilon) {
  forward.add(Rows::tokens, RopeStep{outputs(out), qkv, heads, kv_heads,
                                     2 * int(frequencies.size()), forward.keep(frequencies),
                                     norms ? forward.keep(*norms) : nullptr, magnitude, epsilon});
}

// Each call takes the next stretch of every page.
void add_paged_attention(BoundForward& forward, Slot out, Slot qkv, int heads, int kv_heads,
                         int behind, float scale) {
  const PagedStep step{out, qkv, heads, kv_heads, behind, scale, forward.cache};
  forward.cache.layer += kPageTokens * (qkv.width - out.width) * (step.cache.f16 ? 2 : 4);
  forward.add(Rows::tokens, RememberStep{step});
  forward.add(Rows::sequences, step);
}

void add_pick(BoundForward& forward, const std::vector<Slot>& out, Slot x) {
  forward.add(Rows::picks, PickStep{outputs(out), x});
}

void add_attention(BoundForward& forward, Slot out, Slot qkv, int heads, int kv_heads, int behind,
                   int ahead, float scale, std::optional<Floats> bias, int bias_centre) {
  forward.add(Rows::sequences, AttentionStep{out, qkv, heads, kv_heads, behind, ahead, scale,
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
                                       nb::handle result, nb::handle pages_in, nb::handle picks_in,
                                       std::optional<Items> items) {
  const View<const int32_t> tokens(tokens_in), offsets(offsets_in);
  const View<float> out(result);
  require(tokens.rows == 3 && offsets.width > 1, "not a batch");
  std::optional<View<const int32_t>> pages, picks;
  Paging paging{};
  if (lane.forward().is_paged()) {
    pages.emplace(pages_in), picks.emplace(picks_in);
    paging = {(*pages)[0], size_t((*pages)[1] - (*pages)[0]), (*picks)[0], int(picks->width)};
  }
  const Batch batch{{tokens[0], tokens[1], tokens[2]},
                    offsets[0],
                    input ? input->data() : nullptr,
                    int(offsets.width) - 1,
                    pool_from,
                    paging,
                    items ? static_cast<const std::byte*>(items->data()) : nullptr};
  require((items ? items->nbytes() : 0) == batch.sequences * lane.forward().item_bytes(),
          "the items have another size");
  require(out.rows == lane.forward().result_rows(batch) &&
              out.width == lane.forward().result_width() &&
              (out.rows <= 1 || out[1] == out[0] + out.width),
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
      .def("run", run<AnyLane>, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg().none() = nb::none(), nb::arg().none() = nb::none(),
           nb::arg().none() = nb::none());
}

}  // namespace

NB_MODULE(_native, m) {
  // A daemon thread may still hold a lane when the interpreter exits.
  nb::set_leak_warnings(false);
  m.attr("BAND") = kBand;
  m.attr("LINE") = kLine;
  m.attr("MOST_OUTPUTS") = std::size(Outputs{}.slots);
  m.attr("WIDTH_MULTIPLE") = kWidthMultiple;
  m.attr("NO_LIMIT") = kNoLimit;

  nb::enum_<Format>(m, "Format")
      .value("F32", Format::dense)
      .value("Q8_0", Format::q8_0)
      .value("Q4_0", Format::q4_0)
      .value("Q5_0", Format::q5_0)
      .value("Q4_K", Format::q4_k)
      .value("Q5_K", Format::q5_k)
      .value("Q6_K", Format::q6_k);
  nb::enum_<Type>(m, "Type")
      .value("I8", Type::i8)
      .value("BF16", Type::bf16)
      .value("F32", Type::f32);
  nb::enum_<Rows>(m, "Rows")
      .value("TOKENS", Rows::tokens)
      .value("SEQUENCES", Rows::sequences)
      .value("PICKS", Rows::picks);
  nb::enum_<Activation>(m, "Activation")
      .value("NONE", Activation::none)
      .value("GELU", Activation::gelu)
      .value("GELU_TANH", Activation::gelu_tanh)
      .value("RELU", Activation::relu)
      .value("SILU", Activation::silu)
      .value("TANH", Activation::tanh)
      .value("SIGMOID", Activation::sigmoid)
      .value("RELU6", Activation::relu6)
      .value("HARD_SWISH", Activation::hard_swish)
      .value("MISH", Activation::mish)
      .value("MISH_SLOPE", Activation::mish_slope);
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

  nb::class_<Height>(m, "Height").def(nb::init<Rows, int>());
  nb::class_<Slot>(m, "Slot").def(nb::init<Type, bool, int, int, size_t, bool>());
  nb::class_<PackedWeight>(m, "PackedWeight");
  nb::class_<BoundForward> forward(m, "Forward");
  forward.def(nb::init<const Kernels&, int, int>())
      .def("reserve_weight", reserve_weight)
      .def("pack_floats", pack_floats)
      .def("pack_blocks", pack_blocks)
      .def("reserve_cache", reserve_cache)
      .def("add_lookup", add_lookup)
      .def("add_embed", add_embed)
      .def("add_input", add_input)
      .def("add_norm", add_norm, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg())
      .def("add_convert", add_convert)
      .def("add_linear", add_linear, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none())
      .def("add_rope", add_rope, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none(), nb::arg(), nb::arg())
      .def("add_paged_attention", add_paged_attention)
      .def("add_pick", add_pick)
      .def("add_attention", add_attention, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("add_pool", add_pool)
      .def("finish", &BoundForward::finish);
  bind_items(m, forward);
  bind_lane<Lane, ThreadPool>(m, "Lane", "ThreadPool").def("stand_by", &Lane::stand_by);
  bind_lane<OfflineLane, OfflinePool>(m, "OfflineLane", "OfflinePool");
  bind_eager(m);
}

}  // namespace crosslane
