#include "ops/loss.h"

#include "backend/backend.h"
#include "program/algebra.h"

namespace singe {
namespace {

using namespace algebra;

constexpr DimMask kClasses = 0b01, kEverything = 0b11;

bool is_half(Value x) { return size_of(x.dtype) < 4; }
Value widened(Value x) { return x.builder->cast(x, computed(x.dtype)); }
Value as_index(Value target) { return target.builder->cast(target, DType::I64); }
Value is_ignored(Value target, Value ignore_index) { return equal(as_index(target), ignore_index); }

// `logit / cap`, in tanh. Multiplying is exact enough for a half.
Value saturation(Value logit, Value cap) {
  const Value wide = widened(logit);
  const Value inverse = apply(Op::reciprocal, cap.builder->cast(cap, wide.dtype));
  return apply(Op::tanh, is_half(logit) ? wide * inverse : wide / cap);
}

Value capped(Value logit, Input cap) { return cap ? saturation(logit, cap) * cap : widened(logit); }

// A shift keeps the digits of a small loss beside large logits. For float32 the anchor is the row's
// maximum, as in torch. Halves have bits to spare, and the target's logit saves them a pass.
Value shifted(Value logit, Value anchor, Input cap) {
  // A target that is masked with a huge negative number would absorb the other logits.
  constexpr double kLowestShift = -256;
  const Value shift = capped(anchor, cap);
  return capped(logit, cap) -
         (is_half(logit) ? where(shift < kLowestShift, kLowestShift, shift) : shift);
}

struct Softmax {
  Value probability, log_total;
};

// Without a known `log_total` the row is held, and then one exponential serves both.
Softmax softmax_of(Value logit, Value anchor, Input cap, Input log_total) {
  if (log_total) return {apply(Op::exp, shifted(logit, anchor, cap) - log_total), log_total};
  const Value peak = reduce(Op::amax, logit, kClasses);
  const Value term = apply(Op::exp, capped(logit, cap) - capped(peak, cap));
  const Value total = reduce(Op::sum, term, kClasses);
  return {term * apply(Op::reciprocal, total), shifted(peak, anchor, cap) + apply(Op::log, total)};
}

// Whether a kernel holds these rows in whole packs. Then one pass gives their total and gradient.
bool is_read_once(const Tensor& logits) {
  const Backend* backend = backend_for(logits.device());
  return backend && logits.stride(1) == 1 &&
         logits.size(1) * logits.element_size() % kPackBytes == 0 &&
         logits.size(1) <= longest_held_row(backend->target(logits.device()));
}

Reduction reduction_named(const std::string& name) {
  SINGE_REQUIRE_AS(BadValue, name == "none" || name == "mean" || name == "sum",
                   "expected a reduction of 'none', 'mean' or 'sum', but got '", name, "'");
  return name == "none" ? Reduction::kNone : name == "mean" ? Reduction::kMean : Reduction::kSum;
}

// Only label smoothing needs the total weight of the classes.
IValue total_weight(const LossOptions& options, const Tensor& weight, const SymInt& classes,
                    ScalarType dtype) {
  if (!options.smoothing) return {};
  return weight.defined() ? IValue(weight.sum(dtype)) : IValue(classes);
}

// The share of the loss that is the target's own.
std::optional<double> confidence(const LossOptions& options) {
  return options.smoothing ? std::optional(1 - *options.smoothing) : std::nullopt;
}

// `index` differs from `target` where that is no class.
void check_targets(std::string_view op, const Tensor& target, const Tensor& index,
                   int64_t ignore_index, int64_t classes) {
  const auto is_valid = [](Builder& builder, Input target, Input index, Input ignore_index) {
    const Value valid = is_ignored(target, ignore_index) | equal(as_index(target), index);
    builder.output(reduce(Op::all, valid, kEverything), kEverything);
  };
  const Tensor valid = evaluate(formula({target, index, ignore_index}, is_valid))[0];
  if (target.is_cpu() && !valid.item<bool>()) {
    const Tensor wide = target.to(at::kLong);
    refuse<BadIndex>("expected targets in [0, ", classes - 1, "] or equal to ", ignore_index,
                     ", but got ", wide.index({wide.ne(index) & wide.ne(ignore_index)})[0].item());
  }
  at::_assert_async(valid, c10::str("singe::", op, ": a target is out of range"));
}

// `columns` has the class of each logit, or is absent to take none for a target. Without
// `rows.log_total`, the program computes that too, as its second output.
Application gradient_at(const FormulaOperand& columns, const SymInt& classes,
                        const LossOptions& options, const Tensor& logits, const Rows& rows,
                        const Tensor& weight, const IValue& total_weight,
                        const Upstream& upstream) {
  const auto build = [](Builder& builder, Input logit, Input column, Input label,
                        Input target_weight, Input anchor, Input log_total, Input cap,
                        Input upstream, Input divisor, Input of_log_total, Input confidence,
                        Input smoothing, Input total_weight, Input classes, Input weight) {
    // Selected and not multiplied away, since the divisor is zero if every target is ignored.
    const Value scale =
        where(label < builder.integer(0), 0.0, divisor ? upstream / divisor : upstream);
    const auto [probability, total] = softmax_of(logit, anchor, cap, log_total);
    const Value own = smoothing ? scale * target_weight * confidence : scale * target_weight;
    const auto is_target = [&] { return equal(builder.cast(column, label.dtype), label); };
    Value gradient =
        (column ? where(is_target(), probability - 1, probability) : probability) * own;
    if (smoothing) {
      const Value expected = weight ? builder.cast(weight, own.dtype) : builder.real(1);
      gradient = gradient + (probability * total_weight - expected) * (scale * smoothing / classes);
    }
    if (of_log_total) gradient = gradient + probability * of_log_total;
    if (cap) gradient = gradient * (1 - saturation(logit, cap) * saturation(logit, cap));
    builder.output(builder.cast(gradient, logit.dtype));
    if (!log_total) builder.output(total);
  };
  const bool smooths = options.smoothing.has_value();
  return formula({logits, columns, rows.label, rows.target_weight, rows.anchor, rows.log_total,
                  options.softcap, upstream.loss, upstream.divisor, upstream.log_total,
                  confidence(options), options.smoothing, total_weight,
                  smooths ? IValue(classes) : IValue(), smooths ? weight : Tensor()},
                 build);
}

}  // namespace

LossOptions::LossOptions(const IValue& ignore_index, const IValue& reduction,
                         const IValue& label_smoothing, const IValue& softcap)
    : ignore_index(ignore_index.toInt()),
      reduction(reduction_named(reduction.toStringRef())),
      softcap(softcap.toOptional<double>()) {
  const double share = label_smoothing.toDouble();
  SINGE_REQUIRE(0 <= share && share <= 1, "expected label_smoothing in [0, 1], but got ", share);
  if (share > 0) smoothing = share;
  const double cap = this->softcap.value_or(1);
  SINGE_REQUIRE_AS(BadValue, cap > 0 && std::isnormal(float(cap)),
                   "expected a positive softcap in the range of float32, but got ", cap);
}

Rows Rows::narrow(int64_t start, int64_t count) const {
  return {label.narrow(0, start, count), target_weight.narrow(0, start, count),
          anchor.narrow(0, start, count), log_total.narrow(0, start, count)};
}

void check_loss(const Tensor& input, const Tensor& target, const Tensor& weight,
                c10::SymIntArrayRef rows, const SymInt& classes) {
  SINGE_REQUIRE_AS(Unsupported, is_in(dtype_of(input.scalar_type()), kFloat),
                   "expected a floating-point input, but got ", name_of(input.scalar_type()));
  SINGE_REQUIRE(classes.sym_gt(0), "expected at least one class");
  SINGE_REQUIRE(target.scalar_type() == at::kLong || target.scalar_type() == at::kByte,
                "expected a target of int64 or uint8 class indices, but got ",
                name_of(target.scalar_type()));
  SINGE_REQUIRE_AS(
      BadValue,
      target.dim() == std::ssize(rows) && std::ranges::equal(target.sym_sizes(), rows, must_equal),
      "expected a target of shape ", rows, ", but got ", target.sym_sizes());
  common_device({&input, &target});
  if (!weight.defined()) return;
  common_device({&input, &weight});
  require_sizes(weight, {classes}, "weight");
  SINGE_REQUIRE(is_in(dtype_of(weight.scalar_type()), kFloat),
                "expected a floating-point weight, but got ", name_of(weight.scalar_type()));
}

void require_constant_weight(const Tensor& weight) {
  SINGE_REQUIRE(!weight.defined() || !weight.requires_grad() || !at::GradMode::is_enabled(),
                "the loss has no derivative in the classes' weight, but that requires grad");
}

CrossEntropy::CrossEntropy(std::string_view op, const LossOptions& options, const Tensor& target,
                           Rows rows, const Tensor& weight, int64_t classes, const Tensor& divisor)
    : options_(options),
      rows_(std::move(rows)),
      weight_(weight),
      divisor_(divisor),
      classes_(classes) {
  const DType dtype = dtype_of(divisor.scalar_type()), narrow = dtype_of(rows_.label.scalar_type());
  const auto locate = [=](Builder& builder, Input target, Input ignore_index, Input classes) {
    const Value index = as_index(target), ignored = is_ignored(target, ignore_index);
    const Value zero = builder.integer(0);
    builder.output(builder.cast(where(ignored, builder.integer(-1), index), narrow));
    builder.output(builder.cast(apply(Op::logical_not, ignored), dtype));
    builder.output(where((index >= zero) & (index < classes), index, zero));
  };
  index_ = evaluate(
      formula({target, options.ignore_index, classes}, locate, int(dtype) << 8 | int(narrow)),
      {rows_.label, rows_.target_weight})[2];
  check_targets(op, target, index_, options.ignore_index, classes);

  if (weight.defined()) {
    const auto weigh = [](Builder& builder, Input counts, Input weight) {
      builder.output(builder.cast(where(counts > 0, weight, 0.0), counts.dtype));
    };
    evaluate(formula({rows_.target_weight, weight.take(index_)}, weigh), {rows_.target_weight});
  }
  const IValue weights = rows_.target_weight;
  const ScalarType type = divisor.scalar_type();
  evaluate({&summation(type, type, kEverything, false), {&weights}}, {divisor});

  picked_ = rows_.anchor.element_size() < 4 ? rows_.anchor : at::empty_like(rows_.anchor);
  if (options.smoothing) spread_ = at::empty_like(rows_.log_total);
}

void CrossEntropy::measure(const Tensor& logits, int64_t start, const Tensor& upstream) const {
  const int64_t count = logits.size(0);
  const Rows rows = rows_.narrow(start, count);
  const Tensor index = index_.narrow(0, start, count);
  Tensor picked = picked_.narrow(0, start, count);
  at::gather_out(picked, logits, 1, index);

  const bool has_anchor = picked_.is_same(rows_.anchor);
  const bool is_held = has_anchor && upstream.defined() && is_read_once(logits);
  if (!has_anchor) {
    const auto from_maximum = [](Builder& builder, Input logit, Input cap) {
      const Value anchor = reduce(Op::amax, logit, kClasses);
      const Value term = apply(Op::exp, shifted(logit, anchor, cap));
      builder.output(anchor);
      builder.output(apply(Op::log, reduce(Op::sum, term, kClasses)));
    };
    evaluate(formula({logits, options_.softcap}, from_maximum), {rows.anchor, rows.log_total});
  } else if (!is_held) {
    const auto in_one_pass = [](Builder& builder, Input logit, Input anchor, Input cap) {
      const Value total = reduce(Op::logsumexp, shifted(logit, anchor, cap), kClasses);
      builder.output(where(apply(Op::isinf, total), double(NAN), total));  // as torch's softmax
    };
    evaluate(formula({logits, picked, options_.softcap}, in_one_pass), {rows.log_total});
  }

  if (options_.smoothing) {
    const auto spread = [](Builder& builder, Input logit, Input anchor, Input cap, Input weight) {
      const Value term = shifted(logit, anchor, cap);
      builder.output(
          reduce(Op::sum, weight ? term * builder.cast(weight, term.dtype) : term, kClasses));
    };
    evaluate(formula({logits, rows.anchor, options_.softcap, weight_}, spread),
             {spread_.narrow(0, start, count)});
  }

  if (!upstream.defined()) return;
  const Upstream own = {upstream.dim() ? upstream.narrow(0, start, count) : upstream};
  if (is_held) return overwrite_in_one_pass(logits, rows, index, own);
  evaluate(logits_gradient(options_, logits, rows, weight_, own), {logits});
}

// Looking for the target among the logits would bind the pass by arithmetic, so it comes
// afterwards.
void CrossEntropy::overwrite_in_one_pass(const Tensor& logits, const Rows& rows,
                                         const Tensor& index, const Upstream& upstream) const {
  const IValue total = total_weight(options_, weight_, classes_, rows.log_total.scalar_type());
  const Rows unmeasured = {rows.label, rows.target_weight, rows.anchor, {}};
  evaluate(gradient_at(Tensor(), classes_, options_, logits, unmeasured, weight_, total, upstream),
           {logits, rows.log_total});
  const Tensor weight = weight_.defined() && options_.smoothing ? weight_.take(index) : Tensor();
  const Application of_targets =
      gradient_at(rows.label, classes_, options_, rows.anchor, rows, weight, total, upstream);
  logits.scatter_(1, index, evaluate(of_targets)[0]);
}

void CrossEntropy::finish(const Tensor& loss) const {
  const Reduction reduction = options_.reduction;
  const auto build = [reduction](Builder& builder, Input label, Input target_weight, Input picked,
                                 Input anchor, Input log_total, Input cap, Input confidence,
                                 Input smoothing, Input spread, Input total_weight, Input classes,
                                 Input divisor) {
    Value each = (log_total - shifted(picked, anchor, cap)) * target_weight;
    if (smoothing)
      each = each * confidence + (log_total * total_weight - spread) * smoothing / classes;
    each = where(label < builder.integer(0), 0.0, each);
    if (reduction == Reduction::kNone) return builder.output(each, kClasses);
    const Value sum = reduce(Op::sum, each, kEverything);
    builder.output(divisor ? sum / divisor : sum, kEverything);
  };
  evaluate(formula({rows_.label, rows_.target_weight, picked_, rows_.anchor, rows_.log_total,
                    options_.softcap, confidence(options_), options_.smoothing, spread_,
                    total_weight(options_, weight_, classes_, loss.scalar_type()),
                    options_.smoothing ? IValue(classes_) : IValue(),
                    reduction == Reduction::kMean ? divisor_ : Tensor()},
                   build, int(reduction)),
           {loss});
}

Application logits_gradient(const LossOptions& options, const Tensor& logits, const Rows& rows,
                            const Tensor& weight, const Upstream& upstream) {
  const SymInt classes = logits.sym_size(1);
  return gradient_at(FormulaOperand::iota(classes), classes, options, logits, rows, weight,
                     total_weight(options, weight, classes, rows.log_total.scalar_type()),
                     upstream);
}

}  // namespace singe
