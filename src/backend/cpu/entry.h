#pragma once

#include "backend/device.h"

// This back end's side of device.h and footprint.h.
namespace pergola::cpu {

std::unique_ptr<Backend> make_backend(const BackendOptions& options);

size_t footprint(const WorkspaceShape& shape);
size_t footprint(std::span<const Matrix> projection);
size_t footprint(const ExpertMatrices& experts);

}  // namespace pergola::cpu
