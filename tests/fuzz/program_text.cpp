// Feeds the parser seeded mutations of valid programs, and derives from whatever it accepts.
// Usage: program_text ROUNDS. Any outcome but a program or a Refusal ends the process.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <vector>

#include "program/derivative.h"
#include "program/device_code.h"
#include "program/gathers.h"
#include "program/parser.h"
#include "program/single_pass.h"
#include "support/refusal.h"

namespace {

using namespace singe;

constexpr std::string_view kSeeds[] = {
    "singe-program 2 float32\n%0 = tensor bfloat16\n%1 = scalar float32\n%2 = number float64\n"
    "%3 = constant int64 2\n%4 = mul %0 %2\n%5 = pow %4 %3\n%6 = gt %0 %1\n%7 = where %6 %5 %1\n"
    "%8 = cast %7 float64\n%9 = tanh %8\noutput %7\noutput %9\n",
    "singe-program 2 float64\n%0 = tensor float32\n%1 = tensor int32\n%2 = constant float64 -0.5\n"
    "%3 = clamp %0 %2 %1\n%4 = add_scaled %3 %1 %2\n%5 = vector_norm %4 %2 -1\noutput %5 -1\n",
    "singe-program 2 float32\n%0 = tensor float16\n%1 = tensor bool\n%2 = constant bool 1\n"
    "%3 = masked_fill %0 %1 %2\n%4 = swiglu %3 %0\n%5 = logsumexp %4 -2 -1\n%6 = sub %4 %5\n"
    "%7 = iota -1\n%8 = expand %5 %7\noutput %6\noutput %8\n",
    "singe-program 2 float32\n%0 = tensor uint8\n%1 = number int64\n%2 = bitwise_xor %0 %1\n"
    "%3 = div_floor %2 %0\n%4 = sqrt %3\n%5 = prod %4 -1\noutput %2\noutput %5\n",
    "singe-program 2 float32\n%0 = tensor bfloat16\n%1 = tensor int64\n%2 = index %0 %1 -2\n"
    "%3 = gather %0 %1 -1\n%4 = mul %2 %3\n%5 = sum %4 -1\n%6 = sub %0 %5\noutput %6\n",
};

// A word mostly gives way to one of its own sort, so that many mutants still parse.
using Sort = std::vector<std::string_view>;

std::vector<Sort> sorts_of_words() {
  std::vector<Sort> sorts = {
      {"%0", "%1", "%2", "%3", "%4", "%7", "%-1", "%", "%65536", "%18446744073709551616"},
      {"tensor", "scalar", "number"},
      {"0", "1", "2", "3", "-0.5", "-1", "-2", "-64", "-65", "nan", "inf", "-inf", "1e999",
       "5e-324", "9223372036854775807", "-9223372036854775808"},
      {"input", "constant", "cast", "output", "iota", "=", ""},
  };
  const size_t first = sorts.size();
  sorts.resize(first + 6);
  for (const Operation& row : operations()) {
    if (row.typing == Typing::kLeaf) continue;
    sorts[first + row.arity - 1 + 3 * row.reduces()].push_back(row.name);
  }
  for (const DTypeTraits& row : kDTypes) sorts.back().push_back(row.name);
  return sorts;
}

class Mutator {
 public:
  std::string next() {
    std::string text(kSeeds[below(std::size(kSeeds))]);
    for (size_t count = 1 + below(3); count > 0 && !text.empty(); --count) mutate(text);
    return text;
  }

 private:
  size_t below(size_t limit) { return random_() % limit; }

  void mutate(std::string& text) {
    const size_t at = below(text.size());
    switch (below(16)) {
      case 0: text[at] = static_cast<char>(below(256)); break;
      case 1: text.erase(at, below(20)); break;
      case 2: text.insert(at, text.substr(below(text.size()), below(40))); break;
      case 3: text.resize(at); break;
      case 4: replace_word(text, at, false); break;
      default: replace_word(text, at, true);
    }
  }

  void replace_word(std::string& text, size_t at, bool keeps_sort) {
    const size_t begin = text.find_last_of(" \n", at) + 1;
    const size_t length = text.find_first_of(" \n", begin) - begin;
    const std::string word = text.substr(begin, length);
    for (const Sort& sort : sorts_) {
      if (std::ranges::count(sort, word) == 0) continue;
      const Sort& source = keeps_sort ? sort : sorts_[below(sorts_.size())];
      text.replace(begin, length, source[below(source.size())]);
      return;
    }
  }

  std::mt19937_64 random_{1};
  const std::vector<Sort> sorts_ = sorts_of_words();
};

void require(bool holds, const char* what, const std::string& text) {
  if (holds) return;
  std::fprintf(stderr, "%s:\n%s\n", what, text.c_str());
  std::exit(1);
}

// Derivatives reach `singe::fused` as text, so every program's own text must be valid.
void check(const Program& program) {
  const Program& launched = *with_gathers_as_inputs(*without_expands(program).program).program;
  require(!device_code(launched, "Program", true).empty(), "no device code", program.text);
  try {
    const Program& again = parse_program(program.text);
    require(std::ranges::equal(program.outputs, again.outputs, {}, &ProgramOutput::dtype,
                               &ProgramOutput::dtype),
            "its text has other outputs", program.text);
  } catch (const Refusal& refusal) {
    require(false, refusal.what(), program.text);
  }
}

void check_rewrites(const Program& program) {
  for (size_t index = 0; index < program.reductions.size(); ++index) {
    const auto& [reduction, rest] = hoist(program, {program.reductions[index].node});
    check(*reduction.program), check(*rest.program);
    if (const auto& pass = as_single_pass(*reduction.program))
      check(*pass->prologue), check(*pass->epilogue);
  }
}

// The first input has two dims, and each later one is broadcast along one more.
void check_derivatives(const Program& program) {
  PullbackRequest request = {&program, {}, {program.outputs.size(), {true, true}}, {}};
  for (size_t input = 0; input < program.inputs.size(); ++input) {
    const ProgramInput& declared = program.inputs[input];
    const bool is_tensor = !is_given_a_number(declared.kind);
    request.inputs.push_back({is_tensor ? DimMask(3) >> input % 3 : declared.dim, 2, is_tensor});
  }
  request.shapes.resize(program.outputs.size() + program.reductions.size());
  if (const auto& computed = pullback(request).computed) check(*computed->program);
  const std::vector<int>& moving = differentiable_inputs(program)[0];
  if (!moving.empty()) check(*pushforward(program, moving).program);
}

}  // namespace

int main(int, char** argv) {
  Mutator mutator;
  int accepted = 0, refused = 0;
  for (int round = std::atoi(argv[1]); round > 0; --round) {
    try {
      const Program& program = parse_program(mutator.next());
      ++accepted;
      check(program);
      check_rewrites(program);
      check_derivatives(program);
    } catch (const Refusal&) {
      ++refused;
    }
  }
  std::printf("%d %d\n", accepted, refused);
}
