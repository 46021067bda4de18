#pragma once

#include <functional>
#include <memory>

#include "backend/device.h"

namespace pergola {

// Tests put a faulty or a watched back end in the real one's place.
using BackendFactory = std::function<std::unique_ptr<Backend>(const BackendOptions&)>;

}  // namespace pergola
