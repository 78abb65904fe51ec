#include "registry/signature_lexer.h"

#include <fmt/format.h>

#include <charconv>

namespace dlop::impl {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_name_char(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || is_digit(c);
}

}  // namespace

bool is_identifier(std::string_view text) {
  return !text.empty() && !is_digit(text[0]) && std::ranges::all_of(text, is_name_char);
}

Lexer::Lexer(const Signature& signature)
    : signature_(signature), token_(scan(signature.text.data())), taken_end_(signature.text.data()) {}

std::string_view Lexer::scan(const char* from) const {
  while (*from == ' ' || *from == '\t' || *from == '\n' || *from == '\r') ++from;
  const char* end = from;
  if (is_digit(*from)) {
    while (is_name_char(*end) || *end == '.' || ((*end == '-' || *end == '+') && (end[-1] | 0x20) == 'e'))
      ++end;
  } else if (is_name_char(*from)) {
    while (is_name_char(*end)) ++end;
  } else if (*from == '"') {
    for (++end; *end != '"'; ++end) {
      if (*end == '\\' && end[1] != '"' && end[1] != '\\') {
        reject_signature(signature_, {end, 1}, "a backslash may only come before a quote or a backslash");
      }
      if (*end == '\\') ++end;
      if (*end == '\0') reject_signature(signature_, {from, 1}, "this string has no closing quote");
    }
    ++end;
  } else if (*from != '\0') {
    const std::string_view rest(from, signature_.text.data() + signature_.text.size());
    for (const std::string_view mark : {"...", "->", "<=", ">=", "==", "!="}) {
      if (rest.starts_with(mark)) return rest.substr(0, mark.size());
    }
    ++end;
  }
  return {from, end};
}

std::string_view Lexer::take() {
  const std::string_view taken = token_;
  taken_end_ = taken.end();
  token_ = scan(taken_end_);
  return taken;
}

bool Lexer::accept(std::string_view token) {
  if (token_ != token) return false;
  take();
  return true;
}

void Lexer::expect(std::string_view token) {
  if (!accept(token)) expected(fmt::format("'{}'", token));
}

std::string_view Lexer::name(std::string_view what) {
  if (!at_name()) expected(what);
  return take();
}

std::string Lexer::string() {
  if (!at_string()) expected("a string in double quotes");
  const std::string_view quoted = take();
  std::string text;
  for (size_t i = 1; i + 1 < quoted.size(); ++i) text += quoted[quoted[i] == '\\' ? ++i : i];
  return text;
}

template <typename Number>
Number Lexer::number(std::string_view what) {
  const std::string sign = accept("-") ? "-" : "";
  const std::string text = sign + std::string(token_);
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) expected(what);
  take();
  return value;
}

int64_t Lexer::integer() { return number<int64_t>("an integer of 64 bits"); }
double Lexer::real() { return number<double>("a number"); }

void Lexer::expected(std::string_view what) const {
  std::string got = fmt::format("'{}'", token_.substr(0, 40));
  if (token_.empty()) got = "the end";
  if (std::ranges::any_of(token_, [](unsigned char c) { return c < ' ' || c > '~'; })) {
    got = "a character that is not printable ASCII";
  }
  reject_signature(signature_, token_, fmt::format("expected {}, got {}", what, got));
}

}  // namespace dlop::impl
