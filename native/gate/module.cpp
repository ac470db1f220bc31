// The gate, for Python. preemption/_gate.pyi describes it. The cpu and cuda modules take its Gate.
#include <nanobind/nanobind.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "../unlocked.hpp"
#include "../view.hpp"
#include "gate.hpp"

namespace nb = nanobind;

namespace crosslane {
namespace {

// Call `work` inside a Hold or a Watch. With no `with` block, no interrupt can skip its end.
template <class Scope>
nb::object inside(Gate& gate, const nb::callable& work) {
  std::optional<Scope> scope;
  {
    Unlocked unlocked;
    scope.emplace(gate);
  }
  PyObject* result = nullptr;
  try {
    result = PyObject_CallNoArgs(work.ptr());
  } catch (...) {  // the interpreter is exiting: see Unlocked
    scope.reset();
    while (true) pause();
  }
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

}  // namespace

NB_MODULE(_gate, m) {
  nb::set_leak_warnings(false);
  m.attr("PAGE_BYTES") = GatePage::kBytes;
  m.def("gate_path", [](const nb::bytes& uuid) {
    require(uuid.size() == 16, "a UUID has 16 bytes");
    return gate_path(static_cast<const unsigned char*>(uuid.data()));
  });

  nb::class_<Ticket>(m, "Ticket");
  nb::class_<GatePage>(m, "Page")
      .def_prop_ro("word", [](GatePage& page) { return page.word.load(); })
      .def_prop_ro("address", [](GatePage& page) { return reinterpret_cast<uintptr_t>(&page); })
      .def_prop_ro("wanted_until_offset",
                   [](GatePage&) { return offsetof(GatePage, wanted_until); })
      .def("want", &GatePage::want)
      .def("is_wanted", &GatePage::is_wanted)
      .def("next_chance", &GatePage::next_chance)
      .def("raise_", &GatePage::raise)
      .def("lower", &GatePage::lower)
      .def("expire", &GatePage::expire);

  nb::class_<Gate>(m, "Gate")
      .def(nb::new_([](const std::string& path) { return std::make_shared<Gate>(path); }))
      .def_prop_ro("page", [](Gate& gate) -> GatePage& { return gate.page; })
      .def_prop_rw(
          "floor", [](Gate& gate) { return gate.floor.load(); },
          [](Gate& gate, double floor) { gate.floor = floor; })
      .def_prop_ro("suspensions", [](Gate& gate) { return gate.suspensions.load(); })
      .def_prop_ro("suspended", [](Gate& gate) { return gate.suspended.load(); })
      .def("yields", &Gate::yields)
      .def("serve", [](Gate& gate) { gate.mapping.serve(); })
      .def("is_served", [](Gate& gate) { return gate.mapping.is_served(); })
      .def("would_suspend", [](Gate& gate) { return gate.floor < 1 && gate.page.is_wanted(now()); })
      .def("turn_left",
           [](Gate& gate) {
             const double time = now();
             return gate.page.end_of_turn(time) - time;
           })
      .def("holding", inside<Gate::Hold>)
      .def("watching", inside<Gate::Watch>)
      .def("pass_", [](Gate& gate) {
        Unlocked unlocked;
        gate.pass();
      });
}

}  // namespace crosslane
