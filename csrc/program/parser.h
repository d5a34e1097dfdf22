// Reads and validates the text of a program.
#pragma once

#include "program/builder.h"

namespace singe {

// Far above what `fuse` accepts, since a program's derivatives must fit too.
inline constexpr size_t kMaxInputs = 512;
inline constexpr size_t kMaxOutputs = 512;
inline constexpr size_t kMaxReductions = 2048;
inline constexpr size_t kMaxGathers = 256;
inline constexpr size_t kMaxNodes = 1 << 16;
inline constexpr size_t kMaxTextBytes = 4 << 20;

// Throws Refusal, naming the line, for anything but a valid program within the limits.
const Program& parse_program(std::string_view text);

// The reader of an earlier format overrides the lines that differ.
class Parser {
 public:
  explicit Parser(int version) : version_(version) {}
  virtual ~Parser() = default;

  const Program& parse(std::string_view text);

 protected:
  // Each is given the word that says what the line is.
  virtual Value read_value(std::string_view name);
  virtual void output(std::string_view verb);

  [[noreturn]] static void expected(std::string_view what, std::string_view word);

  bool at_end_of_line() const { return line_.empty(); }
  std::string_view word();
  DType dtype();
  double real(std::string_view what);
  Value value();

  std::optional<Builder> builder_;

 private:
  void header();
  void statement();
  Value input(ProgramInput input);
  Value constant();
  DimMask dim();
  DimMask dims();

  int version_;
  std::vector<Value> values_;
  std::string_view line_;
};

}  // namespace singe
