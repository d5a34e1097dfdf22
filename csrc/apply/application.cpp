#include "apply/application.h"

#include "apply/job.h"
#include "apply/launches.h"
#include "apply/portable.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

TensorRefs tensors_of(const Application& application) {
  TensorRefs tensors;
  for (const IValue* operand : application.operands) {
    if (operand->isTensor()) tensors.push_back(&operand->toTensor());
  }
  return tensors;
}

TensorRefs tensors_among(const Application& application, std::span<const int> inputs) {
  TensorRefs tensors;
  for (const int input : inputs) {
    const IValue& operand = *application.operands[input];
    if (operand.isTensor()) tensors.push_back(&operand.toTensor());
  }
  return tensors;
}

// Whether each element of an output lies where its inputs' do.
bool is_elementwise(const ProgramOutput& output, const Sizes& sizes) {
  return !output.direct.inputs.empty() && !(output.squeezed & last_dims(sizes.size()));
}

Shape result_shape(const Application& application, const ProgramOutput& output,
                   const Sizes& sizes) {
  if (!is_elementwise(output, sizes) || application.strides == Strides::kContiguous)
    return dense_shape(squeezed(sizes, output.squeezed));
  const TensorRefs tensors = tensors_among(application, output.direct.inputs);
  if (application.strides == Strides::kLikeInput) return shape_like(*tensors[0]);
  const Dependencies& direct = output.direct;
  const size_t operands = direct.inputs.size() + direct.reductions.size() + direct.gathers.size();
  return shape_following(sizes, tensors, tensors.size() < operands);
}

// Takes the tables of gathers out of `operands`. A destination may overlap those in any way.
TensorRefs take_tables(const Application& application, c10::Device device, TensorRefs& operands) {
  TensorRefs tables;
  for (const ProgramGather& gather : application.program->gathers) {
    const TensorRefs pair = tensors_among(application, std::array{gather.table, gather.index});
    for (const Tensor* tensor : pair) {
      SINGE_REQUIRE(tensor->device() == device, "expected the table and the index of a gather on ",
                    device, ", but got ", tensor->device());
    }
    tables.push_back(pair[0]);
    operands.erase(std::remove(operands.begin(), operands.end(), pair[0]), operands.end());
  }
  return tables;
}

// Any thread may read any element of a table, so a result that is one is written afterwards.
void launch_beside_tables(Backend& backend, const Application& application, const Shapes& shapes,
                          c10::ArrayRef<Tensor> results, const TensorRefs& tables) {
  Tensors written;
  for (const Tensor& result : results) {
    const auto is_read = [&](const Tensor* table) { return may_share_memory(*table, result); };
    written.push_back(std::ranges::any_of(tables, is_read) ? allocate_like(result) : result);
  }
  launch(backend, application, shapes, written);
  for (size_t index = 0; index < results.size(); ++index) {
    if (!written[index].is_same(results[index])) copy_into(results[index], written[index]);
  }
}

}  // namespace

double Application::order_of(const Node& norm) const {
  const Node& order = program->nodes[norm.args[1]];
  return order.op == Op::input ? operands[order.payload]->toScalar().toDouble()
                               : constant_value(order);
}

Application with_operands(const Program& program, Arguments tensors, Arguments numbers) {
  const size_t number_count =
      std::ranges::count_if(program.inputs, is_given_a_number, &ProgramInput::kind);
  const size_t tensor_count = program.inputs.size() - number_count;
  SINGE_REQUIRE(tensors.size() == tensor_count && numbers.size() == number_count, "expected ",
                tensor_count, " tensors and ", number_count, " numbers for this program, but got ",
                tensors.size(), " and ", numbers.size());

  Application application = {&program, {}};
  const IValue *tensor = tensors.begin(), *number = numbers.begin();
  for (const ProgramInput& input : program.inputs) {
    const IValue* operand = is_given_a_number(input.kind) ? number++ : tensor++;
    const ScalarType expected = scalar_type_of(input.dtype);
    const ScalarType given = scalar_type_of(input_of(*operand).dtype);
    SINGE_REQUIRE(input.kind == Kind::number ? c10::canCast(given, expected) : given == expected,
                  "expected ", name_of(expected), " for input ", application.operands.size(),
                  " of the program, but got ", name_of(given));
    application.operands.push_back(operand);
  }
  SINGE_REQUIRE(!tensors.empty(), "expected at least one tensor, to tell the device");
  return application;
}

Application applying(const Subprogram& part, c10::ArrayRef<const IValue*> operands) {
  Application application = {part.program, {}};
  for (const int source : part.sources) application.operands.push_back(operands[source]);
  return application;
}

Job::Job(Call& call, const Application& application)
    : call_(call),
      application_(application),
      sources_(tensors_of(application)),
      device_(common_device(sources_, true)),
      tables_(take_tables(application, device_, sources_)),
      shapes_(application) {
  check_reductions(application, shapes_);
  for (const ProgramOutput& output : application.program->outputs) {
    const Sizes& sizes = shapes_.outputs[call.results.size()];
    call.result(result_shape(application, output, sizes), scalar_type_of(output.dtype), device_,
                {sources_, is_elementwise(output, sizes)});
  }
}

bool Job::is_one_map() const {
  const auto is_like_first = [&](const Sizes& own) { return same_sizes(own, shapes_.outputs[0]); };
  return shapes_.reductions.empty() && std::ranges::all_of(shapes_.outputs, is_like_first);
}

void Job::compute(Backend* batcher) const {
  const auto solve = [&](Backend& backend) {
    if (!tables_.empty())
      return launch_beside_tables(backend, application_, shapes_, call_.results, tables_);
    launch(batcher && is_one_map() ? *batcher : backend, application_, shapes_, call_.results);
  };
  solve_or_decompose(device_, solve, [&] { evaluate_portably(application_, call_.results); });
}

void run(Call& call, const Application& application) { Job(call, application).compute(); }

Problem describe_copy(const Tensor& destination, const Tensor& source) {
  const IValue operand = source;
  return describe({&copy_program(source.scalar_type(), destination.scalar_type()), {&operand}},
                  destination.sizes(), destination);
}

void copy_into(const Tensor& destination, const Tensor& source) {
  produce(destination, [&] { return describe_copy(destination, source); }, [&] { return source; });
}

}  // namespace singe
