// Device memory and pinned memory. Both are host memory with bookkeeping.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>

#include <cstring>
#include <map>

#include "device.h"
#include "shapes.h"

namespace emulator {

constexpr size_t kBlockBytes = 512;
constexpr size_t kPaddingBytes = 32;

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  using Stats = c10::CachingDeviceAllocator::DeviceStats;

  static DeviceAllocator& instance() {
    static auto* allocator = new DeviceAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override { return allocate_on(current_device, bytes); }

  // New memory reads as NaN or -1, so that code which counts on its contents shows.
  c10::DataPtr allocate_on(c10::DeviceIndex device, size_t bytes) {
    use_device();
    if (planner) return adopt(device, untouched_memory(bytes));
    c10::Storage host(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator());
    if (bytes > 0) std::memset(host.mutable_data(), 0xFF, bytes);
    return adopt(device, std::move(host));
  }

  // Turns the result of a CPU kernel into device memory without a copy.
  c10::DataPtr adopt(c10::DeviceIndex device, c10::Storage host) {
    const size_t bytes = host.nbytes();
    if (bytes == 0) return {nullptr, c10::Device(kNpu, device)};
    void* data = host.mutable_data();
    account(device, bytes, &Stat::increase);
    return {data, new Block{std::move(host), device, bytes}, &release, c10::Device(kNpu, device)};
  }

  void resize(const c10::Storage& storage, size_t bytes) {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    auto data = allocate_on(storage.device().index(), bytes);
    const size_t kept = std::min(bytes, storage.nbytes());
    if (kept > 0) std::memcpy(data.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool initialized() override { return in_use; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}

  Stats getDeviceStats(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex_);
    return stats_[checked_index(device)];
  }
  void resetAccumulatedStats(c10::DeviceIndex device) override {
    reset(device, &Stat::reset_accumulated);
  }
  void resetPeakStats(c10::DeviceIndex device) override { reset(device, &Stat::reset_peak); }

  // The fullest device's peak, kept apart from the statistics that a script may reset.
  int64_t usage_peak(bool reset) {
    std::lock_guard lock(mutex_);
    int64_t peak = 0;
    for (Stat& held : held_) {
      if (reset) held.reset_peak();
      peak = std::max(peak, held.peak);
    }
    return peak;
  }

  int64_t held_bytes() {
    std::lock_guard lock(mutex_);
    return held_[current_device].current;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const size_t used = getDeviceStats(device).reserved_bytes[0].current;
    const size_t total = size_t{is_a5() ? 128u : 64u} << 30;
    return {total - std::min(used, total), total};
  }

 private:
  using Stat = c10::CachingAllocator::Stat;

  struct Block {
    c10::Storage host;
    c10::DeviceIndex device;
    size_t bytes;
  };

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    // After a fork, the lock may belong to a thread that no longer exists.
    if (!forked) instance().account(block->device, block->bytes, &Stat::decrease);
  }

  void account(c10::DeviceIndex device, size_t bytes, void (Stat::*change)(size_t)) {
    const size_t rounded = (bytes + kPaddingBytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
    std::lock_guard lock(mutex_);
    Stats& stats = stats_[device];
    for (auto* blocks : {&stats.allocation, &stats.active}) ((*blocks)[0].*change)(1);
    for (auto* size : {&stats.allocated_bytes, &stats.active_bytes, &stats.reserved_bytes}) {
      ((*size)[0].*change)(rounded);
    }
    (stats.requested_bytes[0].*change)(bytes);
    (held_[device].*change)(rounded);
  }

  void reset(c10::DeviceIndex device, void (Stat::*change)()) {
    std::lock_guard lock(mutex_);
    Stats& stats = stats_[checked_index(device)];
    for (auto* stat : {&stats.allocation, &stats.active, &stats.allocated_bytes,
                       &stats.active_bytes, &stats.reserved_bytes, &stats.requested_bytes}) {
      ((*stat)[0].*change)();
    }
  }

  std::mutex mutex_;
  std::array<Stats, kMaxDevices> stats_;
  std::array<Stat, kMaxDevices> held_;
};

class PinnedAllocator final : public c10::Allocator {
 public:
  static PinnedAllocator& instance() {
    static auto* allocator = new PinnedAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    use_device();
    if (bytes == 0) return {nullptr, c10::Device(c10::kCPU)};
    void* data = c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
    std::lock_guard lock(mutex_);
    blocks_[static_cast<const char*>(data)] = bytes;
    return {data, data, &release, c10::Device(c10::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  bool holds(const void* data) {
    if (forked) return false;
    const auto* address = static_cast<const char*>(data);
    std::lock_guard lock(mutex_);
    auto block = blocks_.upper_bound(address);
    if (block == blocks_.begin()) return false;
    --block;
    return address < block->first + block->second;
  }

 private:
  static void release(void* data) {
    if (!forked) {
      std::lock_guard lock(instance().mutex_);
      instance().blocks_.erase(static_cast<const char*>(data));
    }
    c10::GetDefaultCPUAllocator()->raw_deallocate(data);
  }

  std::mutex mutex_;
  std::map<const char*, size_t> blocks_;
};

}  // namespace emulator
