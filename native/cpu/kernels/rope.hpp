// Rope, on plain f32 rows. A token's sines are worked out once for all its heads, which takes less
// time than fetching them from a table as long as the context.
#pragma once

#include "matrix.hpp"

namespace crosslane::CROSSLANE_ISA {

inline float inverse_rms(const float* x, int width, float epsilon) {
  Floats squares{};
  for (int i = 0; i < width; i += kLanes) squares += load(x + i) * load(x + i);
  return 1 / __builtin_sqrtf(sum_of(squares) / width + epsilon);
}

inline void rope(const RopeStep& step, const Task& task) {
  const Matrix input(step.qkv, task.group);
  const int width = step.head_width, half = width / 2, turned = step.heads + step.kv_heads;
  for_each_row(step.out, task, [&](int row, float* y) {
    const float* x = reinterpret_cast<const float*>(input[row].data);
    // The sines wait where the values will go.
    float *cosines = y + turned * width, *sines = cosines + half;
    const float position = task.group.tokens[2][row];
    for (int i = 0; i < half; i += kLanes) {
      const auto [cosine, sine] = cos_sin(position * load(step.frequencies + i));
      store(cosines + i, cosine * step.magnitude), store(sines + i, sine * step.magnitude);
    }
    for (int head = 0; head < turned; ++head, x += width, y += width) {
      const float* norm = step.norms ? step.norms + (head < step.heads ? 0 : width) : nullptr;
      const float scale = norm ? inverse_rms(x, width, step.epsilon) : 1;
      for (int i = 0; i < half; i += kLanes) {
        Floats a = load(x + i), b = load(x + half + i);
        if (norm) a *= scale * load(norm + i), b *= scale * load(norm + half + i);
        store(y + i, a * load(cosines + i) - b * load(sines + i));
        store(y + half + i, b * load(cosines + i) + a * load(sines + i));
      }
    }
    __builtin_memcpy(y, x, step.kv_heads * width * sizeof(float));
  });
}

}  // namespace crosslane::CROSSLANE_ISA
