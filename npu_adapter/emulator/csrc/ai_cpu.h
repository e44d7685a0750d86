// Which launches a card runs on its AI CPU. emulator/ai_cpu.py has the table.
#pragma once

#include <unordered_map>
#include <vector>

#include "counters.h"

namespace emulator {

// By operator, the dtypes of its first result for which it has a kernel on the AI Core.
using AiCoreTypes = std::unordered_map<std::string, std::vector<at::ScalarType>>;
inline AiCoreTypes& ai_core_types = *new AiCoreTypes;

// The AI Core still takes a write by index of any dtype, up to 100 positions of short rows.
inline bool is_small_write(const at::Tensor& target, const c10::IValue& indices) {
  int64_t positions = 0, dims = 0;
  for (const auto& item : indices.toListRef()) {
    const bool given = item.isTensor() && item.toTensor().defined();
    const bool masked = given && item.toTensor().dtype() == at::kBool;
    dims += masked ? item.toTensor().dim() : 1;
    if (!given) continue;
    const auto& index = item.toTensor();
    positions = std::max(positions, masked ? index.count_nonzero().item<int64_t>() : index.numel());
  }
  return positions <= 100 && c10::multiply_integers(target.sizes().slice(dims)) <= 128;
}

// `indices` is None, except for a write by index.
inline void count_if_on_ai_cpu(const std::string& name, const at::Tensor& result,
                               const c10::IValue& indices) {
  const auto types = ai_core_types.find(name);
  if (types == ai_core_types.end() || result.numel() == 0) return;
  if (std::count(types->second.begin(), types->second.end(), result.scalar_type())) return;
  if (indices.isList() && result.dtype() != at::kDouble && is_small_write(result, indices)) return;
  ai_cpu.add(name);
}

}  // namespace emulator
