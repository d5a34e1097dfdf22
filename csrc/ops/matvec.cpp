// `epilogue(prologue(inputs) @ weights.T + biases, operands)`, for a few vectors. The epilogue's
// first inputs are float32 products: one of all the matrices side by side, or one of each of two.
//
// With `experts`, weights and biases are stacks, and the result has the products with each expert
// that is listed, one after another. Those of a negative entry are not written. With `own_vectors`,
// each entry has vectors of its own, laid out likewise.
#include "plan/matvec.h"

#include "apply/launches.h"
#include "apply/portable.h"
#include "program/device_code.h"
#include "program/parser.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

// The checked arguments of a call.
struct Projection {
  Application prologue;
  Shapes prologue_shapes;
  Arguments weights, biases;
  const Program& epilogue;
  Arguments operands;
  size_t products;
  const Tensor* experts;
  bool own_vectors;
  Sizes result_sizes;

  explicit Projection(Arguments arguments)
      : prologue(with_operands(parse_program(arguments[0].toStringRef()), arguments[1].toListRef(),
                               arguments[2].toListRef())),
        prologue_shapes(prologue),
        weights(arguments[3].toListRef()),
        biases(arguments[4].toListRef()),
        epilogue(parse_program(arguments[5].toStringRef())),
        operands(arguments[6].toListRef()),
        products(epilogue.inputs.size() - operands.size()),
        experts(arguments[7].isNone() ? nullptr : &arguments[7].toTensor()),
        own_vectors(experts && arguments[8].toBool()) {
    check_reductions(prologue, prologue_shapes);
    if (experts) check_experts();
    check_vectors();
    check_matrices();
    check_epilogue();
  }

  DType dtype() const { return prologue.program->outputs[0].dtype; }
  const Sizes& vector_sizes() const { return prologue_shapes.outputs[0]; }
  SymInt entries() const { return experts ? experts->sym_size(0) : 1; }
  SymInt vector_count() const {
    return own_vectors ? vector_sizes()[0] / entries() : vector_sizes()[0];
  }

  Application finishing(Arguments given_products) const {
    Application application = {&epilogue, {}};
    for (const Arguments values : {given_products, operands}) {
      for (const IValue& value : values) application.operands.push_back(&value);
    }
    return application;
  }

 private:
  void check_experts() const {
    SINGE_REQUIRE(experts->dim() == 1 && entries() > 0 && experts->scalar_type() == at::kLong,
                  "expected a list of int64 experts, but got ", name_of(experts->scalar_type()),
                  " of shape ", experts->sym_sizes());
    SINGE_REQUIRE(operands.empty() && weights.size() == products,
                  "expected experts to have a weight for each product, and no operands");
  }

  void check_vectors() const {
    SINGE_REQUIRE(prologue_shapes.outputs.size() == 1 && vector_sizes().size() == 2 &&
                      !prologue.program->outputs[0].squeezed && vector_count() <= kMostVectors &&
                      vector_sizes()[1] > 0,
                  "expected the prologue to give at most ", kMostVectors,
                  " vectors with elements, but got shape ", c10::SymIntArrayRef(vector_sizes()));
    SINGE_REQUIRE(!own_vectors || vector_sizes()[0] % entries() == 0,
                  "expected as many vectors for each of ", entries(), " experts, but got ",
                  vector_sizes()[0]);
    SINGE_REQUIRE_AS(Unsupported, is_in(dtype(), kFloat) && computed(dtype()) == DType::F32,
                     "expected float16, bfloat16 or float32 vectors, but got ",
                     traits(dtype()).name);
  }

  void check_matrices() {
    SINGE_REQUIRE(
        !weights.empty() && weights.size() <= kMostMatrices && biases.size() == weights.size(),
        "expected 1 to ", kMostMatrices, " weights and as many biases, but got ", weights.size(),
        " and ", biases.size());
    result_sizes = {entries() * vector_count(), 0};
    const int stacked = experts != nullptr;
    const auto stack_of = [&](Sizes sizes) {
      if (stacked) sizes.insert(sizes.begin(), weights[0].toTensor().sym_size(0));
      return sizes;
    };
    for (size_t index = 0; index < weights.size(); ++index) {
      const Tensor& weight = weights[index].toTensor();
      SINGE_REQUIRE(weight.dim() == 2 + stacked && weight.sym_size(stacked) > 0,
                    "expected a weight with rows and columns, but got shape ", weight.sym_sizes());
      const SymInt rows = weights[products == 2 ? 0 : index].toTensor().sym_size(stacked);
      require_sizes(weight, stack_of({rows, vector_sizes()[1]}), "a weight");
      if (biases[index].isTensor())
        require_sizes(biases[index].toTensor(), stack_of({rows}), "a bias");
      for (const IValue* parameter : {&weights[index], &biases[index]}) {
        SINGE_REQUIRE(
            parameter->isNone() || parameter->toTensor().scalar_type() == scalar_type_of(dtype()),
            "expected weights and biases of ", traits(dtype()).name, ", but got ",
            name_of(parameter->toTensor().scalar_type()));
      }
      result_sizes[1] = products == 2 ? rows : result_sizes[1] + rows;
    }
  }

