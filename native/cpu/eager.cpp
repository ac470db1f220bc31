// Single ops on a caller's arrays, which backends/cpu/eager.py vouches for.
#include "eager.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <string_view>

#include "../unlocked.hpp"
#include "eager_passes.hpp"
#include "eager_products.hpp"

namespace nb = nanobind;

namespace crosslane {

#define CROSSLANE_EACH(isa)                \
  namespace isa {                          \
  extern const ArrayKernels array_kernels; \
  }
CROSSLANE_ISAS
#undef CROSSLANE_EACH

namespace {

const ArrayKernels& arrays_for(const Kernels& kernels) {
#define CROSSLANE_EACH(isa) &isa::array_kernels,
  for (const ArrayKernels* arrays : {CROSSLANE_ISAS}) {
    if (std::string_view(arrays->name) == kernels.name) return *arrays;
  }
  throw std::logic_error("an instruction set has no ArrayKernels");
}

}  // namespace

void bind_eager(nb::module_& parent) {
  using namespace eager;
  nb::module_ m = parent.def_submodule("eager");
  m.attr("SUMMED_ROWS") = kSummedRows;
  m.attr("LONGEST_RUN") = kLongestRun;
  nb::enum_<Number>(m, "Number")
      .value("F32", Number::f32)
      .value("BF16", Number::bf16)
      .value("F16", Number::f16);
  nb::class_<Array>(m, "Array")
      .def("__init__", [](Array* self, uintptr_t address, Number number, size_t rows, size_t width,
                          size_t row_bytes) {
        new (self) Array{reinterpret_cast<std::byte*>(address), number, rows, width, row_bytes};
      });
  const nb::call_guard<Unlocked> unlocked;
  nb::class_<Machine>(m, "Machine")
      .def("__init__",
           [](Machine* self, const Kernels& kernels, int threads) {
             auto pool = std::make_shared<ThreadPool>(threads, std::vector<int>());
             new (self) Machine{kernels, arrays_for(kernels), pool};
           })
      .def("scale", scale, unlocked)
      .def("norm", norm, unlocked)
      .def("linear", linear, unlocked)
      .def("attention", attention, unlocked)
      .def("conv", conv, unlocked)
      .def("depthwise", depthwise, unlocked)
      .def("sum_rows", sum_rows, unlocked)
      .def("sum_columns", sum_columns, unlocked);
}

}  // namespace crosslane
