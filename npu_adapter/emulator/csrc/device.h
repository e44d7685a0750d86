// Which devices exist, which one is current, and whether this process may use them.
#pragma once

#include <c10/core/Device.h>
#include <torch/csrc/utils/device_lazy_init.h>

#include <atomic>
#include <cstdlib>
#include <cstring>

namespace emulator {

constexpr auto kNpu = c10::DeviceType::PrivateUse1;
constexpr int kDefaultDevices = 8;
constexpr int kMaxDevices = 64;

inline std::atomic<bool> in_use{false};
inline std::atomic<bool> forked{false};
inline thread_local c10::DeviceIndex current_device = 0;

// Activation has checked that the variable names a chip.
inline bool is_a5() {
  const char* chip = std::getenv("NPU_ADAPTER_CHIP");
  return chip != nullptr && std::strchr(chip, '5') != nullptr;
}

// The runtime reads ids up to the first stray character, and wants them in ascending order.
inline int visible_devices() {
  const char* text = std::getenv("ASCEND_RT_VISIBLE_DEVICES");
  if (text == nullptr) return kDefaultDevices;
  int count = 0;
  for (long previous = -1; *text >= '0' && *text <= '9'; ++count) {
    char* end = nullptr;
    const long id = std::strtol(text, &end, 10);
    if (id <= previous) return 0;
    if (id >= kMaxDevices) break;
    previous = id;
    text = *end == ',' ? end + 1 : end;
  }
  return count;
}

// Like the real runtime's count, this one never changes once it has been asked for.
inline int runtime_devices() {
  static const int count = visible_devices();
  return count;
}

inline c10::DeviceIndex checked_index(int64_t index) {
  if (index < 0) index = current_device;
  TORCH_CHECK(index < runtime_devices(), "Invalid device ID ", index, ": ", runtime_devices(),
              " NPUs are visible. Check ASCEND_RT_VISIBLE_DEVICES.");
  return static_cast<c10::DeviceIndex>(index);
}

inline void use_device() {
  TORCH_CHECK(!forked, "Cannot re-initialize NPU in forked subprocess. To use NPU with "
                       "multiprocessing, you must use the 'spawn' start method");
  if (in_use) return;
  checked_index(current_device);
  in_use = true;
  at::globalContext().lazyInitDevice(kNpu);
}

inline void after_fork() {
  if (!in_use) return;
  forked = true;
  torch::utils::set_requires_device_init(kNpu, true);
}

}  // namespace emulator
