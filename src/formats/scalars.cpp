#include "formats/scalars.h"

namespace pergola {

uint16_t narrow_f16(double value) { return std::bit_cast<uint16_t>(static_cast<_Float16>(value)); }

}  // namespace pergola
