#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <shared_mutex>

#include "support/fork_guard.h"

namespace singe {

// A thread-safe table of values that are made once and kept. Entries never move.
template <class Key, class Value>
class Memo {
 public:
  // `make` runs unlocked, so it may use other memos. Of two racing results, the first is kept.
  template <class Lookup, class Make>
  const Value& get(const Lookup& key, Make&& make) {
    for (const std::atomic<const Entry*>& slot : recent_) {
      const Entry* entry = slot.load(std::memory_order_acquire);
      if (entry && entry->first == key) return entry->second;
    }
    const Entry& entry = find_or_make(key, make);
    recent_[turn_++ % std::size(recent_)].store(&entry, std::memory_order_release);
    return entry.second;
  }

 private:
  using Entry = std::pair<const Key, Value>;

  template <class Lookup, class Make>
  const Entry& find_or_make(const Lookup& key, Make& make) {
    {
      const ForkGuard guard;
      const std::shared_lock lock(mutex_);
      if (const auto found = values_.find(key); found != values_.end()) return *found;
    }
    Value value = make();
    const ForkGuard guard;
    const std::unique_lock lock(mutex_);
    return *values_.try_emplace(Key(key), std::move(value)).first;
  }

  // These spare most lookups the locks, which take about 0.1 µs.
  std::atomic<const Entry*> recent_[8] = {};
  std::atomic<unsigned> turn_ = 0;
  std::shared_mutex mutex_;
  std::map<Key, Value, std::less<>> values_;
};

}  // namespace singe
