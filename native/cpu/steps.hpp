// What the lane and the kernels share: a Program's ops as plain structs.
//
// This header is compiled for every instruction set, so it defines no functions: the linker would
// keep one copy of each, and might keep one that this CPU cannot run.
#pragma once

#include <cstddef>
#include <cstdint>

namespace crosslane {

constexpr int kLine = 64;           // bytes in a cache line, and in a row of a tile
constexpr int kBand = 16;           // rows in a tile
constexpr int kBlockRows = 32;      // rows that one multiply covers
constexpr int kWidthMultiple = 32;  // every matrix is padded with zeros to this many columns
constexpr int kPageTokens = 32;
constexpr int kBlockDepth = 32;  // quantized weights of one column that share their scales
constexpr int kRunBlocks = 8;    // blocks in a run, whose scales have a scale
constexpr int kNoLimit = 1 << 30;

// The value of each is its size in bytes. Activations in `i8` are unsigned, and weights signed.
enum class Type { i8 = 1, bf16 = 2, f32 = 4 };
enum class Activation {
  none,
  gelu,
  gelu_tanh,
  relu,
  silu,
  tanh,
  sigmoid,
  relu6,
  hard_swish,
  mish,
  mish_slope
};
enum class Pooling { first, last, max, mean, mean_sqrt, weighted_mean, sum };

enum class Format { dense, q8_0, q4_0, q5_0, q4_k, q5_k, q6_k };

struct Coding {
  int bits;
  int zero;  // the code that stands for it
  bool in_runs;
  int file_bytes;  // of a run, or else of a block
};

// By Format.
constexpr Coding kCodings[] = {{},
                               {8, 128, false, 34},
                               {4, 8, false, 18},
                               {5, 16, false, 22},
                               {4, 0, true, 144},
                               {5, 0, true, 176},
                               {6, 32, true, 210}};

// A matrix in the arena. kernels/matrix.hpp draws the two layouts.
struct Slot {
  Type type;
  bool tiled;
  int width;      // padded
  int lines;      // cache lines that a row takes
  size_t offset;  // in bytes per row: the arena shrinks with the batch, and so stays in cache
  bool outside;   // it is the caller's array instead
};

// A row-wise step writes its result once for each form that later steps read it in.
struct Outputs {
  Slot slots[3];
  int count;
};

struct EmbedStep {
  Outputs out;
  const float* tables[3];  // words, types, positions
};

struct InputStep {
  Outputs out;
  int width;  // unpadded
};

struct NormStep {
  Outputs out;
  Slot x, residual;
  bool has_residual;
  int width;  // unpadded
  const float *weight, *bias;
  float epsilon;
  bool centred;
};

struct RopeStep {
  Outputs out;
  Slot qkv;
  int heads, kv_heads, head_width;
  const float *frequencies, *norms;  // the second may be null
  float magnitude, epsilon;
};

struct PickStep {
  Outputs out;
  Slot x;
};

struct ConvertStep {
  Outputs out;
  Slot x;
};

// pack.hpp draws the layout.
struct PackedWeight {
  Format format;
  Type type;           // if it is dense
  int columns, depth;  // padded
  size_t panel_bytes;
  std::byte* panels;
  float *scales, *sums;  // of each column, for i8
};

struct LookupStep {
  Outputs out;
  PackedWeight words;
};

struct LinearStep {
  Slot out, x;
  PackedWeight weight;
  int first_column;  // of `out`: a matrix of several formats takes a step for each
  const float* bias;
  Activation activation;
  Slot gate, residual;
  bool has_gate, has_residual;
};

struct AttentionStep {
  Slot out, qkv;
  int heads, kv_heads;
  int behind, ahead;
  float scale;
  const float* distance_bias;  // at distance 0 of head 0, or null
  int bias_stride;
};

// kernels/paged_attention.hpp draws the layout.
struct Cache {
  std::byte* layer;  // in page 0
  size_t page_bytes;
  bool f16;
};

struct PagedStep {
  Slot out, qkv;
  int heads, kv_heads;
  int behind;
  float scale;
  Cache cache;
};

// Puts the keys and values in the cache, for the PagedStep that follows.
struct RememberStep : PagedStep {};

struct PoolStep {
  Outputs out;
  Slot x;
  int width;  // of x, unpadded
  Pooling modes[6];
  int mode_count;
};

// What a step of a paged Program has beyond a batch.
struct Paging {
  const int32_t* pages;
  size_t pages_step;  // from one sequence's to the next's
  const int32_t* picks;
  int pick_count;
};

// Whole sequences that go through the steps together.
struct Group {
  const int32_t* tokens[3];  // ids, types and positions, from the group's first token
  const int32_t* offsets;    // from the group's first sequence; offsets[0] is row 0
  const float* input;        // from the group's first row, if the first step is an Input
  int sequences;
  int pool_from;
  std::byte* arena;
  size_t capacity;  // rows that each slot has room for
  Paging paging;
  std::byte* outside;
  const std::byte* items = nullptr;  // from the group's first, if the Program takes items
};

// The gate, as offline work's kernels see it.
struct alignas(2 * kLine) Stop {
  const uint32_t* word;
  void (*pass)(void* gate);  // sleeps until the word is zero
  void* gate;
  mutable uint64_t yielded_at = 0;  // in ticks. So each thread has its own Stop.
};

// One thread's share of a step.
struct Task {
  const Group& group;
  int rows;
  int part, parts;
  std::byte* scratch;
  const Stop* stop = nullptr;  // for offline work
  bool by_columns = false;     // a Linear's parts each have every row, and come in order
  bool has_read_x = false;     // in the task before, so it is in this thread's cache
};

struct Bytes {
  const std::byte *begin, *end;
};

// The largest of each thing that takes scratch memory. Zero if there is none.
struct Extents {
  int length, width;
  int head_width, paged_head_width, quantized_depth;
};

struct ItemKernels;  // in item_steps.hpp

// The kernels of one instruction set.
struct Kernels {
  const char* name;
  int panel_width;
  bool native_bf16;  // bf16 is at least as fast as fp32
  bool short_sums;   // i8 products are first summed in 16 bits
  void (*enter)();   // each thread calls these around a forward pass
  void (*leave)();
  void (*exercise)();  // keeps the matrix unit powered
  void (*give_way)(const Stop*);
  void (*embed)(const EmbedStep&, const Task&);
  void (*lookup)(const LookupStep&, const Task&);
  void (*input)(const InputStep&, const Task&);
  void (*norm)(const NormStep&, const Task&);
  void (*convert)(const ConvertStep&, const Task&);
  void (*linear)(const LinearStep&, const Task&);
  void (*quantized_linear)(const LinearStep&, const Task&);
  void (*rope)(const RopeStep&, const Task&);
  void (*attention)(const AttentionStep&, const Task&);
  void (*remember)(const RememberStep&, const Task&);
  void (*paged_attention)(const PagedStep&, const Task&);
  void (*pick)(const PickStep&, const Task&);
  void (*pool)(const PoolStep&, const Task&);
  Bytes (*linear_weights)(const LinearStep&, const Task&);  // that the task will read
  size_t (*scratch_bytes)(const Extents&);
  const ItemKernels* items;
};

}  // namespace crosslane
