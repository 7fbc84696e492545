// A hash map for shared memory that one process writes while other processes read it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace mpijax {

// Maps nonzero keys to slots. A Slot has an atomic member `key`, which is 0 while the slot is free.
// Zeroed memory is an empty map.
//
// A slot is never moved or freed, so readers need no lock. The map grows by adding levels, each
// twice as large as the previous level. A key has kProbes possible slots in each level, and takes
// the first of them that is free. Levels are stored as offsets from the map, so the map and its
// levels must lie in one mapping if several processes use them.
template <class Slot>
class GrowingMap {
 public:
  // Returns the slot with this key, or null.
  Slot* find(std::uint64_t key) {
    Slot* const slot = search(key);
    return slot && slot->key == key ? slot : nullptr;
  }

  // Returns the slot with this key, or else a free slot, in which the caller must store the key.
  // Returns null if the map cannot grow. allocate(bytes) returns zeroed memory or null.
  Slot* slot_for(std::uint64_t key, void* (*allocate)(std::size_t)) {
    if (Slot* const slot = search(key)) return slot;
    const std::size_t level = added_levels_ + 1;
    void* const memory =
        level < kMaxLevels && !is_incomplete_ ? allocate(size_of(level) * sizeof(Slot)) : nullptr;
    if (!memory) {
      is_incomplete_ = true;
      return nullptr;
    }
    offsets_[level] = reinterpret_cast<std::uintptr_t>(memory) - address();
    ++added_levels_;
    return search(key);
  }

  // Returns a slot of another key in which find() would look for this key.
  Slot& slot_to_overwrite(std::uint64_t key) { return probe(key, added_levels_, 0); }

  // Returns whether slot_for() has ever returned null.
  bool is_incomplete() const { return is_incomplete_; }

 private:
  static constexpr std::size_t kFirstSize = 128, kProbes = 16, kMaxLevels = 16;

  static std::size_t size_of(std::size_t level) { return kFirstSize << level; }
  std::uintptr_t address() const { return reinterpret_cast<std::uintptr_t>(this); }

  // Returns the `i`th possible slot of a key in a level.
  Slot& probe(std::uint64_t key, std::size_t level, std::size_t i) {
    Slot* const slots = level == 0 ? first_ : reinterpret_cast<Slot*>(address() + offsets_[level]);
    return slots[((key * 0x9e3779b97f4a7c15 >> 32) + i) % size_of(level)];
  }

  // Returns the slot with this key, or else the key's first free slot, or else null.
  Slot* search(std::uint64_t key) {
    for (std::size_t level = 0; level <= added_levels_; ++level) {
      for (std::size_t i = 0; i < kProbes; ++i) {
        Slot& slot = probe(key, level, i);
        if (const std::uint64_t found = slot.key; found == key || found == 0) return &slot;
      }
    }
    return nullptr;
  }

  Slot first_[kFirstSize];
  std::uintptr_t offsets_[kMaxLevels];  // An offset is written before its level is counted.
  std::atomic<std::size_t> added_levels_;
  std::atomic<bool> is_incomplete_;
};

}  // namespace mpijax
