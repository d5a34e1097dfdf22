// The derivative of an application: the derived programs, applied through `singe::fused`.
#include "apply/application.h"
#include "backend/backend.h"
#include "program/derivative.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

using Indices = std::vector<int>;

Tensor swapped_with_last(const Tensor& tensor, int dim) {
  return dim + 1 < tensor.dim() ? tensor.transpose(dim, -1) : tensor;
}

// Whether a program on transposed views of `input` gives the same bits and strides as on `input`,
// at no more cost. ATen's bits depend on layout, and a subclass may have sharded the dim.
bool may_be_transposed(const Tensor& input) {
  return input.defined() && !input.key_set().has(c10::DispatchKey::Python) &&
         backend_for(input.device()) && std::ranges::count(input.strides(), 0) == 0;
}

class Linearization {
 public:
  explicit Linearization(const Application& application)
      : program_(*application.program), reducing_(application.reducing) {
    int tensors = 0;
    for (const IValue* operand : application.operands) {
      const bool is_tensor = operand->isTensor();
      numbers_.push_back(is_tensor ? IValue() : *operand);
      tensor_index_.push_back(is_tensor ? tensors++ : -1);
      input_sizes_.push_back(is_tensor ? Sizes(operand->toTensor().sym_sizes()) : Sizes());
    }
    tensor_count_ = tensors;
    for (const ProgramOutput& output : program_.outputs) {
      output_sizes_.push_back(broadcast_sizes(application.tensors_of(output.inputs)));
    }
  }

  TensorFlags read_backward(const TensorFlags& wanted) const {
    TensorFlags read(tensor_count_);
    for (int output = 0; output < std::ssize(program_.outputs); ++output) {
      const Subprogram& part = select(program_, {output});
      const Indices active = active_inputs(part, wanted);
      if (active.empty()) continue;
      const auto mark = [&](const Subprogram& derived) {
        for (const size_t source : derived.sources) {
          const int tensor =
              source < part.sources.size() ? tensor_index_[part.sources[source]] : -1;
          if (tensor >= 0) read[tensor] = true;
        }
      };
      if (const auto& computed = pullback(*part.program, active, {}).computed) mark(*computed);
      std::ranges::for_each(statistics_of(*part.program), mark);
      if (!result_is_statistic(*part.program)) continue;
      read.resize(tensor_count_ + program_.outputs.size());
      read[tensor_count_ + output] = true;
    }
    return read;
  }

  std::vector<bool> constant_outputs(const TensorFlags& wanted) const {
    std::vector<bool> constant;
    for (int output = 0; output < std::ssize(program_.outputs); ++output) {
      constant.push_back(active_inputs(select(program_, {output}), wanted).empty());
    }
    return constant;
  }

  Tensors backward(const Tensors& saved, const Tensors& gradients,
                   const TensorFlags& wanted) const {
    Tensors results(tensor_count_);
    for (const Group& group : groups_with(gradients)) {
      const Subprogram& part = group.part_of(program_);
      const Indices active = active_inputs(part, wanted);
      if (active.empty()) continue;
      const size_t own = tensor_count_ + group.outputs[0];
      const bool has_result = own < saved.size() && saved[own].defined();
      const std::optional<int> row = row_dim(part, group, saved);
      std::vector<IValue> arguments =
          arguments_of(part, group.sizes, saved,
                       has_result ? with_kept_dims(saved[own], group) : Tensor(), row.has_value());
      for (const int output : group.outputs) {
        const Tensor& gradient = gradients[output];
        arguments.push_back(
            group.reduces ? with_kept_dims(gradient, group).expand_symint(group.sizes) : gradient);
      }
      for (IValue& argument : arguments) {
        if (row && argument.isTensor()) argument = swapped_with_last(argument.toTensor(), *row);
      }

      for (const Batch& batch : batches_of(active, part, group.sizes)) {
        const auto& [computed, places] =
            pullback(*part.program, batch.dense, batch.summed, row.has_value());
        Tensors outputs = computed ? call_program(*computed, arguments, batch.dims) : Tensors();
        for (Tensor& output : outputs) {
          // Nothing else holds it, so the caller need not get a view, with the limits of one.
          const c10::impl::ExcludeDispatchKeyGuard untracked(c10::DispatchKey::ADInplaceOrView);
          if (row) output = swapped_with_last(output, *row);
        }
        for (size_t index = 0; index < places.size(); ++index) {
          const size_t place = places[index], dense = batch.dense.size();
          const int input =
              part.sources[index < dense ? batch.dense[index] : batch.summed[index - dense]];
          Tensor gradient = place < arguments.size() ? arguments[place].toTensor()
                                                     : outputs[place - arguments.size()];
          if (index >= dense) gradient = gradient.view_symint(input_sizes_[input]);
          Tensor& total = results[tensor_index_[input]];
          total = total.defined() ? call_op("add", {total, gradient, 1})[0] : gradient;
        }
      }
    }
    return results;
  }

