"""The sycl back end. Its kernels are in native/sycl/, and `make sycl` builds them."""
