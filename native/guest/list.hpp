// A list that only grows. With no lock and no destructor, it is safe in a callback, across a fork,
// and while the process exits.
#pragma once

#include <atomic>
#include <utility>

namespace crosslane::guest {

template <class Item>
class List {
 public:
  template <class... Arguments>
  Item& add(Arguments&&... arguments) {
    Node* node = new Node{Item(std::forward<Arguments>(arguments)...), head_};
    while (!head_.compare_exchange_weak(node->next, node)) {
    }
    return node->item;
  }

  // The newest that matches, or null.
  template <class Predicate>
  Item* find(Predicate matches) const {
    for (Node* node = head_; node; node = node->next) {
      if (matches(node->item)) return &node->item;
    }
    return nullptr;
  }

  void forget() { head_ = nullptr; }

 private:
  struct Node {
    Item item;
    Node* next;
  };

  std::atomic<Node*> head_ = nullptr;
};

}  // namespace crosslane::guest
