#include "forward.hpp"

#include "../clock.hpp"

namespace crosslane {
namespace {

// Larger batches seldom repeat a shape, and hide their launches anyway.
constexpr int kMostGraphTokens = 256;
constexpr size_t kMostShapes = 128;
constexpr double kSlice = 0.001;  // seconds of offline work, unless one step takes longer

std::map<std::string_view, Kernel::Make>& kernels() {
  static std::map<std::string_view, Kernel::Make> all;
  return all;
}

// After a failure, what was submitted must not outlive the caller's arrays.
template <class Work>
auto draining(sycl::queue& queue, Work work) {
  try {
    return work();
  } catch (...) {
    queue.wait();
    throw;
  }
}

}  // namespace

Kernel::Kernel(const char* name, Make make) { kernels()[name] = make; }

Kernel::Make Kernel::named(std::string_view name) {
  if (const auto found = kernels().find(name); found != kernels().end()) return found->second;
  throw std::invalid_argument("the library has no kernel " + std::string(name));
}

const Argument& Arguments::operator[](std::string_view name) const {
  for (const Argument& argument : all) {
    if (argument.name == name) return argument;
  }
  throw std::invalid_argument("a step lacks the argument " + std::string(name));
}

Forward::Forward(Device& device, int32_t* ints, size_t int_count, void* input, const float* result)
    : device_(device),
      ints_(ints),
      staged_(sycl::malloc_host<int32_t>(int_count, device.context)),
      int_count_(int_count),
      input_(input),
      result_(result),
      may_record_(device.has_graphs) {
  if (!staged_) throw std::bad_alloc();
}

Forward::~Forward() { sycl::free(staged_, device_.context); }

void Forward::add(std::string_view kernel, const Arguments& arguments) {
  steps_.push_back({Kernel::named(kernel)(arguments), arguments.tensor("out")});
}

void Forward::run(Request& request) {
  Batch batch = place(request.shape);
  batch.may_be_recorded = may_record_ && batch.tokens <= kMostGraphTokens;
  if (Graph* graph = batch.may_be_recorded ? graph_for(batch) : nullptr) {
    try {
      return run_online(request, batch, graph);
    } catch (const sycl::exception&) {
      // The batch starts over, which is safe: what a step writes to a cache, it writes again.
      may_record_ = false;
      seen_.clear();
    }
  }
  run_online(request, batch, nullptr);
}

void Forward::run_online(Request& request, const Batch& batch, Graph* graph) {
  const std::lock_guard turn(device_.turn);
  sycl::queue& queue = device_.online;
  request.started = now();
  draining(queue, [&] {
    send(queue, request);
    if (graph) {
      queue.ext_oneapi_graph(*graph);
    } else {
      launch(queue, batch, 0, steps_.size());
    }
    receive(queue, request);
  });
}

bool Forward::run_offline(Request& request, const std::atomic<uint32_t>& gate) {
  const Batch batch = place(request.shape);
  sycl::queue& queue = device_.offline;
  return draining(queue, [&] {
    for (size_t& next = request.next; next < steps_.size();) {
      if (gate) return false;
      const double began = now();
      if (next == 0) {
        request.started = began;
        send(queue, request);
      }
      // A step that has not been timed goes alone.
      const auto rows = [&](size_t i) { return std::max(steps_[i].out.height(batch), 1); };
      const auto guess = [&](size_t i) {
        return steps_[i].seconds_a_row ? steps_[i].seconds_a_row * rows(i) : kSlice;
      };
      size_t end = next + 1;
      double guessed = guess(next);
      while (end < steps_.size() && guessed + guess(end) <= kSlice) guessed += guess(end++);
      launch(queue, batch, next, end);
      queue.wait_and_throw();
      const double ratio = (now() - began) / guessed;
      for (; next < end; ++next) steps_[next].seconds_a_row = guess(next) * ratio / rows(next);
    }
    receive(queue, request);
    return true;
  });
}

size_t Forward::graph_count() const {
  return std::ranges::count_if(seen_, [](const auto& each) { return bool(each.second.graph); });
}

// ids | types | positions | sequence_of | offsets | pages | picked
Batch Forward::place(const Shape& shape) const {
  Batch batch{shape};
  size_t at = 0;
  const auto take = [&](size_t count) { return ints_ + std::exchange(at, at + count); };
  for (auto each : {&batch.ids, &batch.types, &batch.positions, &batch.sequence_of}) {
    *each = take(shape.tokens);
  }
  batch.offsets = take(shape.sequences + 1);
  batch.pages = take(size_t(shape.sequences) * shape.page_columns);
  batch.picked = take(shape.picks);
  batch.items = input_;
  if (at > int_count_) throw std::invalid_argument("the batch is larger than its lane");
  return batch;
}

void Forward::send(sycl::queue& queue, const Request& request) {
  const Shape& shape = request.shape;
  int32_t* at = staged_;
  for (auto each : {request.ids, request.types, request.positions}) {
    at = std::copy_n(each, shape.tokens, at);
  }
  for (int i = 0; i < shape.sequences; ++i) {
    at = std::fill_n(at, request.offsets[i + 1] - request.offsets[i], i);
  }
  at = std::copy_n(request.offsets, shape.sequences + 1, at);
  at = std::copy_n(request.pages, size_t(shape.sequences) * shape.page_columns, at);
  at = std::copy_n(request.picked, shape.picks, at);
  queue.copy(staged_, ints_, at - staged_);
  if (request.input_bytes) queue.memcpy(input_, request.input, request.input_bytes);
}

void Forward::receive(sycl::queue& queue, Request& request) const {
  if (request.out_bytes) queue.memcpy(request.out, result_, request.out_bytes);
  queue.wait_and_throw();
  request.ended = now();
}

void Forward::launch(sycl::queue& queue, const Batch& batch, size_t from, size_t to) const {
  for (const Step& step : std::span(steps_).subspan(from, to - from)) {
    if (step.out.height(batch)) step.launch(queue, batch);
  }
}

// A shape is recorded when it comes for the third time.
Forward::Graph* Forward::graph_for(const Batch& batch) {
  if (seen_.size() == kMostShapes && !seen_.contains(batch)) {
    seen_.erase(std::ranges::min_element(seen_, {}, [](auto& each) { return each.second.last; }));
  }
  Seen& seen = seen_[batch];
  seen.last = ++runs_;
  if (++seen.times == 3) {
    try {
      sycl::queue recorder = device_.make_queue({sycl::property::queue::in_order()});
      sycl::ext::oneapi::experimental::command_graph graph(recorder);
      graph.begin_recording(recorder);
      launch(recorder, batch, 0, steps_.size());
      graph.end_recording();
      seen.graph = graph.finalize();
    } catch (const sycl::exception&) {
      may_record_ = false;  // the same launches have run without a graph, and still can
    }
  }
  return seen.graph ? &*seen.graph : nullptr;
}

}  // namespace crosslane
