// The device's generator: a seed and an offset, as in the real one. The numbers differ.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "device.h"

namespace emulator {

class Generator final : public c10::GeneratorImpl {
 public:
  static constexpr uint64_t kOffsetPerKernel = 12;

  struct State {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  };

  Generator(c10::DeviceIndex device, std::shared_ptr<State> state)
      : c10::GeneratorImpl(c10::Device(kNpu, device),
                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        state_(std::move(state)) {}

  static at::Generator create(c10::DeviceIndex device) {
    return at::make_generator<Generator>(device, std::make_shared<State>());
  }

  static const at::Generator& default_for(c10::DeviceIndex device) {
    static const auto* defaults = [] {
      auto* generators = new std::vector<at::Generator>;
      for (int index = 0; index < runtime_devices(); ++index) {
        generators->push_back(create(index));
        generators->back().seed();
      }
      return generators;
    }();
    return (*defaults)[checked_index(device)];
  }

  // op-plugin's RandomUtil.h: up to 624 blocks of 256 threads, each of which draws `each` at a time.
  static uint64_t offset_for(int64_t elements, int64_t each) {
    if (!is_a5()) return kOffsetPerKernel;
    if (elements == 0) return 0;
    const int64_t blocks = std::min<int64_t>((elements + 255) / 256, 624);
    return ((elements - 1) / (256 * blocks * each) + 1) * 4;
  }

  // A CPU generator for one kernel, determined by the state, which then moves on.
  static at::Generator draw(at::Generator generator, uint64_t offset) {
    TORCH_CHECK(generator.device().type() == kNpu,
                "Expected a 'npu' device type for generator but found '",
                generator.device().type(), "'");
    std::lock_guard lock(generator.mutex());
    State& state = *generator.get<Generator>()->state_;
    const uint64_t seed = mix(mix(state.seed) + state.offset);
    state.offset += offset;
    return at::detail::createCPUGenerator(seed);
  }

  void set_current_seed(uint64_t seed) override { *state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_->seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state_->seed;
  }
  uint64_t get_offset() const override { return state_->offset; }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state_->offset = offset;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({int64_t{sizeof(State)}}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), state_.get(), sizeof(State));
    return bytes.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    const size_t size = bytes.numel();
    TORCH_CHECK(size == sizeof(State) || size == sizeof(uint64_t), "RNG state is wrong size");
    uint64_t words[2] = {0, 0};
    std::memcpy(words, bytes.data(), size);
    set_current_seed(words[0]);
    set_offset(words[1]);
  }

  c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<Generator>(device_.index(), state_);
  }
  void graphsafe_set_state(const c10::intrusive_ptr<c10::GeneratorImpl>& other) override {
    const auto* generator = dynamic_cast<const Generator*>(other.get());
    TORCH_CHECK(generator != nullptr, "Expected a NPU Generator");
    state_ = generator->state_;
  }

 private:
  // The CPU's engine reads only the low 32 bits of a seed, so every bit must reach them.
  static uint64_t mix(uint64_t value) {
    for (int round = 0; round < 3; ++round) value = (value ^ (value >> 31)) * 0x9E3779B97F4A7C15 + 1;
    return value ^ (value >> 32);
  }

  Generator* clone_impl() const override {
    return new Generator(device_.index(), std::make_shared<State>(*state_));
  }

  std::shared_ptr<State> state_;
};

}  // namespace emulator
