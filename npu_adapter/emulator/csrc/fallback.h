// One kernel for nearly every operator: check the devices, then run the CPU's kernel in place.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "ai_cpu.h"
#include "aliases.h"
#include "generator.h"
#include "streams.h"

namespace emulator {

constexpr c10::DispatchKeySet kCpuKernel(c10::DispatchKey::CPU);
constexpr char kWriteByIndex[] = "aten::_index_put_impl_";

inline void for_tensors(const c10::IValue& value, c10::function_ref<void(const at::Tensor&)> visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const auto& item : value.toListRef()) for_tensors(item, visit);
  }
}

inline void map_tensors(c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> map) {
  if (value.isTensor()) {
    value = map(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      const c10::IValue item = list.get(i);
      if (item.isTensor()) list.set(i, map(item.toTensor()));
    }
    value = std::move(list);
  }
}

inline std::optional<c10::Device> device_of(c10::ArrayRef<c10::IValue> values) {
  std::optional<c10::Device> device;
  for (const auto& value : values) {
    if (value.isDevice() && value.toDevice().type() == kNpu) {
      return c10::Device(kNpu, checked_index(value.toDevice().index()));
    }
    for_tensors(value, [&](const at::Tensor& tensor) {
      if (!device && on_device(tensor)) device = tensor.device();
    });
  }
  return device;
}

// The device of a tensor that has no business in this call. The host may supply scalars and indices.
inline std::optional<c10::Device> stray_device(const c10::FunctionSchema& schema,
                                               c10::ArrayRef<c10::IValue> values,
                                               c10::Device device) {
  std::optional<c10::Device> stray;
  for (size_t i = 0; i < values.size(); ++i) {
    const auto& argument = schema.arguments()[i];
    for_tensors(values[i], [&](const at::Tensor& tensor) {
      if (tensor.device() == device) return;
      const bool written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
      const bool from_host = (tensor.dim() == 0 && !written) || argument.name() == "scalars" ||
                             (argument.name() == "indices" && values[i].isList());
      if (!tensor.is_cpu() || !from_host) stray = tensor.device();
    });
  }
  return stray;
}

// Whether the host has to see the data: for a value, or for the size of the result.
inline bool host_waits(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values) {
  if (op.hasTag(at::Tag::data_dependent_output)) return true;
  const auto& name = op.schema().name();
  if (name != "aten::index" && name != kWriteByIndex) {
    if (!op.hasTag(at::Tag::dynamic_output_shape)) return false;
    return name != "aten::repeat_interleave" || values.back().isNone();
  }
  // A mask becomes the positions of its true elements first, for a write too.
  bool masked = false;
  for_tensors(values[1], [&](const at::Tensor& index) {
    masked |= index.dtype() == at::kBool && on_device(index);
  });
  return masked;
}

// On A2 and A3 the stock GELU is the tanh form, whatever the call asks for.
inline bool ignores_approximate(const std::string& name) {
  if (!name.starts_with("aten::gelu") || is_a5()) return false;
  const char* compatible = std::getenv("TORCH_NPU_USE_COMPATIBLE_IMPL");
  return compatible == nullptr || std::string(compatible) != "1";
}

// How far a random operator moves the generator. On an A5 some count their elements, as on CUDA.
inline uint64_t random_offset(const std::string& name, c10::ArrayRef<c10::IValue> values) {
  const auto is = [&](const char* start) { return name.starts_with(start); };
  if (!is("aten::normal") && !is("aten::uniform") && !is("aten::random") &&
      !is("aten::exponential") && !is("aten::multinomial")) {
    return Generator::kOffsetPerKernel;
  }
  int64_t elements = 0;
  bool is_wide = false;
  for (const auto& value : values) {
    for_tensors(value, [&](const at::Tensor& tensor) {
      elements = std::max(elements, tensor.numel());
      is_wide |= is("aten::random") && values.size() == 2 && tensor.dtype() == at::kLong;
    });
  }
  return Generator::offset_for(elements, is_wide ? 2 : 4);
}

inline void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const size_t first = stack->size() - schema.arguments().size();
  const auto values = c10::ArrayRef<c10::IValue>(*stack).slice(first);
  const auto device = device_of(values);
  // Only a generator led here, and the CPU's kernel will refuse it.
  if (!device) return op.redispatchBoxed(kCpuKernel, stack);

  if (const auto stray = stray_device(schema, values, *device)) {
    // Lists that span devices are legal, and take torch's loop over single tensors.
    if (schema.name().starts_with("aten::_foreach_")) return op.redispatchBoxed(kCpuKernel, stack);
    TORCH_CHECK(false, "Expected all tensors to be on the same device, but found at least two "
                "devices, ", *device, " and ", *stray, "! (in ", schema.name(), ")");
  }
  use_device();
  if (host_waits(op, values)) wait_for(current_stream(*device), schema.name());
  if (schema.name() != "aten::_local_scalar_dense") launches.add(schema.name());
  count_if_on_ai_cpu(schema, values);
  if (planner && answered_by_planner(op, stack, host_waits(op, values))) return;

  Aliases aliases;
  const bool seeded = op.hasTag(at::Tag::nondeterministic_seeded);
  const uint64_t offset = seeded ? random_offset(schema.name(), values) : Generator::kOffsetPerKernel;
  for (size_t i = 0; i < values.size(); ++i) {
    c10::IValue& value = (*stack)[first + i];
    if (value.isGenerator()) {
      value = Generator::draw(value.toGenerator(), offset);
    } else if (seeded && value.isNone() && schema.arguments()[i].name() == "generator") {
      value = Generator::draw(Generator::default_for(device->index()), offset);
    } else if (value.isDevice()) {
      value = c10::Device(c10::kCPU);
    } else if (value.isString() && ignores_approximate(schema.name())) {
      value = std::string("tanh");
    } else {
      map_tensors(value, [&](const at::Tensor& t) { return on_device(t) ? aliases.to_host(t) : t; });
    }
  }
  {
    at::AutoDispatchBelowADInplaceOrView no_autograd;
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    op.redispatchBoxed(kCpuKernel, stack);
    if (stack->size() > first && (*stack)[first].isTensor() && (*stack)[first].toTensor().defined()) {
      // The CPU gives a new result its input's strides. A card allocates it contiguous.
      if (op.hasTag(at::Tag::pointwise) && !schema.returns()[0].alias_info()) {
        (*stack)[first] = (*stack)[first].toTensor().contiguous();
      }
    }
  }
  aliases.write_back();
  for (size_t i = first; i < stack->size(); ++i) {
    map_tensors((*stack)[i], [&](const at::Tensor& t) { return aliases.to_device(t, device->index()); });
  }
}

// For views, resize_ and set_, whose CPU kernels serve any device that has host addresses.
inline void run_unchanged(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& self = (*stack)[stack->size() - op.schema().arguments().size()].toTensor();
  c10::OptionalDeviceGuard guard;
  if (on_device(self)) guard.reset_device(self.device());
  op.redispatchBoxed(kCpuKernel, stack);
}

}  // namespace emulator
