#pragma once

#include "backend/backend.h"

namespace pergola::cuda {

size_t sampling_scratch_bytes(const WorkspaceShape& shape);

}  // namespace pergola::cuda
