// The shell of the hccl backend. torch needs C++ classes; the behaviour is in hccl/*.py.
#pragma once

#include <pybind11/chrono.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/utils/pybind.h>

namespace emulator {

// A Python object that any thread may call or drop.
class Delegate {
 public:
  explicit Delegate(py::object object) : object_(object.release()) {}
  Delegate(const Delegate&) = delete;

  ~Delegate() {
    if (!Py_IsInitialized()) return;
    py::gil_scoped_acquire gil;
    object_.dec_ref();
  }

  template <typename Result = void, typename... Args>
  Result call(const char* method, const Args&... args) const {
    py::gil_scoped_acquire gil;
    return object_.attr(method)(py::cast(args, py::return_value_policy::copy)...)
        .template cast<Result>();
  }

  py::handle object() const { return object_; }

 private:
  py::handle object_;
};

class Work final : public c10d::Work {
 public:
  explicit Work(py::object work) : work_(std::move(work)) {}

  bool isCompleted() override { return work_.call<bool>("is_completed"); }
  std::vector<at::Tensor> result() override { return work_.call<std::vector<at::Tensor>>("result"); }
  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() override { wait(kNoTimeout); }
  bool wait(std::chrono::milliseconds timeout) override {
    work_.call("wait", timeout);
    return true;
  }

  // On a card the future is complete at once, and its users' streams wait. Here the caller does.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    try {
      wait(kNoTimeout);
      future->markCompleted(c10::IValue(result()));
    } catch (const std::exception& error) {
      future->setError(std::make_exception_ptr(std::runtime_error(error.what())));
    }
    return future;
  }

 private:
  Delegate work_;
};

class ProcessGroupHCCL final : public c10d::Backend {
 public:
  using Started = c10::intrusive_ptr<c10d::Work>;
  using Tensors = std::vector<at::Tensor>;
  using Lists = std::vector<Tensors>;

  struct Options : c10d::Backend::Options {
    Options() : c10d::Backend::Options("hccl") {}
    std::chrono::milliseconds op_timeout{0};
    bool is_high_priority_stream = false;
    std::string group_id;
    std::unordered_map<std::string, std::variant<uint32_t, uint64_t, int32_t, std::string>> config;
  };

  ProcessGroupHCCL(int rank, int size, py::object group)
      : c10d::Backend(rank, size), group(std::move(group)) {}

  template <typename... Args>
  Started start(const char* method, const Args&... args) {
    py::gil_scoped_acquire gil;
    auto work = group.call<py::object>(method, args...);
    if (work.is_none()) return {};
    return c10::make_intrusive<Work>(std::move(work));
  }

  const std::string getBackendName() const override { return "hccl"; }
  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { group.call("start_coalescing"); }
  Started endCoalescing() override { return start("end_coalescing"); }
  void shutdown() override { group.call("shutdown"); }
  void setTimeout(std::chrono::milliseconds timeout) override { group.call("set_timeout", timeout); }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return group.call<uint64_t>("sequence_number"); }

  Started broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return start("broadcast", tensors, options);
  }
  Started allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return start("all_reduce", tensors, options);
  }
  Started allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return start("all_reduce_coalesced", tensors, options);
  }
  Started reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return start("reduce", tensors, options);
  }
  Started allgather(Lists& out, Tensors& in, const c10d::AllgatherOptions& options) override {
    return start("all_gather", out, in, options);
  }
  Started _allgather_base(at::Tensor& out, at::Tensor& in,
                          const c10d::AllgatherOptions& options) override {
    return start("all_gather_tensors", Tensors{out}, Tensors{in}, options);
  }
  Started allgather_into_tensor_coalesced(Tensors& out, Tensors& in,
                                          const c10d::AllgatherOptions& options) override {
    return start("all_gather_tensors", out, in, options);
  }
  Started gather(Lists&, Tensors&, const c10d::GatherOptions&) override {
    TORCH_CHECK(false, "ProcessGroupHCCL does not support gather");
  }
  Started scatter(Tensors& out, Lists& in, const c10d::ScatterOptions& options) override {
    return start("scatter", out, in, options);
  }
  Started reduce_scatter(Tensors& out, Lists& in,
                         const c10d::ReduceScatterOptions& options) override {
    return start("reduce_scatter", out, in, options);
  }
  Started _reduce_scatter_base(at::Tensor& out, at::Tensor& in,
                               const c10d::ReduceScatterOptions& options) override {
    return start("reduce_scatter_tensor", out, in, options);
  }
  Started reduce_scatter_tensor_coalesced(Tensors& out, Tensors& in,
                                          const c10d::ReduceScatterOptions& options) override {
    return start("reduce_scatter_coalesced", out, in, options);
  }
  Started alltoall_base(at::Tensor& out, at::Tensor& in, std::vector<int64_t>& out_splits,
                        std::vector<int64_t>& in_splits,
                        const c10d::AllToAllOptions& options) override {
    return start("all_to_all_single", out, in, out_splits, in_splits, options);
  }
  Started alltoall(Tensors& out, Tensors& in, const c10d::AllToAllOptions& options) override {
    return start("all_to_all", out, in, options);
  }
  // HCCL has no tags: messages between two ranks match in the order of their calls.
  Started send(Tensors& tensors, int peer, int) override { return start("send", tensors, peer); }
  Started recv(Tensors& tensors, int peer, int) override { return start("recv", tensors, peer); }
  Started barrier(const c10d::BarrierOptions&) override { return start("barrier"); }

  Delegate group;
};

inline void bind_process_group(py::module_& module) {
  using Group = ProcessGroupHCCL;
  using Options = Group::Options;
  py::class_<Group, c10d::Backend, c10::intrusive_ptr<Group>> group(module, "ProcessGroupHCCL");
  group
      .def(py::init([](int rank, int size, py::object delegate) {
        return c10::make_intrusive<Group>(rank, size, std::move(delegate));
      }))
      .def_property_readonly("_group", [](const Group& self) {
        return py::reinterpret_borrow<py::object>(self.group.object());
      });
  py::class_<Options, c10d::Backend::Options, c10::intrusive_ptr<Options>>(group, "Options")
      .def(py::init([] { return c10::make_intrusive<Options>(); }))
      .def_readwrite("op_timeout", &Options::op_timeout)
      .def_readwrite("is_high_priority_stream", &Options::is_high_priority_stream)
      .def_readwrite("group_id", &Options::group_id)
      .def_readwrite("hccl_config", &Options::config);
  module.def("as_work", [](py::object work) -> Group::Started {
    return c10::make_intrusive<Work>(std::move(work));
  });
}

}  // namespace emulator
