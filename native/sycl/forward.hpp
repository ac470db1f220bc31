// A lane's steps, and the loop that replays them.
#pragma once

#include <optional>

#include "device.hpp"

namespace crosslane {

// One batch, in the host's memory. backends/sycl/library.py has the same layout.
struct Request {
  Shape shape;
  const int32_t *ids, *types, *positions, *offsets, *pages, *picked;
  const void* input;  // the items, or the rows of an Input
  size_t input_bytes;
  float* out;
  size_t out_bytes;
  size_t next;  // the step to go on from
  double started, ended;
};

class Forward {
 public:
  // A batch's integers go to `ints`, which has room for `int_count`, and its input to `input`.
  Forward(Device& device, int32_t* ints, size_t int_count, void* input, const float* result);
  Forward(const Forward&) = delete;
  ~Forward();

  void add(std::string_view kernel, const Arguments& arguments);
  void run(Request& request);
  // Runs slices until the batch is done, which it returns, or `gate` is not 0. Either way, it
  // leaves nothing on the device.
  bool run_offline(Request& request, const std::atomic<uint32_t>& gate);
  size_t graph_count() const;

 private:
  using Graph = sycl::ext::oneapi::experimental::command_graph<
      sycl::ext::oneapi::experimental::graph_state::executable>;

  struct Step {
    Launch launch;
    Tensor out;
    double seconds_a_row = 0;  // offline, when it last ran
  };

  struct Seen {
    std::optional<Graph> graph;
    uint64_t times = 0, last = 0;
  };

  Batch place(const Shape& shape) const;
  void run_online(Request& request, const Batch& batch, Graph* graph);
  void send(sycl::queue& queue, const Request& request);
  void receive(sycl::queue& queue, Request& request) const;
  void launch(sycl::queue& queue, const Batch& batch, size_t from, size_t to) const;
  Graph* graph_for(const Batch& batch);

  Device& device_;
  int32_t *ints_, *staged_;
  const size_t int_count_;
  void* input_;
  const float* result_;
  std::vector<Step> steps_;
  bool may_record_;
  std::map<Shape, Seen> seen_;
  uint64_t runs_ = 0;
};

}  // namespace crosslane
