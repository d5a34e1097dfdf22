// A backend that holds launches back, and passes on those of one kernel as a single launch.
#pragma once

#include "backend/backend.h"

namespace singe {

// Launches run in any order, so none may touch what another writes. Their tensors must live until
// `flush` returns.
class Batcher final : public Backend {
 public:
  Target target(c10::Device device) const override { return backend_for(device)->target(device); }
  void run(Step& step, const Request& request) override;

  void flush();

 private:
  struct Batch {
    Batch(const Launch& member, c10::Device device);
    void launch();

    Launch first_member;
    c10::Device device;
    Step step;
    Bindings bindings;  // for the ranges of memory that its members may touch
    int members = 0;
  };

  std::vector<Batch> batches_;
};

}  // namespace singe
