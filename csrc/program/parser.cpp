#include "program/parser.h"

#include <algorithm>
#include <charconv>

#include "program/text.h"
#include "support/memo.h"
#include "support/refusal.h"

namespace singe {
namespace {

std::string_view cut(std::string_view& text, char separator) {
  const std::string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(head.size() + 1, text.size()));
  return head;
}

std::string complaint(std::string_view what, std::string_view word) {
  std::string shown(word.substr(0, 40));
  std::ranges::replace_if(shown, [](char c) { return c < ' ' || c > '~'; }, '?');
  return "expected " + std::string(what) + ", but got '" + shown + "'";
}

template <class Number>
Number to_number(std::string_view word, std::string_view what) {
  Number number;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
  if (error != std::errc() || end != word.data() + word.size())
    throw Refusal(complaint(what, word));
  return number;
}

size_t value_number(std::string_view name) {
  if (!name.starts_with('%')) throw Refusal(complaint("a value such as %0", name));
  return to_number<size_t>(name.substr(1), "a value's number");
}

void require_within(size_t count, size_t limit, const char* what) {
  if (count > limit) throw Refusal("expected at most " + std::to_string(limit) + " " + what);
}

}  // namespace

const Program& Parser::parse(std::string_view text) {
  if (text.size() > kMaxTextBytes) {
    throw Refusal("expected a program of at most " + std::to_string(kMaxTextBytes) +
                  " bytes, but got " + std::to_string(text.size()));
  }
  for (int line = 1; !text.empty() || line == 1; ++line) {
    line_ = cut(text, '\n');
    try {
      line == 1 ? header() : statement();
      if (!at_end_of_line()) expected("the end of the line", line_);
    } catch (const Unsupported&) {
      throw;
    } catch (const Refusal& refusal) {
      throw Refusal("line " + std::to_string(line) + " of the program: " + refusal.what());
    }
  }
  const Program& draft = builder_->draft();
  if (draft.outputs.empty())
    throw Refusal("expected the program to have an output, but it has none");
  require_within(std::ranges::count_if(draft.nodes, &Node::reduces), kMaxReductions, "reductions");
  require_within(std::ranges::count_if(draft.nodes, &Node::gathers), kMaxGathers, "gathers");
  return builder_->finish();
}

void Parser::expected(std::string_view what, std::string_view word) {
  throw Refusal(complaint(what, word));
}

std::string_view Parser::word() { return cut(line_, ' '); }

double Parser::real(std::string_view what) { return to_number<double>(word(), what); }

DType Parser::dtype() {
  const std::string_view name = word();
  const std::optional<DType> dtype = dtype_named(name);
  if (!dtype) expected("a dtype", name);
  return *dtype;
}

Value Parser::value() {
  const std::string_view name = word();
  const size_t number = value_number(name);
  if (number >= values_.size()) expected("a value of an earlier line", name);
  return values_[number];
}

DimMask Parser::dim() {
  constexpr std::string_view kWhat = "a dim from -64 to -1";
  const std::string_view name = word();
  const int dim = to_number<int>(name, kWhat);
  if (dim < -64 || dim > -1) expected(kWhat, name);
  return DimMask(1) << (-1 - dim);
}

DimMask Parser::dims() {
  DimMask all = 0;
  while (!at_end_of_line()) all |= dim();
  return all;
}

void Parser::header() {
  if (const std::string_view name = word(); name != kFormatName) expected(kFormatName, name);
  if (const std::string_view version = word(); version != std::to_string(version_))
    expected("format version 1 or 2 (a later one needs a later singe-ops)", version);
  const DType default_float = dtype();
  if (!is_in(default_float, kFloat)) expected("a float dtype", traits(default_float).name);
  builder_.emplace(default_float);
}

void Parser::statement() {
  if (const std::string_view first = word(); !first.starts_with('%')) {
    output(first);
  } else {
    if (value_number(first) != values_.size())
      expected("%" + std::to_string(values_.size()), first);
    if (const std::string_view sign = word(); sign != "=") expected("=", sign);
    values_.push_back(read_value(word()));
  }
  const Program& draft = builder_->draft();
  require_within(draft.inputs.size(), kMaxInputs, "inputs");
  require_within(draft.outputs.size(), kMaxOutputs, "outputs");
  require_within(std::max(values_.size(), draft.nodes.size()), kMaxNodes, "nodes");
}

void Parser::output(std::string_view verb) {
  if (verb != "output") expected("a value such as %0, or an output", verb);
  const Value result = value();
  builder_->output(result, dims());
}

Value Parser::read_value(std::string_view name) {
  if (const auto found = std::ranges::find(kKindNames, name); found != std::end(kKindNames)) {
    const auto kind = static_cast<Kind>(found - kKindNames);
    return kind == Kind::iota ? input({DType::I64, kind, dim()}) : input({dtype(), kind});
  }
  const std::optional<Op> op = operation_named(name);
  if (!op || op == Op::input) expected("an operation", name);
  if (op == Op::constant) return constant();
  std::vector<Value> arguments;
  for (int a = 0; a < traits(*op).arity; ++a) arguments.push_back(value());
  if (op == Op::cast) return builder_->cast(arguments[0], dtype());
  if (traits(*op).gathers()) return builder_->apply(*op, arguments, dim());
  return builder_->apply(*op, arguments, traits(*op).reduces() ? dims() : 0);
}

Value Parser::input(ProgramInput input) {
  const bool fits_number = input.dtype == DType::Bool || size_of(input.dtype) >= 8;
  if (input.kind == Kind::number && (!fits_number || input.dtype == DType::C64))
    expected("bool, int64, uint64, float64 or complex128", traits(input.dtype).name);
  return builder_->input(input);
}

Value Parser::constant() {
  const DType type = dtype();
  if (type == DType::F64) return builder_->real(real("a float"));
  if (type == DType::I64) return builder_->integer(to_number<int64_t>(word(), "an integer"));
  if (type != DType::Bool) expected("bool, int64 or float64", traits(type).name);
  const std::string_view truth = word();
  if (truth != "0" && truth != "1") expected("0 or 1", truth);
  return builder_->boolean(truth == "1");
}

const Program& parse_program(std::string_view text) {
  static auto& parsed = *new Memo<std::string, const Program*>;
  return *parsed.get(text, [&] { return &Parser(kFormatVersion).parse(text); });
}

}  // namespace singe
