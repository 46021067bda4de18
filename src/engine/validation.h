#pragma once

#include "engine/request.h"

namespace pergola {

// Throws a RequestError that names the field at fault.
void validate(const Request& request, int context, int token_count);

}  // namespace pergola
