// The cross entropy of rows of logits and its gradient, which both losses are made of.
#pragma once

#include "ops/formula.h"

namespace singe {

enum class Reduction { kNone, kMean, kSum };

struct LossOptions {
  LossOptions(const IValue& ignore_index, const IValue& reduction, const IValue& label_smoothing,
              const IValue& softcap);

  int64_t ignore_index;
  Reduction reduction;
  std::optional<double> smoothing, softcap;
};

// What the gradient needs to know of each row. All are `[rows, 1]`.
struct Rows {
  Tensor label;          // the class of the target, or -1 if that is ignored
  Tensor target_weight;  // zero if the target is ignored
  Tensor anchor;         // a logit of the row, which all are shifted by
  Tensor log_total;      // the logsumexp of the shifted logits

  Rows narrow(int64_t start, int64_t count) const;
};

// The dtype of a loss, and of all sums, for logits of this one.
inline ScalarType loss_dtype(ScalarType logits) {
  return scalar_type_of(computed(dtype_of(logits)));
}

// Of `Rows::label`. A kernel's packs are as short as its widest operand makes them.
inline ScalarType label_dtype(const SymInt& classes) {
  return SINGE_KNOWN(classes.sym_gt(INT32_MAX)) ? at::kLong : at::kInt;
}

// `weight` is undefined if there is none. `rows` are the sizes that `target` must have.
void check_loss(const Tensor& input, const Tensor& target, const Tensor& weight,
                c10::SymIntArrayRef rows, const SymInt& classes);

void require_constant_weight(const Tensor& weight);

// What flows back into the rows. Each is 0-d or `[rows, 1]`, and the last two may be undefined.
struct Upstream {
  Tensor loss;            // the gradient of each row's loss
  Tensor divisor = {};    // of that gradient
  Tensor log_total = {};  // which only a second derivative reaches
};

// The loss of logits that come a few rows at a time.
class CrossEntropy {
 public:
  // Checks `target`, `[rows, 1]`. Fills `label` and `target_weight`, and `divisor`, the sum of
  // those.
  CrossEntropy(std::string_view op, const LossOptions& options, const Tensor& target, Rows rows,
               const Tensor& weight, int64_t classes, const Tensor& divisor);

  // Takes in the rows from `start` on, and fills their `anchor` and `log_total`. Given the
  // `upstream` gradient of all the rows' losses, it overwrites the logits with their gradient.
  void measure(const Tensor& logits, int64_t start, const Tensor& upstream = {}) const;

  // Once every row is measured. `loss` is `[rows]` or 0-d.
  void finish(const Tensor& loss) const;

 private:
  void overwrite_in_one_pass(const Tensor& logits, const Rows& rows, const Tensor& index,
                             const Upstream& upstream) const;

  const LossOptions& options_;
  Rows rows_;
  Tensor weight_, divisor_;
  int64_t classes_;
  Tensor index_;   // the target, or 0 if that is no class
  Tensor picked_;  // the target's logit
  Tensor spread_;  // for label smoothing, the weighted sum of the shifted logits
};

Application logits_gradient(const LossOptions& options, const Tensor& logits, const Rows& rows,
                            const Tensor& weight, const Upstream& upstream);

}  // namespace singe
