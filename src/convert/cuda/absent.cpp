// What a build without CUDA links in place of its arithmetic.
#include "convert/arithmetic.h"
#include "core/error.h"

namespace pergola::convert::cuda {

std::unique_ptr<Arithmetic> make_arithmetic(int /*index*/, size_t /*capacity*/) {
  fail("this build of Pergola cannot convert on a GPU; build it with PERGOLA_CUDA=1");
}

}  // namespace pergola::convert::cuda
