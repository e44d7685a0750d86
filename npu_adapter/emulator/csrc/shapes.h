// For npu-adapter plan: a Python object answers for the kernels, and memory is only addresses.
#pragma once

#include <sys/mman.h>
#include <torch/csrc/jit/python/pybind_utils.h>

namespace emulator {

// Set once, and never freed: autograd's threads may call it while Python shuts down.
inline py::handle planner;

// Zeros that take no memory until they are written.
inline c10::Storage untouched_memory(size_t bytes) {
  struct Mapping {
    void* data;
    size_t bytes;
  };
  c10::DataPtr data;
  if (bytes < (size_t{1} << 16)) {
    void* zeros = std::calloc(bytes + 1, 1);
    data = c10::DataPtr(zeros, zeros, &std::free, c10::kCPU);
  } else {
    constexpr int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    TORCH_CHECK(start != MAP_FAILED, "This host has no addresses left for ", bytes, " bytes. ",
                "A plan needs vm.overcommit_memory below 2, and no ulimit -v.");
    const auto unmap = [](void* context) {
      std::unique_ptr<Mapping> mapping(static_cast<Mapping*>(context));
      munmap(mapping->data, mapping->bytes);
    };
    data = c10::DataPtr(start, new Mapping{start, bytes}, unmap, c10::kCPU);
  }
  return {c10::Storage::use_byte_size_t(), bytes, std::move(data), nullptr, false};
}

// Returns false if the operator is to be computed after all.
inline bool answered_by_planner(const c10::OperatorHandle& op, torch::jit::Stack* stack,
                                bool syncs) {
  const auto& schema = op.schema();
  py::gil_scoped_acquire gil;
  py::list arguments;
  for (const auto& value : torch::jit::last(*stack, schema.arguments().size())) {
    arguments.append(torch::jit::toPyObject(value));
  }
  const py::object results =
      planner.attr("stock")(schema.name(), schema.overload_name(), arguments, syncs);
  if (results.is_none()) return false;
  torch::jit::drop(*stack, schema.arguments().size());
  for (size_t i = 0; i < schema.returns().size(); ++i) {
    stack->push_back(torch::jit::toIValue(results[py::int_(i)], schema.returns()[i].type()));
  }
  return true;
}

inline bool planner_skips_copy(const at::Tensor& source, const at::Tensor& target) {
  py::gil_scoped_acquire gil;
  return !planner.attr("copy")(source, target).cast<bool>();
}

}  // namespace emulator
