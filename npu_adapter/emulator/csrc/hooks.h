// How torch's device-independent code reaches the device.
#pragma once

#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "generator.h"
#include "memory.h"

namespace emulator {

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return runtime_devices() > 0; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return in_use && !forked; }
  c10::DeviceIndex deviceCount() const override { return runtime_devices(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  void setCurrentDevice(c10::DeviceIndex device) const override { exchangeDevice(device); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    return std::exchange(current_device, checked_index(device));
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override {
    return exchangeDevice(device);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return Generator::default_for(device);
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return Generator::create(device);
  }

  at::Device getDeviceFromPtr(void*) const override { return {kNpu, current_device}; }
  bool isPinnedPtr(const void* data) const override {
    return PinnedAllocator::instance().holds(data);
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedAllocator::instance(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    DeviceAllocator::instance().resize(storage, bytes);
  }
};

}  // namespace emulator
