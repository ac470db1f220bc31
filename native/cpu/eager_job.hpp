// One op on a caller's arrays, cut into pieces that each thread takes whole.
//
// A kernel works on the array itself where a Slot can describe it. An array of another type, or
// with rows that are not whole strips, goes a piece at a time through a spare Slot in the cache.
#pragma once

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstdlib>
#include <memory>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "eager_arrays.hpp"
#include "forward.hpp"
#include "thread_pool.hpp"

namespace crosslane::eager {

using Maybe = std::optional<Array>;
using Vector = std::variant<Array, float>;  // one row, or a number for all of it

constexpr size_t padded(size_t size, size_t multiple = kWidthMultiple) {
  return ceil_div(size, multiple) * multiple;
}

// Up to so many rows and columns.
inline Array piece_of(const Array& array, size_t row, size_t rows, size_t column = 0,
                      size_t width = SIZE_MAX) {
  const size_t size = array.number == Number::f32 ? 4 : 2;
  return {array.data + row * array.row_bytes + column * size, array.number,
          std::min(rows, array.rows - row), std::min(width, array.width - column), array.row_bytes};
}

inline Maybe piece_of(const Maybe& array, size_t row, size_t rows, size_t column = 0,
                      size_t width = SIZE_MAX) {
  return array ? Maybe(piece_of(*array, row, rows, column, width)) : std::nullopt;
}

inline Slot narrowed(Slot slot, size_t width) { return slot.width = padded(width), slot; }

// Neither zeroed nor mapped anew, as a Memory would be.
inline auto allocate(size_t bytes) {
  void* memory = std::aligned_alloc(kUnshared, padded(bytes, kUnshared));
  if (!memory) throw std::bad_alloc();
  auto release = [](std::byte* at) { std::free(at); };
  return std::unique_ptr<std::byte, decltype(release)>(static_cast<std::byte*>(memory));
}

struct Machine {
  const Kernels& kernels;
  const ArrayKernels& arrays;
  std::shared_ptr<ThreadPool> pool;
};

// One thread's room. Its Group has a capacity of one row, so a Slot's offset is in plain bytes.
class Bench {
 public:
  Bench(const ArrayKernels& arrays, std::byte* room) : arrays_(arrays) {
    group.arena = room, group.capacity = 1;
  }

  Task task(size_t rows, size_t scratch = 0) const {
    return {group, int(rows), 0, 1, group.arena + scratch};
  }

  Slot read(const Array& array, const Slot& spare, bool takes_bf16 = false) const {
    if (auto slot = in_place(array, spare, takes_bf16)) return *slot;
    arrays_.read(array, spare, group);
    return spare;
  }

  Slot read(const Maybe& array, const Slot& spare, bool takes_bf16 = false) const {
    return array ? read(*array, spare, takes_bf16) : spare;
  }

  // `fill(slot)` runs the kernel.
  void write(const Array& array, const Slot& spare, auto fill) const {
    if (auto slot = in_place(array, spare, true)) return fill(*slot);
    fill(spare);
    arrays_.write(array, spare, group);
  }

  Group group{};

 private:
  std::optional<Slot> in_place(const Array& array, const Slot& like, bool takes_bf16) const {
    const bool f32 = array.number == Number::f32;
    const size_t lines = array.rows > 1 ? array.row_bytes / kLine : 0;
    if (!(f32 || (takes_bf16 && array.number == Number::bf16)) || like.tiled ||
        array.width != size_t(like.width) || (array.rows > 1 && array.row_bytes % kLine) ||
        lines > INT_MAX) {
      return std::nullopt;
    }
    const size_t offset = uintptr_t(array.data) - uintptr_t(group.arena);  // it may wrap round
    return Slot{f32 ? Type::f32 : Type::bf16, false, like.width, int(lines), offset, false};
  }

  const ArrayKernels& arrays_;
};

// Each row is padded.
inline std::vector<float> floats_of(const Machine& machine, const Vector& vector, size_t width) {
  const auto* array = std::get_if<Array>(&vector);
  if (!array) return std::vector<float>(padded(width), std::get<float>(vector));
  std::vector<float> floats(array->rows * padded(width));
  const Bench bench(machine.arrays, reinterpret_cast<std::byte*>(floats.data()));
  const int lines = padded(width) * sizeof(float) / kLine;
  machine.arrays.read(*array, {Type::f32, false, int(padded(width)), lines, 0, false}, bench.group);
  return floats;
}

class Job {
 public:
  explicit Job(const Machine& machine) : machine_(machine) {}

  // These two set memory aside in each thread's room.
  size_t reserve(size_t bytes) {
    return std::exchange(room_bytes_, room_bytes_ + padded(bytes, kUnshared));
  }

  Slot spare(size_t rows, size_t width, Type type = Type::f32, bool tiled = false) {
    const int lines = padded(width) * int(type) / kLine;
    const size_t offset = reserve((tiled ? padded(rows, kBlockRows) : rows) * lines * kLine);
    return {type, tiled, int(padded(width)), lines, offset, false};
  }

  // Calls `work(piece, bench)` for each. `cost` is of them all, in numbers read from memory.
  void run(size_t pieces, size_t cost, auto work) const {
    ThreadPool& pool = *machine_.pool;
    const int seats = std::max<size_t>(1, std::min({pieces, cost / kCostPerSeat, threads()}));
    const auto rooms = allocate(seats * room_bytes_);
    std::atomic<size_t> next = 0;
    auto take_pieces = [&](int seat) {
      Bench bench(machine_.arrays, rooms.get() + seat * room_bytes_);
      machine_.kernels.enter();
      for (size_t piece = next++; piece < pieces; piece = next++) work(piece, bench);
      machine_.kernels.leave();
    };
    if (seats == 1) return take_pieces(0);
    const auto turn = pool.take_turn(/*spin=*/false);
    pool.run(seats, take_pieces);
  }

  // How many ways to cut each of so many pieces, so that the threads finish together.
  size_t cuts(size_t pieces) const { return threads() > 1 ? ceil_div(4 * threads(), pieces) : 1; }

 private:
  static constexpr size_t kCostPerSeat = 1 << 15;  // about as long as it takes to wake a thread

  size_t threads() const { return machine_.pool->size(); }

  const Machine& machine_;
  size_t room_bytes_ = kUnshared;
};

}  // namespace crosslane::eager
