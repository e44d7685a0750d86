// The emulator's only translation unit: torch's headers take most of the time to compile.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <pybind11/stl.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/utils/pybind.h>

#include "hooks.h"
#include "kernels.h"
#include "process_group.h"

PYBIND11_MODULE(npu_emulator_runtime, module) {
  using namespace emulator;

  module.def("install", [](const std::vector<std::string>& on_host,
                           const std::vector<std::string>& unchanged, py::object synchronize,
                           const AiCoreTypes& types, py::object rule) {
    ai_core_types = types;
    runs_on_ai_cpu = rule.release();
    c10::impl::registerDeviceGuard(kNpu, new Guard);
    c10::SetAllocator(kNpu, &DeviceAllocator::instance());
    at::RegisterPrivateUse1HooksInterface(new Hooks);
    register_kernels(on_host, unchanged);
    finish_collectives = [callback = new Delegate(std::move(synchronize))] {
      callback->call("__call__");
    };
  });

  module.def("visible_devices", &visible_devices);
  module.def("runtime_devices", &runtime_devices);
  module.def("use_device", &use_device);
  module.def("in_use", [] { return in_use.load(); });
  module.def("forked", [] { return forked.load(); });
  module.def("after_fork", &after_fork);
  module.def("current_device", [] { return int{current_device}; });
  module.def("set_device", [](int64_t index) { current_device = checked_index(index); });
  module.def("default_generator", [](int index) {
    return py::reinterpret_steal<py::object>(
        THPGenerator_initDefaultGenerator(Generator::default_for(index)));
  });

  module.def("random_offset", &Generator::offset_for);
  module.def("on_host", &on_host);
  module.def("autocast", [](const at::Tensor& tensor, at::ScalarType dtype) {
    return at::autocast::cached_cast(dtype, tensor, kNpu);
  });

  module.def("use_shapes_alone", [](py::object object) { planner = object.release(); });
  module.def("planner", [] { return py::reinterpret_borrow<py::object>(planner ? planner : Py_None); });
  module.def("held_bytes", [] { return DeviceAllocator::instance().held_bytes(); });
  module.def("usage_peak", [](bool reset) { return DeviceAllocator::instance().usage_peak(reset); },
             py::arg("reset"));
  py::class_<Counter>(module, "Counter")
      .def("add", &Counter::add, py::arg("name"), py::arg("count") = 1)
      .def("read", &Counter::read)
      .def("reset", &Counter::reset);
  module.attr("launches") = py::cast(&launches, py::return_value_policy::reference);
  module.attr("syncs") = py::cast(&syncs, py::return_value_policy::reference);
  module.attr("ai_cpu") = py::cast(&ai_cpu, py::return_value_policy::reference);

  bind_process_group(module);
}
