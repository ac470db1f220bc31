// The steps of Programs that take items. Like steps.hpp, it defines no functions.
//
// A row is a pixel. Unless a step says otherwise, it reads f32 or bf16 in either layout.
#pragma once

#include "steps.hpp"

namespace crosslane {

struct ScaleStep {
  Outputs out;
  Slot x, residual, gate;
  bool has_residual, has_gate;
  int rows_per_gate;  // that one row of the gate serves
  const float *scale, *shift;
  Activation activation;
};

struct ItemKernels {
  void (*scale)(const ScaleStep&, const Task&);
};

}  // namespace crosslane
