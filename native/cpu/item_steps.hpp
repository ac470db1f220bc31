// The steps of Programs that take items. Like steps.hpp, it defines no functions.
//
// A row is a pixel. These steps read f32 or bf16 in either layout, unless they say otherwise.
#pragma once

#include "steps.hpp"

namespace crosslane {

// A window along one axis.
struct Axis {
  int from, to;  // pixels of the input, and of the result
  int size, stride, padding, dilation;
};

struct Window {
  Axis down, across;
};

// A row of `out` may hold a run of several pixels, with no padding between them. Each item starts
// a new row.
struct FeedStep {
  Outputs out;
  size_t item_bytes, offset;  // the second counts numbers
  bool is_bytes, planar;
  int pixels, channels, run;
  const float *scale, *shift;  // for a whole row
};

// kernels/gather.hpp draws how x becomes the rows that are multiplied. There is no gate, and the
// residual comes before the activation.
struct ConvStep : LinearStep {
  Window window;
  int span;            // the channels that a tap reads
  int bundle_columns;  // of the result, which read the same channels
  const int* starts;   // each bundle's first channel
  int run, channels;   // as for a Feed, if x is plain
  // What stands for zero in each channel, or null. Only for bf16: see backends/cpu/centring.py.
  const std::byte* x_zeros = nullptr;  // a plain row of x's type, and a line more
  const float* out_zeros = nullptr;
};

struct WindowPoolStep {
  Outputs out;
  Slot x;
  Window window;
  Pooling mode;
  bool counts_padding;
};

// A Conv in which each channel sees only itself.
struct DepthwiseStep {
  Outputs out;
  Slot x, residual;
  bool has_residual;
  Window window;
  const float *weight, *bias;  // the first is [taps, x.width]
  Activation activation;
};

struct ScaleStep {
  Outputs out;
  Slot x, residual, gate;
  bool has_residual, has_gate;
  int rows_per_gate;  // that one row of the gate serves
  const float *scale, *shift;
  Activation activation;
};

struct SoftmaxStep {
  Outputs out;
  Slot x;
  int width;  // unpadded
  bool log;
};

struct Part {
  Slot x;
  int width;  // unpadded
  int rows;   // that go side by side
};

// Join, and Flatten.
struct JoinStep {
  Outputs out;
  const Part* parts;
  int part_count;
};

struct PatchesStep {
  Outputs out;
  Slot x;
  int pixels, tokens;  // of each item
  const float* table;
};

struct ItemKernels {
  void (*feed)(const FeedStep&, const Task&);
  void (*conv)(const ConvStep&, const Task&);
  void (*depthwise)(const DepthwiseStep&, const Task&);
  void (*window_pool)(const WindowPoolStep&, const Task&);
  void (*scale)(const ScaleStep&, const Task&);
  void (*softmax)(const SoftmaxStep&, const Task&);
  void (*join)(const JoinStep&, const Task&);
  void (*patches)(const PatchesStep&, const Task&);
  void (*carry)(const Slot&, const Group& item, int index, const Task&);
  size_t (*conv_scratch)(const ConvStep&);
};

}  // namespace crosslane
