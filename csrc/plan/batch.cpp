#include "plan/batch.h"

#include <limits>

#include "plan/problem.h"

namespace singe {
namespace {

// Every launch copies all of its parameters, and the GPU cannot start until the first is full.
constexpr int kBatchBytes = 16 << 10;

int capacity_for(const Launch& member) {
  return kBatchBytes / (sizeof(uint32_t) + member.parameters.size());
}

size_t table_bytes(const Launch& member) {
  return round_up(capacity_for(member) * sizeof(uint32_t), 8);
}

}  // namespace

bool can_be_batched(const Launch& launch) {
  return launch.family == "stream" && capacity_for(launch) > 1;
}

bool are_alike(const Launch& a, const Launch& b) {
  return a.program == b.program && a.threads == b.threads && a.wide_index == b.wide_index &&
         a.variant == b.variant;
}

Launch empty_batch(const Launch& member) {
  Launch batch = member;
  batch.family = "batch";
  batch.blocks = 0;
  batch.variant.clear();
  batch.spell("Batch<", member.variant, ", ", capacity_for(member), ">");
  batch.relocations.clear();
  batch.parameters.assign(table_bytes(member), '\xff');
  batch.parameters.append(capacity_for(member) * member.parameters.size(), '\0');
  return batch;
}

bool add_to_batch(Launch& batch, int place, const Launch& member, const void* parameters) {
  const bool fits_grid = batch.blocks + member.blocks <= std::numeric_limits<int32_t>::max();
  if (place == capacity_for(member) || !fits_grid) return false;
  const uint32_t first_block = batch.blocks;
  const size_t bytes = member.parameters.size();
  std::memcpy(&batch.parameters[place * sizeof first_block], &first_block, sizeof first_block);
  std::memcpy(&batch.parameters[table_bytes(member) + place * bytes], parameters, bytes);
  batch.blocks += member.blocks;
  return true;
}

}  // namespace singe
