// A model of WMMA, in which the first thread of a warp holds the whole of each fragment.
#pragma once

#include <assert.h>
#include <stdint.h>

#include <type_traits>

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

template <class Use, int M, int N, int K, class T, class Layout = void>
struct fragment {
  float at[16][16];
};

template <class F>
void each_element(F visit) {
  for (int n = 0; n < 256 && threadIdx.x % 32 == 0; ++n) visit(n / 16, n % 16);
}

template <class F>
void fill_fragment(F& f, float value) {
  each_element([&](int i, int j) { f.at[i][j] = value; });
}

template <class Use, class Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, half, Layout>& f, const half* from, int pitch) {
  assert(uintptr_t(from) % 32 == 0 && pitch % 8 == 0);
  constexpr bool by_row = std::is_same_v<Layout, row_major>;
  each_element([&](int i, int j) { f.at[i][j] = from[by_row ? i * pitch + j : j * pitch + i]; });
}

template <class C, class A, class B>
void mma_sync(C& d, const A& a, const B& b, const C& c) {
  each_element([&](int i, int j) {
    float total = c.at[i][j];
    for (int k = 0; k < 16; ++k) total += a.at[i][k] * b.at[k][j];
    d.at[i][j] = total;
  });
}

template <class F>
void store_matrix_sync(float* to, const F& f, int pitch, layout_t) {
  assert(uintptr_t(to) % 32 == 0 && pitch % 4 == 0);
  each_element([&](int i, int j) { to[i * pitch + j] = f.at[i][j]; });
}

}  // namespace nvcuda::wmma
