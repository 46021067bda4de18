#pragma once

#include "backend/backend.h"

namespace pergola::cuda {

size_t attention_scratch_bytes(const WorkspaceShape& shape);

}  // namespace pergola::cuda
