// Sends a batch through a GPU and waits for it, in one call that does not hold the GIL.
// backends/cuda/link.py is the one caller, and draws what happens.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include "../unlocked.hpp"
#include "port.hpp"
#include "residence.hpp"
#include "staging.hpp"

namespace nb = nanobind;

namespace crosslane {
NB_MODULE(_link, m) {
  nb::set_leak_warnings(false);
  m.attr("LAUNCHES_OFFSET") = Stream::kLaunchesOffset;
  nb::enum_<Role>(m, "Role")
      .value("ONLINE", Role::online)
      .value("GATED", Role::gated)
      .value("UNGATED", Role::ungated)
      .value("PACED", Role::paced);
  nb::class_<Stream>(m, "Stream")
      .def(nb::init<const std::string&, Handle, Handle, Role, std::shared_ptr<Gate>, Handle>())
      .def("__enter__",
           [](Stream& stream) {
             Unlocked unlocked;
             stream.turn.lock();
           })
      .def("__exit__", [](Stream& stream, nb::args) { stream.turn.unlock(); });
  nb::class_<Stager>(m, "Stager")
      .def(nb::init<nb::handle, nb::handle, nb::handle, nb::handle, int>())
      .def("stage", &Stager::stage);
  nb::class_<Port>(m, "Port")
      .def(nb::init<std::shared_ptr<Stream>, Handle, Handle, Handle, Handle, Handle>())
      .def("run", &Port::run, nb::call_guard<Unlocked>());
  nb::class_<Residence>(m, "Residence")
      .def(nb::init<std::shared_ptr<Stream>, Handle, double, double>())
      .def("run", &Residence::run, nb::call_guard<Unlocked>())
      .def("__enter__", &Residence::evict, nb::call_guard<Unlocked>())
      .def("__exit__", [](Residence& residence, nb::args) { residence.admit(); })
      .def_prop_ro("launches", &Residence::launches)
      .def_prop_ro("orders", &Residence::orders)
      .def_prop_ro("is_occupied", &Residence::is_occupied);
}

}  // namespace crosslane
