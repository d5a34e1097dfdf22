#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <type_traits>

#include "support/refusal.h"

namespace singe {

inline constexpr int kMaxRank = 64;

// One value for each dim. It lives on the stack, since planning must not wait for an allocator.
template <class T>
class PerDim {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  PerDim() {}
  PerDim(int rank, T value) {
    while (size_ < rank) push_back(value);
  }
  PerDim(const PerDim& other) { *this = other; }

  PerDim& operator=(const PerDim& other) {
    size_ = other.size_;
    std::copy(other.begin(), other.end(), values_);
    return *this;
  }

  void push_back(const T& value) {
    if (size_ == kCapacity) throw Refusal("expected at most " + std::to_string(kMaxRank) + " dims");
    values_[size_++] = value;
  }
  void shrink(int size) { size_ = size; }

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T& operator[](int dim) { return values_[dim]; }
  const T& operator[](int dim) const { return values_[dim]; }
  T& back() { return values_[size_ - 1]; }
  T* begin() { return values_; }
  T* end() { return values_ + size_; }
  const T* begin() const { return values_; }
  const T* end() const { return values_ + size_; }

  bool operator==(const PerDim& other) const { return std::ranges::equal(*this, other); }

 private:
  static constexpr int kCapacity = kMaxRank + 1;  // an op may split one dim in two

  int size_ = 0;
  union {
    T values_[kCapacity];  // in a union, so that unused ones are not initialised
  };
};

using Dims = PerDim<int64_t>;
using Order = PerDim<int>;

// The dims 0 to `rank`, stably sorted by `key`.
template <class Key>
Order order_by(int rank, Key key) {
  Order order;
  for (int dim = 0; dim < rank; ++dim) {
    order.push_back(dim);
    for (int at = dim; at > 0 && key(dim) < key(order[at - 1]); --at) {
      std::swap(order[at], order[at - 1]);
    }
  }
  return order;
}

}  // namespace singe
