#include "convert/arithmetic.h"

namespace pergola::convert {

std::unique_ptr<Arithmetic> make_arithmetic(const BackendOptions& device, size_t capacity) {
  return device.kind == DeviceKind::cpu ? cpu::make_arithmetic(device.thread_count)
                                        : cuda::make_arithmetic(device.index, capacity);
}

}  // namespace pergola::convert
