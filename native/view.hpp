// A NumPy array of one or two dimensions whose rows are contiguous.
//
// It goes through the buffer protocol, which takes a tenth of the time of nanobind's ndarray. That
// matters in the calls that every query makes.
#pragma once

#include <nanobind/nanobind.h>

#include <stdexcept>
#include <string_view>
#include <type_traits>

namespace crosslane {

// T is float or int32_t, and const unless the array is written.
template <class T>
class View {
 public:
  explicit View(nanobind::handle array) {
    const int flags = std::is_const_v<T> ? PyBUF_RECORDS_RO : PyBUF_RECORDS;
    if (PyObject_GetBuffer(array.ptr(), &buffer_, flags)) throw nanobind::python_error();
    const int last = buffer_.ndim - 1;
    const std::string_view format = std::is_floating_point_v<T> ? "f" : "i";
    if (buffer_.format != format || last < 0 || last > 1 ||
        (buffer_.shape[last] > 1 && buffer_.strides[last] != sizeof(T))) {
      PyBuffer_Release(&buffer_);
      throw std::invalid_argument("expected contiguous rows of 32-bit numbers");
    }
    rows = last ? buffer_.shape[0] : 1;
    width = buffer_.shape[last];
  }
  View(const View&) = delete;
  View& operator=(const View&) = delete;
  ~View() { PyBuffer_Release(&buffer_); }

  T* operator[](size_t row) const {
    return reinterpret_cast<T*>(static_cast<char*>(buffer_.buf) + row * buffer_.strides[0]);
  }

  size_t rows, width;

 private:
  Py_buffer buffer_;
};

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

}  // namespace crosslane
