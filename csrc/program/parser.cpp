#include "program/parser.h"

#include <algorithm>
#include <charconv>

#include "program/functions.h"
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

[[noreturn]] void expected(std::string_view what, std::string_view word) {
  std::string shown(word.substr(0, 40));
  std::ranges::replace_if(shown, [](char c) { return c < ' ' || c > '~'; }, '?');
  throw Refusal("expected " + std::string(what) + ", but got '" + shown + "'");
}

template <class Number>
Number to_number(std::string_view word, std::string_view what) {
  Number number;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
  if (error != std::errc() || end != word.data() + word.size()) expected(what, word);
  return number;
}

class Parser {
 public:
  const Program& parse(std::string_view text) {
    for (int line = 1; !text.empty() || line == 1; ++line) {
      line_ = cut(text, '\n');
      try {
        line == 1 ? header() : statement();
        if (!line_.empty()) expected("the end of the line", line_);
      } catch (const Unsupported&) {
        throw;
      } catch (const Refusal& refusal) {
        throw Refusal("line " + std::to_string(line) + " of the program: " + refusal.what());
      }
    }
    if (outputs_ == 0) throw Refusal("expected the program to have an output, but it has none");
    return builder_->finish();
  }

 private:
  std::string_view word() { return cut(line_, ' '); }

  DType dtype() {
    const std::string_view name = word();
    const std::optional<DType> dtype = dtype_named(name);
    if (!dtype) expected("a dtype", name);
    return *dtype;
  }

  static size_t value_number(std::string_view name) {
    if (!name.starts_with('%')) expected("a value such as %0", name);
    return to_number<size_t>(name.substr(1), "a value's number");
  }

  Value value() {
    const std::string_view name = word();
    const size_t number = value_number(name);
    if (number >= values_.size()) expected("a value of an earlier line", name);
    return values_[number];
  }

  static void require_within(size_t count, size_t limit, const char* what) {
    if (count > limit) throw Refusal("expected at most " + std::to_string(limit) + " " + what);
  }

  void header() {
    if (const std::string_view name = word(); name != kFormatName) expected(kFormatName, name);
    const std::string_view version = word();
    if (to_number<int>(version, "a format version") != kFormatVersion) {
      expected("format version 1 (a later one needs a later singe-ops)", version);
    }
    const DType default_float = dtype();
    if (!is_in(default_float, kFloat)) expected("a float dtype", traits(default_float).name);
    builder_.emplace(default_float);
  }

  void statement() {
    const std::string_view first = word();
    if (first == "output" || first == "reduce") {
      require_within(++outputs_, kMaxOutputs, "outputs");
      first == "output" ? builder_->output(value()) : reduction();
    } else {
      if (value_number(first) != values_.size())
        expected("%" + std::to_string(values_.size()), first);
      if (const std::string_view sign = word(); sign != "=") expected("=", sign);
      values_.push_back(definition());
    }
    require_within(std::max(values_.size(), builder_->size()), kMaxNodes, "nodes");
  }

  Value definition() {
    const std::string_view name = word();
    if (const auto kind = std::ranges::find(kKindNames, name); kind != std::end(kKindNames)) {
      return input(static_cast<Kind>(kind - kKindNames));
    }
    if (name == "constant") return constant();
    if (name == "cast") {
      const Value argument = value();
      return builder_->cast(argument, dtype());
    }
    const Function* function = function_named(name);
    if (!function) expected("an operation", name);
    std::vector<Value> arguments;
    for (int a = 0; a < function->arity; ++a) arguments.push_back(value());
    return (*function)(*builder_, arguments);
  }

  Value input(Kind kind) {
    require_within(++inputs_, kMaxInputs, "inputs");
    const DType type = dtype();
    const bool fits_number = type == DType::Bool || size_of(type) >= 8;
    if (kind == Kind::number && (!fits_number || type == DType::C64)) {
      expected("bool, int64, uint64, float64 or complex128", traits(type).name);
    }
    if (kind == Kind::position && type != DType::I64) expected("int64", traits(type).name);
    return builder_->input({type, kind});
  }

  Value constant() {
    const DType type = dtype();
    if (type == DType::F64) return builder_->real(to_number<double>(word(), "a float"));
    if (type == DType::I64) return builder_->integer(to_number<int64_t>(word(), "an integer"));
    if (type != DType::Bool) expected("bool, int64 or float64", traits(type).name);
    const std::string_view truth = word();
    if (truth != "0" && truth != "1") expected("0 or 1", truth);
    return builder_->boolean(truth == "1");
  }

  void reduction() {
    const std::string_view name = word();
    const Reduction* reduction = reduction_named(name);
    if (!reduction) expected("a reduction", name);
    const Value argument = value();
    const double order = reduction->takes_order() ? to_number<double>(word(), "an order") : 0;
    (*reduction)(argument, line_.empty() ? std::nullopt : std::optional(dtype()), order);
  }

  std::optional<Builder> builder_;
  std::vector<Value> values_;
  std::string_view line_;
  size_t inputs_ = 0, outputs_ = 0;
};

}  // namespace

const Program& parse_program(std::string_view text) {
  if (text.size() > kMaxTextBytes) {
    throw Refusal("expected a program of at most " + std::to_string(kMaxTextBytes) +
                  " bytes, but got " + std::to_string(text.size()));
  }
  static auto& parsed = *new Memo<std::string, const Program*>;
  return *parsed.get(text, [&] { return &Parser().parse(text); });
}

}  // namespace singe
