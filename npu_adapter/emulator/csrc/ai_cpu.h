// Which launches a card runs on its AI CPU. emulator/ai_cpu.py has the rules.
#pragma once

#include <torch/csrc/jit/python/pybind_utils.h>

#include <unordered_map>
#include <vector>

#include "counters.h"

namespace emulator {

// By operator, the dtypes that need no asking: a call with no others stays on the AI Core.
using AiCoreTypes = std::unordered_map<std::string, std::vector<at::ScalarType>>;
inline AiCoreTypes& ai_core_types = *new AiCoreTypes;
// Never freed: autograd's threads may call it while Python shuts down.
inline py::handle runs_on_ai_cpu;

inline void count_if_on_ai_cpu(const c10::FunctionSchema& schema,
                               c10::ArrayRef<c10::IValue> values) {
  const auto types = ai_core_types.find(schema.name());
  if (types == ai_core_types.end()) return;
  const auto is_other = [&](at::ScalarType type) {
    return std::count(types->second.begin(), types->second.end(), type) == 0;
  };
  bool in_doubt = false;
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i].isTensor()) {
      const auto& tensor = values[i].toTensor();
      in_doubt |= tensor.defined() && !tensor.is_cpu() && is_other(tensor.scalar_type());
    } else if (values[i].isInt() && schema.arguments()[i].name() == "dtype") {
      in_doubt |= is_other(values[i].toScalarType());
    }
  }
  if (!in_doubt) return;
  py::gil_scoped_acquire gil;
  py::dict arguments;
  for (size_t i = 0; i < values.size(); ++i) {
    arguments[py::str(schema.arguments()[i].name())] = torch::jit::toPyObject(values[i]);
  }
  if (runs_on_ai_cpu(schema.name(), arguments).cast<bool>()) ai_cpu.add(schema.name());
}

}  // namespace emulator
