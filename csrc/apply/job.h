// The two halves of `run`, for a caller that checks many applications before it computes any.
#pragma once

#include "apply/shapes.h"
#include "backend/backend.h"

namespace singe {

class Job {
 public:
  // Checks the application, and gives the call its results. Both must outlive the job.
  Job(Call& call, const Application& application);

  // Fills the results. If that takes one kernel and no temporary, `batcher` may run it later.
  void compute(Backend* batcher = nullptr) const;

 private:
  bool is_one_map() const;

  const Call& call_;
  const Application& application_;
  TensorRefs sources_;  // that a destination must not overlap
  c10::Device device_;
  TensorRefs tables_;  // of gathers
  Shapes shapes_;
};

}  // namespace singe
