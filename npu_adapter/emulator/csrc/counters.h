// Counts of kernel launches and of the host's waits for the device, by name.
#pragma once

#include <mutex>
#include <string>
#include <unordered_map>

namespace emulator {

class Counter {
 public:
  using Counts = std::unordered_map<std::string, int64_t>;

  void add(const std::string& name, int64_t count = 1) {
    std::lock_guard lock(mutex_);
    counts_[name] += count;
  }

  Counts read() {
    std::lock_guard lock(mutex_);
    return counts_;
  }

  void reset() {
    std::lock_guard lock(mutex_);
    counts_.clear();
  }

 private:
  std::mutex mutex_;
  Counts counts_;
};

// Never destroyed, here and below: other threads may still run while the process exits.
inline Counter& launches = *new Counter;
inline Counter& syncs = *new Counter;
inline Counter& ai_cpu = *new Counter;

}  // namespace emulator
