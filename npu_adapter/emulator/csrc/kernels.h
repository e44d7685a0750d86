// The operators that the fallback cannot serve: allocation and copies.
#pragma once

#include <ATen/NativeFunctions.h>
#include <torch/library.h>

#include "fallback.h"

namespace emulator {

constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);

inline c10::Device allocation_device(std::optional<c10::Device> device, std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return {kNpu, checked_index(device ? device->index() : -1)};
}

inline at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype,
                        std::optional<c10::Layout>, std::optional<c10::Device> device,
                        std::optional<bool> pinned, std::optional<c10::MemoryFormat> format) {
  c10::DeviceGuard guard(allocation_device(device, pinned));
  return at::detail::empty_generic(size, &DeviceAllocator::instance(), kDeviceKeys,
                                   c10::dtype_or_default(dtype), format);
}

inline at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                                std::optional<at::ScalarType> dtype, std::optional<c10::Layout>,
                                std::optional<c10::Device> device, std::optional<bool> pinned) {
  c10::DeviceGuard guard(allocation_device(device, pinned));
  return at::detail::empty_strided_generic(size, stride, &DeviceAllocator::instance(), kDeviceKeys,
                                           c10::dtype_or_default(dtype));
}

inline at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  at::AutoDispatchBelowADInplaceOrView no_autograd;
  if (on_device(source) && on_device(target) && source.dtype() != target.dtype() &&
      (c10::isFloat8Type(source.scalar_type()) || c10::isFloat8Type(target.scalar_type()))) {
    TORCH_CHECK(is_a5(), "only an A5 casts ", source.dtype(), " to ", target.dtype(),
                " (hicann/ops-math@c419332, math/cast/docs/aclnnCast.md)");
  }
  if (planner && planner_skips_copy(source, target)) return target;
  Aliases aliases;
  if (on_device(source) && on_device(target)) {
    launches.add("aten::copy_");
    aliases.to_host(target).copy_(aliases.to_host(source));
    return target;
  }
  const bool to_host = on_device(source);
  const at::Tensor& host = to_host ? target : source;
  const auto stream = current_stream((to_host ? source : target).device());
  // With pageable memory, a copy blocks whatever the caller asked for.
  const bool blocks = !non_blocking || !PinnedAllocator::instance().holds(host.storage().data());
  if (!to_host) {
    launches.add("copy_to_device");
    if (blocks) transfers.finish(transfers.queued_on(stream));
    transfers.finish_into(host, stream);
    aliases.to_host(target).copy_(source);
    return target;
  }
  launches.add("copy_to_host");
  const bool deferred = !blocks && host.is_non_overlapping_and_dense();
  if (!deferred) wait_for(stream, "copy_to_host");
  transfers.finish_into(host, std::nullopt);
  target.copy_(aliases.to_host(source));
  if (deferred) transfers.begin(stream, host);
  return target;
}

inline at::Tensor to_copy(const at::Tensor& self, std::optional<at::ScalarType> dtype,
                          std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                          std::optional<bool> pinned, bool non_blocking,
                          std::optional<c10::MemoryFormat> format) {
  if (dtype == at::kDouble && self.scalar_type() != at::kDouble && !layout && !device) {
    TORCH_WARN_ONCE("Device do not support double dtype now, dtype cast replace with float.");
    dtype = at::kFloat;
  }
  TORCH_CHECK(!format || format == c10::MemoryFormat::Preserve ||
                  format == c10::MemoryFormat::Contiguous,
              "Only contiguous_format or preserve_format is supported.");
  return at::native::_to_copy(self, dtype, layout, device, pinned, non_blocking, format);
}

inline at::Tensor& set_empty(at::Tensor& self) {
  return self.set_(at::empty({0}, self.options()).storage(), 0, {0}, {});
}

inline void record_stream(at::Tensor&, c10::Stream) {}

// Without this, Module.to makes new parameters and loses the attributes set on the old ones.
inline bool shallow_copy_fits(const at::Tensor& self, const at::Tensor& other) {
  const auto dense = [](const at::Tensor& tensor) {
    return tensor.key_set().has(c10::DispatchKey::Dense) && (tensor.is_cpu() || on_device(tensor));
  };
  return (dense(self) && dense(other)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(other.key_set());
}

inline torch::Library& library(const char* space, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

inline void register_kernels(const std::vector<std::string>& on_host,
                             const std::vector<std::string>& unchanged) {
  using torch::CppFunction;
  constexpr auto key = c10::DispatchKey::PrivateUse1;
  library("_", key).fallback(CppFunction::makeFromBoxedFunction<&run_on_host>());
  auto& aten = library("aten", key);
  for (const auto& name : on_host) {
    aten.impl(name.c_str(), CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
  for (const auto& name : unchanged) {
    aten.impl(name.c_str(), CppFunction::makeFromBoxedFunction<&run_unchanged>());
  }
  aten.impl("empty.memory_format", TORCH_FN(empty));
  aten.impl("empty_strided", TORCH_FN(empty_strided));
  aten.impl("_copy_from", TORCH_FN(copy_from));
  aten.impl("_to_copy", TORCH_FN(to_copy));
  aten.impl("set_", TORCH_FN(set_empty));
  aten.impl("record_stream", TORCH_FN(record_stream));
  for (auto* place : {&aten, &library("aten", c10::DispatchKey::AutogradPrivateUse1)}) {
    place->impl("_has_compatible_shallow_copy_type", TORCH_FN(shallow_copy_fits));
  }
  // The copy applies these flags itself; resolving them first would copy for ever.
  for (auto flag : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
    library("aten", flag).impl("_copy_from", CppFunction::makeFallthrough());
  }
}

}  // namespace emulator
