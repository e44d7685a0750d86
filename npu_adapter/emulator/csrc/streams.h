// Streams and events. Kernels run at once; what a stream orders is when the host may read the
// results of non-blocking copies.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "counters.h"
#include "device.h"

namespace emulator {

// A copy to pinned memory that the host has not waited for. Its bytes are in place but
// inverted, which spoils an early read and needs no second buffer.
struct Transfer {
  c10::Storage storage;
  size_t begin, end;

  void invert() const {
    if (end > storage.nbytes()) return;
    auto bytes = at::from_blob(static_cast<char*>(storage.mutable_data()) + begin,
                               {static_cast<int64_t>(end - begin)}, at::kByte);
    bytes.bitwise_not_();
  }
};

class Transfers {
 public:
  using Ids = std::vector<int64_t>;

  void begin(const c10::Stream& stream, const at::Tensor& host) {
    Transfer transfer = span(host);
    transfer.invert();
    std::lock_guard lock(mutex_);
    pending_.emplace(++last_id_, std::move(transfer));
    queued_[stream].push_back(last_id_);
  }

  Ids queued_on(const c10::Stream& stream) {
    std::lock_guard lock(mutex_);
    Ids& ids = queued_[stream];
    std::erase_if(ids, [&](int64_t id) { return !pending_.contains(id); });
    return ids;
  }

  void queue(const c10::Stream& stream, const Ids& ids) {
    std::lock_guard lock(mutex_);
    Ids& queued = queued_[stream];
    for (int64_t id : ids) {
      if (std::find(queued.begin(), queued.end(), id) == queued.end()) queued.push_back(id);
    }
  }

  void finish(const Ids& ids) {
    if (ids.empty()) return;
    const std::unordered_set<int64_t> chosen(ids.begin(), ids.end());
    finish_if([&](int64_t id, const Transfer&) { return chosen.contains(id); });
  }

  void finish_all() {
    finish_if([](int64_t, const Transfer&) { return true; });
  }

  // Before the device itself touches this host memory again. With a stream, only the transfers
  // that the stream is ordered after.
  void finish_into(const at::Tensor& host, const std::optional<c10::Stream>& stream) {
    const Transfer touched = span(host);
    const Ids ordered = stream ? queued_on(*stream) : Ids{};
    finish_if([&](int64_t id, const Transfer& transfer) {
      return transfer.storage.is_alias_of(touched.storage) && transfer.begin < touched.end &&
             touched.begin < transfer.end &&
             (!stream || std::find(ordered.begin(), ordered.end(), id) != ordered.end());
    });
  }

 private:
  static Transfer span(const at::Tensor& host) {
    return {host.storage(), host.storage_offset() * host.itemsize(),
            at::detail::computeStorageNbytes(host.sizes(), host.strides(), host.itemsize(),
                                             host.storage_offset())};
  }

  void finish_if(c10::function_ref<bool(int64_t, const Transfer&)> chosen) {
    std::vector<Transfer> finished;  // Outlives the lock: freeing a storage may take the GIL.
    c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
    std::lock_guard lock(mutex_);
    for (auto entry = pending_.begin(); entry != pending_.end();) {
      if (!chosen(entry->first, entry->second)) {
        ++entry;
        continue;
      }
      entry->second.invert();
      finished.push_back(std::move(entry->second));
      entry = pending_.erase(entry);
    }
  }

  std::mutex mutex_;
  int64_t last_id_ = 0;
  std::map<int64_t, Transfer> pending_;
  std::unordered_map<c10::Stream, Ids> queued_;
};

inline Transfers& transfers = *new Transfers;
inline std::function<void()>& finish_collectives = *new std::function<void()>([] {});
inline thread_local std::array<c10::StreamId, kMaxDevices> current_streams{};

inline c10::Stream stream_on(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(kNpu, checked_index(device.index())), id);
}

inline c10::Stream current_stream(c10::Device device) {
  return stream_on(device, current_streams[checked_index(device.index())]);
}

inline void wait_for(const c10::Stream& stream, const std::string& cause) {
  syncs.add(cause);
  transfers.finish(transfers.queued_on(stream));
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  struct Event {
    Transfers::Ids transfers;
    std::chrono::steady_clock::time_point time;
  };

  static Event& as_event(void* event) { return *static_cast<Event*>(event); }

  c10::DeviceType type() const override { return kNpu; }
  c10::DeviceIndex deviceCount() const noexcept override { return runtime_devices(); }
  c10::Device getDevice() const override { return {kNpu, current_device}; }
  void setDevice(c10::Device device) const override {
    current_device = checked_index(device.index());
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const auto previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_on(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<c10::StreamId> last_id{0};
    use_device();
    return stream_on(device, ++last_id);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const auto previous = current_stream(stream.device());
    current_streams[previous.device_index()] = stream.id();
    return previous;
  }
  bool queryStream(const c10::Stream& stream) const override {
    transfers.finish(transfers.queued_on(stream));
    return true;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    wait_for(stream, "Stream.synchronize");
  }
  void synchronizeDevice(c10::DeviceIndex) const override {
    use_device();
    syncs.add("synchronize");
    finish_collectives();
    transfers.finish_all();
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    if (*event == nullptr) *event = new Event;
    as_event(*event) = {transfers.queued_on(stream), std::chrono::steady_clock::now()};
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) transfers.queue(stream, as_event(event).transfers);
  }
  bool queryEvent(void* event) const override {
    if (event != nullptr) transfers.finish(as_event(event).transfers);
    return true;
  }
  void synchronizeEvent(void* event) const override {
    syncs.add("Event.synchronize");
    queryEvent(event);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    const auto elapsed = as_event(end).time - as_event(start).time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
};

}  // namespace emulator
