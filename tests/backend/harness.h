#pragma once

#include <gtest/gtest.h>

#include <string>

#include "backend/oracles/rig.h"

namespace pergola::testing {

// The fixture of op tests: derive a suite from it, write TEST_Ps, and name the suite in ON_EVERY_BACKEND.
class BackendTest : public ::testing::TestWithParam<DeviceKind> {
 protected:
  void SetUp() override {
    static const bool has_gpu = !list_gpus().empty();
    if (on_gpu() && !has_gpu) GTEST_SKIP() << "there is no GPU";
  }

  static DeviceKind kind() { return GetParam(); }
  static bool on_gpu() { return kind() == DeviceKind::cuda; }
};

inline std::string backend_name(const ::testing::TestParamInfo<DeviceKind>& info) {
  return info.param == DeviceKind::cpu ? "cpu" : "cuda";
}

}  // namespace pergola::testing

// Names the tests SUITE.TEST/cpu and SUITE.TEST/cuda.
#define ON_EVERY_BACKEND(suite)                                                                             \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::Values(pergola::DeviceKind::cpu, pergola::DeviceKind::cuda), \
                           pergola::testing::backend_name)
