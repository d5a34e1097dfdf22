// Format 1 differs from format 2 in that its values have no shapes of their own:
// - `reduce` lines are outputs, and reduce the dims that the call names.
// - `row_sum` and `row_max` reduce the last dim of the output that they lead to, and `row_max` has
//   no derivative.
// - `position` counts along a dim of that output, which a number names.
#include "ops/format_1.h"

#include "apply/shapes.h"
#include "program/parser.h"
#include "support/memo.h"

namespace singe {
namespace {

constexpr DimMask kRowDim = 1, kCallDims = ~DimMask(0);

class Format1Parser final : public Parser {
 public:
  Format1Parser() : Parser(1) {}

 private:
  Value read_value(std::string_view name) override {
    if (name == "row_sum" || name == "row_max") {
      const Value x = value();
      require_category(name, x.dtype, kFloat);
      return name == "row_sum" ? reduce(Op::sum, x, kRowDim)
                               : apply(Op::detach, reduce(Op::amax, x, kRowDim));
    }
    if (name == "position") {
      if (const std::string_view type = word(); type != "int64") expected("int64", type);
      return builder_->input({DType::I64, Kind::iota, kRowDim});
    }
    const std::optional<Op> op = operation_named(name);
    const bool has_dims = op && (traits(*op).reduces() || traits(*op).gathers());
    if (name == "iota" || has_dims) expected("an operation", name);
    return Parser::read_value(name);
  }

  void output(std::string_view verb) override {
    if (verb != "reduce") return Parser::output(verb);
    const std::string_view name = word();
    const std::optional<Op> op = operation_named(name);
    if (!op || !traits(*op).reduces()) expected("a reduction", name);
    std::vector<Value> arguments = {value()};
    if (traits(*op).arity > 1) arguments.push_back(builder_->real(real("an order")));
    const Value result = builder_->apply(*op, arguments, kCallDims);
    builder_->output(at_end_of_line() ? result : builder_->cast(result, dtype()), kCallDims);
  }
};

// What a call adds to each output.
struct OutputOfCall {
  DimMask reduced = 0, squeezed = 0;
  std::vector<DimMask> position_dims;  // for each position that it reads
  auto operator<=>(const OutputOfCall&) const = default;
};

// The inputs stay, with the positions as unread numbers. An iota for each use of one follows them.
const Program& convert(const Program& old, const std::vector<OutputOfCall>& of_call) {
  Builder builder(DType::F64);
  std::vector<Value> inputs;
  for (const ProgramInput& input : old.inputs)
    inputs.push_back(
        builder.input({input.dtype, input.kind == Kind::iota ? Kind::number : input.kind}));

  for (size_t index = 0; index < old.outputs.size(); ++index) {
    const auto& [reduced, squeezed, position_dims] = of_call[index];
    const Subprogram& part = select(old, {int(index)});
    const Program& program = *part.program;
    std::vector<Value> own, tensors;
    for (int next = 0; const int source : part.sources) {
      const Kind kind = old.inputs[source].kind;
      const DimMask dim = kind == Kind::iota ? position_dims[next++] : 0;
      own.push_back(dim                  ? builder.input({DType::I64, Kind::iota, dim})
                    : kind == Kind::iota ? builder.integer(0)
                                         : inputs[source]);
      if (!is_given_a_number(kind)) tensors.push_back(own.back());
    }
    const auto whole = [&](Value value) {
      for (const Value tensor : tensors) value = apply(Op::expand, value, tensor);
      return value;
    };
    const bool has_rows = std::ranges::any_of(
        program.nodes, [](const Node& node) { return node.reduces() && node.payload == kRowDim; });

    const std::vector<Value> values = builder.replay(program, own, [&](NodeId, Node& node) {
      if (!node.reduces()) return;
      if (has_rows) node.args[0] = whole({&builder, node.args[0], node.dtype, Kind::tensor}).node;
      if (node.payload == kCallDims) node.payload = reduced;
    });
    const Value result = values[program.outputs[0].node];
    const bool is_reduced = program.outputs[0].squeezed == kCallDims;
    builder.output(has_rows && !is_reduced ? whole(result) : result, squeezed);
  }
  return builder.finish();
}

}  // namespace

bool is_format_1(std::string_view text) { return text.starts_with("singe-program 1 "); }

const Program& parse_format_1(std::string_view text) {
  static auto& parsed = *new Memo<std::string, const Program*>;
  return *parsed.get(text, [&] { return &Format1Parser().parse(text); });
}

void upgrade(Application& application, const IValue& dim, bool keepdim) {
  const Program& old = *application.program;
  std::vector<OutputOfCall> of_call;
  for (const ProgramOutput& output : old.outputs) {
    Sizes sizes;
    for (const int input : output.all.inputs) {
      const IValue& operand = *application.operands[input];
      if (operand.isTensor()) broadcast_with(sizes, operand.toTensor().sym_sizes());
    }
    const int rank = sizes.size();
    OutputOfCall& own = of_call.emplace_back();
    if (output.squeezed == kCallDims) {
      own.reduced = dim.isNone() ? last_dims(rank) : mask_of(dim.toListRef(), rank);
      own.squeezed = keepdim ? 0 : own.reduced;
    }
    for (const int input : output.all.inputs) {
      if (old.inputs[input].kind != Kind::iota) continue;
      const DimMask along =
          own.position_dims.emplace_back(mask_of(*application.operands[input], rank));
      if (along) application.add_number(size_along(sizes, along));
    }
  }
  static auto& programs =
      *new Memo<std::pair<const Program*, std::vector<OutputOfCall>>, const Program*>;
  application.program =
      programs.get(std::pair(&old, of_call), [&] { return &convert(old, of_call); });
}

}  // namespace singe
