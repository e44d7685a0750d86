// Device tensors seen as CPU tensors, and back, without copies.
#pragma once

#include "memory.h"

namespace emulator {

inline bool on_device(const at::Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == kNpu;
}

inline at::Tensor tensor_like(const at::Tensor& model, c10::Storage storage, c10::DispatchKey key) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                         c10::DispatchKeySet(key), model.dtype());
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  if (model.is_conj()) impl->_set_conj(true);
  if (model.is_neg()) impl->_set_neg(true);
  return tensor;
}

// The aliases of one call. Tensors that share memory on the device share it on the host too,
// so that the CPU kernels' overlap checks work.
class Aliases {
 public:
  at::Tensor to_host(const at::Tensor& tensor) {
    for (const auto& [device, host] : tensors_) {
      if (device.is_same(tensor)) return host;
    }
    use_device();
    const size_t needed = at::detail::computeStorageNbytes(
        tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
    TORCH_CHECK(tensor.numel() == 0 || needed <= tensor.storage().nbytes(), "A tensor of size ",
                tensor.sizes(), " was used after its NPU memory had been freed or shrunk");
    auto host = tensor_like(tensor, host_storage(tensor.storage()), c10::DispatchKey::CPU);
    tensors_.emplace_back(tensor, host);
    return host;
  }

  at::Tensor to_device(const at::Tensor& result, c10::DeviceIndex index) {
    if (!result.defined()) return result;
    for (const auto& [device, host] : tensors_) {
      if (host.is_same(result)) return device;
    }
    TORCH_CHECK(result.layout() == c10::kStrided && !result.is_quantized(),
                "The emulated NPU holds only dense tensors");
    return tensor_like(result, device_storage(result.storage(), index),
                       c10::DispatchKey::PrivateUse1);
  }

  // A kernel may have resized its outputs.
  void write_back() {
    for (const auto& [device, host] : storages_) {
      if (host.data() == device.data()) continue;
      device.set_data_ptr_noswap(DeviceAllocator::instance().adopt(device.device().index(), host));
      device.set_nbytes(host.nbytes());
    }
    for (const auto& [device, host] : tensors_) {
      auto* impl = device.unsafeGetTensorImpl();
      if (host.storage().data() != device.storage().data()) {
        impl->set_storage_keep_dtype(device_storage(host.storage(), device.device().index()));
      }
      if (host.sizes() != device.sizes() || host.strides() != device.strides() ||
          host.storage_offset() != device.storage_offset()) {
        impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      }
    }
  }

 private:
  c10::Storage host_storage(const c10::Storage& storage) {
    for (const auto& [device, host] : storages_) {
      if (device.is_alias_of(storage)) return host;
    }
    c10::DataPtr data(storage.mutable_data(), new c10::Storage(storage),
                      [](void* owner) { delete static_cast<c10::Storage*>(owner); }, c10::kCPU);
    c10::Storage host(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data),
                      c10::GetCPUAllocator(), storage.resizable());
    storages_.emplace_back(storage, host);
    return host;
  }

  c10::Storage device_storage(const c10::Storage& storage, c10::DeviceIndex index) {
    for (const auto& [device, host] : storages_) {
      if (host.is_alias_of(storage)) return device;
    }
    auto& allocator = DeviceAllocator::instance();
    c10::Storage device(c10::Storage::use_byte_size_t(), storage.nbytes(),
                        allocator.adopt(index, storage), &allocator, true);
    storages_.emplace_back(device, storage);
    return device;
  }

  c10::SmallVector<std::pair<at::Tensor, at::Tensor>, 4> tensors_;
  c10::SmallVector<std::pair<c10::Storage, c10::Storage>, 4> storages_;
};

inline at::Tensor on_host(const at::Tensor& tensor) {
  return on_device(tensor) ? Aliases().to_host(tensor) : tensor;
}

}  // namespace emulator
