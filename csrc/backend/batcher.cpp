#include "backend/batcher.h"

#include "plan/batch.h"

namespace singe {

Batcher::Batch::Batch(const Launch& member, c10::Device device)
    : first_member(member), device(device), step(empty_batch(member)) {
  bindings.values.resize(kRendezvousSlot + 2);
}

void Batcher::Batch::launch() {
  backend_for(device)->run(step, {device, step.launch.parameters.data(), bindings});
}

void Batcher::run(Step& step, const Request& request) {
  const Launch& member = step.launch;
  if (!can_be_batched(member)) return backend_for(request.device)->run(step, request);
  const auto found = std::ranges::find_if(batches_, [&](const Batch& batch) {
    return batch.device == request.device && are_alike(batch.first_member, member);
  });
  Batch& batch = found == batches_.end() ? batches_.emplace_back(member, request.device) : *found;
  while (!add_to_batch(batch.step.launch, batch.members, member, request.parameters)) {
    batch.launch();
    batch = Batch(member, request.device);
  }
  ++batch.members;
  std::ranges::copy(request.bindings.ranges, std::back_inserter(batch.bindings.ranges));
}

void Batcher::flush() {
  std::vector<Batch> batches = std::exchange(batches_, {});
  std::vector<Launch> lacking;
  for (Batch& batch : batches) {
    const c10::Device device = batches[0].device;
    if (batch.device == device && backend_for(device)->would_compile(batch.step, device))
      lacking.push_back(batch.step.launch);
  }
  if (lacking.size() > 1) backend_for(batches[0].device)->compile(lacking, batches[0].device);
  for (Batch& batch : batches) batch.launch();
}

}  // namespace singe
