#pragma once

#include <string>
#include <string_view>

#include "registry/signature.h"

namespace dlop::impl {

// Reads a signature's text token by token. Tokens are views of that text, and empty at its end.
class Lexer {
 public:
  explicit Lexer(const Signature& signature);

  std::string_view peek() const { return token_; }
  std::string_view peek_second() const { return scan(token_.end()); }
  bool at_name() const { return is_identifier(token_); }
  bool at_number() const { return !token_.empty() && token_[0] >= '0' && token_[0] <= '9'; }
  bool at_string() const { return token_.starts_with('"'); }

  std::string_view take();
  bool accept(std::string_view token);
  void expect(std::string_view token);
  // These refuse any other token. `what` describes the one wanted.
  std::string_view name(std::string_view what);
  std::string string();
  int64_t integer();  // with an optional minus
  double real();      // likewise

  // The text from `first`, an earlier token, through the last one taken.
  std::string_view since(std::string_view first) const { return {first.begin(), taken_end_}; }

  [[noreturn]] void expected(std::string_view what) const;

 private:
  std::string_view scan(const char* from) const;
  template <typename Number>
  Number number(std::string_view what);

  const Signature& signature_;
  std::string_view token_;
  const char* taken_end_;
};

}  // namespace dlop::impl