  Tensors forward(const Tensors& inputs, const Tensors& tangents) const {
    TensorFlags moves;
    for (const Tensor& tangent : tangents) moves.push_back(tangent.defined());
    Tensors results;
    for (int output = 0; output < std::ssize(program_.outputs); ++output) {
      const Subprogram& part = select(program_, {output});
      const Indices moving = active_inputs(part, moves);
      results.emplace_back();
      if (moving.empty()) continue;
      std::vector<IValue> arguments = arguments_of(part, output_sizes_[output], inputs);
      for (const int input : moving) {
        const Tensor& tangent = tangents[tensor_index_[part.sources[input]]];
        arguments.push_back(tangent.to(scalar_type_of(part.program->inputs[input].dtype))
                                .expand_symint(output_sizes_[output]));
      }
      results.back() = call_program(pushforward(*part.program, moving), arguments, reducing_)[0];
    }
    return results;
  }

 private:
  // The inputs whose gradients one call computes. Those that were broadcast share their dims.
  struct Batch {
    Indices dense, summed;
    Reducing dims;
  };

  std::vector<Batch> batches_of(const Indices& active, const Subprogram& part,
                                const Sizes& full) const {
    std::vector<Batch> batches(1);
    for (const int input : active) {
      const Sizes& sizes = input_sizes_[part.sources[input]];
      if (same_sizes(sizes, full)) {
        batches[0].dense.push_back(input);
        continue;
      }
      const Reducing dims = repeated_dims(sizes, full);
      const auto found = std::ranges::find_if(batches, [&](const Batch& batch) {
        return batch.summed.empty() || batch.dims.dims == dims.dims;
      });
      Batch& batch = found == batches.end() ? batches.emplace_back() : *found;
      batch.summed.push_back(input);
      batch.dims = dims;
    }
    return batches;
  }

  Indices active_inputs(const Subprogram& part, const TensorFlags& flags) const {
    Indices active;
    for (const int input : differentiable_inputs(*part.program)) {
      const int tensor = tensor_index_[part.sources[input]];
      if (tensor >= 0 && flags[tensor]) active.push_back(input);
    }
    return active;
  }

  Groups groups_with(const Tensors& gradients) const {
    Groups groups;
    for (int output = 0; output < std::ssize(gradients); ++output) {
      if (gradients[output].defined())
        add_to_group(groups, program_, output, output_sizes_[output]);
    }
    return groups;
  }

  // The one dim of a reduction, if its gradient can sum its statistics along it as it goes.
  std::optional<int> row_dim(const Subprogram& part, const Group& group,
                             const Tensors& inputs) const {
    const auto turns_with_the_rest = [&](int source) {
      if (tensor_index_[source] < 0) return program_.inputs[source].kind == Kind::number;
      return may_be_transposed(inputs[tensor_index_[source]]) &&
             same_sizes(input_sizes_[source], group.sizes);
    };
    const int rank = group.sizes.size();
    if (rank == 0 || part.program->row_steps > 0 ||
        std::ranges::none_of(statistics_of(*part.program), is_sum) ||
        !std::ranges::all_of(part.sources, turns_with_the_rest)) {
      return std::nullopt;
    }
    if (!reducing_.dims) return rank == 1 ? std::optional(0) : std::nullopt;
    if (reducing_.dims->size() != 1) return std::nullopt;
    return wrap_dim(reducing_.dims->front(), rank, "dim");
  }

  // The arguments that program/derivative.h lists, up to the seeds. A `result`, if there is one,
  // is the first statistic.
  std::vector<IValue> arguments_of(const Subprogram& part, const Sizes& sizes,
                                   const Tensors& inputs, Tensor result = {},
                                   bool by_rows = false) const {
    std::vector<IValue> arguments;
    for (const int source : part.sources) {
      arguments.push_back(tensor_index_[source] < 0 ? numbers_[source]
                                                    : inputs[tensor_index_[source]]);
    }
    SymInt count = 1;
    const DimSet reduced = part.program->reduces() ? reducing_.of_rank(sizes.size()) : DimSet();
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (reduced[dim]) count *= sizes[dim];
    }
    const ProgramOutput& first = part.program->outputs[0];
    arguments.push_back(first.combiner == Combiner::norm ? IValue(first.order) : IValue(count));
    for (const Subprogram& statistic : statistics_of(*part.program)) {
      if (result.defined()) {
        arguments.push_back(std::exchange(result, {}));
      } else if (by_rows && is_sum(statistic)) {
        arguments.emplace_back();
      } else {
        arguments.push_back(call_program(statistic, arguments, {reducing_.dims, true})[0]);
      }
    }
    return arguments;
  }

  // A reduction's result or its gradient, with a dim of size 1 for each that it reduced.
  Tensor with_kept_dims(Tensor tensor, const Group& group) const {
    const DimSet reduced = reducing_.of_rank(group.sizes.size());
    for (size_t dim = 0; !reducing_.keepdim && dim < group.sizes.size(); ++dim) {
      if (reduced[dim]) tensor = tensor.unsqueeze(dim);
    }
    return tensor;
  }

  const Program& program_;
  Reducing reducing_;
  std::vector<IValue> numbers_;  // for each input of the program, like the next two
  Indices tensor_index_;
  std::vector<Sizes> input_sizes_, output_sizes_;
  int tensor_count_;
};

}  // namespace

Derivative derive(const Application& application, const TensorFlags& wanted) {
  const auto linear = std::make_shared<const Linearization>(application);
  return {linear->read_backward(wanted), std::bind_front(&Linearization::backward, linear),
          std::bind_front(&Linearization::forward, linear), linear->constant_outputs(wanted)};
}

}  // namespace singe