  void check_epilogue() const {
    SINGE_REQUIRE(
        (products == 1 || (products == 2 && weights.size() == 2)) && epilogue.reads_every_input &&
            epilogue.reductions.empty() && epilogue.outputs.size() == 1,
        "expected an elementwise epilogue of the products and of every operand, with one output");
    for (size_t index = 0; index < epilogue.inputs.size(); ++index) {
      const ProgramInput& input = epilogue.inputs[index];
      const Tensor* operand = index < products ? nullptr : &operands[index - products].toTensor();
      SINGE_REQUIRE(!is_given_a_number(input.kind) &&
                        input.dtype == (operand ? dtype_of(operand->scalar_type()) : DType::F32),
                    "expected another dtype for input ", index, " of the epilogue");
      SINGE_REQUIRE(!operand || at::is_expandable_to(operand->sym_sizes(), result_sizes),
                    "expected an operand that broadcasts to ", c10::SymIntArrayRef(result_sizes),
                    ", but got ", operand->sym_sizes());
    }
  }
};

bool runs_in_kernel(const Projection& p) {
  const Program& program = *p.prologue.program;
  const c10::IntArrayRef sizes = c10::asIntArrayRefUnchecked(p.vector_sizes());
  for (size_t index = 0; index < program.reductions.size(); ++index) {
    const Node& node = program.node_of(program.reductions[index]);
    if (node.payload != 1 || !combines_in_rows(program, node) ||
        size_along(p.prologue_shapes.reductions[index], 1) != sizes[1])
      return false;
  }
  return program.only_copies() || (!p.own_vectors && suits_prologue(program, sizes[0], sizes[1]));
}

Matvec describe(const Projection& p, const Application& vectors, const Tensor& out) {
  const c10::IntArrayRef sizes = c10::asIntArrayRefUnchecked(p.vector_sizes());
  const std::vector<IValue> stand_ins(p.products, 0.0);
  Matvec matvec = {p.dtype(),
                   sizes[1],
                   p.vector_count().expect_int(),
                   p.products == 2,
                   {},
                   describe_inputs(vectors, sizes, out.device()),
                   describe(p.finishing(stand_ins), out.sizes(), out)};
  for (size_t index = 0; index < p.weights.size(); ++index) {
    const Tensor& weight = p.weights[index].toTensor();
    const IValue& bias = p.biases[index];
    matvec.matrices.push_back(
        {weight.size(-2), view_of(weight, 2),
         bias.isNone() ? std::nullopt : std::optional(view_of(bias.toTensor(), 1))});
  }
  if (p.experts) {
    matvec.routing = Matvec::Routing{view_of(*p.experts, 1), p.experts->size(0),
                                     p.weights[0].toTensor().size(0), p.own_vectors};
  }
  return matvec;
}

void project_portably(const Projection& p, const Tensor& vectors, const Tensor& out) {
  evaluate_portably(p.prologue, vectors);
  const auto listed = [&](const IValue& parameter) {
    const Tensor& all = parameter.toTensor();
    return (p.experts ? all.index_select(0, p.experts->clamp_min(0)) : all).to(at::kFloat);
  };
  Tensor x = vectors.to(at::kFloat);
  if (p.own_vectors) x = x.unflatten_symint(0, {p.entries(), p.vector_count()});
  Tensors products;
  for (size_t index = 0; index < p.weights.size(); ++index) {
    Tensor product = x.matmul(listed(p.weights[index]).mT());
    if (!p.biases[index].isNone()) product = product + listed(p.biases[index]).unsqueeze(-2);
    products.push_back(product.flatten(0, -2));
  }
  if (p.products == 1) products = {at::cat(products, 1)};
  const std::vector<IValue> given(products.begin(), products.end());
  evaluate_portably(p.finishing(given), out);
}

void matvec(Call& call) {
  const Projection p(call.arguments);
  TensorRefs inputs;
  for (const IValue& argument : call.arguments) {
    for (const IValue& value : argument.isList() ? argument.toListRef() : Arguments()) {
      if (value.isTensor()) inputs.push_back(&value.toTensor());
    }
  }
  if (p.experts) inputs.push_back(p.experts);
  const c10::Device device = common_device(inputs);
  const Tensor out = call.result(dense_shape(p.result_sizes),
                                 scalar_type_of(p.epilogue.outputs[0].dtype), device, {inputs});
  const auto new_vectors = [&] {
    return allocate(dense_shape(p.vector_sizes()), scalar_type_of(p.dtype()), device);
  };
  const auto solve = [&](Backend& backend) {
    if (out.numel() == 0) return;
    if (runs_in_kernel(p)) return backend.solve(describe(p, p.prologue, out), device);
    const IValue vectors = new_vectors();
    launch(backend, p.prologue, p.prologue_shapes, vectors.toTensor());
    backend.solve(describe(p, {&conversion(p.dtype(), p.dtype()), {&vectors}}, out), device);
  };
  solve_or_decompose(device, solve, [&] { project_portably(p, new_vectors(), out); });
}

}  // namespace

void define_matvec(Registry& registry) {
  registry.define({
      .name = "matvec",
      .overload = "",
      .parameters =
          "str prologue, Tensor[] inputs, Scalar[] numbers, Tensor[] weights, Tensor?[] biases, "
          "str epilogue, Tensor[] operands, Tensor? experts=None, bool own_vectors=False",
      .run = matvec,
      .returns_differentiable = [](Arguments) { return true; },
  });
}

}  // namespace singe
