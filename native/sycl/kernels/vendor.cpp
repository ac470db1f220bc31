#include "vendor.hpp"

#ifdef CROSSLANE_MKL
#include <oneapi/mkl/blas.hpp>
#endif

namespace crosslane {

void vendor_multiply(sycl::queue& queue, size_t rows, Tensor x, Tensor weight, float* sums,
                     size_t stride) {
#ifdef CROSSLANE_MKL
  const auto gemm = [&]<class T>(T) {
    constexpr auto kAsIs = oneapi::mkl::transpose::nontrans;
    oneapi::mkl::blas::row_major::gemm(
        queue, kAsIs, kAsIs, rows, weight.width, x.width, 1.f, static_cast<const T*>(x.data),
        x.width, static_cast<const T*>(weight.data), weight.width, 0.f, sums, stride);
  };
  x.is_half ? gemm(sycl::half()) : gemm(float());
#else
  throw std::runtime_error("built without oneMKL");
#endif
}

}  // namespace crosslane
